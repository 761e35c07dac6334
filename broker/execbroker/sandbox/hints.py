"""Telling, from what a failed command wrote, that the sandbox is the likely cause."""

from __future__ import annotations

import re

TAIL = 16384  # bytes of the end of the output that are looked at

_HINTS = (
    (
        rb"read-only file ?system|\bEROFS\b",
        "the sandbox forbids writes outside the workspace and $TMPDIR, and to git's hooks and"
        ' config; rule("PROGRAM", action="escalate") runs a program outside it',
    ),
    (
        rb"network is unreachable|\bENETUNREACH\b|\bEAI_AGAIN\b|could(?:n't| not) resolve"
        rb"|temporary failure (?:in name resolution|resolving)|failed to lookup address",
        'the sandbox reaches only the hosts that rules name, as in host("NAME");'
        ' rule("PROGRAM", action="escalate") runs a program outside it',
    ),
)
# Under any other backend, this error is the file's own doing.
_LANDLOCK = (
    rb"permission denied|\bEACCES\b",
    "the sandbox forbids writes outside the workspace and $TMPDIR (so to /tmp), and reading"
    ' credentials; rule("PROGRAM", action="escalate") runs a program outside it',
)


def sandbox_hint(output: bytes, backend: str = "") -> str | None:
    tail = output[-TAIL:]
    hints = (*_HINTS, _LANDLOCK) if backend == "landlock" else _HINTS
    return next((hint for sign, hint in hints if re.search(sign, tail, re.IGNORECASE)), None)
