"""What the value of a credential may be."""

from __future__ import annotations

from ..errors import BrokerError

MAX_BYTES = 16 << 10


def as_token(text: str, what: str) -> str:
    """`text` less what editors and programs put around it, if a header can hold that.

    `what` is the subject of the error's message, which never has the text itself.
    """
    value = text.removeprefix("\ufeff").strip(" \t\r\n")
    if not value:
        raise BrokerError(f"{what} is empty")
    if len(value) > MAX_BYTES:
        raise BrokerError(f"{what} is longer than {MAX_BYTES >> 10} KiB")
    if "\n" in value or "\r" in value:
        raise BrokerError(f"{what} has more than one line")
    if not value.isprintable():
        raise BrokerError(f"{what} has a character that no header can hold")
    return value
