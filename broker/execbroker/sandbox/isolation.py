"""Keeping a session apart from the user's files and from every other session.

Another session's workspace may be anywhere, and may not exist yet. So an isolated sandbox is shown
only the system's programs, and none of the user's toolchains, settings and caches.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from ..base.locks import locked_folder
from ..base.paths import within, within_any
from ..base.text import quote
from ..errors import SandboxError
from .scratch import Scratch
from .system import system_folders
from .workspace import Workspace

_CLAIM = "isolated"


def require_isolable(workspace: Workspace, sockets: Iterable[str], audit: str | None) -> None:
    """Raise unless the workspace and the logs lie where no other isolated session can look."""
    root, shown = workspace.root, (*system_folders(isolated=True)[0], *workspace.read, *sockets)
    if holder := next((path for path in shown if within(root, path)), None):
        raise _refusal(root, f"every session can read {quote(holder)}")
    if len(workspace.folders) > 1:
        raise _refusal(root, "it shares a git folder with other worktrees: use a clone")
    if audit is not None and within_any(os.path.realpath(audit), (root, *shown)):
        raise _refusal(root, f"it could read the logs in {quote(audit)}")


def claim(workspace: Workspace, scratch: Scratch) -> None:
    """Reserve the workspace for as long as `scratch` lasts, against the user's other processes too.

    Making `scratch` has swept away the folders of dead sessions, and their claims with them.
    """
    sessions = os.path.dirname(scratch.path)
    with locked_folder(sessions):
        for name in os.listdir(sessions):
            with suppress(OSError):  # That session is not isolated, or has just ended.
                taken = os.readlink(f"{sessions}/{name}/{_CLAIM}")
                if within(taken, workspace.root) or within(workspace.root, taken):
                    raise _refusal(workspace.root, f"another isolated session has {quote(taken)}")
        os.symlink(workspace.root, f"{scratch.path}/{_CLAIM}")


def _refusal(root: str, why: str) -> SandboxError:
    return SandboxError(f"cannot isolate the workspace {quote(root)}, as {why}")
