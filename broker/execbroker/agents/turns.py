"""Learning from an agent's own hook that it has been given a prompt.

The hook is a shell command that does nothing. It is never run: when the agent's own process starts
it, the broker reads its input and ends it. Turns only group changes, so nothing is allowed or
refused on their word.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import anyio

from ..escalation.context import WatchHalts
from ..model import ExecRequest
from ..undo.recording.session import Changes
from ..wire import protocol
from ..wire.line import Line, close_all
from ..wire.protocol import Kind
from . import documents
from .profile import Turns, expand
from .state import State

_MOST_BYTES = 16 << 20
_PATIENCE = 5  # seconds for the agent to write the hook's input


class TurnHook:
    def __init__(self, turns: Turns, arguments: Sequence[str]) -> None:
        """`arguments` are the user's for the agent."""
        clashes = any(fnmatchcase(word, each) for word in arguments for each in turns.unless)
        self._turns = Turns() if clashes else turns
        # The model chooses what the agent's shell tool starts, so it must not know this text.
        self._command = f": execbroker-turn-{os.urandom(8).hex()}"
        identity = turns.digest.replace("{hook}", self._command)
        self._digest = hashlib.sha256(identity.encode()).hexdigest()
        self.args = [self._fill(word) for word in self._turns.args]

    def _fill(self, text: str) -> str:
        return text.replace("{hook}", self._command).replace("{digest}", self._digest)

    def _filled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._filled, value))
        return self._fill(expand(value)) if isinstance(value, str) else value

    def install(self, state: State) -> None:
        """Put the hook into the files that only the agent sees."""
        for path, content in self._turns.files.items():
            if isinstance(content, str):
                state.add_file(expand(path), self._fill(content))
            else:
                state.add_settings(expand(path), self._filled(content))
        if not any(os.path.lexists(expand(path)) for path in self._turns.no_fillers):
            for path, text in self._turns.fillers.items():
                state.add_file(expand(path), text)

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """What to add to `env`. A variable of the user's that is not JSON is left as it is."""
        added = {}
        for name, value in self._turns.env.items():
            if isinstance(value, str):
                added[name] = env.get(name, self._filled(value))
                continue
            with suppress(ValueError):
                document = documents.parse(".json", os.fsencode(env.get(name, "")))
                documents.extend(document, self._filled(value))
                added[name] = json.dumps(document)
        return added

    def intercept(self, changes: Changes, request: ExecRequest) -> partial[Any] | None:
        """If this exec by the agent is the hook, what to do with its wrapper."""
        is_hook = request.argv[-2:] in (("-c", self._command), ("-lc", self._command))
        return partial(self._hear, changes) if is_hook else None

    async def _hear(self, changes: Changes, wrapper: Line, _: WatchHalts | None) -> None:
        """The agent waits for the hook, so the turn begins before anything that it does next."""
        event: documents.Document = {}
        with anyio.move_on_after(_PATIENCE), suppress(OSError, ValueError, KeyError):
            event = documents.parse_json(await _input_of(wrapper))
        skip = self._turns.skip.items()
        if not any(event.get(name) and fnmatchcase(str(event[name]), glob) for name, glob in skip):
            ids = {name: event[name] for name in self._turns.ids if _is_text(event, name)}
            prompt = self._turns.prompt
            changes.begin_turn(event[prompt] if _is_text(event, prompt) else "", ids)
        wrapper.send(Kind.EXITED, (0, 0))


def _is_text(event: documents.Document, name: str) -> bool:
    return isinstance(event.get(name), str)


async def _input_of(wrapper: Line) -> bytes:
    wrapper.send(Kind.ESCALATE)
    frame = await wrapper.receive(Kind.CONTEXT, Kind.TERMINAL)
    if frame.kind is Kind.TERMINAL:  # A wrapper that has a terminal waits for one to stand in.
        ends = os.openpty()
        wrapper.send(Kind.PTY, fds=ends)
        close_all(ends)
        frame = await wrapper.receive(Kind.CONTEXT)
    try:
        given = dict(zip(frame.numbers[protocol.ATTRIBUTE_COUNT :], frame.fds, strict=False))
        return await _read(given[0])
    finally:
        close_all(frame.fds)


async def _read(fd: int) -> bytes:
    """All that comes, of which only the first part is kept."""
    mode = os.fstat(fd).st_mode
    if stat.S_ISREG(mode):
        return os.pread(fd, _MOST_BYTES, 0)
    data = bytearray()
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        os.set_blocking(fd, False)
        while True:
            await anyio.wait_readable(fd)
            with suppress(BlockingIOError):
                if not (block := os.read(fd, 1 << 16)):
                    break
                data += block[: _MOST_BYTES - len(data)]
    return bytes(data)
