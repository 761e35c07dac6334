"""Which workspace a journal belongs to."""

from __future__ import annotations

from pathlib import Path

import msgspec


class Label(msgspec.Struct):
    """What the header of a journal of any version says about whose it is."""

    folders: list[str] = []
    identity: str = ""
    undoes: str = ""


def label_of(journal: Path) -> Label:
    try:
        with journal.open("rb") as file:
            return msgspec.json.decode(file.readline(), type=Label)
    except (OSError, ValueError, msgspec.DecodeError):
        return Label()
