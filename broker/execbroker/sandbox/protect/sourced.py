"""The files that the user's start-up files read or run, as far as their text tells.

No shell runs here, so a path that only a command can work out is guessed from its last parts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice

from ...base.locations import xdg_folder
from ...base.paths import homes, within, within_any
from ..gitfiles import read_text

_IN_HOME = """
    .profile .bashrc .bash_profile .bash_login .bash_logout .zshenv .zprofile .zshrc .zlogin
    .zlogout .kshrc .mkshrc .cshrc .tcshrc .login .xprofile .xinitrc .xsession .xsessionrc
    .inputrc .tmux.conf .vimrc .vim/vimrc .gdbinit .ssh/config .ssh/rc
"""
_IN_CONFIG = "fish/config.fish fish/conf.d/*.fish tmux/tmux.conf nvim/init.vim direnv/direnvrc"
_AT_LOGIN = "autostart environment.d fish/conf.d systemd/user"  # These are in ~/.config too.
_IN_ZDOTDIR = ".zshenv .zprofile .zshrc .zlogin"
_VARIABLES = ("BASH_ENV", "ENV", "PYTHONSTARTUP")
_READS = frozenset((".", "\\.", "source", "source-file", "include", "Include", "$include"))
# Any file that these settings of ssh's name may be run, loaded or written outside the sandbox.
_SSH_OBEYS = r"""(?ix) \s* (?: match\s.*\bexec | (?:proxy|local|knownhosts)command
    | (?:pkcs11|securitykey)provider | userknownhostsfile ) [\s=]"""
_BLANKS = str.maketrans(";()&|`", " " * 6, "\"'")
_MOST_FILES = 200
_MOST_LISTED = 200
_LARGEST_LIBRARY = 16 << 10  # A larger file that is sourced is a tool's own, such as nvm.sh.
_LOOP_LINES = 6


def reaches_start_up(path: str) -> bool:
    """Whether writing at or below `path` can change what a login or a new shell runs."""
    config = xdg_folder("XDG_CONFIG_HOME")
    known = [f"{home}/{name}" for home in homes() for name in _IN_HOME.split()]
    known += (f"{config}/{name}" for name in f"{_IN_CONFIG} {_AT_LOGIN}".split())
    return any(within(each, path) or within(path, each) for each in known)


class Sourced:
    """`paths` are spelled as the files have them, and may be missing. Most are in no `folders`."""

    def __init__(self, home: str, config: str, folders: tuple[str, ...]) -> None:
        self._home, self._folders = home, folders
        self._variables = {"HOME": home}
        self._read: set[str] = set()
        self.paths: dict[str, None] = {}
        places = {home: _IN_HOME, config: _IN_CONFIG}
        first = [f"{folder}/{name}" for folder in places for name in places[folder].split()]
        for path in (*first, *(os.environ.get(name, "") for name in _VARIABLES)):
            self._source(path, is_own=True)
        zsh = self._value("ZDOTDIR")  # It is usually set in ~/.zshenv.
        for name in _IN_ZDOTDIR.split() if zsh else ():
            self._source(f"{zsh}/{name}", is_own=True)

    def _value(self, name: str) -> str | None:
        return self._variables.get(name, os.environ.get(name))

    def _expand(self, word: str) -> str:
        """What is not known becomes a NUL."""
        if "$" in word:
            variable = r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^}]*))?\}|\{[^}]*\}|)"
            word = re.sub(
                variable,
                lambda x: self._value(x[1] or x[2] or "") or self._expand(x[3] or "\0"),
                word,
            )
        return self._home + word[1:] if word.startswith("~/") else word

    def _source(self, pattern: str, *, is_own: bool = False) -> None:
        if not pattern.startswith("/") or "\0" in pattern:
            return
        if "*" in pattern and not is_own:  # A file that is added there later would be read too.
            folder, _, rest = pattern.rpartition("/")
            if "*" not in folder and rest:
                self.paths[folder] = None
        for path in _matches(pattern):
            self.paths[path] = None
            if not os.access(path, os.R_OK) or len(self._read) >= _MOST_FILES:
                continue
            with suppress(OSError):
                real = os.path.realpath(path)
                is_ours = within_any(real, self._folders)
                if real not in self._read and (
                    is_own or is_ours or os.path.getsize(real) <= _LARGEST_LIBRARY
                ):
                    self._read.add(real)
                    self._parse(path, real if is_ours else None)

    def _parse(self, path: str, ours: str | None) -> None:
        lines = read_text(path).replace("\\\n", " ").split("\n")
        for number, line in enumerate(lines):
            if "/" not in line and "=" not in line and "nclude" not in line:
                continue
            words = line.translate(_BLANKS).split()
            if not words or words[0].startswith("#") or words[0] == "alias":
                continue
            if setting := re.match(_SSH_OBEYS, line):
                for word in re.split(r"[\s=]+", line[setting.end() :].translate(_BLANKS)):
                    if os.path.isfile(file := self._expand(word.replace("%d", self._home))):
                        self._source(file)
            span = lines[number : number + _LOOP_LINES] if words[0] == "for" else ()
            reads = not _READS.isdisjoint(words + " ".join(span).translate(_BLANKS).split())
            is_given = words[0] == "for"
            for word in words:
                name, equals, value = word.partition("=")
                if equals and name.isidentifier():
                    if "/" in value or value.startswith("$"):
                        self._variables[name] = self._expand(value)[:4096]
                        self._run(self._variables[name])
                elif word in _READS or word in ("then", "do", "else"):
                    is_given = word in _READS
                elif words[0].lower() == "include" and word[0] not in "~/$":
                    self._source(f"{self._home}/.ssh/{word}")
                elif reads and is_given and "/" in word:
                    for each in _alternatives(self._expand(word)):
                        self._source(each)
                        self._guess(each, ours)
                elif reads and is_given and word.startswith("$"):
                    self._source(self._expand(word))
                elif "/" in word:
                    self._run(self._expand(word))

    def _run(self, path: str) -> None:
        is_path = path.startswith("/") and "\0" not in path
        if is_path and os.access(path, os.X_OK) and os.path.isfile(path):
            self.paths[path] = None

    def _guess(self, word: str, file: str | None) -> None:
        """A file of the workspace often finds its siblings with the likes of `$(dirname $0)`."""
        if file and (rest := word.rpartition("\0")[2]).startswith("/"):
            tops = [folder for folder in self._folders if within(file, folder)]
            for folder in (os.path.dirname(file), *tops):
                if any(map(os.path.isfile, _matches(folder + rest))):
                    self._source(folder + rest)


def _alternatives(word: str) -> list[str]:
    """Both files of `~/.{path,aliases}`."""
    start, _, rest = word.partition("{")
    choices, closed, end = rest.partition("}")
    return [start + each + end for each in choices.split(",")] if closed else [word]


def _matches(pattern: str) -> Iterator[str]:
    """Unlike `glob`, this looks at few names, and yields a plain path that is missing."""
    if "*" not in pattern:
        yield pattern
        return
    folder = pattern[: pattern.index("*")].rpartition("/")[0]
    part, slash, rest = pattern[len(folder) + 1 :].partition("/")
    names: list[str] = []
    with suppress(OSError), os.scandir(folder or "/") as entries:
        names += (entry.name for entry in islice(entries, _MOST_LISTED))
    names = [name for name in names if fnmatchcase(name, part) and "*" not in name]
    visible = (name for name in names if part[0] == "." or name[0] != ".")
    found = (path for name in visible for path in _matches(f"{folder}/{name}{slash}{rest}"))
    yield from filter(os.path.lexists, islice(found, _MOST_FILES))
