"""The tasks, by area."""

from . import compiled, git, managers, node, python, shell

TASKS = [*python.TASKS, *node.TASKS, *compiled.TASKS, *git.TASKS, *shell.TASKS, *managers.TASKS]
