"""Running one of the user's own programs outside the sandbox, for what it prints."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import anyio

from .paths import touches

MAX_OUTPUT = 16 << 10

_LONGEST_NAME = 255
_TETHER = 'read -r group && { read -r _; kill -s KILL -- "-$group"; }'
# This shell waits until the watcher in `_tether` knows its process group. It then becomes the
# program, with the input as its stdin.
_WHEN_TETHERED = 'read -r _ && exec <"/dev/fd/$1" && shift && exec "$@"'


def search_path(writable: Sequence[str]) -> str:
    """The broker's PATH, less what leads through the `writable` folders."""
    folders = (each for each in os.get_exec_path() if os.path.isabs(each))
    return os.pathsep.join(each for each in folders if not touches(each, writable)) or os.defpath


def variables(env: Mapping[str, str], writable: Sequence[str]) -> dict[str, str]:
    """`env`, less what leads into the `writable` folders, as PYTHONPATH or BASH_ENV may."""
    kept = {
        name: value
        for name, value in env.items()
        if not any(touches(part, writable) for part in paths_in(value) if part.startswith("/"))
        or name == "HOME"
    }
    return kept | {"PATH": search_path(writable), "PWD": "/"}


def paths_in(text: str) -> list[str]:
    """`text` itself, and what looks like a path in an option, a list or a line of shell."""
    spelled = re.sub(r"(?:~|\$HOME|\$\{HOME\})(?=/)", lambda _: os.path.expanduser("~"), text)
    inner = re.findall(r"""(?:^|[\s=:,;'"<(@]|^-\w)(/[^\s:,;'"|&)]*)""", spelled)
    return [path for path in (text, *inner) if max(map(len, path.split("/"))) <= _LONGEST_NAME]


async def output_of(
    argv: Sequence[str], env: Mapping[str, str], given: bytes = b"", *, quiet: bool = False
) -> tuple[int, bytes]:
    """The status and the output of a program that gets `given` as its input.

    It is ended once it has printed more than MAX_OUTPUT, and nothing that it starts outlives it.
    With `quiet`, its stderr is discarded.
    """
    async with _tether() as tie:
        return await _run(argv, env, given, quiet, tie)


@asynccontextmanager
async def _tether() -> AsyncIterator[Callable[[int], object]]:
    """Yield a function that registers a process group, to be killed if this process dies.

    A parent-death signal would not reach the program's children. So a watcher shell waits for the
    end of a pipe, and then kills the group.
    """
    reading, writing = os.pipe()
    with open(reading, "rb") as stdin, open(writing, "wb", buffering=0) as pipe:
        with anyio.CancelScope(shield=True):
            watcher = await anyio.open_process(
                ["/bin/sh", "-c", _TETHER],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"LC_ALL": "C"},
                start_new_session=True,  # or a signal to our whole group would end it too
            )
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            with suppress(ProcessLookupError):
                # Kill it before the pipe closes, since the group's id may have been reused.
                watcher.kill()
            with anyio.CancelScope(shield=True):
                await watcher.wait()


async def _run(
    argv: Sequence[str],
    env: Mapping[str, str],
    given: bytes,
    quiet: bool,
    tie: Callable[[int], object],
) -> tuple[int, bytes]:
    reading, writing = os.pipe()
    waiting, releasing = os.pipe()
    with (
        open(reading, "rb", buffering=0) as pipe,
        open(releasing, "wb", buffering=0) as release,
    ):
        # The input goes in a file. A pipe would block if the program did not read it.
        with (
            open(writing, "wb") as stdout,
            open(waiting, "rb") as stdin,
            tempfile.TemporaryFile() as file,
        ):
            file.write(given)
            file.seek(0)
            with anyio.CancelScope(shield=True):  # or its group could be left running
                process = await anyio.open_process(
                    ["/bin/sh", "-c", _WHEN_TETHERED, "sh", str(file.fileno()), *argv],
                    pass_fds=[file.fileno()],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=subprocess.DEVNULL if quiet else None,
                    cwd="/",  # not the workspace, from which tools load settings and code
                    env=env,
                    start_new_session=True,
                )
        os.set_blocking(reading, False)
        output = b""
        try:
            tie(process.pid)
            release.write(b"\n")
            while len(output) <= MAX_OUTPUT:
                ended = process.returncode is not None
                chunk = pipe.read(MAX_OUTPUT)
                if chunk:
                    output += chunk
                elif ended:
                    break
                elif chunk is None:
                    with anyio.move_on_after(0.1):  # a child of its own may keep the pipe open
                        await anyio.wait_readable(reading)
                else:
                    await process.wait()
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with anyio.CancelScope(shield=True):
                status = await process.wait()
    return status, output
