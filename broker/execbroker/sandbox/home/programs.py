"""Opening the folders that PATH and its like name, and the installation that each belongs to."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import islice

from ...base.paths import ancestors, within_any
from ..gitfiles import read_text
from .opening import Opening

_PROGRAM_FOLDERS = frozenset("bin sbin exe shims scripts libexec condabin".split())  # noqa: SIM905
# An installation consists of these. Whatever else lies beside them, such as a token, stays closed.
_PARTS = """bin sbin shims lib lib32 lib64 libexec share include versions plugins node_modules
    package.json dist _internal"""
# The first name shows what kind of installation it is, which also consists of the others.
_KINDS = (
    "pyvenv.cfg etc",
    "conda-meta condabin etc ssl envs pkgs x86_64-conda-linux-gnu aarch64-conda-linux-gnu",
    "release conf jmods jre",  # a JDK
    "pkg/tool go.env VERSION api misc pkg src",  # Go
    "boot conf/logging",  # Maven
    ".install VERSION data platform",  # Google Cloud's SDK
)
_SIGNS_OF_A_PROJECT = frozenset(
    """.git .hg .jj .svn package.json pyproject.toml setup.py Cargo.toml go.mod Gemfile pom.xml
    build.gradle build.gradle.kts composer.json CMakeLists.txt Makefile .env""".split()  # noqa: SIM905
)
_LIBRARY = (".py", ".so", ".jar", ".pm", ".rb", ".js", ".pc", ".h")
_MOST_PROGRAMS = 1000  # in one folder
_MOST_SINGLE_FILES = 40  # in a folder that is not opened whole, as each needs a mount
_ON_PATH = "on PATH"


class Programs:
    def __init__(self, opening: Opening, toolchains: list[str]) -> None:
        self._opening = opening
        self._toolchains = toolchains
        self._seen: set[tuple[str, str]] = set()
        self.installations: dict[str, str] = {}
        """Those whose parts were opened here, each with the reason."""

    def _is_new(self, job: str, real: str) -> bool:
        is_new = (job, real) not in self._seen
        self._seen.add((job, real))
        return is_new

    def _names(self, folder: str) -> frozenset[str]:
        return self._opening.places.names(folder) or frozenset()

    def folder(self, path: str, why: str = _ON_PATH) -> None:
        """Open a folder of programs, and what they need to run."""
        opening = self._opening
        real = opening.reach(path)
        if not real or not self._is_new("folder", real) or opening.table.lookup(real).hidden_by:
            return
        if not opening.is_closed(real):
            # Toolchains and the system have many programs, which seldom need anything else.
            if real == "/usr/local/bin" or opening.reason(real):
                self._follow(real, scripts=not within_any(real, self._toolchains))
            elif not within_any(real, ("/usr/bin", "/usr/sbin", "/nix", "/gnu")):
                self._follow(real, scripts=False)
        elif self._holds_more(real):
            programs = [path for name in self._names(real) if _is_program(path := f"{real}/{name}")]
            for program in sorted(programs)[:_MOST_SINGLE_FILES]:
                self.program(program, why)
        elif opening.show(real, why):
            self._around(real, why)
            self._follow(real, scripts=True)

    def libraries(self, path: str, why: str) -> None:
        """Open what a variable such as PYTHONPATH names."""
        opening = self._opening
        if not (real := opening.reach(path)) or not opening.is_closed(real):
            return
        if not self._holds_more(real):
            opening.show(real, why)
            return
        paths = (f"{real}/{name}" for name in sorted(self._names(real)))
        found = (p for p in paths if p.endswith(_LIBRARY) or os.path.exists(f"{p}/__init__.py"))
        for library in islice(found, _MOST_SINGLE_FILES):
            if not os.path.islink(library):
                opening.show(library, why)

    def _holds_more(self, real: str) -> bool:
        """Whether it is the home folder or its like, a project, or a tool's own folder."""
        parent, _, name = real.rpartition("/")
        if real in self._opening.shared or parent == "/home":
            return True
        if name.lstrip(".") in _PROGRAM_FOLDERS:
            return False
        is_a_tools = parent in self._opening.shared and self._is_in_dot_folder(real)
        return is_a_tools or not self._names(real).isdisjoint(_SIGNS_OF_A_PROJECT)

    def _is_in_dot_folder(self, real: str) -> bool:
        return any(real.startswith(f"{home}/.") for home in self._opening.homes)

    def _follow(self, real: str, scripts: bool) -> None:
        """Open what its programs link to. Without `scripts`, only absolute links count."""
        if real.startswith("/mnt/") and real[6:7] == "/":  # WSL's drives are slow to list.
            return
        with suppress(OSError), os.scandir(real) as entries:
            for entry in islice(entries, _MOST_PROGRAMS):
                if not entry.is_symlink():
                    if scripts and entry.is_file():
                        self._interpreter(entry.path)
                elif (text := os.readlink(entry.path))[0] == "/" or (scripts and "/" in text):
                    self.program(entry.path, f"linked from {self._opening.short(entry.path)}")

    def program(self, path: str, why: str) -> None:
        """Open a program, its installation if it has one, and its interpreter."""
        opening = self._opening
        real = opening.resolve(path)
        if real and not _is_program(real):
            return
        if opening.reach(path) and real and self._is_new("program", real):
            if opening.is_closed(real):
                opening.show(real, why)
                self._around(os.path.dirname(real), why)
            if opening.reason(real):
                self._interpreter(real)

    def _interpreter(self, script: str) -> None:
        try:
            fd = os.open(script, os.O_RDONLY | os.O_NONBLOCK)
            try:
                start = os.read(fd, 256)
            finally:
                os.close(fd)
        except OSError:
            return
        first, _, rest = os.fsdecode(start).partition("\n")
        path = "".join(first[2:].split()[:1]) if first.startswith("#!") else ""
        # pip and uv write this if the interpreter's path is long or holds a space.
        if path == "/bin/sh" and rest.startswith("'''exec' "):
            path = rest.removeprefix("'''exec' ").partition(' "$0"')[0].strip("\"'")
        if not (path.startswith("/") and self._opening.may_name(script, os.path.dirname(path))):
            return
        if self._is_new("interpreter", path):
            why = f"runs {self._opening.short(script)}"
            # A virtual environment's interpreter is a link, and belongs to both installations.
            if _is_program(path) and (folder := self._opening.reach(os.path.dirname(path))):
                self._around(folder, why)
                self.program(path, why)

    def _around(self, folder: str, why: str) -> None:
        """Open the installation that a real folder of programs belongs to."""
        top, found, _ = f"{folder}/".partition("/node_modules/")
        if found:
            if self._opening.show(modules := f"{top}/node_modules", why):
                # Bundlers keep the project's own code in these.
                for name in self._names(modules) & {".cache", ".vite"}:
                    self._opening.hide(f"{modules}/{name}", why)
            return
        parent, _, name = folder.rpartition("/")
        self.installation(parent if name in (*_PROGRAM_FOLDERS, "dist") else folder, why)

    def installation(self, path: str, why: str) -> None:
        opening = self._opening
        root = opening.reach(path)
        if not root or root in opening.shared or not self._is_new("installation", root):
            return
        if opening.is_closed(root):
            names = self._names(root)
            if "packages" in names and _is_program(f"{root}/bin/flutter"):
                opening.show(root, why)  # Flutter is a clone, and asks git for its own version.
                return
            kinds = (k for k in map(str.split, _KINDS) if opening.places.below(root, k[0]))
            parts = [part for kind in kinds for part in kind]
            if names.isdisjoint(("pyvenv.cfg", "conda-meta")) and self._is_in_project(root):
                return
            self.installations[root] = why
            for part in (*_PARTS.split(), *parts):
                # A part that is a link must not lead out, as one named `share` well may.
                real = part.partition("/")[0] in names and opening.resolve(f"{root}/{part}")
                if real and real.startswith(f"{root}/"):
                    opening.show(f"{root}/{part}", why)
        if opening.reason(config := f"{root}/pyvenv.cfg") and opening.resolve(config) == config:
            for key, _, folder in (row.partition("=") for row in read_text(config).splitlines()):
                if key.strip() == "home" and opening.may_name(config, folder.strip()):
                    self.program(f"{folder.strip()}/python3", why)
            self.program(f"{root}/bin/python", why)

    def toolchain(self, link: str, why: str) -> None:
        """Open what a version manager links to. rustup must be able to list that folder."""
        self.installation(link, why)
        root = self._opening.resolve(link) or ""
        if root in self.installations and self._names(root) <= set(_PARTS.split()):
            self._opening.show(root, why)

    def _is_in_project(self, root: str) -> bool:
        """Many tools are installed by cloning them into a dot folder, which makes no project."""
        if self._is_in_dot_folder(root):
            return "dotfiles" in root
        above = (folder for folder in ancestors(root) if folder not in self._opening.shared)
        return not self._names(root).isdisjoint(_SIGNS_OF_A_PROJECT) or any(
            os.path.lexists(f"{folder}/.git") for folder in above
        )


def _is_program(path: str) -> bool:
    return "\0" not in path and os.access(path, os.X_OK) and os.path.isfile(path)
