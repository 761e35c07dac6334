"""Reading git's own files without running git. A sandbox may have written any of them."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator

from ..base.content import LARGEST
from ..base.paths import homes

SMALL = 1 << 20
"""How many bytes are read of a file that a sandbox could make as long as it likes."""
_MAX_INCLUDE_DEPTH = 10  # git's own limit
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


def read_start(path: str, size: int = SMALL) -> bytes:
    """The start of a regular file, or nothing for anything else. A FIFO must not hang the start."""
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(min(size, status.st_size + 4096)) or b""
    except OSError:
        return b""


def read_text(path: str) -> str:
    return os.fsdecode(read_start(path).partition(b"\0")[0])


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
    if not any(each in raw for each in '"\\\t\r\0'):  # Most are plain, and this is far quicker.
        return raw.strip(" ")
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


def read_config(path: str, size: int = LARGEST) -> Config:
    """The values of each key, as git names it. `submodule` and `includeif` lose their subsections.

    A command may respell the file along with a harmless change, so every spelling must be read.
    No such change makes it longer than `SMALL`, so none can push a key beyond what is read.
    """
    config: Config = {}
    for name, raw in _raw_settings(os.fsdecode(read_start(path, size))):
        key = re.sub(r"^(submodule|includeif)\..*\.", r"\1.", name)
        # An older git reads a tab between words as a space, and a newer one keeps it.
        config.setdefault(key, []).extend(dict.fromkeys([_value(raw, " "), _value(raw, "")]))
    return config


def settings_in(text: str) -> list[tuple[str, str]]:
    """Each key and value of a config, in their order and with every subsection."""
    return [(key, _value(raw, "")) for key, raw in _raw_settings(text)]


def _raw_settings(text: str) -> Iterator[tuple[str, str]]:
    section = ""
    for token in _TOKEN.finditer(text.replace("\r\n", "\n")):
        if token["section"]:
            section = token["section"].lower()
            if token["subsection"] is not None:
                section += "." + _PIECE.sub(lambda piece: piece[0][-1], token["subsection"])
        elif token["name"]:
            key = f"{section}.{token['name'].lower()}".partition("\0")[0]
            yield key, "true" if token["value"] is None else token["value"]


def user_config_files() -> list[str]:
    """Where the config may be that holds for all of the user's repositories."""
    files = [os.environ.get(f"GIT_CONFIG_{name}", "") for name in ("SYSTEM", "GLOBAL")]
    files += ["/etc/gitconfig", os.path.join(os.environ.get("XDG_CONFIG_HOME", ""), "git/config")]
    files += [f"{home}/{name}" for home in homes() for name in (".gitconfig", ".config/git/config")]
    return list(filter(os.path.isabs, files))


def paths_in(config: Config, *keys: str) -> list[str]:
    """The values of keys that name paths. Git 2.52 and later drop the prefix `:(optional)`."""
    values = [value for key in keys for value in config.get(key, [])]
    return [os.path.expanduser(value.removeprefix(":(optional)")) for value in values]


def read_with_includes(
    files: Iterable[str], before_reading: Callable[[str], object] = str, size: int = LARGEST
) -> Config:
    """All values in these files and in those that they include, whatever the condition."""
    merged: Config = {}
    seen: set[str] = set()

    def read(path: str, depth: int) -> None:
        before_reading(path)
        config = read_config(path, size)
        for key, values in config.items():
            merged.setdefault(key, []).extend(values)
        for name in filter(None, paths_in(config, "include.path", "includeif.path")):
            real = os.path.realpath(included := os.path.join(os.path.dirname(path), name))
            if depth < _MAX_INCLUDE_DEPTH and not (real in seen or os.path.isdir(real)):
                seen.add(real)
                read(included, depth + 1)

    for file in files:
        read(file, 0)
    return merged


def hash_width(git_dir: str) -> int:
    """How many bytes an object's id has."""
    common = read_pointer(f"{git_dir}/commondir") or git_dir
    formats = read_config(f"{common}/config").get("extensions.objectformat", [])
    return 32 if formats[-1:] == ["sha256"] else 20


def is_set(config: Config, key: str) -> bool:
    return config.get(key, [""])[-1].lower() not in ("", "false", "no", "off", "0")


def configured_tree(git_dir: str) -> str | None:
    """The working tree that a submodule's git folder points back to."""
    for name in ("config.worktree", "config"):
        if trees := read_config(f"{git_dir}/{name}").get("core.worktree"):
            return os.path.realpath(os.path.join(git_dir, trees[-1]))
    return None
