"""The broker's copy of a change to a protected file: whether it needs a yes, and how it reads."""

from __future__ import annotations

import difflib
import hashlib
import os
import stat
from collections.abc import Callable, Iterator

from msgspec import Struct

from ..base.content import MISSING, Content
from ..base.text import quote
from ..sandbox.gitnames import GIT_CONFIGS, git_folder_of
from . import gitkeys


class Edit(Struct, frozen=True):
    path: str
    before: Content
    after: Content

    @property
    def change(self) -> str:
        if MISSING in (self.before, self.after):
            return "create" if self.before == MISSING else "delete"
        same = self.before._replace(mode=0) == self.after._replace(mode=0)
        return "mode" if same else "modify"

    @property
    def sha256(self) -> str | None:
        return None if self.after == MISSING else hashlib.sha256(self.after.data).hexdigest()

    def is_harmless(self, find_git: Callable[[], str | None]) -> bool:
        """Whether it can make nothing run that did not before. This may run git."""
        before, after = self.before, self.after
        if not {before.kind, after.kind} <= {0, stat.S_IFREG}:
            return False
        if after.mode & ~before.mode & stat.S_IWOTH:
            return False
        if self.change == "mode":
            return not (before.mode ^ after.mode) & stat.S_IXUSR
        folder, name = os.path.split(self.path)
        git_folder = git_folder_of(self.path)
        if folder == f"{git_folder}/hooks":
            return name.endswith(".sample")
        if folder != git_folder or name not in GIT_CONFIGS or after == MISSING:
            return False
        if (git := find_git()) is None:
            return False
        old, new = gitkeys.parse(git, before.data), gitkeys.parse(git, after.data)
        fresh = before == MISSING and name == "config"
        if old is None or new is None or (old == new and not fresh):
            return False  # The list vouches for keys, and not for any other text.
        return gitkeys.is_harmless(old, new, fresh)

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
