"""An approver that is a program: the question as JSON on its stdin, the answer on its stdout."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import cast, get_args

import anyio

from ..base.paths import touches
from ..base.programs import read_shebang
from ..base.text import quote
from ..errors import BrokerError
from ..question import Answer, Choice, Question, came_by

_MAX_OUTPUT = 16 << 10
_TETHER = 'read -r group && { read -r _; kill -s KILL -- "-$group"; }'
# This shell waits until the watcher in `_tether` knows its process group. It then becomes the
# program, with the question as its stdin.
_WHEN_TETHERED = 'read -r _ && exec "$0" <"/dev/fd/$1"'


def _writable(question: Question) -> tuple[str, ...]:
    return (question.workspace, *question.writable)


def _absolute(path: str) -> str:
    """Make a path absolute, resolving only its leading `..` parts.

    Those are safe, because the current folder's path has no symbolic links. A later part may be
    one.
    """
    parts = Path(path).parts
    if parts[:1] != ("..",):
        return str(Path(path).absolute())
    folder = Path.cwd()
    while parts[:1] == ("..",):
        folder, parts = folder.parent, parts[1:]
    return str(folder.joinpath(*parts))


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


class ProgramApprover:
    """Runs `program` outside the sandbox for each question.

    The sandbox must not be able to change the program.
    """

    decided_by = "host"

    def __init__(self, program: str | os.PathLike[str]) -> None:
        found = shutil.which(os.path.expanduser(program))
        if found is None:
            raise BrokerError(f"the approver {quote(os.fspath(program))} is not an executable file")
        self._program = _absolute(found)
        interpreter = [os.path.join("/", word) for word in read_shebang(self._program)[:1]]
        self._files = (self._program, *interpreter)

    async def __call__(self, question: Question) -> Answer:
        require_out_of_reach(self, _writable(question))
        async with _tether() as tie:
            status, output = await self._run(question, tie)
        name = quote(self._program)
        if len(output) > _MAX_OUTPUT:
            raise BrokerError(f"{name} printed more than {_MAX_OUTPUT >> 10} KiB")
        if status:
            raise BrokerError(f"{name} ended with status {status if status > 0 else 128 - status}")
        choice, *note = output.decode(errors="replace").split(None, 1) or [""]
        if choice not in get_args(Choice):
            raise BrokerError(
                f"{name} printed {quote(choice[:40])}, not once, session, always or deny"
            )
        return came_by("program", Answer(cast(Choice, choice), "".join(note).strip()))

    async def _run(self, question: Question, tie: Callable[[int], object]) -> tuple[int, bytes]:
        folders = [
            folder
            for folder in os.get_exec_path()
            if os.path.isabs(folder) and not touches(folder, _writable(question))
        ]
        reading, writing = os.pipe()
        waiting, releasing = os.pipe()
        with (
            open(reading, "rb", buffering=0) as pipe,
            open(releasing, "wb", buffering=0) as release,
        ):
            # The question goes in a file. A pipe would block if the program did not read it.
            with (
                open(writing, "wb") as stdout,
                open(waiting, "rb") as stdin,
                tempfile.TemporaryFile() as file,
            ):
                file.write(json.dumps(question.to_json()).encode() + b"\n")
                file.seek(0)
                with anyio.CancelScope(shield=True):  # or its group could be left running
                    process = await anyio.open_process(
                        ["/bin/sh", "-c", _WHEN_TETHERED, self._program, str(file.fileno())],
                        pass_fds=[file.fileno()],
                        stdin=stdin,
                        stdout=stdout,
                        stderr=None,
                        cwd="/",  # not the workspace, from which tools load settings and code
                        env={**os.environ, "PATH": os.pathsep.join(folders) or os.defpath},
                        start_new_session=True,
                    )
            os.set_blocking(reading, False)
            output = b""
            try:
                tie(process.pid)
                release.write(b"\n")
                while len(output) <= _MAX_OUTPUT:
                    ended = process.returncode is not None
                    chunk = pipe.read(_MAX_OUTPUT)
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


def require_out_of_reach(approver: ProgramApprover, writable: Sequence[str]) -> None:
    """Making the program read-only would not do: a script loads modules from its own folder."""
    for path in approver._files:  # noqa: SLF001
        if touches(path, writable):
            raise BrokerError(
                f"the sandbox could change {quote(path)}, and so approve itself: "
                "keep the approver outside the workspace and what rules grant"
            )
