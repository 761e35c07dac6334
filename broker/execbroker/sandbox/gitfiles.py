"""Reading git's own files without running git. A sandbox may have written any of them."""

from __future__ import annotations

import os
import re
import stat

_MAX_BYTES = 1 << 20
_SECTION = re.compile(r'\s*\[\s*([\w-]+)(?:"(?:\\.|[^"\\])*"|[^\]"])*\]')
_SETTING = re.compile(r"\s*([A-Za-z][\w-]*)\s*(?:=(.*))?")
# A backslash at the end, which is neither escaped nor in a comment.
_CONTINUED = re.compile(r'(?:\\.|"(?:\\.|[^"\\])*+"?|[^"\\#;])*+\\')
_PIECE = re.compile(r'\\(.)|"|[^\\"]')
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b"}

Config = dict[str, list[str]]


def read_text(path: str) -> str:
    """A regular file's text, or "" for anything else. A FIFO must not hang the start."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(_MAX_BYTES) or b""
    except OSError:
        return ""
    return os.fsdecode(data.removeprefix(b"\xef\xbb\xbf").partition(b"\0")[0])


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


def _value(raw: str) -> str:
    value, quoted, kept = "", False, 0
    for piece in _PIECE.finditer(raw.lstrip()):
        if piece[0] == '"':
            quoted = not quoted
        elif piece[0] in "#;" and not quoted:
            break
        else:
            value += _ESCAPES.get(piece[1], piece[1]) if piece[1] else piece[0]
            if quoted or not piece[0].isspace():
                kept = len(value)
    return value[:kept]


def read_config(path: str) -> Config:
    """The values of each `section.key`, in lower case and with subsections run together."""
    config: Config = {}
    section = ""
    lines = iter(read_text(path).replace("\r\n", "\n").split("\n"))
    for line in lines:
        if header := _SECTION.match(line):
            section, line = header[1], line[header.end() :]
        while _CONTINUED.fullmatch(line):
            line = line[:-1] + next(lines, "")
        if setting := _SETTING.match(line):
            value = "true" if setting[2] is None else _value(setting[2])
            config.setdefault(f"{section}.{setting[1]}".lower(), []).append(value)
    return config


def is_set(config: Config, key: str) -> bool:
    return config.get(key, [""])[-1].lower() not in ("", "false", "no", "off", "0")


def configured_tree(git_dir: str) -> str | None:
    """The working tree that a submodule's git folder points back to."""
    for name in ("config.worktree", "config"):
        if trees := read_config(f"{git_dir}/{name}").get("core.worktree"):
            return os.path.realpath(os.path.join(git_dir, trees[-1]))
    return None
