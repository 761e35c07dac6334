"""The broker's end of the socket over which a script calls the application's tools.

A call is the line `[id, name, args, kwargs]`. Its reply has the `id`, and a `value` or an `error`.
"""

from __future__ import annotations

import json
import keyword
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from ..audit import AuditLog
from ..base.application_call import ApplicationCall
from ..errors import BrokerError
from ..secrets.masking import mask_text
from ..wire.protocol import ProtocolError

Tools = Mapping[str, Callable[..., object]]

LARGEST_MESSAGE = 8 << 20
_MOST_AT_ONCE = 16
_LONGEST_ERROR = 10_000


def checked(tools: Tools | None) -> Tools:
    if not isinstance(tools, Mapping | None):
        raise BrokerError(f"tools must map names to callables, not be {type(tools).__name__}")
    for name, tool in (tools or {}).items():
        importable = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
        if not importable or name.startswith("__") or name == "ToolError":
            raise BrokerError(f"{name!r} cannot be the name of a tool")
        if not callable(tool):
            raise BrokerError(f"the tool {name} is not callable")
    return dict(tools or {})


def _parse(line: bytearray) -> tuple[int, str, list[Any], dict[str, Any]]:
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case [int(number), str(name), list(args), dict(kwargs)]:
                return number, name, args, kwargs
    raise ProtocolError("something that is no call to a tool")


def _failure(number: int, error: BaseException) -> bytes:
    kinds = type(error).__mro__
    base = next(kind for kind in kinds if kind.__module__ == "builtins")
    message = mask_text(str(error)[:_LONGEST_ERROR])
    name = "ToolError" if isinstance(error, BrokerError) else kinds[0].__name__
    catchable = base.__name__ if isinstance(error, Exception) else "Exception"
    return json.dumps({"id": number, "error": [name, catchable, message]}).encode()


def _success(number: int, name: str, value: object) -> bytes:
    try:
        data = json.dumps({"id": number, "value": value}, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise BrokerError(f"the result of {name} is not JSON: {error}") from None
    if len(data) > LARGEST_MESSAGE:
        raise BrokerError(f"the result of {name} is over {LARGEST_MESSAGE} bytes")
    return data


class ToolServer:
    """Answers one script's tool calls on `sock`. The caller closes `sock` when `serve` ends."""

    def __init__(
        self, sock: socket.socket, tools: Tools, caller: ApplicationCall, log: AuditLog, script: int
    ) -> None:
        sock.setblocking(False)
        self._sock = sock
        self._tools = tools
        self._caller = caller
        self._log = log
        self._script = script
        self._room = anyio.Semaphore(_MOST_AT_ONCE)
        self._writing = anyio.Lock()

    async def serve(self) -> None:
        """Serve until the script hangs up or sends garbage, then cancel the calls under way."""
        garbage = None
        async with anyio.create_task_group() as calls:
            try:
                await self._read(calls.start_soon)
            except ProtocolError as error:
                garbage = error  # raised here, it would come out wrapped in a group
            calls.cancel_scope.cancel()
        if garbage is not None:
            raise garbage

    async def _read(self, start: Callable[..., object]) -> None:
        line = bytearray()
        while True:
            await anyio.wait_readable(self._sock)
            try:
                data = self._sock.recv(1 << 16)
            except BlockingIOError:
                continue
            except ConnectionError:
                return
            if not data:
                return
            for piece in data.splitlines(keepends=True):
                line += piece
                if len(line) > LARGEST_MESSAGE + 1:
                    raise ProtocolError(f"a call to a tool of over {LARGEST_MESSAGE} bytes")
                if line.endswith(b"\n"):
                    call, line = _parse(line), bytearray()
                    await self._room.acquire()
                    start(self._answer, *call)

    async def _answer(
        self, number: int, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        try:
            if name not in self._tools:
                raise BrokerError("there is no such tool")
            # A tool is called only after its record is written.
            self._log.write("tool", {"script": self._script, "name": name})
            value = await self._caller.call(partial(self._tools[name], *args, **kwargs))
            reply = _success(number, name, value)
        except (Exception, SystemExit) as error:
            reply = _failure(number, error)
        await self._send(reply + b"\n")
        self._room.release()

    async def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        async with self._writing:
            with suppress(ConnectionError):
                while rest:
                    await anyio.wait_writable(self._sock)
                    with suppress(BlockingIOError):
                        rest = rest[self._sock.send(rest, socket.MSG_NOSIGNAL) :]
