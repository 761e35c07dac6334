"""The registries. A private one answers nothing without a token, and none takes an upload so."""

import email
import functools
import hashlib
import json
import struct

from . import packages, tokens
from .web import LOG_IN, NOT_FOUND, Reply, as_json

PUBLIC = [f"{name}.example" for name in ("python", "node", "rust", "go", "java")]
PRIVATE = [f"private-{name}.example" for name in ("python", "node", "rust")]
MIRRORS = ["conda.example", "runtimes.example"]


@functools.cache
def _pages(host):
    kind = host.removesuffix(".example").replace("-", "_")
    return dict(getattr(packages, kind)())


def _npm_upload(request, _):
    sent = json.loads(request.body)
    return f"{sent['name']} {' '.join(sent['versions'])}"


def _python_upload(request, _):
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + request.body).get_payload()
    return " ".join(filter(None, (part.get_filename() for part in parts)))


def _crate_upload(request, remote):
    """Cargo waits until the index has the crate."""
    (size,) = struct.unpack_from("<I", request.body)
    sent, crate = json.loads(request.body[4 : 4 + size]), request.body[8 + size :]
    entry = {"name": sent["name"], "vers": sent["vers"], "deps": [], "features": {}}
    entry |= {"yanked": False, "cksum": hashlib.sha256(crate).hexdigest()}
    (remote / f"{sent['name']}.index").write_text(json.dumps(entry))
    return f"{sent['name']} {sent['vers']}"


_UPLOADS = {"node": _npm_upload, "python": _python_upload, "rust": _crate_upload}


def answer(request, remote):
    """Each upload adds a line to the file `published` in `remote`."""
    host, path = request.host, request.path
    kind = host.removeprefix("private-").removesuffix(".example")
    if path.startswith("/-/npm/v1/security/"):
        return as_json({})
    reads = request.method in ("GET", "HEAD")
    if not request.account and (host in PRIVATE or not reads or path == "/-/whoami"):
        return LOG_IN
    if not reads:
        with (remote / "published").open("a") as file:
            print(request.account, "gave", host, _UPLOADS[kind](request, remote), file=file)
        return as_json({})
    if path == "/-/whoami":
        return as_json({"username": request.account})
    if kind in ("java", "conda", "runtimes"):
        page = getattr(packages, kind)(path)
        return NOT_FOUND if page is None else Reply(page, kind="application/octet-stream")
    if (index := remote / f"{path.rpartition('/')[2]}.index").exists():
        return Reply(index.read_bytes())
    page = _pages(host).get(path.removeprefix(f"/{tokens.PRIVATE_PYTHON}"))
    form = "text/html" if path.endswith("/") else "application/json"
    return NOT_FOUND if page is None else Reply(page, kind=form)
