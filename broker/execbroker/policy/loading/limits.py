"""Refusing a rules file that would hang or crash the process that loads it.

Starlark cannot be stopped inside one operation, such as `"x" * 2000000000`, and it aborts the
process when memory or stack runs out. So a file that computes is first tried in a child.
Starlark is deterministic, so a pass is remembered in the state folder.
"""

from __future__ import annotations

import hashlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from ...base import locations
from . import trial

_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|#.*""")
_MAX_DEPTH = 20
_WALL_SECONDS = 60


def is_plain(text: str, functions: Collection[str]) -> bool:
    """Whether the file is only calls with literal arguments, whose cost its size bounds."""
    if '"""' in text or "'''" in text:
        return False
    code = _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else "\0", text)
    literal = r"True|False|None|\b[0-9]{1,9}\b"
    token = rf"(?:{'|'.join(functions)})\(|\w++ *=(?!=)|{literal}|[\0\s\[\]),]"
    if not re.fullmatch(rf"(?:{token})*+", code) or re.search(r"(?:[\0\])]|ue|se|ne)\s*\[", code):
        return False
    depths = accumulate(1 if char in "[(" else -1 for char in re.findall(r"[][()]", code))
    return max(depths, default=0) <= _MAX_DEPTH


def excess(text: str, functions: Collection[str]) -> str | None:
    """Why the file may not be run here, if it may not."""
    with suppress(OSError, RuntimeError):  # the latter if there is no home folder
        slot, digest = _receipt(text, functions)
        if slot.read_bytes() == digest:
            return None
    if is_plain(text, functions):
        return None
    if (problem := _try(text, functions)) is None:
        with suppress(OSError, RuntimeError):
            slot, digest = _receipt(text, functions)
            slot.parent.mkdir(0o700, exist_ok=True)  # loading rules makes no state folder
            slot.write_bytes(digest)
    return problem


def _receipt(text: str, functions: Collection[str]) -> tuple[Path, bytes]:
    """Where a pass is noted, and as what. Files share 256 slots, so nothing needs pruning."""
    import starlark

    # A new Starlark, or new limits, may judge the same text otherwise.
    judges = [(path, os.stat(path).st_ctime_ns) for path in (starlark.__file__, trial.__file__)]
    digest = hashlib.sha256(f"{judges} {list(functions)}\n{text}".encode()).hexdigest()
    return locations.state_dir() / "tried" / digest[:2], digest.encode()


def _try(text: str, functions: Collection[str]) -> str | None:
    import starlark

    # Isolated, so that nothing is imported from the current folder, which may be the workspace.
    library = os.path.dirname(os.path.dirname(starlark.__file__))
    command = [sys.executable, "-I", "-S", trial.__file__, library, *functions]
    try:
        done = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=_WALL_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot try the file in a process of its own: {error}"
    if done.stdout == trial.PASSED:
        return None
    if done.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        return f"the file computes for more than {trial.MAX_SECONDS} s; look for an endless loop"
    if done.stdout == trial.TOO_MANY:
        return f"the file makes more than {trial.MAX_CALLS:,} calls; look for an endless loop"
    if done.returncode < 0 or b"MemoryError" in done.stderr or b"panicked" in done.stderr:
        return (
            f"the file needs more than {trial.MAX_BYTES >> 20} MiB of memory, or nests too deeply"
        )
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"cannot try the file in a process of its own: {last}"
