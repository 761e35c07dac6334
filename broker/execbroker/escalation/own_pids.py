"""Checking a command that is about to leave against the pids of its caller's sandbox.

An argument is never rewritten, since a number may mean anything.
"""

from __future__ import annotations

import os
import re

from ..base import processes
from ..base.threads import off_loop
from ..errors import BrokerError
from ..keeper.places import Place
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..model import ExecRequest

# As in PID, -PID, -pPID, --pid=PID and /proc/PID/status. Every sandbox has the smallest pids.
_PID = r"(?:-[a-z]?|--[\w-]+=|/proc/)?([1-9]\d{3,6})(?:/.*)?"
_MOST_ARGUMENTS = 256


async def check(request: ExecRequest, tree: Tree, place: Place) -> None:
    """Refuse a pid that would name another process at `place`, and have a failure explained."""
    if not (root := tree.place.keeper.root) or place is tree.place:
        return
    program, there = program_name(request), place.keeper.root
    for word in request.argv[1:_MOST_ARGUMENTS]:
        if not (found := re.fullmatch(_PID, word)) or not os.path.exists(f"{root}/proc/{found[1]}"):
            continue
        line = f"{found[1]} is a process of this sandbox, which {program} cannot name from outside"
        if os.path.exists(f"{there}/proc/{found[1]}"):
            raise BrokerError(f"{line}, where another process has that number")
        if place.where == "host" and (
            pid := await off_loop(processes.from_sandbox, root, int(found[1]))
        ):
            line += f" by that number; to name it there: use {pid}"
        tree.refusals.hold(line, request)
