"""The tasks, by area."""

from . import compiled, git, node, python, shell

TASKS = [*python.TASKS, *node.TASKS, *compiled.TASKS, *git.TASKS, *shell.TASKS]
