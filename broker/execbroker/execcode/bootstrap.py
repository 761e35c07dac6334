"""Starts an agent's script. The broker sends this text to an interpreter and never imports it.

That interpreter may be any Python from 3.8 on, without execbroker: use only the standard library.
"""

from __future__ import annotations

import sys

# The imports below must not load a file such as json.py from the working directory.
_PATH = sys.path[:]
sys.path[:] = [entry for entry in _PATH if entry]

import builtins  # noqa: E402
import itertools  # noqa: E402
import json  # noqa: E402
import linecache  # noqa: E402
import os  # noqa: E402
import threading  # noqa: E402
import traceback  # noqa: E402
import types  # noqa: E402

sys.path[:] = _PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FILENAME = "<script>"


class ToolError(Exception):
    """A tool raised an exception, or could not be called."""

    __module__ = "execbroker_tools"

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])


def _rebuilt(name: str, base: str, message: str) -> ToolError:
    """An error that both `except ToolError` and, say, `except KeyError` catch."""
    try:
        kind = type(name, (ToolError, getattr(builtins, base)), {"__module__": "builtins"})
        error: ToolError = kind(message)
    except (AttributeError, TypeError):  # this Python lacks the class, or it needs more arguments
        return ToolError(f"{name}: {message}")
    return error


class _Channel:
    """The socket for tool calls, which carries one JSON value per line.

    One of the waiting threads reads the replies for all of them.
    """

    def __init__(self, fd: int, limit: int) -> None:
        os.set_inheritable(fd, False)
        os.register_at_fork(after_in_child=self._forked)
        self._fd = fd
        self._limit = limit
        self._ids = itertools.count()
        self._writing = threading.Lock()
        self._turn = threading.Condition()
        self._reading = False
        self._buffer = bytearray()
        self._replies: dict[int, dict[str, Any]] = {}

    def _forked(self) -> None:
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            os.close(fd)

    def call(self, name: str, args: object, kwargs: object) -> object:
        if self._fd < 0:
            raise ToolError("tools cannot be called from a forked process: use threads")
        number = next(self._ids)
        data = json.dumps([number, name, args, kwargs], allow_nan=False).encode()
        if len(data) > self._limit:
            raise ToolError(f"the call to {name} is over {self._limit} bytes")
        try:
            with self._writing:
                rest = memoryview(data + b"\n")
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            reply = self._reply(number)
        except (ConnectionError, EOFError):
            raise ToolError("the broker has closed the socket for tools") from None
        if "error" in reply:
            raise _rebuilt(*reply["error"])
        return reply["value"]

    def _reply(self, number: int) -> dict[str, Any]:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: number in self._replies or not self._reading)
                if number in self._replies:
                    return self._replies.pop(number)
                self._reading = True
            try:
                self._read()
            finally:
                with self._turn:
                    self._reading = False
                    self._turn.notify_all()

    def _read(self) -> None:
        data = os.read(self._fd, 1 << 16)
        if not data:
            raise EOFError
        self._buffer += data
        if b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            for reply in map(json.loads, lines):
                self._replies[reply["id"]] = reply


def _stub(channel: _Channel, name: str) -> Callable[..., object]:
    def tool(*args: object, **kwargs: object) -> object:
        return channel.call(name, args, kwargs)

    tool.__name__ = tool.__qualname__ = name
    return tool


def _report(kind: Any, error: Any, trace: Any) -> None:
    """Print a traceback.

    Python's own hook reads source lines only from files, and would show this module's frames.
    """
    report = traceback.TracebackException(kind, error, trace)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if frame.filename != "<string>"]
        pending += filter(None, (part.__cause__, part.__context__))
    sys.stderr.write("".join(report.format()))


def _report_thread(failure: Any) -> None:
    if failure.exc_type is not SystemExit:
        sys.stderr.write(f"Exception in thread {getattr(failure.thread, 'name', '')}:\n")
        _report(failure.exc_type, failure.exc_value, failure.exc_traceback)


def main(source: str, names: list[str], fd: int, limit: int) -> None:
    tools = sys.modules["execbroker_tools"] = types.ModuleType("execbroker_tools")
    vars(tools).update(ToolError=ToolError, __all__=["ToolError", *names])
    if names:
        channel = _Channel(fd, limit)
        vars(tools).update({name: _stub(channel, name) for name in names})
    # Not splitlines, which also splits where the compiler does not, as at a form feed.
    lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    linecache.cache[FILENAME] = (len(source), None, [line + "\n" for line in lines], FILENAME)
    sys.excepthook, threading.excepthook = _report, _report_thread
    sys.argv[:] = [FILENAME]
    exec(compile(source, FILENAME, "exec", dont_inherit=True), vars(sys.modules["__main__"]))
