"""Guessing from a failed command's output what was refused, where no keeper could see it.

The shell gate sees no write. Without a network of the sandbox's own, no gate sees a connection.
"""

from __future__ import annotations

import re

from .backend import Backend

TAIL = 16384  # So many bytes at the end of the output are looked at.

_WRITE = (
    rb"read-only file ?system|\bEROFS\b",
    "the sandbox forbids writes outside the workspace and $TMPDIR, and to protected files;"
    " --write DIR, or write under [paths], adds a folder",
)
_NO_NETWORK = (
    rb"network is unreachable|\bENETUNREACH\b|\bEAI_AGAIN\b|could(?:n't| not) resolve"
    rb"|temporary failure (?:in name resolution|resolving)|failed to lookup address"
)
_HOSTS = (_NO_NETWORK, 'the sandbox reaches only the hosts that rules name, as in host("NAME")')
_LANDLOCK_NETWORK = (
    _NO_NETWORK + rb"|could(?:n't| not) connect to server",  # curl gives no errno.
    'under Landlock the sandbox has no network; rule("PROGRAM", action="escalate",'
    " grant=grant(network=True)) gives it to one program",
)
# Where mounts do the refusing, this error is the file's own doing.
_LANDLOCK_FILES = (
    rb"permission denied|\bEACCES\b",
    "the sandbox forbids writes outside the workspace and $TMPDIR (so to /tmp), and reading"
    " credentials; --write DIR, or write under [paths], adds a folder",
)


def sandbox_hint(output: bytes, backend: type[Backend], gate: str) -> str | None:
    hints = [_LANDLOCK_NETWORK] if backend.denies_access else []
    if gate == "shell" and backend.confines:
        hints += [_WRITE, _LANDLOCK_FILES if backend.denies_access else _HOSTS]
    tail = output[-TAIL:]
    return next((hint for sign, hint in hints if re.search(sign, tail, re.IGNORECASE)), None)
