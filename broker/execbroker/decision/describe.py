"""Making an `ExecRequest`: from a gate's frame, or from a command line that has not run."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..base.programs import read_shebang
from ..model import ExecRequest, Gate, Where
from ..policy.called_as import env_command
from ..sandbox.environment import safe_path
from ..wire.protocol import Frame

CanWrite = Callable[[str], bool]

_MOST_INTERPRETERS = 5  # Linux follows no longer a chain of scripts


def is_writable(can_write: CanWrite, request: ExecRequest) -> bool:
    """Goes by the files that the broker finds. If the request contradicts them, it says yes."""
    path = request.path
    if not os.path.isabs(path) or can_write(path) or os.path.realpath(path) != request.program:
        return True
    if request.where != "sandbox" and not os.path.exists(path):
        return True  # a child from memory, or from the /tmp of its own sandbox
    for _ in range(_MOST_INTERPRETERS):
        if not (shebang := read_shebang(path)):
            return False
        path = shebang[0]
        if not os.path.isabs(path) or can_write(path):
            return True
        if os.path.basename(path) == "env" and (command := env_command(shebang[1:])):
            path = _as_env_finds(command[0], can_write) or path
            if not os.path.isabs(path) or can_write(path):
                return True
    return True


def _as_env_finds(name: str, can_write: CanWrite) -> str | None:
    """Even a folder that stays on an escalated command's `PATH` may link into the workspace."""
    if "/" in name:
        return name
    return shutil.which(name, path=safe_path(os.environ.get("PATH", ""), can_write))


def _absolute(path: str, cwd: str) -> str:
    # `..` stays, since what it means depends on links.
    return path if path.startswith("/") else os.path.join(cwd, path.removeprefix("./"))


def from_frame(
    frame: Frame, gate: Gate, where: Where, parent: ExecRequest | None, can_write: CanWrite
) -> ExecRequest:
    pid, _, words = frame.numbers
    path, program, cwd, interpreter, *rest = frame.strings
    if words:
        rest[words] = path  # the kernel gives a script this in place of argv[0]
    if path.startswith(("/dev/fd/", "/proc/")):
        path = program  # such a name means something only to the caller
    return ExecRequest(
        program=program,
        argv=tuple(rest[words:]),
        cwd=cwd,
        path=_absolute(path, cwd),
        interpreter=interpreter or None,
        shebang=tuple(rest[:words]),
        pid=pid,
        gate=gate,
        where=where,
        parent=parent,
        _writable=partial(is_writable, can_write),
    )


def _interpreter(shebang: tuple[str, ...], cwd: str) -> str | None:
    return os.path.realpath(os.path.join(cwd, shebang[0])) if shebang else None


def as_read_outside(claim: ExecRequest, can_write: CanWrite) -> ExecRequest:
    """The file outside is what would escalate, so its `#!` line overrides what a wrapper claims."""
    shebang = read_shebang(claim.path)
    interpreter = _interpreter(shebang, claim.cwd)
    if (shebang, interpreter) == (claim.shebang, claim.interpreter):
        return claim
    if not shebang and (not os.path.isfile(claim.path) or can_write(claim.path)):
        return claim  # the sandbox may have a file of its own by that name
    return replace(claim, shebang=shebang, interpreter=interpreter)


def from_command_line(
    argv: Sequence[str], cwd: str, gate: Gate, can_write: CanWrite
) -> ExecRequest:
    """The request that running `argv` would make. A missing program is taken to be in /usr/bin."""
    name = argv[0]
    if "/" not in name:
        places = (os.path.join(folder or ".", name) for folder in os.get_exec_path())
        found = (place for place in places if shutil.which(os.path.join(cwd, place)))
        name = next(found, f"/usr/bin/{name}")
    path = _absolute(name, cwd)
    shebang = read_shebang(path)
    return ExecRequest(
        program=os.path.realpath(path),
        argv=(name if shebang else argv[0], *argv[1:]),
        cwd=cwd,
        path=path,
        interpreter=_interpreter(shebang, cwd),
        shebang=shebang,
        gate=gate,
        _writable=partial(is_writable, can_write),
    )
