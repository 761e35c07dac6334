"""The secrets in a file's text, where a line such as `password: x` is an entry. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .masking import covered, secrets_in
from .names import is_secret_name, names_a_secret, names_an_identifier
from .search import Span, find, has_stem, holds_a_secret, is_secret
from .shapes import is_like_a_password

# An entry that is commented out counts too. Only a quoted value may take several lines.
_ENTRY = (
    r"""(?m)^[ \t#;-]*+(?:export[ \t]++)?["']?([\w.-]++)["']?[ \t]*+[=:][ \t]*+"""
    r"""(?:"((?:[^"\\]|\\.){0,8192}+)"|'([^']{0,8192}+)'|(\S++(?:[ \t]++[^\s#]\S*+)*+))"""
)
_SETTINGS = (".ini", ".cfg", ".conf", ".cnf", ".properties", ".yml", ".yaml", ".toml", ".tfvars")
_SETTINGS_NAMES = (".npmrc", ".pypirc", "credentials")
_EXAMPLES = (".example", ".sample", ".template", ".dist")


def is_env_file(name: str) -> bool:
    named = name.startswith((".env.", ".env-")) or name.endswith((".env", ".dev.vars"))
    return named and not name.endswith(_EXAMPLES)


def entries(text: str) -> Iterator[tuple[str, str, Span]]:
    """The name and the value of each entry, and the place of the value."""
    for entry in re.finditer(_ENTRY, text):
        value = entry.lastindex or 0
        yield entry[1], entry[value], entry.span(value)


def is_doubtful(name: str, value: str) -> bool:
    """Whether the entry of an `.env` file, which is made for secrets, may well hold one."""
    unnamed = len(value) >= 20 and re.search(r"(?=[a-zA-Z]*+\d)[A-Za-z0-9]{16}", value[:256])
    if unnamed and is_like_a_password(value) and not names_an_identifier(name):
        return True
    return is_secret(name, value)


def is_plain_comment(comment: str) -> bool:
    """Whether it speaks of no secret, and none of its words could be one."""
    if holds_a_secret(comment):
        return False
    if has_stem(comment.lower()) and any(map(is_secret_name, re.findall("[A-Za-z]+", comment))):
        return False
    unusual = r"(?<![\w/.$-])(?![0-9a-fA-F]{6}\b)(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{6}"
    return re.search(unusual, comment) is None


def mask_file(name: str, text: str) -> str:
    """The text of the file with this base name, with its secrets masked and its lines in place."""
    spans = secrets_in(text)
    if (env := is_env_file(name)) or name.endswith((*_SETTINGS, *_SETTINGS_NAMES)):
        for key, value, (start, end) in entries(text):
            if re.search(r"`|\$[({]", value) or re.fullmatch(r"\$[A-Z_]+|[|>][+-]?", value):
                continue  # Whoever reviews the file must see its code.
            if inner := find(value, trusted=True):
                spans += ((start + left, start + right) for left, right in inner)
            if names_a_secret(key, value) or (env and not inner and is_doubtful(key, value)):
                spans.append((start, end))
    return covered(text, spans)
