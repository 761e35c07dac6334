"""Credentials that lie in the workspace, as when it is the repository of the user's dotfiles.

What git has committed can be read in its history anyway, and a hidden file cannot be worked on.
A sandbox can put any name in the index or in a commit, but not the id of bytes that it cannot read.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

from msgspec.structs import replace

from ...base import locations
from ...base.paths import touches, within
from ..entries import Effect, Entry, Origin
from ..gitfiles import git_dir_of, read_text
from ..workspace import Workspace

_PATIENCE = 10  # seconds
_MAX_BYTES = 1 << 20


def less_committed(entries: list[Entry], workspace: Workspace) -> list[Entry]:
    """The entries, less the files whose very bytes are in the workspace's last commit."""
    root = workspace.root
    inside = {each.path: each for each in entries if each.path.startswith(f"{root}/")}
    committed = _committed(workspace, list(inside)) if inside else set()
    kept = [each for each in entries if each.path not in inside]
    for entry in inside.values():
        hidden = list(_rest(entry.path, committed))
        kept += (replace(entry, path=path) for path in hidden)
        if hidden != [entry.path]:  # Programs outside obey it, as ssh does its ProxyCommand.
            kept.append(Entry(entry.path, Effect.PROTECT, Origin.PROJECT))
    return kept


def _rest(path: str, committed: set[str]) -> Iterator[str]:
    """The fewest paths that cover all of `path` but the committed files."""
    if path in committed or os.path.islink(path):
        return
    if any(within(each, path) for each in committed):
        for name in os.listdir(path):
            yield from _rest(f"{path}/{name}", committed)
    else:
        yield path


def _committed(workspace: Workspace, paths: list[str]) -> set[str]:
    root, found = workspace.root, set()
    try:
        rows = _listed(workspace, [path.removeprefix(f"{root}/") for path in paths])
    except (OSError, subprocess.SubprocessError):
        return set()
    for row in filter(None, rows.split(b"\0")):
        about, _, name = os.fsdecode(row).partition("\t")
        if _has_id(path := f"{root}/{name}", about.split()[-1]):
            found.add(path)
    return found


def _has_id(path: str, wanted: str) -> bool:
    if os.path.realpath(path) != path or not os.path.isfile(path):
        return False
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError:
        return False
    digest = hashlib.new(_hash_of(wanted), b"blob %d\0%b" % (len(data), data))
    return len(data) <= _MAX_BYTES and digest.hexdigest() == wanted


def _hash_of(object_id: str) -> str:
    return "sha1" if len(object_id) == 40 else "sha256"


def _head(git_dir: str, common: str) -> str | None:
    """The id of the last commit. No link is followed, since one could name another repository's."""

    def read(path: str) -> str:
        return read_text(path).strip() if os.path.realpath(path) == path else ""

    head = read(f"{git_dir}/HEAD")
    if (ref := head.removeprefix("ref: ")) != head:
        packed = (row.partition(" ") for row in read(f"{common}/packed-refs").splitlines())
        head = read(f"{common}/{ref}") or next((id for id, _, name in packed if name == ref), "")
    return head if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", head) else None


def _listed(workspace: Workspace, names: list[str]) -> bytes:
    """What `git ls-tree` says of these names, in an empty git folder that borrows the objects."""
    common, git_dir = workspace.git_common_dir, git_dir_of(workspace.root)
    head = _head(git_dir, common) if common and git_dir and within(git_dir, common) else None
    found = (shutil.which("git", path=folder) for folder in os.get_exec_path() if folder[:1] == "/")
    git = next((path for path in found if path and not touches(path, workspace.folders)), None)
    if not (head and git):
        return b""
    os.makedirs(locations.state_dir(), 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=locations.state_dir()) as empty:
        os.mkdir(f"{empty}/refs")
        version = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat"
        for name, text in (("HEAD", head), ("config", f"{version} = {_hash_of(head)}")):
            with open(f"{empty}/{name}", "w") as file:
                file.write(f"{text}\n")
        env = {"GIT_DIR": empty, "GIT_OBJECT_DIRECTORY": f"{common}/objects"}
        return subprocess.run(
            [git, "--literal-pathspecs", "ls-tree", "-rz", "--full-tree", head, "--", *names],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env | {"GIT_CONFIG_NOSYSTEM": "1"},
            cwd=empty,
            timeout=_PATIENCE,
            check=True,
        ).stdout
