"""Whether the approval of a request or a push may be remembered, and what it then covers."""

from __future__ import annotations

import re

from ..base.urlpaths import readings
from ..traffic import HostRequest, repository_name
from ..traffic_text import BRANCHES, as_logged, only_advances_branches, push_of
from .store import Remembered

MOST_BRANCHES = 8
"""A push to more branches than this is not remembered."""

# At such an endpoint the body or a header names the action, and the path says nothing.
_ANY_ACTION = r"""(?ix)
    \A/*(api/*)?(v\d+/*)?\Z | graphi?ql | (\b|_)((json|xml|g|t)?rpc\d*|gql|soap|mcp|sql)(\b|_)
    | /[$_]?(batch|bulk|query|exec|execute)/*\Z | /api\.php"""


def can_be_remembered(request: HostRequest, *, login: bool) -> bool:
    """`login` says whether it spends a credential that asks. A write that does is publishing."""
    if request.reads and request.scheme != "ssh" and not push_of(request):
        return True
    shown = as_logged(request)
    if (shown.path, shown.push) != (request.path, request.push):
        return False  # The approvals file would hold a secret.
    if push := push_of(request):
        return only_advances_branches(push) and len(push.refs) <= MOST_BRANCHES
    if request.reads:
        return True
    # A GET that writes opens a stream, such as a WebSocket, which may then carry anything.
    if login or request.query or request.method not in ("POST", "PUT", "PATCH", "DELETE"):
        return False
    try:
        return not any(re.search(_ANY_ACTION, path) for path in readings(request.path))
    except ValueError:
        return False


def entry_for(
    request: HostRequest, credentials: tuple[str, ...], key: str, workspace: str
) -> Remembered:
    """The narrowest entry that covers this request, if it spends `credentials`."""
    host, push = request.connection.host, push_of(request)
    method, path = None, None
    if push:
        path = push.repository
    elif not request.reads:
        method, path = request.method, request.path
    elif request.scheme == "ssh":
        path = repository_name(host, request.path)
    return Remembered(
        rule=key,
        program="",
        args=(),
        workspace=workspace,
        where="sandbox",
        host=host,
        port=request.connection.port,
        traffic="push" if push else "read" if request.reads else "write",
        scheme=request.scheme,
        method=method,
        path=path,
        branches=tuple(ref.name.removeprefix(BRANCHES) for ref in push.refs) if push else (),
        credentials=credentials,
    )
