"""The agent's copy of a login or a settings file, and what goes back from it to the user's."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from ..base import atomic
from ..base.text import printable, quote
from ..errors import BrokerError
from . import documents
from .profile import File

_MAX_BYTES = 64 << 20
_MOST_NAMED = 5


def _read(path: str, flags: int = 0) -> bytes | None:
    """A regular file's bytes, or None if there is no such file."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise OSError(0, "it is not a regular file of at most 64 MiB", path)
        with open(fd, "rb", closefd=False) as file:
            return file.read(_MAX_BYTES)
    finally:
        os.close(fd)


def _overwrite(path: str, data: bytes) -> None:
    """Write in place. Replacing the file would take away the mounts that hide it from sandboxes.

    Room is reserved first, and spaces cover the old tail, so the file is JSON before and after
    the one write.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(size)
        file.write(b" " * (len(data) - size))
        file.seek(0)
        file.write(data.ljust(size))
        file.truncate(len(data))
        os.fsync(file.fileno())


def _replaced(data: bytes, pairs: Mapping[bytes, bytes]) -> bytes:
    for old, new in pairs.items():
        data = data.replace(old, new)
    return data


class Copy:
    """`path` is in a folder that the agent can write, so it may turn into anything."""

    def __init__(self, file: File, real: str, path: str) -> None:
        self.file, self.real, self.path = file, real, path
        try:
            self.original = _read(real)
        except OSError as error:
            raise BrokerError(f"cannot read {quote(real)}: {error.strerror}") from None
        self._base = self._outside = self.original
        self._concealed: dict[bytes, bytes] = {}
        self._restored: dict[bytes, bytes] = {}
        self._give(self.original)

    def _give(self, data: bytes | None) -> None:
        if data is not None:
            beside = os.path.dirname(os.path.dirname(self.path))  # The agent cannot see this one.
            given = _replaced(data, self._concealed)
            atomic.write(self.path, given, drafts=beside)
            self._base, self._outside = given, data

    def conceal(self, placeholders: Mapping[str, str]) -> None:
        """Put each placeholder where the copy has its key, or as much of it as the agent keeps.

        What the agent saves as a login, or as a key's ending, has the real text again.
        """
        for key in sorted(placeholders, key=len, reverse=True):
            real, placeholder = key.encode(), placeholders[key].encode()
            self._concealed[real] = placeholder
            if self.file.login:
                self._restored[placeholder] = real
            if size := self.file.key_ending:
                real, placeholder = (b'"%s"' % each[-size:] for each in (real, placeholder))
                self._concealed[real], self._restored[placeholder] = placeholder, real
        if self._base and _replaced(self._base, self._concealed) != self._base:
            outside = self._outside
            self._give(self._base)
            self._outside = outside

    def extend(self, more: documents.Document) -> None:
        """Add settings for the agent alone, unless they could reach the user's file."""
        keys = (key for key, _ in documents.leaves(more))
        if self.file.login or any(documents.is_among(key, self.file.save) for key in keys):
            return
        with suppress(ValueError):  # The agent will have its own word for a file that is broken.
            document = documents.parse(self.path, self._base or b"")
            documents.extend(document, more)
            outside = self._outside
            self._give(json.dumps(document, indent=2).encode())
            self._outside = outside

    def keep_up(self) -> None:
        """Pass a refreshed login on in either direction, as the old token may no longer work.

        A login that is new waits for `finish`, since running sandboxes would not hide its file.
        """
        if not self.file.login or self.original is None:
            return
        with suppress(OSError, ValueError):  # It is being written. `finish` reports what lasts.
            own, outside = _read(self.path, os.O_NOFOLLOW), _read(self.real)
            if own and outside and own != self._base:
                self._save(own)
            elif own and outside and outside != self._outside:
                documents.parse_json(outside)
                self._give(outside)

    def finish(self) -> str | None:
        """Save what may be saved. Returns a notice about the rest."""
        try:
            own = _read(self.path, os.O_NOFOLLOW)
            if own == self._base:
                return None
            if own is None and self.file.login and "*" in self.file.save:  # a logout
                if _read(self.real) == self._outside:
                    os.unlink(self.real)
                return None
            dropped = self._save(own) if self.file.save and own else None
        except (OSError, ValueError) as error:
            cause = printable(getattr(error, "strerror", None) or str(error))
            return f"the agent's changes to {quote(self.real)} could not be saved: {cause}"
        if self.file.quiet or dropped == []:
            return None
        which = f": {printable(', '.join(dropped[:_MOST_NAMED])[:200])}" if dropped else ""
        return f"the agent's changes to {quote(self.real)} were not saved{which}"

    def _save(self, own: bytes) -> list[str]:
        """Apply the changes that the profile allows to the user's file as it is by now."""
        texts = (_replaced(each, self._restored) for each in (self._base or b"", own))
        changed = documents.changes(*(documents.parse(self.path, text) for text in texts))
        allowed = {k: v for k, v in changed.items() if documents.is_among(k, self.file.save)}
        if allowed:
            outside = _read(self.real)
            document = documents.parse_json(outside or b"")
            documents.apply(document, allowed)
            text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
            _overwrite(self.real, data := text.encode(errors="backslashreplace"))
            if outside == self._outside:  # Otherwise the agent has yet to get the other change.
                self._outside = data
        self._base = own
        return sorted({".".join(key[:2]) for key in changed.keys() - allowed.keys()})
