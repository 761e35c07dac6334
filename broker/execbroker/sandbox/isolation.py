"""Keeping a session apart from the user's files and from every other session.

Another session's workspace may be anywhere, and may not exist yet. So an isolated sandbox is shown
only the system's programs, and none of the user's toolchains, settings and caches.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import product

from ..base.locks import locked_folder
from ..base.paths import within, within_any
from ..base.text import quote
from ..errors import SandboxError
from .scratch import Scratch
from .system import system_folders
from .workspace import Workspace

_CLAIM, _SHARED_CLAIM = "isolated", "isolated-call"


def require_isolable(workspace: Workspace, sockets: Iterable[str], audit: str | None) -> None:
    """Raise unless the workspace and the logs lie where no other isolated session can look."""
    root, shown = workspace.root, (*system_folders(isolated=True)[0], *workspace.read, *sockets)
    if holder := next((path for path in shown if within(root, path)), None):
        raise _refusal(root, f"every session can read {quote(holder)}")
    if len(workspace.folders) > 1:
        raise _refusal(root, "it shares a git folder with other worktrees: use a clone")
    if audit is not None and within_any(os.path.realpath(audit), (root, *shown)):
        raise _refusal(root, f"it could read the logs in {quote(audit)}")


def claim(workspace: Workspace, scratch: Scratch, shared: bool = False) -> None:
    """Reserve the workspace for as long as `scratch` lasts, against the user's other processes too.

    Two `shared` claims may be on the very same folder. Making `scratch` has swept away the folders
    of dead sessions, and their claims with them.
    """
    sessions, root = os.path.dirname(scratch.path), workspace.root
    mine = _SHARED_CLAIM if shared else _CLAIM
    with locked_folder(sessions):
        for name, kind in product(os.listdir(sessions), (_CLAIM, _SHARED_CLAIM)):
            with suppress(OSError):  # That session has no such claim, or has just ended.
                taken = os.readlink(f"{sessions}/{name}/{kind}")
                is_shared = shared and (kind, taken) == (mine, root)
                if not is_shared and (within(taken, root) or within(root, taken)):
                    raise taken_error(root, f"another isolated session has {quote(taken)}")
        os.symlink(root, f"{scratch.path}/{mine}")


def taken_error(root: str, why: str) -> SandboxError:
    return _refusal(root, f"{why}: give each chat a workspace of its own")


def _refusal(root: str, why: str) -> SandboxError:
    return SandboxError(
        f"cannot isolate the workspace {quote(root)}, as {why}. If every sender is you, pass"
        " isolate=False or set isolate = false"
    )
