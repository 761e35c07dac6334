"""What logs show of the requests to opened hosts, reduced to the terms of rules."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.hostnames import join_port
from ..base.urlpaths import readings
from ..policy.hosts.git_steps import step_of
from ..policy.hosts.globs import bare_repository
from ..policy.hosts.reading import can_be_covered
from ..policy.hosts.rules import WEB_PORTS, is_loopback
from ..traffic_text import BRANCHES, headline
from .log import Request

MOST_PATHS = 8
"""More paths than this give way to their folders."""

_READS = ("GET", "HEAD")
_MOST_HELD = 4096
_PLAIN = re.compile(r"[\w@%+~=,:.-]*", re.ASCII)
"""A part of a path or a branch that stands for itself in a pattern. A mask does not."""


class HostTerms(NamedTuple):
    """What a limited `host()` rule says besides its paths."""

    host: str
    port: int
    ask: bool
    methods: tuple[str, ...]

    @property
    def reads(self) -> bool:
        return self.methods == _READS


def _is_plain(text: str) -> bool:
    parts = text.split("/")
    return all(_PLAIN.fullmatch(part) and part not in (".", "..") for part in parts) and (
        "//" not in text
    )


def _folder(path: str, depth: int) -> str:
    """The pattern for all that is in its folder at this depth, or the path if it is no deeper."""
    parts = path.split("/")
    return path if len(parts) <= depth + 1 else "/".join([*parts[: depth + 1], "*"])


def _nameable(path: str) -> str | None:
    """The path if a rule can name it, or else the nearest such folder."""
    found = (_folder(path, depth) for depth in range(path.count("/"), -1, -1))
    return next((each for each in found if _is_plain(each.removesuffix("*"))), None)


def _widened(paths: set[str], *, reads: bool) -> set[str]:
    """At most a few patterns for reads. Writes get no more than a folder that had many of them."""
    if not reads:
        folders: dict[str, set[str]] = defaultdict(set)
        for path in paths:
            folders[_folder(path, max(path.count("/") - 1, 1))].add(path)
        crowded = {name for name, own in folders.items() if len(own) > MOST_PATHS or name in own}
        return crowded.union(*(own for name, own in folders.items() if name not in crowded))
    depth = max(path.count("/") for path in paths)
    while len(paths) > MOST_PATHS:
        depth -= 1
        paths = {_folder(path, depth) for path in paths}
    starts = {path[:-1] for path in paths if path.endswith("*")}
    return {p for p in paths if not any(p.startswith(s) and p != f"{s}*" for s in starts)}


@dataclass(slots=True)
class _Repository:
    allowed: set[str] = field(default_factory=set)
    """The branches that were pushed with no question."""
    asked: set[str] = field(default_factory=set)


@dataclass(slots=True)
class TrafficUsage:
    requests: int = 0
    credentials: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each request that gets no rule, in words, with the reason."""
    _paths: dict[HostTerms, set[str]] = field(default_factory=dict)
    _repositories: dict[str, _Repository] = field(default_factory=dict)

    def add(self, seen: Request) -> None:
        self.requests += 1
        if seen.action == "deny":
            self._leave_out(seen, seen.approval or "refused")
        elif seen.failed:
            # The address may have been refused, and an exact name could lift that refusal.
            self._leave_out(seen, "never reached")
        elif seen.grant is None:  # A grant's hosts stay with the rule that gives the grant.
            self._add_allowed(seen)

    def _add_allowed(self, seen: Request) -> None:
        step = step_of(seen.sent(), seen.path)
        if seen.scheme != "ssh":
            self.credentials.update(seen.spent)
        if step and step.kind in ("before push", "push"):
            self._add_push(seen, bare_repository(step.repository))
        elif seen.scheme == "ssh":
            self._leave_out(seen, "only a git_push rule could allow it")
        elif step and _is_plain(step.repository) and step.repository.strip("/"):
            # A fetch takes several paths, and Git LFS has one for each object that it uploads.
            rest = "/*" if step.kind == "fetch" else seen.path.removeprefix(step.repository)
            self._add_path(seen, step.repository + re.sub(r"/objects/.*", "/objects/*", rest))
        elif seen.reads and (path := _nameable(seen.path)):
            self._add_path(seen, path if _is_unambiguous(seen.path) else "/*")
        elif _is_plain(seen.path):
            self._add_path(seen, seen.path)
        else:
            self._leave_out(seen, "no rule can name its path")

    def _add_path(self, seen: Request, path: str) -> None:
        methods: tuple[str, ...] = (seen.method,)
        if seen.reads and seen.method in (*_READS, "POST"):
            methods = _READS  # Rules take a fetch or a query for a GET, and a WebSocket for a POST.
        elif seen.method == "GET":
            methods = ("POST",)
        terms = HostTerms(seen.host, seen.port, seen.approval is not None, methods)
        paths = self._paths.setdefault(terms, set())
        paths.add(path)
        if len(paths) % _MOST_HELD == 0:
            self._paths[terms] = _widened(paths, reads=terms.reads)

    def _add_push(self, seen: Request, path: str) -> None:
        if not path or not _is_plain(path):
            self._leave_out(seen, "no rule can name its repository")
            return
        is_usual = seen.scheme == "ssh" or (seen.port in WEB_PORTS and not is_loopback(seen.host))
        host = join_port(seen.host, None if is_usual and ":" not in seen.host else seen.port)
        repository = self._repositories.setdefault(f"{host}/{path}", _Repository())
        for ref in seen.push.refs if seen.push else ():
            if can_be_covered(ref) and _is_plain(branch := ref.name.removeprefix(BRANCHES)):
                (repository.asked if seen.approval else repository.allowed).add(branch)

    def _leave_out(self, seen: Request, why: str) -> None:
        sent = seen.sent()
        if sent.reads and sent.scheme != "ssh":
            self.left_out[f"read from {join_port(seen.host, seen.port)}"] = why
        elif len(self.left_out) < _MOST_HELD:
            self.left_out[headline(sent)] = why

    def hosts(self) -> Iterator[tuple[HostTerms, list[str]]]:
        """The terms of each `host()` rule, with its paths. With none, it is about every path."""
        for terms, paths in sorted(self._paths.items()):
            patterns = _widened(paths, reads=terms.reads)
            yield terms, [] if "/*" in patterns else sorted(patterns)

    def pushes(self) -> Iterator[tuple[str, list[str]]]:
        """Each repository, with the branches that need no question."""
        for name, repository in sorted(self._repositories.items()):
            yield name, sorted(repository.allowed - repository.asked)


def _is_unambiguous(path: str) -> bool:
    """Whether a pattern that covers the path also covers each other reading of it."""
    try:
        return not re.search(r"%25|/\.\.?(/|$)|//|[;\\]", "\n".join(readings(path)), re.MULTILINE)
    except ValueError:
        return False
