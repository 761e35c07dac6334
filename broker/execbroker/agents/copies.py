"""The agent's copy of a login or a settings file."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from ..base import atomic
from ..base.text import quote
from ..errors import BrokerError
from . import documents
from .merging import values_of
from .profile import File
from .rewriting import rewritten

_MAX_BYTES = 64 << 20


def read(path: str, flags: int = 0) -> bytes | None:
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


def _replaced(data: bytes, pairs: Mapping[bytes, bytes]) -> bytes:
    for old, new in pairs.items():
        data = data.replace(old, new)
    return data


class Copy:
    """`path` is in a folder that the agent can write, so it may turn into anything."""

    def __init__(self, file: File, real: str, path: str) -> None:
        self.file, self.real, self.path = file, real, path
        try:
            self.original = read(real)
        except OSError as error:
            raise BrokerError(f"cannot read {quote(real)}: {error.strerror}") from None
        self._base = self.original
        self._concealed: dict[bytes, bytes] = {}
        self._restored: dict[bytes, bytes] = {}
        self._give(self.original)

    def _give(self, data: bytes | None) -> None:
        if data is not None:
            beside = os.path.dirname(os.path.dirname(self.path))  # The agent cannot see this one.
            atomic.write(self.path, given := self.concealed(data), drafts=beside)
            self._base = given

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
        if self._base and self.concealed(self._base) != self._base:
            self._give(self._base)

    def concealed(self, data: bytes) -> bytes:
        return _replaced(data, self._concealed)

    def restored(self, data: bytes) -> bytes:
        """The agent's text, with the real key for each placeholder that `conceal` undoes."""
        return _replaced(data, self._restored)

    def extend(self, more: documents.Document) -> None:
        """Add settings for the agent alone, unless they could reach the user's file."""
        keys = (key for key, _ in documents.leaves(more))
        if self.file.login or any(documents.is_among(key, self.file.save) for key in keys):
            return
        with suppress(ValueError):  # The agent will have its own word for a file that is broken.
            document = documents.parse(self.path, self._base or b"")
            documents.extend(document, more)
            self._give(json.dumps(document, indent=2).encode())

    def impose(self, more: documents.Document) -> None:
        """Set these keys for the agent alone, whatever the user's file says. Lists are joined."""
        with suppress(ValueError):  # The agent will have its own word for a file that is broken.
            keys = values_of(more)
            documents.extend(more, documents.parse(self.path, self._base or b""))
            values = {key: value for key, value in values_of(more).items() if key in keys}
            self._give(rewritten(self.path, self._base or b"", values))
