"""Keeping an editor from doing an agent's work outside the sandbox.

Over the Agent Client Protocol, an agent can have the editor read and write files and run commands.
So the editor's offer of that is taken out, and an agent that asks anyway gets an error. All other
messages pass byte for byte, and nothing of ours is ever sent to the editor.
"""

from __future__ import annotations

import json
import os
import select
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..base.text import quote

_CONVERSATION = ("session/", "elicitation/", "$/")  # how the methods begin that an agent may call
_FIELDS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
_NO_SUCH_METHOD = -32601
_PATIENCE = 5.0  # seconds
_LONGEST_LINE = 256 << 20


class Guard:
    """Stands between the `editor`'s descriptors 0 and 1, and the agent's, which are in `fds`."""

    def __init__(self, editor: Mapping[int, int], notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._told: set[str] = set()
        self._turn = threading.Lock()  # Both threads write to the agent.
        stdin, to_agent = os.pipe()
        from_agent, stdout = os.pipe()
        self._to_agent: int | None = to_agent
        self.fds = {0: stdin, 1: stdout}
        self._output = threading.Thread(
            target=self._pass_output, args=[from_agent, os.dup(editor[1])], daemon=True
        )
        self._output.start()
        threading.Thread(target=self._pass_input, args=[editor[0]], daemon=True).start()

    def handed_over(self) -> None:
        while self.fds:
            os.close(self.fds.popitem()[1])

    def wait(self) -> None:
        """Let the editor have the last messages of an agent that has ended."""
        self._output.join(_PATIENCE)

    def _pass_input(self, editor: int) -> None:
        with suppress(OSError):
            for line in _lines(editor):
                self._tell_agent(_without_offers(line))
        with self._turn:
            if self._to_agent is not None:
                os.close(self._to_agent)
            self._to_agent = None

    def _tell_agent(self, line: bytes) -> None:
        with self._turn, suppress(OSError):
            if self._to_agent is not None:
                _write(self._to_agent, line)

    def _pass_output(self, agent: int, editor: int) -> None:
        with suppress(OSError):
            for line in filter(bytes.strip, _lines(agent)):
                message = _message(line)
                if message is None:
                    self._say("the agent printed a line that is no ACP message, so it is dropped")
                elif "method" not in message or message["method"].startswith(_CONVERSATION):
                    _write(editor, line)
                else:
                    self._refuse(message)
        os.close(agent)
        os.close(editor)

    def _refuse(self, message: dict[str, Any]) -> None:
        method = quote(message["method"][:80])
        reason = f"{method} is kept from the editor, which would act outside the sandbox"
        self._say(f"the agent's {reason}")
        if "id" in message:
            error = {"code": _NO_SUCH_METHOD, "message": f"execbroker: {reason}"}
            self._tell_agent(_line({"jsonrpc": "2.0", "id": message["id"], "error": error}))

    def _say(self, notice: str) -> None:
        if notice not in self._told and len(self._told) < 32:
            self._told.add(notice)
            self._notify(notice)


def _without_offers(line: bytes) -> bytes:
    """The agent then uses its own file tools and shell."""
    message = _message(line) if b"initialize" in line else None
    if message and message.get("method") == "initialize":
        with suppress(LookupError, TypeError, AttributeError):
            for name in ("fs", "terminal"):
                message["params"]["clientCapabilities"].pop(name, None)
            return _line(message)
    return line


def _message(line: bytes) -> dict[str, Any] | None:
    """The message, unless an editor could read it in another way than we do."""
    try:
        pairs = json.loads(line.decode(), object_pairs_hook=tuple)
        message: dict[str, Any] = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if not isinstance(pairs, tuple) or len(pairs) != len(message) or b"\r" in line.rstrip():
        return None
    is_plain = message.keys() <= _FIELDS and isinstance(message.get("method", ""), str)
    return message if is_plain else None


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _lines(fd: int) -> Iterator[bytes]:
    """Each whole line. It ends at one that is too long. `fd` may be non-blocking."""
    begun, ready = bytearray(), select.poll()
    ready.register(fd, select.POLLIN)
    while len(begun) < _LONGEST_LINE and ready.poll() and (block := os.read(fd, 1 << 16)):
        *ends, rest = block.split(b"\n")
        for end in ends:
            yield bytes(begun) + end + b"\n"
            begun.clear()
        begun += rest


def _write(fd: int, data: bytes) -> None:
    rest, ready = memoryview(data), select.poll()
    ready.register(fd, select.POLLOUT)
    while rest and ready.poll():
        with suppress(BlockingIOError):
            rest = rest[os.write(fd, rest) :]
