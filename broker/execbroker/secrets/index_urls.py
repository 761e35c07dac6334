"""Tokens in the path of a package index's address, as in https://HOST/TOKEN/simple/."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import pairwise

_URL = r"""(https?://[^\s/'"]+)(/[^\s'"?#,]*)"""
_ANNOUNCED = ("t", "auth", "token", "key")
_GUID = r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def _is_token(segment: str, before: str) -> bool:
    if len(segment) < 12 or not re.fullmatch(r"[\w.~=%+-]+", segment):
        return False
    if before in _ANNOUNCED:
        return True
    if re.fullmatch(_GUID, segment):  # Some services name a project or a feed so.
        return False
    # A name is made of words, each with perhaps a number or a short tag, such as `py311` or `x86`.
    name = r"(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,5}(?![a-z]))*+\d*[a-z]{0,3}|.{0,7}"
    return not all(re.fullmatch(name, part) for part in re.split(r"[-_.~+]|%20", segment))


def replace_path_tokens(text: str, by: Callable[[str], str]) -> str:
    """`text`, with what `by` gives for each such token in the addresses that it holds."""

    def address(url: re.Match[str]) -> str:
        pairs = pairwise(url[2].split("/"))
        return "/".join([url[1], *(by(s) if _is_token(s, before) else s for before, s in pairs)])

    return re.sub(_URL, address, text) if "://" in text else text


def without_path_tokens(text: str) -> str:
    """The address stays, since a tool that lost it would turn to the public index."""
    return replace_path_tokens(text, lambda token: "hidden")


def names_an_index(variable: str) -> bool:
    return variable.startswith(("PIP_", "UV_")) and ("INDEX" in variable or "LINKS" in variable)
