"""Cgroups for a session and its jobs, always below the one that the broker was started in."""

from __future__ import annotations

import itertools
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CONTROLLERS = ("memory", "pids")
_ENABLE = " ".join(f"+{name}" for name in _CONTROLLERS)
_LEAF = "execbroker-broker"
_SESSION = re.compile(r"execbroker-(\d+)-[0-9a-f]+")
_preparing = threading.Lock()


class Home(NamedTuple):
    """The folders in which sessions get their cgroups. Version 2 has one for both controllers."""

    memory: Path
    pids: Path
    version: int


def own_cgroups(proc: Path = Path("/proc/self")) -> dict[str, Path]:
    """This process's cgroup for each controller of version 1, and under "" for version 2."""
    member: dict[str, Path] = {}
    for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
        _, names, path = line.split(":", 2)
        member |= dict.fromkeys(names.split(","), Path(path))
    found: dict[str, Path] = {}
    for line in os.fsdecode((proc / "mountinfo").read_bytes()).split("\n")[:-1]:
        mount, _, source = line.partition(" - ")
        root, point = mount.split(" ")[3:5]
        kind, _, options = source.split(" ")[:3]
        for name in {"cgroup2": [""], "cgroup": options.split(",")}.get(kind, ()):
            # A path with ".." is outside this process's cgroup namespace.
            if (own := member.get(name)) and own.is_relative_to(root) and ".." not in own.parts:
                found.setdefault(name, point / own.relative_to(root))
    return found


def find_home(own: dict[str, Path]) -> Home:
    """Raises OSError, with the reason, if no cgroup has been delegated to this process."""
    if all(name in own for name in _CONTROLLERS):
        return Home(own["memory"], own["pids"], 1)
    if "" not in own:
        raise OSError("no cgroups are mounted")
    folder = own[""].parent if own[""].name == _LEAF else own[""]
    with _preparing:
        if not set(_CONTROLLERS) <= set(_words(folder / "cgroup.subtree_control")):
            _make_room(folder)
    return Home(folder, folder, 2)


def _make_room(folder: Path) -> None:
    """In version 2, a cgroup that has processes cannot pass its controllers on to children."""
    if not set(_CONTROLLERS) <= set(_words(folder / "cgroup.controllers")):
        raise OSError(f"{folder} lacks the memory or the pids controller")
    if set(_words(folder / "cgroup.procs")) - {str(os.getpid())}:
        raise OSError(f"other processes share the cgroup {folder}")
    if not _is_delegated(folder):
        raise OSError(f"the cgroup {folder} is not delegated")
    (folder / _LEAF).mkdir(exist_ok=True)
    (folder / _LEAF / "cgroup.procs").write_text("0")
    (folder / "cgroup.subtree_control").write_text(_ENABLE)


def _is_delegated(folder: Path) -> bool:
    """systemd marks such a cgroup. Being able to write one proves nothing for root."""
    if os.path.ismount(folder):  # the top of a container's cgroups
        return os.access(folder, os.W_OK)
    return bool({"user.delegate", "trusted.delegate"} & set(os.listxattr(folder)))


def _words(path: Path) -> list[str]:
    return path.read_text().split()


def _remove(folder: Path) -> None:
    """The kernel refuses to remove a cgroup that still has a process."""
    for path, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(path)


def _sweep(folder: Path) -> None:
    """Remove what brokers that were killed have left."""
    for name in os.listdir(folder):
        if (match := _SESSION.fullmatch(name)) and not os.path.exists(f"/proc/{match[1]}"):
            _remove(folder / name)


class Cgroup:
    """One cgroup, in each hierarchy that is in use."""

    def __init__(self, parent: Home, name: str) -> None:
        self._at = Home(parent.memory / name, parent.pids / name, parent.version)
        self._folders = {self._at.memory, self._at.pids}
        self._numbers = itertools.count(1)
        try:
            for folder in self._folders:
                folder.mkdir()
        except OSError:
            self.remove()
            raise

    @classmethod
    def for_session(cls, home: Home, memory: int, processes: int) -> Cgroup:
        """A limit of 0 is none."""
        for folder in {home.memory, home.pids}:
            _sweep(folder)
        made = cls(home, f"execbroker-{os.getpid()}-{os.urandom(5).hex()}")
        try:
            made._limit(memory, processes)
        except OSError:
            made.remove()
            raise
        return made

    def _limit(self, memory: int, processes: int) -> None:
        at = self._at
        if processes:
            (at.pids / "pids.max").write_text(str(processes))
        if at.version == 2:
            (at.memory / "cgroup.subtree_control").write_text(_ENABLE)
            most, swap, most_swap = "memory.max", "memory.swap.max", 0
        else:
            (at.memory / "memory.use_hierarchy").write_text("1")
            most, swap, most_swap = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", memory
        if memory:
            (at.memory / most).write_text(str(memory))
            if (at.memory / swap).exists():
                (at.memory / swap).write_text(str(most_swap))

    def for_job(self) -> Cgroup:
        return Cgroup(self._at, f"job-{next(self._numbers)}")

    @property
    def entrances(self) -> list[Path]:
        """A process joins by writing 0 to each."""
        return [folder / "cgroup.procs" for folder in self._folders]

    def ran_out_of_memory(self) -> bool:
        """Whether the kernel has killed one of its processes for that."""
        name = "memory.events" if self._at.version == 2 else "memory.oom_control"
        try:
            words = _words(self._at.memory / name)
        except OSError:
            return False  # The kernel enforces the limit all the same.
        return dict(itertools.pairwise(words)).get("oom_kill", "0") != "0"

    def remove(self) -> None:
        for folder in self._folders:
            _remove(folder)
