"""Requests and pushes as values, for tests of what judges, asks about and records them."""

from execbroker.model import Connection
from execbroker.traffic import HostRequest, Push, RefUpdate

ZERO, OLD, NEW = "0" * 40, "1" * 40, "2" * 40


def http(method, target, host="api.example", *, by=None, reads=None, login=(), **more):
    path, _, query = target.partition("?")
    return HostRequest(
        connection=Connection(host, 443, by),
        scheme="https",
        method=method,
        path=path,
        query=query,
        reads=method in ("GET", "HEAD") if reads is None else reads,
        credentials=tuple(login),
        **more,
    )


def ref(text, new=NEW):
    """`name` moves a branch, `+name` creates it and `-name` deletes it. `tags/v1` is a tag."""
    change = {"+": "create", "-": "delete"}.get(text[0], "update")
    name = text.lstrip("+-")
    name = f"refs/{name}" if name.startswith(("tags/", "notes/")) else f"refs/heads/{name}"
    return RefUpdate(
        name, change, ZERO if change == "create" else OLD, ZERO if text[0] == "-" else new
    )


def push(*refs, repository="acme/app", new=NEW, **more):
    pushed = Push(f"forge.example/{repository}", tuple(ref(each, new) for each in refs))
    return http("POST", f"/{repository}.git/git-receive-pack", "forge.example", push=pushed, **more)


def over_ssh(*refs, repository="acme/app", by=None):
    return HostRequest(
        connection=Connection("forge.example", 22, by),
        scheme="ssh",
        method="git-receive-pack" if refs else "git-upload-pack",
        path=f"{repository}.git",
        reads=not refs,
        push=Push(f"forge.example/{repository}", tuple(map(ref, refs))) if refs else None,
    )
