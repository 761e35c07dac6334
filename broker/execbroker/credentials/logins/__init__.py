"""Finding the user's own logins, in files and variables that no sandbox can write.

A tool's module is imported only if the user has a file or a variable of that tool.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module

from ...base import locations
from ...sandbox.gitfiles import git_dir_of
from ...sandbox.session_writable import SessionWritable
from ...setup import Setup
from ..login import Found
from ..placeholders import Placeholders
from . import files
from .search import Search, Surroundings

# Each tool's module and function, its files, and how the names of its variables start.
_TOOLS = {
    "gh": ("gh", "find", files.GH, ("GH_", "GITHUB_TOKEN", "GITHUB_ENTERPRISE_")),
    "npm": (
        "npm",
        "find",
        (*files.NPM, files.YARN, *files.BUN),
        ("NPM_", "npm_c", "NODE_AUTH_", "YARN_NPM_"),
    ),
    "pip": ("python", "find_pip", files.PIP, ("PIP_",)),
    "uv": ("python", "find_uv", (*files.UV, *files.UV_STORES), ("UV_",)),
    "cargo": ("cargo", "find", files.CARGO, ("CARGO_REGISTR",)),
}


def surroundings(
    setup: Setup,
    env: Mapping[str, str],
    placeholders: Placeholders,
    writable: SessionWritable,
    remote_settings: Sequence[tuple[str, str]],
) -> Surroundings:
    workspace, cache = setup.workspace, os.path.realpath(locations.cache_dir())
    return Surroundings(
        env=env,
        placeholders=placeholders,
        writable=lambda: (*writable.folders, cache),
        # A `.git` file that leads to another's repository must not choose that one's settings.
        git_dir=(workspace.git_common_dir and git_dir_of(workspace.root))
        or f"{workspace.root}/.git",
        remote_settings=remote_settings,
        passthrough=setup.settings.env.passthrough,
        has_copies=not setup.backend.has_image,
    )


def search_for(around: Surroundings, tools: Mapping[str, str], texts: Mapping[str, str]) -> Search:
    search = Search(around, tools, texts)
    if "git" in tools or "ssh" in tools:
        from . import git_config

        settings = git_config.users_settings(search)
        remotes = git_config.remote_addresses(search, settings)
        search.remotes += dict.fromkeys(map(git_config.as_remote, remotes))
        has_signs = any(each.section in ("credential", "http", "url") for each in settings)
        has_signs |= any(map(search.read, files.GIT_STORES))
        if "git" in tools and has_signs:
            from . import git

            git.find(search, settings, remotes)
    for tool, (module, function, places, starts) in _TOOLS.items():
        if tool in tools:
            has_file = any([search.read(place) for place in places])  # noqa: C419 - each is watched
            if has_file or any(name.startswith(starts) for name in search.env):
                getattr(import_module(f".{module}", __name__), function)(search)
    has_netrc = any(map(search.read, files.NETRC))
    if not tools.keys().isdisjoint(("git", "pip", "uv")) and (has_netrc or search.by_netrc):
        from . import netrc

        netrc.find(search)
    return search


class Logins:
    """A session's logins. They are found anew when a copy of a changed file is made."""

    def __init__(
        self, around: Surroundings, tools: Mapping[str, str], changed: Callable[[Found], None]
    ) -> None:
        self._search_with = partial(search_for, around, dict(tools))
        self._search = self._search_with({})
        self._changed = changed

    @property
    def found(self) -> Found:
        search = self._search
        watched = dict.fromkeys([*search.copies, *search.read_texts] * search.around.has_copies)
        return Found(
            logins=tuple(search.logins),
            remotes=tuple(search.remotes),
            variables=search.variables,
            authorities=tuple(dict.fromkeys(search.authorities)),
            copies={path: partial(self._copy, path) for path in watched},
        )

    def _copy(self, path: str, text: str | None) -> str | None:
        is_new = text is not None and text != self._search.read_texts.get(path, "")
        if text is not None and is_new and os.path.exists(path):
            self._search = self._search_with({path: text})
            self._changed(self.found)
        return self._search.copies.get(path)
