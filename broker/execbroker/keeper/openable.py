"""Whether a folder may be opened in a running session. It gets the checks of a flag."""

from __future__ import annotations

import os
import stat

from msgspec.structs import replace

from ..base.paths import touches, visited, within, within_any
from ..base.text import quote
from ..errors import SandboxError
from ..policy.layers.allowed_setup import require_flags_allowed
from ..sandbox import Profile
from ..sandbox.backends.scaffold import SPARES
from ..sandbox.entries import Effect, Origin
from ..sandbox.home.credentials import holds_no_secret
from ..sandbox.patterns import with_readable, with_writable
from ..sandbox.session_writable import SessionWritable
from ..sandbox.table import Access
from ..sandbox.workspace import Workspace
from ..setup import Setup, require_open


def require_openable(
    setup: Setup, profile: Profile, writable: SessionWritable, path: str, write: bool
) -> tuple[str, Workspace]:
    """Returns the real path, and the workspace with it. With no `path`, any will do."""
    flag, workspace = "--write" if write else "--read", setup.workspace
    restart = f"start a new session with {flag}"
    if setup.isolated:
        raise SandboxError("an isolated session gets no further folder")
    require_flags_allowed(setup.administrator, {f"paths.{flag[2:]}": (path,)})
    if not setup.backend.opens_folders:
        is_builtin = setup.backend is setup.builtin_backend
        what = f'sandbox "{setup.sandbox}"' if is_builtin else "an executor's own sandbox"
        raise SandboxError(f"{what} cannot open a folder while it runs: {restart}")
    if not path:
        return "", workspace
    if not os.path.isabs(path) or "\0" in path:
        raise SandboxError(f"{quote(path)} is not a full path")

    def refusal(why: str) -> SandboxError:
        state = "writable" if write else "readable"
        return SandboxError(f"cannot make {quote(path)} {state}, as {why}")

    real, links = _follow(path)
    if link := next((each for each in links if within_any(each, writable.folders)), None):
        raise refusal(
            f"it leads through {quote(link)}, a link that a sandbox could re-point: name the real"
            " path"
        )
    alone = (with_writable if write else with_readable)(workspace, (), [path], setup.notify)
    if not {*(alone.extra if write else alone.read)} <= {real}:
        raise refusal("it has just changed")
    extra, read = (alone.extra, ()) if write else ((), alone.read)
    workspace = replace(
        workspace,
        extra=(*workspace.extra, *extra),
        read=tuple(dict.fromkeys((*workspace.read, *read))),
        spelled=(*workspace.spelled, path),
    )
    require_open(setup.administrator, workspace, setup.sockets)
    if why := _objection(profile, real, write):
        raise refusal(why.format(restart=restart))
    if write:
        _require_nothing_trusted(setup, real)
        for trusted, what in writable.relied_on.items():
            if touches(trusted, [real]):
                raise refusal(f"commands could then change {quote(trusted)}, which is {what}")
    return real, workspace


def _follow(path: str) -> tuple[str, list[str]]:
    """The real path and the links on the way, from one walk, as a sandbox may be changing them."""
    try:
        *way, (beyond, _) = visited(f"{path}/{os.urandom(8).hex()}")
    except OSError:  # The folder may be one that this user cannot enter.
        raise SandboxError(f"cannot open {quote(path)}, as it cannot be entered") from None
    links = [each for each, status in way if status and stat.S_ISLNK(status.st_mode)]
    return os.path.dirname(beyond), links


def _objection(profile: Profile, real: str, write: bool) -> str | None:
    table = profile.paths.latest
    status, folders = table.lookup(real), table.names.workspace.folders
    hider = status.hidden_by
    if hider and status.access is Access.HIDDEN:
        is_secret = hider.origin is not Origin.TOOL and not holds_no_secret(hider)
        if within_any(real, folders) or (hider.path == real and is_secret):
            return "the sandbox hides it: give it to one program with a rule's grant"
    if write and within_any(real, folders) and real not in folders and status.protected_by:
        return "it is protected"
    if status.access is Access.OVERLAID:
        left_out = filter(os.path.exists, table.paths(Effect.HIDE, origin=Origin.TOOL))
        lacks = any(within(each, real) or within(real, each) for each in left_out)
        if status.mount != real if write else lacks:
            return "commands have a copy of their own there: {restart}"
    own = [SPARES, *(x for x in table.paths(Effect.PRIVATE) if write or x == real)]
    if any(within(each, real) for each in own) or (write and within(profile.cache, real)):
        return "it holds a folder that the session has its own of: {restart}"
    return None


def _require_nothing_trusted(setup: Setup, folder: str) -> None:
    """These checks of a session's start depend on what a sandbox can write."""
    from ..approval.program import ProgramApprover, require_out_of_reach

    if isinstance(setup.approver, ProgramApprover):
        require_out_of_reach(setup.approver, [folder])
    audit = setup.settings.audit
    if audit.syslog or audit.ocsf_syslog or audit.ocsf_file:
        from ..audit.syslog.forwarder import destinations

        destinations(audit, [folder])
