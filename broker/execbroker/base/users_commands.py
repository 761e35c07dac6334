"""The commands of execbroker's that steer a session, and so are for the user alone."""

from __future__ import annotations

import os
from contextlib import suppress

USERS_COMMANDS = frozenset({"allow", "approvals", "status", "stop"})

_KEEPER = b"execbroker-keeper"[:15]  # The kernel keeps so much of a program's name.


def only_for_the_user(command: str) -> str:
    return (
        f"`execbroker {command}` is only for the user, and no rule changes that:"
        " ask the user to run it in a terminal of their own"
    )


def is_below_a_keeper() -> bool:
    """Whether a session's command has started this process, in a sandbox or outside.

    A keeper adopts the orphans below it, so this also sees what no gate does.
    """
    pid = os.getppid()
    with suppress(OSError):  # Another user's processes may be hidden, and a keeper is ours.
        while pid:
            with open(f"/proc/{pid}/stat", "rb") as file:
                name, _, fields = file.read().partition(b"(")[2].rpartition(b") ")
            if name == _KEEPER:
                return True
            pid = int(fields.split()[1])
    return False
