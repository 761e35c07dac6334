"""The editors to which an agent's `/ide` can connect.

An editor's extension announces itself in a JSON file, with its port and a token. The agent gets
copies of those files, and its commands get none. A copy opens nothing: a connection to such a port
is a question, which only the agent can raise.
"""

from __future__ import annotations

import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from ..base import atomic
from ..base.threads import off_loop
from ..keeper.tree import Tree
from ..runtime.owner import Owner
from ..sandbox.entries import Effect, Entry, Origin
from . import documents
from .editor_socket import stand_in
from .profile import expand
from .state import Bind, State

_POLL = 1.0  # seconds
_TMP = "$TMPDIR"  # A sandbox has another than the editor.
_MOST_BYTES = 64 << 10
_PORT_IN_NAME = re.compile(r"(\d{1,5})\.\w+", re.ASCII)


class _Place(NamedTuple):
    folder: str
    glob: str
    copies: str
    inside: str
    """Where the agent looks. It may begin with `_TMP`."""

    @property
    def is_socket(self) -> bool:
        return self.glob.endswith(".sock")


class Editors:
    def __init__(self, patterns: tuple[str, ...], state: State, store: str) -> None:
        self._ports: frozenset[int] = frozenset()
        self._places: list[_Place] = []
        for pattern in patterns:
            path, glob = os.path.split(expand(pattern).replace("{uid}", str(os.getuid())))
            folder = os.path.realpath(path.replace(_TMP, os.environ.get("TMPDIR") or "/tmp"))
            place = _Place(folder, glob, tempfile.mkdtemp(dir=store), path)
            if _TMP not in path:
                with suppress(OSError):  # A mount needs it. With no parent, there is no extension.
                    os.mkdir(folder, 0o700)
                if not os.path.isdir(folder):
                    continue
                state.own[folder] = Bind(place.copies, writable=False)
                place = place._replace(inside=folder)
            self._places.append(place)
        self._files = [place for place in self._places if not place.is_socket]
        self._look()

    def has_port(self, port: int) -> bool:
        return port in self._ports

    def for_commands(self) -> Iterator[Entry]:
        for place in self._places:
            if place.inside == place.folder:  # The machine's temporary folder is hidden anyway.
                yield Entry(place.folder, Effect.HIDE, Origin.AGENT)

    def for_agent(self, tmpdir: str) -> Iterator[Entry]:
        """What it has besides the mounts in its state."""
        for place in self._places:
            inside = place.inside.replace(_TMP, tmpdir)
            if inside != place.inside:
                os.makedirs(inside, 0o700, exist_ok=True)
                yield from Bind(place.copies, writable=False).entries(inside)
            if place.is_socket:
                yield Entry(inside, Effect.SOCKET, Origin.AGENT, place.copies)

    def start(self, owner: Owner, tree: Tree) -> None:
        """An editor may be opened after the agent."""
        if self._files:
            owner.start(self._follow)
        for place in self._places:
            if place.is_socket:
                may_connect = partial(owner.requests.may_reach_editor, tree)
                owner.start(stand_in, f"{place.folder}/{place.glob}", place.copies, may_connect)

    async def _follow(self) -> None:
        while True:
            await anyio.sleep(_POLL)
            await off_loop(self._look)

    def _look(self) -> None:
        found = [(copies, dict(_announced(at, glob))) for at, glob, copies, _ in self._files]
        # The ports come first, so that the agent knows of none that would pass for an ordinary one.
        self._ports |= {port for _, files in found for port, _ in files.values()}
        for copies, files in found:
            with suppress(OSError):
                for name in set(os.listdir(copies)) - set(files):
                    os.unlink(f"{copies}/{name}")
                for name, (_, text) in files.items():
                    if _read(f"{copies}/{name}") != text:
                        atomic.write(Path(copies, name), text)
        self._ports = frozenset(port for _, files in found for port, _ in files.values())


def _announced(folder: str, glob: str) -> Iterator[tuple[str, tuple[int, bytes]]]:
    """The name of each file, with its port and the text of its copy."""
    with suppress(OSError):
        for name in os.listdir(folder):
            with suppress(ValueError):
                if not fnmatchcase(name, glob) or not (text := _read(f"{folder}/{name}")):
                    continue
                about = documents.parse_json(text)
                named = _PORT_IN_NAME.fullmatch(name)
                port = int(named[1] if named else str(about.get("port")))
                pids = {key: about[key] for key in ("pid", "ppid") if key in about}
                if all(os.path.exists(f"/proc/{pid}") for pid in pids.values()):
                    # The agent sees no process outside, and would think that the editor has gone.
                    yield name, (port, json.dumps(about | dict.fromkeys(pids, 1)).encode())


def _read(path: str) -> bytes:
    """Nothing unless it is the user's own file, since another user can make a folder in /tmp."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError):
        fd = os.open(path, flags)
        try:
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                return os.read(fd, _MOST_BYTES)
        finally:
            os.close(fd)
    return b""
