"""The hooks by which an agent says that it has a prompt, and fetches notes for its model.

A hook is a shell command that does nothing. It is never run: when the agent's own process starts
it, the broker reads its input, may reply, and ends it. Turns only group changes and notes only
explain, so nothing is allowed or refused on their word.
"""

from __future__ import annotations

import hashlib
import json
import os
import select
import stat
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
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
from .notes import Notes
from .profile import Turns, expand
from .state import State

_MOST_BYTES = 16 << 20
_PATIENCE = 5  # seconds for the agent to write the hook's input, and to take the reply
_LEFT_OUT = (
    "your arguments set the agent's hooks, so execbroker's are left out: there are no turns, and"
    " the model is not told about the sandbox"
)
_HOOKS = ("hook", "intro", "explain")


class TurnHook:
    def __init__(self, turns: Turns, arguments: Sequence[str]) -> None:
        """`arguments` are the user's for the agent."""
        clashes = any(fnmatchcase(word, each) for word in arguments for each in turns.unless)
        self._turns = Turns() if clashes else turns
        self.notice = _LEFT_OUT if clashes else ""
        # The model chooses what the agent's shell tool starts, so it must not know this text.
        self._hooks = {f": execbroker-turn-{os.urandom(8).hex()}": name for name in _HOOKS}
        self._values = {name: command for command, name in self._hooks.items()}
        identities = {f"digest.{name}": text for name, text in turns.digests.items()}
        for name, text in (identities | {"digest": turns.digest}).items():
            self._values[name] = hashlib.sha256(self._fill(text).encode()).hexdigest()
        self.args = [self._fill(word) for word in self._turns.args]

    def _fill(self, text: str) -> str:
        for name, value in self._values.items():
            text = text.replace(f"{{{name}}}", value)
        return text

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

    def _name_of(self, request: ExecRequest) -> str | None:
        is_script = request.argv[-2:-1] in (("-c",), ("-lc",))
        return self._hooks.get(request.argv[-1]) if is_script else None

    def for_turn(self, changes: Changes, notes: Notes, request: ExecRequest) -> partial[Any] | None:
        """If this exec by the agent is the hook for a prompt, what to do with its wrapper."""
        return partial(self._hear, changes, notes) if self._name_of(request) == "hook" else None

    def for_notes(self, notes: Notes, request: ExecRequest) -> partial[Any] | None:
        """The same, for the hooks that get a reply."""
        notes_by_hook = {"intro": notes.introduction, "explain": notes.explanation}
        note = notes_by_hook.get(self._name_of(request) or "")
        return partial(self._answer, note) if note else None

    async def _hear(
        self, changes: Changes, notes: Notes, wrapper: Line, _: WatchHalts | None
    ) -> None:
        """The agent waits for the hook, so the turn begins before anything that it does next."""
        event: documents.Document = {}
        with anyio.move_on_after(_PATIENCE), suppress(OSError, ValueError, KeyError):
            async with _streams_of(wrapper) as streams:
                event = documents.parse_json(await _read(streams[0]))
        if not any(_fits(event.get(name), glob) for name, glob in self._turns.skip.items()):
            ids = {name: event[name] for name in self._turns.ids if _is_text(event, name)}
            prompt = self._turns.prompt
            changes.begin_turn(event[prompt] if _is_text(event, prompt) else "", ids)
            notes.prompted()
        wrapper.send(Kind.EXITED, (0, 0))

    async def _answer(
        self, note: Callable[[documents.Document], str], wrapper: Line, _: WatchHalts | None
    ) -> None:
        with anyio.move_on_after(_PATIENCE), suppress(OSError, ValueError, KeyError):
            async with _streams_of(wrapper) as streams:
                event = documents.parse_json(await _read(streams[0]))
                if text := note(event):
                    errors = documents.texts(event, self._turns.errors)
                    await _write(streams[1], _reply(event, text, errors))
        wrapper.send(Kind.EXITED, (0, 0))


def _fits(value: object, glob: str) -> bool:
    return fnmatchcase(str(value), glob) if value else value == glob


def _is_text(event: documents.Document, name: str) -> bool:
    return isinstance(event.get(name), str)


@asynccontextmanager
async def _streams_of(wrapper: Line) -> AsyncIterator[dict[int, int]]:
    wrapper.send(Kind.ESCALATE)
    frame = await wrapper.receive(Kind.CONTEXT, Kind.TERMINAL)
    if frame.kind is Kind.TERMINAL:  # A wrapper that has a terminal waits for one to stand in.
        ends = os.openpty()
        wrapper.send(Kind.PTY, fds=ends)
        close_all(ends)
        frame = await wrapper.receive(Kind.CONTEXT)
    try:
        yield dict(zip(frame.numbers[protocol.ATTRIBUTE_COUNT :], frame.fds, strict=False))
    finally:
        close_all(frame.fds)


def _reply(event: documents.Document, text: str, errors: Sequence[str]) -> bytes:
    """Several agents have taken these forms over from Claude Code. With `errors`, the tool has
    failed already, and the reply replaces its message."""
    if errors:
        return json.dumps({"decision": "block", "reason": "\n".join([*errors, text])}).encode()
    output = {"hookEventName": event.get("hook_event_name"), "additionalContext": text}
    return json.dumps({"hookSpecificOutput": output}).encode()


async def _write(fd: int, rest: bytes) -> None:
    mode = os.fstat(fd).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return
    os.set_blocking(fd, False)
    while rest:
        await anyio.wait_writable(fd)
        with suppress(BlockingIOError):
            rest = rest[os.write(fd, rest[: select.PIPE_BUF]) :]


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
