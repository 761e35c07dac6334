"""Running an agent's Python in a session: which interpreter, whose approval, and its tools."""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import anyio
from msgspec.structs import replace

from ..base.application_call import ApplicationCall
from ..base.ptrace_probe import LOST
from ..base.tasks import race
from ..base.text import own_line, printable, quote
from ..errors import BrokerError
from ..model import ExecRequest, Verdict
from ..result import Denial, ExecResult
from ..runtime.collect import OnOutput, collect
from ..runtime.launch import LaunchSpec
from ..runtime.owner import Owner
from ..sandbox import Writable
from ..sandbox.table import Access
from .tool_server import LARGEST_MESSAGE, Tools, ToolServer, checked

# The program comes through stdin, which has no size limit, needs no file, and is then at its end.
# With -u, what was printed before a timeout is not lost; with -B, imports leave no __pycache__.
_ARGUMENTS = ("-uBc", "exec(__import__('sys').stdin.buffer.read(), {})")
_TOOLS_FD = 100  # clear of the low numbers that a script may take for its own
_READABLE = {Access.READ, Access.OVERLAID}


@cache
def _bootstrap() -> bytes:
    return Path(__file__).with_name("bootstrap.py").read_bytes()


def choose_python(owner: Owner, given: str | os.PathLike[str] | None) -> tuple[str, bool]:
    """The interpreter, and whether the sandbox can write it. A search skips writable ones."""
    profile = owner.places.profile
    # `owner.writable` does not know these folders and overlays until the sandbox has started.
    inside = [
        Writable.of(profile.paths.writable),
        *([Writable(profile)] if profile.overlays else []),
    ]
    confined = owner.setup.confines

    def can_write(path: str) -> bool:
        return any(each.can_write(path) for each in inside) or (
            confined and owner.writable.can_write(path)
        )

    if not isinstance(given, str | os.PathLike | None) or "\0" in str(given):
        raise BrokerError("python must be the name or the path of an interpreter")
    name = "python3" if given is None else os.fspath(given)
    if "/" in name:
        path = os.path.abspath(os.path.join(owner.setup.workspace.root, name))
        return path, can_write(path)
    if owner.places.image:  # the keeper finds it on the image's PATH
        return name, any(map(can_write, owner.variables.sandbox["PATH"].split(":")))
    folders = owner.variables.own.get("PATH", "").split(":") + os.defpath.split(":")
    found = [shutil.which(name, path=folder) for folder in folders if os.path.isabs(folder)]
    if given is None and sys.executable and not getattr(sys, "frozen", False):
        found[:0] = sys.executable, os.path.realpath(sys.executable)
    for path in filter(None, found):
        ends = (path, os.path.realpath(path))
        seen = not confined or {profile.paths.lookup(end).access for end in ends} <= _READABLE
        if seen and not can_write(path):
            return path, False
    raise BrokerError(
        f"found no {quote(name)} that the sandbox can read and cannot write: give a path as python="
    )


def _refused(request: ExecRequest, reason: str) -> ExecResult:
    said = own_line(f"the script was not run: {printable(reason)}")
    return ExecResult(
        exit_code=1,
        stdout=b"",
        stderr=said,
        output=said,
        timed_out=False,
        truncated=False,
        hint=None,
        denials=(Denial(kind="exec", target=request.path, reason=reason, request=request),),
    )


async def run(
    owner: Owner,
    spec: LaunchSpec,
    source: str,
    tools: Tools | None,
    python: str | os.PathLike[str] | None,
    max_output: int,
    on_output: OnOutput | None,
) -> ExecResult:
    """`spec` has the caller's options, and gets its command here."""
    if not isinstance(source, str):
        raise BrokerError(f"a script must be text, not {type(source).__name__}")
    tools = checked(tools)
    owner.workers.require_open()
    if owner.setup.gate != "trace":
        raise BrokerError(f"exec_code needs the trace gate: {LOST}")
    await owner.places.prepare()
    program, writable = choose_python(owner, python)
    encoded = source.encode(errors="surrogatepass")
    digest = hashlib.sha256(encoded).hexdigest()
    record = owner.log.write(
        "script", {"sha256": digest, "bytes": len(encoded), "python": program, "tools": [*tools]}
    )
    spec = replace(spec, command=(program, *_ARGUMENTS), allowlist=True)
    if not owner.setup.confines:
        request = ExecRequest(
            program=os.path.realpath(program),
            path=program,
            argv=tuple(spec.command),
            cwd=os.path.abspath(os.path.join(owner.setup.workspace.root, spec.cwd or "")),
        )
        outcome = await owner.requests.ask_about_source(
            request, source, "no sandbox isolates this script"
        )
        if not outcome.allowed:
            result = _refused(request, outcome.reason)
            if on_output is not None:
                await ApplicationCall(owner.setup.carry).call(on_output, "stderr", result.stderr)
            return result
    if not writable:  # A writable interpreter could be any program, so it is judged.
        reason = f"the interpreter of the script with SHA-256 {digest}"
        spec = replace(spec, verdict=Verdict.run(reason))
    call = f"\nmain({source!a}, {[*tools]!a}, {_TOOLS_FD}, {LARGEST_MESSAGE})\n"
    with ExitStack() as stack:
        if tools:
            app_call = ApplicationCall(owner.setup.carry)
            try:
                ours, theirs = socket.socketpair()
            except OSError as error:
                raise BrokerError(f"cannot run the script: {error.strerror}") from None
            spec = replace(spec, fds={_TOOLS_FD: stack.enter_context(theirs).fileno()})
            ended = anyio.Event()
            stack.callback(ended.set)
            owner.start(_serve, ours, ToolServer(ours, tools, app_call, owner.log, record), ended)
        return await collect(
            owner, spec, _bootstrap() + call.encode(), max_output, on_output=on_output
        )


async def _serve(sock: socket.socket, server: ToolServer, ended: anyio.Event) -> None:
    with sock:
        await race(server.serve, ended.wait)
