"""Changes to *launchers*: installed files that the user's own shell or tools run.

`.venv/bin/activate` is one. Git ignores it, and a package manager writes it all the time, so it can
be neither seen in a diff nor asked about. What any other program does to it is pointed out.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ...base.paths import within, within_any
from ...decision.routing import Ruling
from ...filestops.change import Action
from ...model import ExecRequest

_MAKERS = ("venv", "virtualenv", "ensurepip")  # These leave the work to a child.
_MANAGERS = (
    *_MAKERS,
    *(
        "pip",
        "pipx",
        "pipenv",
        "uv",
        "poetry",
        "pdm",
        "hatch",
        "rye",
        "flit",
        "maturin",
        "tox",
        "nox",
    ),
    *("conda", "mamba", "micromamba", "pixi", "npm", "pnpm", "yarn", "yarnpkg", "composer"),
)
_RUNTIMES = ("bun", "deno")  # These run scripts too.
_INSTALLING = ("install", "i", "ci", "add", "update", "upgrade", "remove", "rebuild", "link")
_INTERPRETERS = ("python", "pypy", "node", "nodejs", "php")
_INSTALLED = ("/node_modules/", "/site-packages/", "/.yarn/releases/")
_BINS = ("/node_modules/.bin", "/vendor/bin", "/.direnv/bin", "/conda/activate.d")
_FOLDERS = (*_BINS, "/node_modules", "/site-packages")
_HARMLESS = (Action.UNLINK, Action.RMDIR, Action.MKDIR)
_MOST = 1000


class Launchers:
    def __init__(self, root: str) -> None:
        self._root = root
        self._last: tuple[Ruling | None, bool] = None, False
        self._targets: dict[str, tuple[int, set[str]]] = {}
        self.changed: dict[str, Ruling | None] = {}
        """Each that has been changed, and by whom."""

    def note(self, ruling: Ruling | None, action: int, path: str, to: str) -> str | None:
        """Returns the launcher that this change concerns, unless that is no news."""
        if ruling is not self._last[0]:  # This is all that an install costs.
            self._last = ruling, bool(ruling and self._manages(ruling.request))
        if self._last[1] or action in _HARMLESS or len(self.changed) >= _MOST:
            return None
        source, path = path, to or path
        is_known = path in self.changed and self.changed[path] is ruling
        if is_known or not within(path, self._root):
            return None
        brings_folder = action in (Action.RENAME, Action.SYMLINK) and (
            path.endswith(_FOLDERS) or _is_environment(path) or _is_environment(source)
        )
        if brings_folder or _is_launcher(path) or self._is_linked_to(path, ruling):
            self.changed[path] = ruling
            return path
        return None

    def _manages(self, request: ExecRequest) -> bool:
        """Whether it is a package manager itself. A script that one runs is not."""
        name, file, words = _tool(request)
        is_a_manager = name in _MANAGERS or (name in _RUNTIMES and _installs(words))
        is_homemade = within_any(file, (self._root, "/tmp")) and not (
            _is_launcher(file) or any(part in file for part in _INSTALLED)
        )
        if is_a_manager and not is_homemade:
            return True
        return any(_tool(above)[0] in _MAKERS for above in _above(request))

    def _is_linked_to(self, path: str, ruling: Ruling | None) -> bool:
        """Whether a link in `node_modules/.bin` leads there, as a write through the link does."""
        top, found, rest = path.partition("/node_modules/")
        if not found or rest.startswith((".cache/", ".vite")):
            return False
        folder = f"{top}/node_modules/.bin"
        with suppress(OSError):
            stamp = os.stat(folder).st_mtime_ns
            if self._targets.get(folder, (0,))[0] != stamp:
                links = (f"{folder}/{name}" for name in os.listdir(folder)[:_MOST])
                self._targets[folder] = stamp, set(map(os.path.realpath, links))
            if path in self._targets[folder][1]:
                # A package's install script may replace its own program, as esbuild's does.
                tools = map(_tool, _above(ruling.request) if ruling else ())
                return not any(x in (*_MANAGERS, *_RUNTIMES) and _installs(y) for x, _, y in tools)
        return False


def _is_environment(folder: str) -> bool:
    return any(os.access(f"{folder}/{sign}", os.F_OK) for sign in ("pyvenv.cfg", "conda-meta"))


def _is_launcher(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if folder.endswith(("/site-packages", "/sitecustomize", "/usercustomize")):
        is_hook = name.endswith(".pth") or name.startswith(("sitecustomize", "usercustomize"))
        return is_hook or folder.endswith("customize")
    if folder.endswith(_BINS) or name == "pyvenv.cfg":
        return True
    return any(x.endswith("/bin") and _is_environment(x[:-4]) for x in (folder, path))


def _above(request: ExecRequest) -> Iterator[ExecRequest]:
    while request.parent is not None:
        yield (request := request.parent)


def _installs(words: tuple[str, ...]) -> bool:
    return not words or words[0] in _INSTALLING


def _tool(request: ExecRequest) -> tuple[str, str, tuple[str, ...]]:
    """The name, the file and the arguments of the program, or of what its interpreter runs."""
    file, words = request.path, request.argv[1:]
    if _stem(file) in _INTERPRETERS:
        for number, word in enumerate(words):
            if not word.startswith("-"):
                is_module = number > 0 and words[number - 1].endswith("m")
                file = "" if is_module else os.path.normpath(os.path.join(request.cwd, word))
                return _stem(word), file, words[number + 1 :]
            if word.startswith("-m") and word != "-m":
                return _stem(word[2:]), "", words[number + 1 :]
            if word in ("-c", "-e"):
                break
    return _stem(file), file, words


def _stem(path: str) -> str:
    """`pip3.12` is pip, and so is `__pip-runner__.py`. `npm-cli.js` is npm."""
    name = os.path.basename(path).lstrip("_")
    return name.partition(".")[0].partition("-")[0].rstrip("0123456789")
