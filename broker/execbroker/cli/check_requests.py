"""The request or push that the text of `check --request` or `check --push` stands for."""

from __future__ import annotations

import re
from typing import cast
from urllib.parse import quote

from ..base.hostnames import host_and_port
from ..errors import BrokerError
from ..model import Connection, ExecRequest
from ..traffic import USUAL_PORTS, HostRequest, Push, RefUpdate, Scheme, repository_name

_URL = r"([A-Za-z]+)://(?:[^/?#]*@)?([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?"
_WEBSOCKETS = {"ws": "http", "wss": "https"}


def request_from(text: str, program: ExecRequest | None) -> HostRequest:
    """`text` is `[METHOD] URL`. No body is known, so the only POST that reads is a git fetch."""
    *methods, url = text.split() or [""]
    found = re.fullmatch(_URL, url)
    scheme = found[1].lower() if found else ""
    method = " ".join(methods).upper() or "GET"
    is_known = scheme in ("http", "https", *_WEBSOCKETS) and re.fullmatch(r"[A-Z-]+", method)
    if not found or not is_known:
        raise BrokerError("--request takes a method and a URL, as in 'PUT https://HOST/PATH'")
    plain = cast(Scheme, _WEBSOCKETS.get(scheme, scheme))
    path = _as_sent(found[3] or "/")
    fetches = method == "POST" and path.endswith("/git-upload-pack")
    if method == "POST" and path.endswith("/git-receive-pack"):
        raise BrokerError("a push is judged by its refs, so use --push 'HOST/PATH BRANCH'")
    return HostRequest(
        connection=_connection(found[2], plain, program),
        scheme=plain,
        method=method,
        path=path,
        query=found[4] or "",
        reads=fetches or (method in ("GET", "HEAD", "OPTIONS") and scheme not in _WEBSOCKETS),
    )


def push_from(text: str, program: ExecRequest | None) -> HostRequest:
    """`text` is `REPOSITORY REF…`. The repository is HOST/PATH, or a remote's URL."""
    url, *refs = text.split() or [""]
    if "://" not in url:
        # As in git, a colon before the first slash means SSH. Here, digits after it are a port.
        scp = re.fullmatch(r"((?:[^/@]*@)?[^/:\[]+):(?!\d+/)/?(.*)", url)
        url = f"ssh://{scp[1]}/{scp[2]}" if scp else f"https://{url}"
    found = re.fullmatch(_URL, url)
    if not (found and found[1].lower() in USUAL_PORTS and found[3].strip("/") and refs):
        raise BrokerError("--push takes a repository and refs, as in 'HOST/acme/app main'")
    scheme = cast(Scheme, found[1].lower())
    connection = _connection(found[2], scheme, program)
    path = found[3] if scheme == "ssh" else _as_sent(found[3].rstrip("/"))
    return HostRequest(
        connection=connection,
        scheme=scheme,
        method="git-receive-pack" if scheme == "ssh" else "POST",
        path=path if scheme == "ssh" else f"{path}/git-receive-pack",
        reads=False,
        push=Push(repository_name(connection.host, path), tuple(map(_update, refs))),
    )


def _update(refspec: str) -> RefUpdate:
    """As in `git push`, `:NAME` deletes and `FROM:NAME` updates NAME."""
    name = refspec.removeprefix("+").rpartition(":")[2]
    if not name or name.startswith("-"):
        raise BrokerError(f"{refspec!r} is no ref: give BRANCH, refs/tags/NAME, or :BRANCH")
    full = name if name.startswith("refs/") else f"refs/heads/{name}"
    deletes = refspec.removeprefix("+").startswith(":")
    return RefUpdate(full, "delete" if deletes else "update", "", "")


def _as_sent(path: str) -> str:
    return quote(path, safe="".join(map(chr, range(33, 127))), errors="surrogateescape")


def _connection(authority: str, scheme: Scheme, program: ExecRequest | None) -> Connection:
    try:
        host, port = host_and_port(authority)
    except ValueError as error:
        raise BrokerError(str(error)) from None
    return Connection(host, port or USUAL_PORTS[scheme], program)
