"""What a record can say about a tool. The records themselves are in tools.py and catalogue.py.

A place is absolute, or starts with `~` or a variable, or counts from the tool's own folder.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from msgspec import Struct

from ...base.locations import XDG_FOLDERS
from .redaction import Format


class Cache(Struct, frozen=True):
    variable: str
    """It moves the cache."""
    usual: str = ""
    """Where the cache is otherwise. One with no such place lies in another cache."""
    name: str = ""
    """Its place in the workspace's plain folder. The default is the variable's name."""
    links: str = ""
    """Globs for what a redirected cache links to in the user's."""
    kept: str = ""
    """A pattern for the entries that stay read-only in an overlay, such as programs."""
    part: str = ""
    """The subfolder that is written, if the rest is not a cache."""
    overlaid: bool = True
    fixed: bool = False
    """Whether the variable moves only a side store, so that the cache stays at `usual`."""
    also: Callable[[str, str], dict[str, str]] | None = None
    """Further variables for a redirected cache, given the user's folder and the new one."""
    holds: str = ""
    """The names that are open in it, if the tool also keeps logins or logs there."""
    recorded: bool = False
    """Whether projects record its path, so that a missing one must be made at the usual place."""


class Install(Struct, frozen=True):
    place: str
    parts: str = ""
    """The subfolders that installs write, if the others are to stay read-only."""
    needed_by: str = ""
    """A program that complains if it cannot create the folder."""
    opens: bool = True
    """Whether the record opens it. Otherwise it counts only where something else does."""
    named_in: str = ""
    """The settings file that gave the place, which opens nothing if a sandbox can write it."""
    holds: str = ""
    """The names that are open in it, if not all are."""


class Settings(Struct, frozen=True):
    """Files of which the sandbox gets a copy, less any token."""

    places: str
    clean: Format
    variable: str = ""
    """It names one more such file, in either case of letters."""
    is_needed: bool = False
    """Whether its tool fails unless it can create a missing one, which therefore appears empty."""
    takes_logins: bool = False
    """Whether the user may add a token to one while a session runs. The sandbox then has a copy
    or nothing, even if the file is missing or holds no secret at the start."""


class Tool(Struct, frozen=True):
    name: str
    credentials: str = ""
    """The places to hide. They may hold `*`."""
    folder: str = ""
    """Its own folder: the variable that moves it, then the usual place."""
    programs: str = ""
    """Those that are known to look for their login in the first of `credentials`."""
    shown: str = ""
    """The places to open read-only. None of them may hold a login, a history or a transcript."""
    extensions: str = ""
    """More such places, whose entries are often links. What those lead to is open too."""
    remade: str = ""
    """Its folders of state that it can start afresh. It gets the workspace's in their place."""
    settings: tuple[Settings, ...] = ()
    caches: tuple[Cache, ...] = ()
    installs: tuple[Install, ...] = ()
    versions: str = ""
    """The places of its toolchains, each of which may be a link to an installation elsewhere."""

    def in_use(self, place: str) -> str:
        """The one path that a place means with the present variables, or "" if it means none."""
        if not place:
            return ""
        first, _, rest = place.partition("/")
        if first and first[0] not in "~$":
            return next(
                filter(None, (self.in_use(f"{f}/{place}") for f in self.folder.split())), ""
            )
        needs_home = first.startswith("~") or first[1:] in XDG_FOLDERS
        for folder in _starts(first, [os.path.expanduser("~")] if needs_home else []):
            return os.path.join(folder, rest).removesuffix("/.").rstrip("/")
        return ""


def inside(folder: str, names: str) -> str:
    """The places of these names in a folder."""
    return "".join(f" {folder}/{name}" for name in names.split())


def installs(places: str) -> tuple[Install, ...]:
    return tuple(map(Install, places.split()))


def _starts(first: str, homes: list[str]) -> list[str]:
    """The folders that the first name of a place can mean, the one that counts most first."""
    if not first.startswith("$"):
        return homes if first else ["/"]
    whole = os.environ.get(first[1:], "")
    # Some variables, such as KUBECONFIG, hold a list. Go writes only in the first of its.
    values = dict.fromkeys([whole] * (first != "$GOPATH") + whole.split(os.pathsep))
    usual = XDG_FOLDERS.get(first[1:])
    return [*(v for v in values if v[:1] == "/"), *(f"{home}/{usual}" for home in homes if usual)]


def _matches(folder: str, pattern: str) -> list[str]:
    """Each name in the pattern may have one `*`. `glob` would compile an expression for each."""
    above, star, rest = pattern.partition("*")
    if not star:
        return [pattern]
    above, slash, start = above.rpartition("/")
    end, further, rest = rest.partition("/")
    try:
        names = sorted(os.listdir(f"{folder}/{above}"))
    except OSError:
        return []
    fitting = (name for name in names if name.startswith(start) and name.endswith(end))
    heads = [f"{above}{slash}{name}{further}" for name in fitting]
    return [head + tail for head in heads for tail in _matches(f"{folder}/{head}", rest)]


class Places:
    """Finds what exists of the records' places. Most are missing, so it lists each folder once."""

    def __init__(self, homes: list[str]) -> None:
        self._homes = homes
        self._variables = set(os.environ)
        self._starts: dict[str, list[str]] = {}
        self._names: dict[str, frozenset[str] | None] = {}

    def existing(self, tool: Tool, places: str, *, missing: bool = False) -> list[str]:
        """Each path that these places mean, whichever home folder or variable the tool takes.

        With `missing`, a path also counts if only its last name does not exist.
        """
        found: list[str] = []
        for place in places.split():
            if place[0] in "~$/":
                first, _, place = place.partition("/")
                if (folders := self._starts.get(first)) is None:
                    folders = self._starts[first] = _starts(first, self._homes)
            elif (folders := self._starts.get(f" {tool.folder}")) is None:
                folders = self._starts[f" {tool.folder}"] = self.existing(tool, tool.folder)
            for folder in folders:
                if missing and place and "*" not in place:
                    above, _, name = place.rpartition("/")
                    found += (f"{each}/{name}" for each in self.below(folder, above))
                else:
                    found += self.below(folder, place)
        return found

    def of_settings(self, tool: Tool, settings: Settings, *, missing: bool = False) -> list[str]:
        found = self.existing(tool, settings.places, missing=missing)
        for variable in {settings.variable, settings.variable.upper()} if settings.variable else ():
            if variable in self._variables:
                found += filter(os.path.isabs, [os.path.expanduser(os.environ[variable])])
        return found

    def below(self, folder: str, rest: str) -> list[str]:
        """What exists of a path or a glob that counts from `folder`."""
        if rest in ("", "."):
            return [folder] if folder in self._homes or os.access(folder, os.F_OK) else []
        first, names = rest.partition("/")[0], self.names(folder)
        if "*" in first:
            start = first.partition("*")[0]
            if names is not None and not any(name.startswith(start) for name in names):
                return []
        elif names is not None and first not in names:
            return []
        found = _matches(folder, rest) if "*" in rest else [rest]
        paths = (f"{folder.rstrip('/')}/{each}" for each in found)
        return [path for path in paths if os.access(path, os.F_OK)]

    def names(self, folder: str) -> frozenset[str] | None:
        """What a folder holds, or None if it cannot be listed."""
        if folder not in self._names:
            try:
                self._names[folder] = frozenset(os.listdir(folder))
            except (FileNotFoundError, NotADirectoryError):
                self._names[folder] = frozenset()
            except OSError:
                self._names[folder] = None
        return self._names[folder]
