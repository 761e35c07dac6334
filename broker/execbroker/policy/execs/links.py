"""What the programs in deny rules are on this machine, looked up once, when rules are loaded.

`python3` is a link to `python3.11`, so a link of the agent's own to it resolves to a name that no
rule has. But `wget` may be a link to busybox and `reboot` to systemctl, so the file behind a link
cannot simply be denied. It is denied unless it is called by another name that it is installed
under.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from msgspec import Struct

SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")

_VERSION = re.compile(r"[-.]?\d[\d.]*")


class Link(Struct, frozen=True):
    """A file that a rule's program leads to."""

    file: str
    same: frozenset[str]
    """The names under which the file is that program."""
    others: frozenset[str]
    """The names under which it is installed as some other program."""

    def covers(self, called: tuple[str, ...]) -> bool:
        return not self.same.isdisjoint(called) or self.others.isdisjoint(called)


class Links:
    """Follows programs to their files, and reads each folder at most once."""

    def __init__(self) -> None:
        self._system = _distinct(SYSTEM_FOLDERS)
        on_path = filter(os.path.isabs, os.get_exec_path())
        self._folders = _distinct((*self._system, *on_path))
        self._listings: dict[str, dict[tuple[int, int], set[str]]] = {}

    def follow(self, program: str) -> list[Link]:
        """The files that a name or path leads to, where comparing the text would miss them."""
        folder, name = os.path.split(program)
        if folder:
            paths = [program]
        else:
            paths = [path for each in self._folders if os.path.islink(path := f"{each}/{name}")]
        found: dict[str, Link] = {}
        for path in paths:
            file = os.path.realpath(path)
            # The first wins, and system folders come first: so a link planted in a writable
            # folder on PATH cannot pass for another name of a system program.
            if file in found or program in (file, os.path.basename(file)):
                continue
            names = {name}
            if os.path.basename(file) != name:
                names |= self._installed_names(file, os.path.dirname(path))
            same = frozenset(other for other in names if _same_but_for_version(name, other))
            found[file] = Link(file, same, frozenset(names - same))
        return list(found.values())

    def _installed_names(self, file: str, folder: str) -> set[str]:
        names = {os.path.basename(file)}
        with suppress(OSError):
            status = os.stat(file)
            for each in (*self._system, folder):
                if each not in self._listings:
                    self._listings[each] = _links_in(each)
                names.update(self._listings[each].get((status.st_dev, status.st_ino), ()))
        return names


def spellings(path: str) -> set[str]:
    """/bin is often a link to /usr/bin. Any other link might be the sandbox's work."""
    folder, name = os.path.split(path)
    return {path, f"{os.path.realpath(folder)}/{name}"} if folder in SYSTEM_FOLDERS else {path}


def _distinct(folders: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(map(os.path.realpath, folders)))


def _links_in(folder: str) -> dict[tuple[int, int], set[str]]:
    """The names of a folder's links, by the file that they lead to."""
    links: dict[tuple[int, int], set[str]] = {}
    # What cannot be read exempts nothing, which errs towards denying.
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                with suppress(OSError):
                    status = entry.stat()
                    links.setdefault((status.st_dev, status.st_ino), set()).add(entry.name)
    return links


def _same_but_for_version(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return one == other or (long.startswith(short) and bool(_VERSION.fullmatch(long, len(short))))
