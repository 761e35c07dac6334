"""Explaining the failure of a program that was given a pid or a port from the wrong side."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..base import processes
from ..base.text import printable
from ..decision.routing import Ruling
from ..keeper.refusals import program_name
from ..keeper.tree import Tree
from ..model import ExecRequest
from .remedies import outside_remedy

_PORT_IN_WORD = {"lsof": r"[^/]*:(\d{1,5})", "fuser": r"(\d{1,5})(?:/tcp)?"}
_FINDERS = ("ps", "pgrep", "pkill", "pidof", "killall", "lsof", "fuser")
_MOST_ARGUMENTS = 64


def failed(ruling: Ruling, tree: Tree, is_isolated: bool) -> None:
    """A program of a sandbox that has pids of its own has failed."""
    request, program = ruling.request, program_name(ruling.request)
    if program not in _FINDERS:
        return
    remedy = f"to allow it: {outside_remedy(program)}"
    ports = _numbers(request, _PORT_IN_WORD[program]) if program in _PORT_IN_WORD else ()
    for port in () if is_isolated else ports:
        if processes.machine_listens_on(port):  # In `lsof -ti:80 | xargs -r kill`, nothing fails.
            line = f"{program} cannot see the server outside this sandbox that has port {port}"
            return tree.notify(printable(f"{line}; {remedy}"))
    tree.refusals.hold(f"{program} sees only this sandbox's processes; {remedy}", request)


def _numbers(request: ExecRequest, pattern: str) -> Iterator[int]:
    for word in request.argv[1:_MOST_ARGUMENTS]:
        if found := re.fullmatch(pattern, word):
            yield int(found[1])
