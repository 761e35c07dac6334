"""`read_file` and `write_file`. A program in the sandbox opens the file, and never the broker."""

from __future__ import annotations

import errno
import os

from ..base.locations import native
from ..errors import BrokerError
from ..model import Verdict
from .collect import collect
from .launch import LaunchSpec
from .owner import Owner

_PATIENCE = 60  # seconds, since another command could stop the program
_LAST_ERRNO = 123  # A higher status is a timeout, a failure to start, or a signal.


async def read_file(owner: Owner, path: str | os.PathLike[str], max_bytes: int) -> bytes:
    if type(max_bytes) is not int or max_bytes < 0:
        raise BrokerError(f"max_bytes must be a number of bytes, not {max_bytes!r}")
    return await _transfer(owner, "read", path, str(max_bytes), keep=max_bytes)


async def write_file(owner: Owner, path: str | os.PathLike[str], data: bytes) -> None:
    if not isinstance(data, bytes | bytearray):
        raise BrokerError(f"a file's content must be bytes, not {type(data).__name__}")
    await _transfer(owner, "write", path, data=data, keep=4096)


async def _transfer(
    owner: Owner, verb: str, path: str | os.PathLike[str], *more: str, data: bytes = b"", keep: int
) -> bytes:
    if not isinstance(path, str | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        raise BrokerError(f"{path!r} is not a path")
    spec = LaunchSpec(
        (os.path.realpath(native("execbroker-file")), verb, name, *more),
        timeout=_PATIENCE,
        verdict=Verdict.run(f"the application's {verb}_file"),
        allowlist=True,
        is_native=True,
    )
    result = await collect(owner, spec, data, keep)
    if result.timed_out:
        raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT), name)
    if result.exit_code > _LAST_ERRNO or len(result.stdout) > keep:
        cause = result.stderr.decode(errors="replace").strip() or f"status {result.exit_code}"
        raise BrokerError(f"cannot {verb} {name!r}: {cause}")
    if number := result.exit_code:
        if number == errno.ENXIO:
            raise OSError(number, "Not a regular file", name)
        refused = number == errno.EROFS  # That is how a mount says what Landlock calls EACCES.
        cause = result.denials[-1].reason if result.denials else os.strerror(number)
        raise (PermissionError if refused else OSError)(number, cause, name)
    return result.stdout
