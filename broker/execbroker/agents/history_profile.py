"""The part of a profile that says where an agent keeps which project's history."""

from __future__ import annotations

import re
from typing import Annotated

import msgspec

_Name = Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00]*\Z")]


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How to tell which part of a folder, or which lines of a file, are a project's."""

    dashes: str = ""
    form: Annotated[str, msgspec.Meta(pattern=r"\{\}")] = "{}"
    marker: _Name = ""
    cwd: str = ""
    id: str = ""
    ids: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            re.compile(self.dashes)
            if any(re.compile(pattern.encode()).groups != 1 for pattern in self.ids):
                raise ValueError("each of ids needs one group")
        except re.error as error:
            raise ValueError(f"bad regular expression: {error}") from None

    def ids_in(self, text: bytes) -> set[str]:
        found = (each for pattern in self.ids for each in re.findall(pattern.encode(), text))
        return {each.decode(errors="replace") for each in found if each}


class Database(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """SQL that keeps the user's database and the workspace's in step."""

    files: _Name
    shared_tables: tuple[Annotated[str, msgspec.Meta(pattern=r"\A\w+\Z")], ...] = ()
    copy: str = ""
    reindex: str = ""
