"""The journal's lines that name a change's program, its command and its turn."""

from __future__ import annotations

import os

from ...base.agent_scripts import shown
from ...base.text import quote
from ...decision.routing import Ruling
from ...secrets.masking import mask_arguments
from ..records import Command, Ended, Line, Program, Turn
from .origin import LiveCommand, Origin

_LONGEST_TEXT = 400
_MOST_NAMED = 4096


def seq_of(ruling: Ruling | None) -> int:
    return (ruling and ruling.seq) or 0


def text_of(ruling: Ruling | None) -> str:
    text = shown(mask_arguments(ruling.request.argv)[0]) if ruling else "(unknown)"
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


def _edit(agent: Ruling) -> str:
    return f"an edit by {quote(os.path.basename(agent.request.path))}"


def command_lines(live: LiveCommand, ruling: Ruling | None = None) -> list[Line]:
    """`ruling` is the command's first exec, if its tree does not say."""
    lines: list[Line] = []
    if (turn := live.turn) and not turn.written:
        turn.written = True
        lines.append(Turn(turn.number, turn.time, turn.label))
    root = ruling or live.tree.root or live.tree.leader
    text = _edit(root) if root and root.relaunch else text_of(root)
    number = turn.number if turn else 0
    lines.append(Command(live.number, seq_of(root), text, live.started, number, live.unrecorded))
    if live.ended:
        lines.append(Ended(live.number, live.ended))
    live.written = True
    return lines


class Naming:
    def __init__(self) -> None:
        self._named: set[int] = set()

    def introduce(self, origin: Origin, ruling: Ruling | None) -> list[Line]:
        """The lines that name the exec and its command, if the journal does not have them yet."""
        lines = [] if origin.live.written else command_lines(origin.live)
        if (seq := seq_of(ruling)) not in self._named:
            if len(self._named) > _MOST_NAMED:
                self._named.clear()
            self._named.add(seq)
            agent = origin.tree.root if origin.is_agent else None
            lines.append(Program(seq, _edit(agent) if agent else text_of(ruling)))
        return lines
