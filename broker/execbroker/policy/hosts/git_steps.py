"""Which step of git's protocols a request is, and for which repository. No I/O."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from ...traffic import HostRequest

Kind = Literal["fetch", "before push", "push", "upload"]
"""A fetch includes Git LFS's downloads, and an upload is Git LFS's."""

_OVER_SSH: dict[str, Kind] = {"git-upload-pack": "fetch", "git-receive-pack": "before push"}
_BY_QUERY: dict[str, Kind] = {
    "": "fetch",
    "service=git-upload-pack": "fetch",
    "service=git-receive-pack": "before push",
}
_ENDPOINT = (
    r"/(info/refs|git-upload-pack|git-receive-pack|info/lfs/(?:locks|locks/verify|verify)"
    r"|(?:info/lfs|gitlab-lfs)/objects(?:/[\w-]+){1,3})\Z"
)
_RECEIVE_PACK = r"(?i)/git-receive-pack/*\Z"


class Step(NamedTuple):
    kind: Kind
    repository: str
    """Its path on the host, as the request spells it."""


def step_of(request: HostRequest, path: str) -> Step | None:
    """`path` is one reading of the request's path."""
    if request.push is not None:
        named: Kind = "push" if request.push.refs else "before push"
        if request.scheme == "ssh":
            return Step(named, path)
        found = re.search(_RECEIVE_PACK, path)
        return Step(named, path[: found.start()] if found else path)
    if request.scheme == "ssh":
        kind = _OVER_SSH.get(request.method)
        return Step(kind, path) if kind else None
    if (found := re.search(_ENDPOINT, path)) and (kind := _over_http(request, found[1])):
        return Step(kind, path[: found.start()])
    return None


def _over_http(request: HostRequest, endpoint: str) -> Kind | None:
    gets = request.reads and request.method in ("GET", "HEAD")
    posts = request.method == "POST"
    if endpoint == "info/refs":
        return _BY_QUERY.get(request.query) if gets else None
    if endpoint in _OVER_SSH:
        return _OVER_SSH[endpoint] if posts and request.reads else None
    if endpoint == "info/lfs/locks":
        return "fetch" if gets else None
    if endpoint == "info/lfs/locks/verify":  # It only lists locks, and Git LFS asks at each push.
        return "before push" if posts else None
    if request.reads:
        return "fetch"
    return "upload" if posts or request.method == "PUT" else None


def hides_refs(request: HostRequest, path: str) -> bool:
    """Whether a server could take this for a push, though no refs were read from it."""
    unread = request.push is None and not request.reads and request.scheme != "ssh"
    return unread and re.search(_RECEIVE_PACK, path) is not None
