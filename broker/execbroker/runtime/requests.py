"""Making an `ExecRequest`: from a gate's frame, or from a command line that has not run."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial

from ..model import ExecRequest, Gate, Where
from ..policy.names import env_command
from ..protocol import Frame
from .environment import safe_path

CanWrite = Callable[[str], bool]

_SHEBANG = re.compile(rb"#![ \t]*([^ \t\n\0]+)[ \t]*([^\n\0]*)")
_MOST_INTERPRETERS = 5  # Linux follows no longer a chain of scripts


def read_shebang(path: str) -> tuple[str, ...]:
    """A script's interpreter and its argument, split as the kernel does."""
    try:
        if not os.path.isfile(path):
            return ()
        with open(path, "rb") as file:
            found = _SHEBANG.match(file.read(255))
    except OSError:
        return ()
    words = (found[1], found[2].rstrip(b" \t")) if found else ()
    return tuple(os.fsdecode(word) for word in words if word)


def is_writable(can_write: CanWrite, request: ExecRequest) -> bool:
    """Goes by what the host finds, and counts a request that it contradicts as writable."""
    path = request.path
    if not os.path.isabs(path) or can_write(path) or os.path.realpath(path) != request.program:
        return True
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
        interpreter=os.path.realpath(os.path.join(cwd, shebang[0])) if shebang else None,
        shebang=shebang,
        gate=gate,
        _writable=partial(is_writable, can_write),
    )
