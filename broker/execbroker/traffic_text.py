"""Requests and pushes in words and as JSON, for questions, notices and the log. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from .base.text import printable
from .secrets.masking import MASK, mask_text
from .traffic import HostRequest, Push, RefUpdate, repository_name

BRANCHES = "refs/heads/"
TAGS = "refs/tags/"

_LONGEST_PATH = 1024
_CUT = " ..."  # No request's path has a space.
# These tell a fetch from the start of a push.
_GIT_QUERIES = ("service=git-upload-pack", "service=git-receive-pack")
_LFS_UPLOAD = r"((?:/[\w~-][\w.~-]*)+)/(?:info/lfs|gitlab-lfs)/(?:verify|objects(?:/[\w-]+){1,3})"
_LONGEST_METHOD = 32
_NAMED_REFS = 3
_ROW_WIDTH = 64
_TRUNKS = ("main", "master", "trunk", "develop")
# What can destroy the most comes first.
_KINDS = (
    ("delete", "branch"),
    ("delete", "tag"),
    ("delete", "ref"),
    ("move", "tag"),
    ("update", "ref"),
    ("create", "ref"),
    ("update", "branch"),
    ("create", "tag"),
    ("create", "branch"),
)


def push_of(request: HostRequest) -> Push | None:
    """The push, unless this is only git's probe, which names no ref."""
    return request.push if request.push and request.push.refs else None


def lfs_upload_to(request: HostRequest) -> str | None:
    """The repository, if this is a step of an upload by Git LFS, which has one for each file."""
    if request.reads or request.query or request.method not in ("POST", "PUT"):
        return None
    found = re.fullmatch(_LFS_UPLOAD, request.path, re.ASCII)
    return repository_name(request.connection.host, found[1]) if found else None


def shortened(text: str, length: int) -> str:
    more = len(text) - length
    return f"{text[:length]}... ({more} more characters)" if more > 0 else text


def masked_request(request: HostRequest) -> HostRequest:
    """The request with the secrets in its path, its query and its push masked."""
    return replace(
        request,
        path=masked_path(request.path),
        query=request.query and masked_path(f"/?{request.query}").partition("?")[2],
        push=request.push and masked_push(request.push),
    )


def as_logged(request: HostRequest) -> HostRequest:
    """The request as the log may hold it: masked, bounded, and with no query but git's."""
    path = masked_path(request.path)
    return replace(
        request,
        method=request.method[:_LONGEST_METHOD],
        path=path if len(path) <= _LONGEST_PATH else path[:_LONGEST_PATH] + _CUT,
        query=request.query if request.query in _GIT_QUERIES else "",
        push=request.push and masked_push(request.push),
    )


def masked_path(path: str) -> str:
    """The detector knows some secrets only by their place in a URL, so it is shown one."""
    start = "https://host/" if path[:1] != "/" else "https://host"
    return mask_text(start + path).removeprefix(start)


def masked_reason(reason: str, request: HostRequest) -> str:
    """A reason may quote the path without the rest of the URL, which gave a secret away."""
    if reason and (shown := masked_path(request.path)) != request.path:
        for part in re.findall(r"[\w-]{8,}", request.path):
            if part not in shown:
                reason = reason.replace(part, MASK)
    return reason and mask_text(reason)


def masked_push(push: Push) -> Push:
    refs = tuple(replace(ref, name=mask_text(ref.name)) for ref in push.refs)
    return Push(masked_path(push.repository), refs, tuple(map(mask_text, push.options)))


def push_json(push: Push) -> dict[str, Any]:
    form = {"repository": push.repository, "refs": [asdict(ref) for ref in push.refs]}
    return form | {"options": list(push.options)} if push.options else form


def _kind(ref: RefUpdate) -> tuple[str, str]:
    if ref.name.startswith(TAGS):
        return "move" if ref.change == "update" else ref.change, "tag"
    return ref.change, "branch" if ref.name.startswith(BRANCHES) else "ref"


def _grouped(refs: Sequence[RefUpdate]) -> list[tuple[str, str, list[str]]]:
    """Each verb and noun that applies, with the short names of its refs."""
    groups: dict[tuple[str, str], list[str]] = {kind: [] for kind in _KINDS}
    # A screen may show only the start of a long list, and `main` must not be lost among the rest.
    for ref in sorted(refs, key=lambda ref: ref.name.removeprefix(BRANCHES) not in _TRUNKS):
        kind = _kind(ref)
        start = {"branch": BRANCHES, "tag": TAGS}.get(kind[1], "")
        groups[kind].append(printable(ref.name.removeprefix(start)))
    return [(verb, noun, names) for (verb, noun), names in groups.items() if names]


def _counted(noun: str, names: Sequence[str]) -> str:
    return f"{len(names)} {noun}{'' if len(names) == 1 else 'es' if noun == 'branch' else 's'}"


def only_advances_branches(push: Push) -> bool:
    """Whether it deletes nothing, touches no tag or other ref, and has no option."""
    return not push.options and all(
        ref.change != "delete" and ref.name.startswith(BRANCHES) for ref in push.refs
    )


def push_effects(push: Push) -> str:
    """Such as `delete branch old, create 200 tags`. No kind of change is ever left out."""
    effects = [
        f"{verb} {noun} {shortened(names[0], 100)}"
        if len(names) == 1
        else f"{verb} {_counted(noun, names)}"
        for verb, noun, names in _grouped(push.refs)
    ]
    if push.options:
        effects.append(f"send {_counted('push option', push.options)}")
    return ", ".join(effects)


def push_headline(push: Push) -> str:
    """Such as `push agent/fix to forge.example/acme/app`."""
    repository = printable(shortened(push.repository, 200))
    if only_advances_branches(push) and 0 < len(push.refs) <= _NAMED_REFS:
        names = (shortened(ref.name.removeprefix(BRANCHES), 100) for ref in push.refs)
        return f"push {printable(', '.join(names))} to {repository}"
    return f"push to {repository} ({push_effects(push)})"


def ref_lines(push: Push) -> Iterator[str]:
    """Every option, and every ref by name, with what happens to it."""
    yield from (f"option {printable(option)}" for option in push.options)
    for verb, noun, names in _grouped(push.refs):
        if len(names) <= _NAMED_REFS:
            yield from (f"{verb} {noun} {name}" for name in names)
            continue
        yield f"{verb} {_counted(noun, names)}:"
        line = " "
        for name in names:
            if len(line) + len(name) > _ROW_WIDTH and line.strip():
                yield line
                line = " "
            line += f" {name}"
        yield line


def headline(request: HostRequest, length: int = 200) -> str:
    """What leaves, as one printable phrase that follows "may not". Mask the request first."""
    if push := push_of(request):
        return push_headline(push)
    if request.scheme != "ssh":
        return printable(f"send {request.method} {shortened(request.url, length)}")
    repository = shortened(repository_name(request.connection.host, request.path), length)
    verb = "start a push to" if request.method == "git-receive-pack" else "fetch from"
    return printable(f"{verb} {repository} over SSH")
