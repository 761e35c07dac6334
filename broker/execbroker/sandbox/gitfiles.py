"""Reading git's own files without running git. A sandbox may have written any of them."""

from __future__ import annotations

import os
import re
import stat

from ..base.text import quote
from ..errors import SandboxError

_MAX_BYTES = 1 << 20
_TOKEN = re.compile(
    r"""[#;][^\n]*
    | \[(?P<section>[\w.-]+) (?:[ \t\r]+"(?P<subsection>(?:\\.|[^"\\\n])*+)")? \]
    | (?P<name>[a-zA-Z][\w-]*) [ \t]*
      (?:=(?P<value>(?:\\.|"(?:\\.|[^"\\\n])*+"?|[^"\\#;\n])*+))?""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_PIECE = re.compile(r"\\(.)|[^\\]", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}

Config = dict[str, list[str]]


def _read(path: str) -> bytes:
    """The start of a regular file, or nothing for anything else. A FIFO must not hang the start."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(_MAX_BYTES + 1) or b""
    except OSError:
        return b""


def read_text(path: str) -> str:
    return os.fsdecode(_read(path).partition(b"\0")[0])


def read_pointer(path: str, prefix: str = "") -> str | None:
    """The real path that a `.git`, `commondir` or `gitdir` file names."""
    text = read_text(path).rstrip("\r\n")
    if not text.startswith(prefix) or text == prefix:
        return None
    return os.path.realpath(os.path.join(os.path.dirname(path), text.removeprefix(prefix)))


def git_dir_of(tree: str) -> str | None:
    """The git folder that a working tree claims as its own."""
    entry = f"{tree}/.git"
    return os.path.realpath(entry) if os.path.isdir(entry) else read_pointer(entry, "gitdir: ")


def is_repository(folder: str) -> bool:
    return os.path.lexists(f"{folder}/HEAD") and os.path.isdir(f"{folder}/objects")


def _value(raw: str, blank: str) -> str:
    """Outside quotes, `blank` replaces each space or tab between words, unless it is empty."""
    value, blanks, quoted = "", "", False
    for piece in _PIECE.finditer(raw):
        if piece[0] in " \t\r" and not quoted:
            blanks += (blank or piece[0]) if value else ""
            continue
        value, blanks = value + blanks, ""
        if piece[0] == '"':
            quoted = not quoted
        else:
            value += _ESCAPES.get(piece[1], piece[1]) if piece[1] else piece[0]
    return value.partition("\0")[0]


def read_config(path: str) -> Config:
    """The values of each key, as git names it. `submodule` and `includeif` lose their subsections.

    A command may respell the file along with a harmless change, so every spelling must be read.
    """
    if len(data := _read(path)) > _MAX_BYTES:
        raise SandboxError(f"cannot tell what {quote(path)} sets: it is longer than 1 MiB")
    config: Config = {}
    section = ""
    for token in _TOKEN.finditer(os.fsdecode(data).replace("\r\n", "\n")):
        if token["section"]:
            section = token["section"].lower()
            if token["subsection"] is not None:
                section += "." + _PIECE.sub(lambda piece: piece[0][-1], token["subsection"])
        elif token["name"]:
            key = f"{section}.{token['name'].lower()}".partition("\0")[0]
            key = re.sub(r"^(submodule|includeif)\..*\.", r"\1.", key)
            raw = "true" if token["value"] is None else token["value"]
            # An older git reads a tab between words as a space, and a newer one keeps it.
            config.setdefault(key, []).extend(dict.fromkeys([_value(raw, " "), _value(raw, "")]))
    return config


def is_set(config: Config, key: str) -> bool:
    return config.get(key, [""])[-1].lower() not in ("", "false", "no", "off", "0")


def configured_tree(git_dir: str) -> str | None:
    """The working tree that a submodule's git folder points back to."""
    for name in ("config.worktree", "config"):
        if trees := read_config(f"{git_dir}/{name}").get("core.worktree"):
            return os.path.realpath(os.path.join(git_dir, trees[-1]))
    return None
