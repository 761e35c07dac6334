"""The agent's copy of a login, which follows the user's file and is followed by it.

A refresh token works once. So a change passes on at once in either direction, and where both sides
have changed a login, the user's file wins.
"""

from __future__ import annotations

import json
import os
import threading
import time
from contextlib import suppress

from ..base import atomic, locks
from ..base.text import printable, quote
from . import documents
from .copies import Copy, read
from .documents import Document, Key
from .profile import File

_PATIENCE = 2  # seconds for another session to finish its write
_MOST_NAMED = 5


class _Outdated(Exception):
    """The user's login has changed since the agent got it."""


class Login(Copy):
    def __init__(self, file: File, real: str, path: str) -> None:
        super().__init__(file, real, path)
        self._outside = self.original
        self.arrived = float("-inf")
        """When the agent last got a login from outside, on the monotonic clock."""
        self.saves = 0
        self._lost: dict[str, None] = {}
        self._before_refresh: bytes | None = None
        self._is_behind = False
        self._busy = threading.Lock()

    @property
    def is_missing(self) -> bool:
        return self._outside is None

    def reserve(self) -> bool:
        """Make an empty file for a first login, which sandboxes can hide before it is filled."""
        with self._busy, suppress(OSError, ValueError):
            own, opaque = read(self.path, os.O_NOFOLLOW), self.file.opaque
            if own and self._outside is None and (opaque or self._changes(own)[0]):
                blank = b"" if opaque else b"{}\n"
                atomic.write(self.real, blank, replace=False)
                self._outside = blank
                return True
        return False

    def mark(self, is_refreshing: bool) -> None:
        """The result of a refresh must not replace a login that came in while it was under way."""
        self._before_refresh = self._outside if is_refreshing else None

    def keep_up(self) -> None:
        with self._busy, suppress(OSError, ValueError):  # `finish` reports a fault that lasts.
            if not self.is_missing or os.path.exists(self.real):  # The rest waits for `reserve`.
                self._pass_out()
            self._pass_in()

    def finish(self) -> str | None:
        """Returns a notice about what was not saved."""
        with self._busy:
            try:
                self._pass_out()
            except (OSError, ValueError) as error:
                cause = printable(getattr(error, "strerror", None) or str(error))
                return f"the agent's changes to {quote(self.real)} could not be saved: {cause}"
        if self.file.quiet or not self._lost:
            return None
        which = printable(", ".join([*self._lost][:_MOST_NAMED])[:200])
        return f"the agent's changes to {quote(self.real)} were not saved: {which}"

    def _pass_in(self) -> None:
        outside = read(self.real)
        is_news = outside != b"" and (outside != self._outside or self._is_behind)
        if not is_news or read(self.path, os.O_NOFOLLOW) != self._base:
            return
        if outside is None:
            if self._base is not None:
                os.unlink(self.path)
            self._base = None
        else:
            if not self.file.opaque:
                documents.parse_json(outside)  # It may be half written.
            self._give(outside)
        self._outside, self.arrived, self._is_behind = outside, time.monotonic(), False

    def _pass_out(self) -> None:
        own = read(self.path, os.O_NOFOLLOW)
        if own in (self._base, b""):  # An empty file is about to be written.
            return
        try:
            if own is not None and not self.file.opaque:
                self._merge(own)
            elif "*" in self.file.save:
                self._store(own, self._outside)
            else:
                self._lost["the profile does not save it whole"] = None
        except _Outdated:
            self._lost["the login was changed elsewhere in the meantime"] = None
            self._is_behind = True
        self._base = own

    def _changes(self, own: bytes) -> tuple[dict[Key, object], list[str]]:
        """Those that may be saved, and the names of the rest."""
        texts = (self.restored(each) for each in (self._base or b"", own))
        before, after = (documents.parse(self.path, text) for text in texts)
        changed, old = documents.changes(before, after), dict(documents.leaves(before))
        # An agent whose refresh was refused blanks the token, which may have been a spent one.
        blanked = {key[0] for key, value in changed.items() if value == "" and old.get(key)}
        fitting = {key[0] for key in changed if self._fits(key[0], before, after)} - blanked
        listed = {key for key in changed if documents.is_among(key, self.file.save)}
        removed = {key[0] for key in listed if key[0] not in after}
        allowed = {
            key: value
            for key, value in changed.items()
            if key[0] in removed or (key in listed and key[0] in fitting)
        }
        rest = {".".join(key[:2]) for key in changed.keys() - allowed.keys()}
        return allowed, sorted(rest)

    def _fits(self, name: str, *versions: Document) -> bool:
        """Whether this top-level table or value is, and was, of a kind that `save_if` lists."""
        return all(
            each[name].get(key) in values
            if isinstance(each[name], dict) and key != name
            else key != name or each[name] in values
            for key, values in self.file.save_if.items()
            for each in versions
            if name in each
        )

    def _merge(self, own: bytes) -> None:
        allowed, rest = self._changes(own)
        self._lost |= dict.fromkeys(rest)
        if not allowed:
            return
        before, outside = self._before_refresh or self._outside, read(self.real)
        known, document = (documents.parse_json(each or b"") for each in (before, outside))
        if any(known.get(key[0]) != document.get(key[0]) for key in allowed):
            raise _Outdated
        documents.apply(document, allowed)
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
        self._store(text.encode(errors="backslashreplace"), outside)

    def _store(self, data: bytes | None, expected: bytes | None) -> None:
        """Write or remove the user's file, if it still holds what is `expected`."""
        if read(self.real) != expected:
            raise _Outdated
        if data is not None:
            _overwrite(self.real, data, expected or b"")
        elif expected is not None:
            os.unlink(self.real)
        if expected == self._outside:  # Otherwise the agent has yet to get the other change.
            self._outside = data
        self.saves, self._before_refresh = self.saves + 1, None


def _overwrite(path: str, data: bytes, expected: bytes) -> None:
    """Write in place. Replacing the file would take away the mounts that hide it from sandboxes.

    Room is reserved first, and spaces cover the old tail, so the file is whole before and after
    the one write, whenever the broker is killed.
    """
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        locks.lock(file.fileno(), _PATIENCE)
        if file.read() != expected:
            raise _Outdated
        file.write(b" " * (len(data) - len(expected)))
        file.seek(0)
        file.write(data.ljust(len(expected)))
        file.truncate(len(data))
        os.fsync(file.fileno())
