"""Replacing the secrets in text, whether they are found in it or already known."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from . import known
from .search import ENDS_WORD, Span, find

MASK = "***"


def covered(text: str, spans: Iterable[Span], mask: str = MASK) -> str:
    """The text with a mask over each span. White space, quotes and operators stay in sight."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    pieces, copied = list[str](), 0
    for start, end in merged:
        pieces += text[copied:start], re.sub(f"[^{ENDS_WORD}]+", mask, text[start:end])
        copied = end
    return "".join(pieces) + text[copied:]


def secrets_in(text: str) -> list[Span]:
    return [*find(text), *known.places(text)]


def mask_text(text: str) -> str:
    """A script, a reason or a file's text, with its secrets masked."""
    return covered(text, secrets_in(text))


def mask_arguments(argv: Sequence[str]) -> tuple[list[str], list[int]]:
    """The arguments with their secrets masked, and the indexes of those that changed."""
    if len(argv) < 2:
        return list(argv), []
    text = "\0".join(argv)
    if not (spans := secrets_in(text)):
        return list(argv), []
    # No mask covers a NUL, so the pieces fall back into the same arguments.
    pieces = iter(covered(text, spans).split("\0"))
    result = ["\0".join([next(pieces) for _ in range(word.count("\0") + 1)]) for word in argv]
    result[0] = argv[0]
    return result, [index for index, word in enumerate(result) if word != argv[index]]


def mask_prose(text: str, argv: Sequence[str]) -> str:
    """Mask the secrets in a reason or a note about the command `argv`.

    Such text may quote a secret argument without the option, such as `--token`, that gives it
    away. So the arguments that were masked in the command are replaced here too.
    """
    shown, masked = mask_arguments(argv)
    for index in masked[:16]:
        if len(argv[index]) >= 6:
            text = text.replace(argv[index], shown[index])
    return mask_text(text)
