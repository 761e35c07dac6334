"""Finding the machine's processes in /proc, those of other sandboxes included. It can be slow."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from .paths import within_any

_LISTEN = b"0A"
_MOST_READ = 1 << 18


def _read(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(_MOST_READ)
    return b""


def _link(pid: int, name: str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def _everyone() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def known_as(number: int) -> Iterator[int]:
    """The live processes to which `getpid` gives this number, each by the broker's pid for it."""
    ours = _link(os.getpid(), "ns/pid")
    for pid in _everyone():
        if pid == number or _link(pid, "ns/pid") not in (ours, ""):
            status = _read(pid, "status")
            numbers = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
            if numbers[-1:] == [b"%d" % number] and b"\nState:\tZ" not in status:
                yield pid


def has_our_pids(pid: int) -> bool:
    return _link(pid, "ns/pid") == _link(os.getpid(), "ns/pid")


def from_sandbox(root: str, number: int) -> int | None:
    """The broker's pid for a process of the sandbox whose files are under `root`."""
    with suppress(OSError):
        theirs = os.readlink(f"{root}/proc/{number}/ns/pid")
        return next((pid for pid in known_as(number) if _link(pid, "ns/pid") == theirs), None)
    return None


def open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            yield _link(pid, f"fd/{name}")


def works_in(pid: int, folders: Sequence[str]) -> bool:
    """Whether it is in one of the folders, began there, names a path there or has one open."""
    words = [word.rpartition(b"=")[2] for word in _read(pid, "cmdline").split(b"\0")]
    words += (each[4:] for each in _read(pid, "environ").split(b"\0") if each.startswith(b"PWD="))
    paths = [_link(pid, "cwd"), *map(os.fsdecode, words), *open_files(pid)]
    return any(path.startswith("/") and within_any(path, folders) for path in paths)


def age(pid: int) -> float:
    """The seconds since it started, or 0 if it has ended."""
    fields = _read(pid, "stat").rpartition(b") ")[2].split()
    if not fields:
        return 0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")


def _networks(but_network: int, folders: Sequence[str]) -> dict[str, int]:
    """A process in each network that counts, less the network with this inode.

    Reading a network's sockets takes milliseconds. So besides the machine's, only those count in
    which some process is in one of the folders.
    """
    members = {_link(os.getpid(), "ns/net"): os.getpid()}
    for pid in _everyone() if folders else ():
        if (cwd := _link(pid, "cwd")) and within_any(cwd, folders):
            members.setdefault(_link(pid, "ns/net"), pid)
    members.pop(f"net:[{but_network}]", None)
    return members


def listening_ports(but_network: int, folders: Sequence[str]) -> set[int]:
    """The TCP ports that have a listener in one of the `_networks`."""
    members = _networks(but_network, folders).values()
    return {port for member in members for port, _ in _listeners(member)}


def listening_on(port: int, but_network: int, folders: Sequence[str]) -> Iterator[int]:
    """The processes that listen on a TCP port in one of the `_networks`."""
    for network, member in _networks(but_network, folders).items():
        sockets = {name for number, name in _listeners(member) if number == port}
        for pid in _everyone() if sockets else ():
            if _link(pid, "ns/net") == network and not sockets.isdisjoint(open_files(pid)):
                yield pid


def machine_listens_on(port: int) -> bool:
    return any(number == port for number, _ in _listeners(os.getpid()))


def _listeners(pid: int) -> Iterator[tuple[int, str]]:
    for name in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{name}", "rb") as table:
            table.readline()
            for row in map(bytes.split, table):
                if row[3] != _LISTEN:
                    break  # The kernel lists listeners first.
                yield int(row[1].rpartition(b":")[2], 16), f"socket:[{int(row[9])}]"
