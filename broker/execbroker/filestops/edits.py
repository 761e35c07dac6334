"""The broker's copy of a change to a protected file, and how it reads in a question."""

from __future__ import annotations

import difflib
import hashlib
import os
import stat
from collections.abc import Iterator

from msgspec import Struct

from ..base.content import MISSING, Content
from ..base.text import quote


class Edit(Struct, frozen=True):
    path: str
    before: Content
    after: Content
    git_folder: str = ""
    """The git folder that will hold it, for when the disk cannot tell that yet."""

    @property
    def change(self) -> str:
        if MISSING in (self.before, self.after):
            return "create" if self.before == MISSING else "delete"
        same = self.before._replace(mode=0) == self.after._replace(mode=0)
        return "mode" if same else "modify"

    @property
    def sha256(self) -> str | None:
        return None if self.after == MISSING else hashlib.sha256(self.after.data).hexdigest()

    @property
    def is_harmless_mode(self) -> bool:
        """Whether it is a change of mode that makes nothing run, and lets nobody else write."""
        before, after = self.before.mode, self.after.mode
        is_risky = after & ~before & stat.S_IWOTH or (before ^ after) & stat.S_IXUSR
        return self.change == "mode" and self.after.kind == stat.S_IFREG and not is_risky

    def lines(self, name: str) -> Iterator[str]:
        """The difference. Each line of a file's own text begins with a space, `+` or `-`."""
        before, after = self.before, self.after
        yield f"{self.change} {quote(name)}{_remark(before, after)}"
        if after.kind != stat.S_IFREG or self.change == "mode":
            return
        if b"\0" in before.data + after.data:
            yield f"binary, {len(after.data)} bytes, SHA-256 {self.sha256}"
            return
        old = before.data if before.kind == stat.S_IFREG else b""
        yield from list(difflib.unified_diff(_split(old), _split(after.data), lineterm=""))[2:]


def _split(data: bytes) -> list[str]:
    lines = data.decode(errors="surrogateescape").split("\n")
    return lines if lines[-1] else lines[:-1]


def _remark(before: Content, after: Content) -> str:
    if after.kind == stat.S_IFLNK:
        return f", as a link to {quote(os.fsdecode(after.data))}"
    if after.kind != stat.S_IFREG or before.mode == after.mode:
        return ""
    if before.kind == stat.S_IFREG:
        return f", from mode {before.mode:o} to {after.mode:o}"
    return f", with mode {after.mode:o}"
