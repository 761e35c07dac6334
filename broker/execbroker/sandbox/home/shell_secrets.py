"""Taking the secrets out of a shell's start-up file, so that it stays valid with the same lines.

It is split into words as sh would split it, which is near enough for zsh, fish and csh. A secret
assignment gets another name and no value. Deleting it could leave an `if` with no body, and an
empty value would replace one that a grant gives. Any other secret becomes the word `withheld`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...secrets.files import is_plain_comment
from ...secrets.masking import covered
from ...secrets.names import is_secret_name, names_a_secret
from ...secrets.search import Span, find, has_stem, is_secret
from ...secrets.shapes import is_random

_TOKEN = (
    r"""(?P<comment>(?<![^\s;&|])#.*)|(?P<end>[\n;&|()])|<<<|[ \t\r]+|\\\n"""
    r"""|<<-?[ \t]*\\?["']?(?P<until>[A-Za-z_][\w-]*)["']?|[<>]"""
    r"""|(?P<word>(?:[^\s;&|()<>'"`\\$]++|\$\w)++(?![('"`\\$]))"""
)
# What matters inside each kind of quote or bracket, by the character that closes it.
_QUOTED = r"""\\.|\$'(?:[^'\\]|\\.)*+'|'[^']*+'|["`]|\$[({]"""
_INSIDE = {
    "": rf"{_QUOTED}|[\s;&|()<>]",
    ")": rf"{_QUOTED}|(?<=\s)#[^\n]*|[()]",
    "}": rf"{_QUOTED}|\}}",
    '"': r"""\\.|["`]|\$[({]""",
    "`": r"\\.|`",
}
_CLOSER = {"$(": ")", "(": ")", "${": "}", '"': '"', "`": "`"}
_FISH = r"(?m)^[ \t]*(?:end[ \t]*$|set -[gxlU]+ \w+ )"
_KEYWORDS = ("then", "do", "else", "{", "and", "or", "begin", "builtin", "command")
_REFERENCE = r"\$(?:\{[#!]?\w+(?:[#%/\[][^}]*+|:?[-=+?])?\}?|\w+|[@*#?])"

Edit = tuple[int, int, str]


def _word_end(text: str, at: int, fish: bool) -> int:
    closers = [""]
    while found := re.compile(_INSIDE[closers[-1]], re.DOTALL).search(text, at):
        at = found.end()
        opens = found[0] != "(" or closers[-1] or fish or text.endswith("=(", 0, at)
        if found[0] == closers[-1]:
            closers.pop()
        elif found[0] in _CLOSER and opens:
            closers.append(_CLOSER[found[0]])
        elif len(closers) == len(found[0]) == 1:
            return found.start()
    return len(text)


def _commands(text: str) -> Iterator[list[Span]]:
    """The words of each simple command. A comment is a command of one word."""
    token, words, awaited, at = re.compile(_TOKEN), list[Span](), list[str](), 0
    # In fish, a backslash escapes inside single quotes, and brackets take the place of backticks.
    if fish := re.search(_FISH, text) is not None:
        text = re.sub(r"\\[\\']|`", lambda found: "_" * len(found[0]), text)
    while at < len(text):
        found = None if fish and text[at] == "(" else token.match(text, at)
        start, at = at, found.end() if found else max(at + 1, _word_end(text, at, fish))
        if found is None or found["word"]:
            if words or text[start:at] not in _KEYWORDS:
                words.append((start, at))
        elif found["until"]:
            awaited.append(found["until"])
        elif found["comment"]:
            yield [found.span()]
        elif found["end"]:
            yield words
            words = []
            while awaited and found[0] == "\n":  # A here-document is text, and has no words.
                last = re.compile(rf"(?m)^\t*{awaited.pop(0)}$").search(text, at)
                at = last.end() if last else at
    yield words


def _is_secret(name: str, value: str, exported: bool) -> bool:
    if "$(" in value or "`" in value:
        # It would only fail in the sandbox, and it may spell the secret out.
        return exported and names_a_secret(name, "x")
    bare = re.sub(r"""\$?["']""", "", value)
    if "$" in value and value[0] != "'" and not re.search(r"\w", re.sub(_REFERENCE, "", bare)):
        return False
    if exported or name.isupper():
        return is_secret(name, bare)
    return bool(find(f"{name}={value}", trusted=True))  # A script's own `key` is rarely a secret.


def _emptied(text: str, start: int, end: int, lead: str = "") -> Edit:
    breaks = "\n" * text.count("\n", start, end)
    return start, end, f"{lead}'{breaks}'"


def _edits(text: str, places: list[Span]) -> Iterator[Edit]:
    first, *rest = words = [text[start:end] for start, end in places]
    exported = first in ("export", "setenv") or any(re.match(r"-\w*x|--export", w) for w in rest)
    if first.startswith("#"):
        if not is_plain_comment(first):
            yield *places[0], "#"
    elif first in ("set", "setenv"):  # as fish and csh have it
        index = next((n for n, word in enumerate(words) if n and word[0] != "-"), len(rest))
        equals = "= " * (words[index + 1 : index + 2] == ["="])
        name, value = words[index], " ".join(words[index + 1 + bool(equals) :]).replace("(", "$(")
        if name.isidentifier() and value and _is_secret(name, value, exported):
            start = places[index][0]
            yield _emptied(text, start, places[-1][1], f"withheld{start} {equals}")
    elif first != "alias":
        for (start, end), word in zip(places, words, strict=True):
            found = re.fullmatch(r"""(?s)["']?([A-Za-z_]\w*)\+?=(.+)""", word)
            if found and _is_secret(found[1], found[2], exported):
                yield _emptied(text, start, end, f"withheld{start}=")


def _edited(text: str, edits: list[Edit]) -> str:
    pieces, copied = list[str](), 0
    for start, end, replacement in sorted(edits):
        pieces += text[copied:start], replacement
        copied = end
    return "".join(pieces) + text[copied:]


def _is_plain(text: str) -> bool:
    """A quick test, which saves splitting most files into words."""
    lower = text.lower()
    if has_stem(lower) or re.search(r"pat(?![a-z])", lower):
        return False
    if any(map(is_random, re.findall(r"[\w+/.~-]{28,}", text))) or find(text, trusted=True):
        return False
    return is_plain_comment("\n".join(re.findall(r"(?<![^\s;&|])#.*", text)))


def shell(text: str) -> str:
    """For the start-up files of bash, zsh, fish and the like."""
    if _is_plain(text):
        return text
    edits, aliases = list[Edit](), list[Edit]()
    for words in filter(None, _commands(text)):
        edits += _edits(text, words)
        # The name of an alias, such as `pass`, says nothing of its value.
        for start, end in words if text.startswith("alias ", words[0][0]) else ():
            size = max(0, text.find("=", start, end) - start)
            aliases.append((start, start + size, "a" * size))
    spans = find(_edited(text, edits + aliases), trusted=True)
    text = _edited(text, edits)
    for default in re.finditer(r"""\$\{(\w+):?[-=]["']?([^${}'"`\n]+)""", text):
        if default[1].isupper() and is_secret_name(default[1]) and is_secret(*default.groups()):
            spans.append(default.span(2))
    return covered(text, spans, "withheld")
