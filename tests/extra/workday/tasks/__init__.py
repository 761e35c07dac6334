"""The tasks, by area."""

from . import compiled, forge, git, managers, node, private, python, shell

_MODULES = (python, node, compiled, git, shell, managers, private, forge)
TASKS = [task for module in _MODULES for task in module.TASKS]
