"""How a record is signed. No I/O.

A line names its session, its number and the MAC before it, and ends with its own MAC. It can thus
be checked alone, which lets a verifier tell an edited line from a moved one and go on past both.
"""

from __future__ import annotations

from hashlib import blake2b

VERSION = 1
FIRST_PREV = "0" * 32
ENVELOPE = frozenset({"v", "seq", "time", "event", "session", "prev", "mac"})
MAX_LINE = 64 << 20  # above the 6 MiB that Linux allows an exec, with every byte escaped
TORN = b" torn\n"  # ends what a failed write left behind

_TAIL = b',"mac":"%b"}\n'
_TAIL_SIZE = len(_TAIL % FIRST_PREV.encode())


class Signer:
    """Signs and checks lines with one key."""

    def __init__(self, key: bytes) -> None:
        self._keyed = blake2b(key=key, digest_size=16)
        # Every signed text starts with a brace, so this is no record's MAC.
        self.key_id = self._mac(b"key id")[:16]

    def _mac(self, text: bytes) -> str:
        state = self._keyed.copy()
        state.update(text)
        return state.hexdigest()

    def sign(self, record: bytes) -> tuple[bytes, str]:
        """The line for a JSON object, and its MAC."""
        text = record[:-1]
        mac = self._mac(text)
        return text + _TAIL % mac.encode(), mac

    def signed(self, line: bytes) -> bool:
        """Whether this key signed exactly this line."""
        from hmac import compare_digest  # imported late, since the writer never verifies

        mac = self._mac(line[:-_TAIL_SIZE])
        return compare_digest(line[-_TAIL_SIZE:], _TAIL % mac.encode())
