"""Commands that would leave for the machine while they name a path in the session's own /tmp.

Outside, that path is another file or none. The argument is never rewritten, since a program may
print it or pass it to another machine. So such a command stays in the sandbox, or is refused.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from msgspec import Struct

from ..base.paths import within
from ..base.programs import is_interpreter
from ..base.text import quote
from ..model import ExecRequest, Verdict
from ..sandbox.profile import Profile
from ..sandbox.table import Access
from .judge import refusal

KEPT = "not escalated, since it names a path in the session's own temporary folders"
FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_START = r"/(?:tmp|var/tmp|dev/shm)(?![^/\s\"';|&<>()])"
# As in --out=PATH, -oPATH, @PATH and PATH:/mnt. In HOST:PATH, the path is another machine's.
_IN_WORD = rf"(?:^-\w|[=@,]|file://|^(?=.*:))({_START}[^:,]*)"
_IN_SCRIPT = rf"(?<![\w./:~}}-])({_START}[^\s\"'`;|&<>(),]*)"
_MOST_FOLLOWED = 64  # arguments that may be links
# A path that these are given is often one on another machine, or in a container.
_REMOTE = ("ssh", "docker", "podman", "nerdctl", "kubectl", "oc", "adb", "lxc", "incus", "vagrant")


def in_script(script: str) -> Iterator[str]:
    """The paths in the temporary folders that a script spells out."""
    return map(os.path.normpath, re.findall(_IN_SCRIPT, script))


def in_arguments(argv: Sequence[str], cwd: str) -> Iterator[str]:
    """What may be paths among a program's arguments."""
    takes_script = is_interpreter(os.path.basename(argv[0] if argv else ""))
    for number, (before, word) in enumerate(pairwise(argv)):
        if takes_script and re.fullmatch(r"-\w*[ce]", before):
            yield from in_script(word)
        elif found := re.findall(_IN_WORD, word):
            yield from map(os.path.normpath, found)
        elif word and word[0] != "-":
            yield os.path.normpath(path := os.path.join(cwd, word))
            if number < _MOST_FOLLOWED and (real := os.path.realpath(path)) != path:
                yield real


class Temporary(Struct, frozen=True):
    """One sandbox's temporary folders, beside the machine's."""

    profile: Profile
    root: str
    """Where the broker finds the sandbox's own view, or "" if it cannot."""

    def top(self, path: str) -> str | None:
        """The first name of `path` in a folder that the sandbox has to itself, or that folder."""
        folder = next((each for each in FOLDERS if within(path, each)), None)
        if folder is None or self.profile.paths.lookup(path).access is not Access.PRIVATE:
            return None
        return "/".join(path.split("/")[: folder.count("/") + 2])

    def inside(self, path: str) -> os.stat_result | None:
        """The status of what the sandbox has at a path for which there is a `top`."""
        status = self.profile.paths.lookup(path)
        with suppress(OSError):
            if self.root or status.source:
                return os.lstat(self.root + path if self.root else status.on_machine)
        return None

    def is_own(self, path: str) -> bool:
        """Whether the sandbox has made `path`, or a folder above it."""
        if (top := self.top(path)) is None or top in FOLDERS:
            return False
        if top not in self.profile.anchors:
            return self.inside(top) is not None
        found = self.inside(path)  # The folders there are only the way to a mount.
        return found is not None and not stat.S_ISDIR(found.st_mode)

    def is_new(self, path: str) -> bool:
        """Whether nobody has `path` or a folder for it, apart from the temporary folder itself."""
        top = self.top(path)
        return top is not None and (top in FOLDERS or not os.path.lexists(top))


def kept(verdict: Verdict) -> Verdict:
    """A prefix rule's verdict, for a command that stays in the sandbox."""
    return replace(verdict, action="run", reason=KEPT, children=None, from_codex=False)


def fitted(
    request: ExecRequest, verdict: Verdict, temporary: Temporary, tmpdir: str
) -> tuple[Verdict, str]:
    """What becomes of a verdict that escalates with no sandbox, and a hint for a failure."""
    name = os.path.basename(request.path)
    paths = [path for path in in_arguments(request.argv, request.cwd) if temporary.top(path)]
    found = next(filter(temporary.is_own, paths), None)
    if verdict.from_codex and not found and temporary.top(request.cwd):
        found = request.cwd
    if verdict.from_codex and not found and name not in _REMOTE:
        found = next(filter(temporary.is_new, paths), None)
    if found is None:
        return verdict, ""
    why = f"{quote(found)} is this session's own, and is another path outside the sandbox"
    remedy = f"use the workspace or $TMPDIR, which is {quote(tmpdir)}"
    if verdict.from_codex:
        return kept(verdict), f"{name} stayed in the sandbox, since {why}: {remedy}"
    return refusal(f"{name} cannot escalate, since {why}: {remedy}"), ""
