"""Guessing which paths a failed program needed. The keeper does not stop at reads.

All of this comes from the sandbox, so it only ever leads to a hint, and never opens a path.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise

from ..base.locations import xdg_folder
from ..base.paths import ancestors, within
from .gitfiles import paths_in, read_config, read_text
from .home.named import SCRIPTS
from .protect.gitoutside import alternates

_MOST = 64  # arguments, or paths in one text
_MOST_ENTRIES = 3000  # in one folder
_START = r"(?:~|\$HOME|\$\{HOME\}|\.\.)?/"
_BARE = rf"(?<![\w./:~$}}-])(?:{_START})[^\s\"'`;:,|&<>(){{}}*?]*"
_QUOTED = rf"""(?<=["'])(?:{_START})[^"'\n*?]*(?=["'])"""
# Other words of a shell's script go to programs, which fail or succeed by themselves.
_SHELLS_OWN = r"""(?:^|[<;&|(\n]|\b(?:cd|pushd|source|exec|in)|(?:^|\s)(?:\.|-[defrsx]))\s*["']?"""
_SHELL_WORD = rf"""{_SHELLS_OWN}((?:{_START}|[\w.-]+/)[^\s"';|&<>()*?]*)"""
_SHELLS = ("bash", "sh", "dash", "zsh")
_PYTHON = "pyproject.toml setup.cfg requirements.txt requirements-dev.txt"
_NODE = "package.json tsconfig.json pnpm-workspace.yaml"
_MANIFESTS = {
    **dict.fromkeys(("pip", "pip3", "uv", "poetry", "pdm", "tox"), _PYTHON),
    **dict.fromkeys(("node", "npm", "npx", "pnpm", "yarn", "bun", "tsc"), _NODE),
    **dict.fromkeys(("gradle", "gradlew"), "settings.gradle settings.gradle.kts"),
    "cargo": "Cargo.toml",
    "go": "go.mod go.work",
    "bundle": "Gemfile",
    "mvn": "pom.xml",
    "cmake": "CMakeLists.txt",
    "make": "Makefile",
}
_GIT_REMOTE = {"fetch", "pull", "push", "ls-remote", "remote", "submodule"}


def _expanded(word: str, cwd: str) -> str:
    word = re.sub(r"^\$\{?HOME\}?(?=/|$)", "~", word.removeprefix("file://"))
    return os.path.join("/", cwd, os.path.expanduser(word) if word[:2] in ("~", "~/") else word)


def _in_text(text: str, cwd: str, pattern: str = f"{_QUOTED}|{_BARE}") -> list[str]:
    words = (found[found.lastindex or 0] for found in re.finditer(pattern, text))
    return [_expanded(word, cwd) for word in islice(words, _MOST) if word != "/"]


def in_arguments(argv: Sequence[str], cwd: str) -> Iterator[str]:
    """The paths that a program was given, in its own words or in a script among them."""
    is_shell = os.path.basename(argv[0] if argv else "") in _SHELLS
    for before, word in pairwise(argv[:_MOST]):
        if is_shell and re.fullmatch(r"-\w*c", before):
            yield from _in_text(word[:4096], cwd, _SHELL_WORD)
        elif before in ("-c", "-e", "-p") and re.search(r"[\s(]", word):
            yield from _in_text(word[:4096], cwd, _QUOTED)
        elif (word := word.rpartition("=")[2]) and len(word) < 4096:
            # A shell passes a glob on as it is if it cannot list the folder.
            yield _expanded(os.path.dirname(word.partition("*")[0]) if "*" in word else word, cwd)


def in_output(text: str, cwd: str) -> Iterator[str]:
    for line in text.splitlines()[-200:]:
        if re.search(r"(?i)permission denied|\bEACCES\b", line):
            yield from _in_text(line[:4096], cwd)


def own_folders(program: str) -> list[str]:
    """Where a tool that nobody has described probably keeps its settings."""
    name = program.partition(".")[0]
    xdg = (f"{xdg_folder(f'XDG_{kind}_HOME')}/{name}" for kind in ("CONFIG", "DATA"))
    return [os.path.expanduser(f"~/.{name}"), os.path.expanduser(f"~/.{name}rc"), *xdg] * bool(name)


class Project:
    """What the files in a workspace refer to."""

    def __init__(self, root: str, git_folder: str | None) -> None:
        self._root = root
        self._git = git_folder

    def needs(self, path: str, cwd: str, argv: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Each path that this program may have needed, with the file that refers to it."""
        name = os.path.basename(path)
        folders = [each for each in (cwd, *ancestors(cwd)) if within(each, self._root)][:8]
        for folder in folders:
            for file in _MANIFESTS.get(name, "").split():
                yield from self._paths_in(f"{folder}/{file}", folder)
            if _MANIFESTS.get(name) == _NODE:
                yield from self._packages(f"{folder}/node_modules")
            for venv in (".venv", "venv") if name in _SHELLS else ():
                if os.path.islink(python := f"{folder}/{venv}/bin/python"):
                    yield os.path.dirname(os.path.dirname(os.path.realpath(python))), python
        if os.path.exists(f"{(venv := os.path.dirname(os.path.dirname(path)))}/pyvenv.cfg"):
            yield from self._editable(venv)
        for script in (path, *argv[1:2]):
            if script.endswith(SCRIPTS):
                yield from self._paths_in(os.path.join(cwd, script), cwd, _QUOTED)
        if name == "git" and self._git:
            objects, config = f"{self._git}/objects", f"{self._git}/config"
            for borrowed in alternates(objects, [self._root]):
                yield borrowed, f"{objects}/info/alternates"
            if os.path.realpath(config) == config:
                for file in paths_in(read_config(config), "include.path", "includeif.path")[:_MOST]:
                    yield os.path.join(self._git, file), config
            if _GIT_REMOTE.intersection(argv):
                remotes = r"(?m)^\s*(?:push)?url\s*=\s*([/.~].*)"
                yield from self._paths_in(config, self._root, remotes)

    def _paths_in(
        self, file: str, cwd: str, pattern: str = f"{_QUOTED}|{_BARE}"
    ) -> Iterator[tuple[str, str]]:
        """A link must not make the broker quote from a file that the sandbox cannot read."""
        real = os.path.realpath(file)
        if within(real, self._root) or within(real, self._git or ""):
            # npm writes "file:../lib", and pip "lib @ file:///…".
            text = re.sub(r"\b(?:file|link|portal):(?://)?", "", read_text(real)[:65536])
            yield from ((path, file) for path in _in_text(text, cwd, pattern))

    def _editable(self, venv: str) -> Iterator[tuple[str, str]]:
        for pattern in ("*.pth", "*.egg-link", "__editable__*.py", "_editable_impl_*.py"):
            for name in glob.glob(f"lib/python*/site-packages/{pattern}", root_dir=venv)[:_MOST]:
                file = f"{venv}/{name}"
                lines = _QUOTED if name.endswith(".py") else r"(?m)^(?:/|\.\./).*"
                for path, _ in self._paths_in(file, os.path.dirname(file), lines):
                    # setuptools names a lone module without its ending.
                    yield (path if os.path.exists(path) else f"{path}.py"), file

    def _packages(self, folder: str) -> Iterator[tuple[str, str]]:
        for each in (folder, *(f"{folder}/{n}" for n in glob.glob("@*", root_dir=folder)[:_MOST])):
            yield from links_in(each)


def links_in(folder: str) -> Iterator[tuple[str, str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, _MOST_ENTRIES):
            # pnpm's own links are many, and stay in the folder.
            if entry.is_symlink() and ".pnpm/" not in os.readlink(entry.path):
                yield entry.path, entry.path
