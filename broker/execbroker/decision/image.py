"""Requests from a container, whose programs are the image's and not the machine's."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from ..base.paths import within_any
from ..model import ExecRequest
from ..policy.source import PolicySource
from ..sandbox import Backend, Profile
from ..sandbox.backends.container import STAND_INS, Container, shared
from ..sandbox.entries import Effect
from ..sandbox.environment import safe_path
from . import describe
from .judge import judge_at_once


class ImageView:
    """Tells the image's programs from the machine's, for a session in containers."""

    def __init__(
        self,
        container: Backend,
        policy: PolicySource,
        profile: Profile,
        can_write: Callable[[str], bool],
    ) -> None:
        assert isinstance(container, Container)
        self._container = container
        self._policy = policy
        self._shared = (*shared(profile.paths), *profile.paths.paths(Effect.PRIVATE))
        self._can_write = can_write
        self._path = os.environ.get("PATH", "")
        self._named: dict[str, list[str]] = {}
        for program in policy.escalated_names:
            paths = self._named.setdefault(os.path.basename(program), [])
            paths += [program] if "/" in program else []
        container.stand_ins = [name for name in self._named if name not in ("", ".", "..")]

    def resolve(self, request: ExecRequest) -> ExecRequest | None:
        """What to judge in place of `request`, or None if that names one of the machine's files."""
        if within_any(request.path, self._shared):
            return None
        if os.path.dirname(request.path) == STAND_INS:
            request = replace(request, program=request.path)  # Do not judge the link's target.
        request = replace(request, _writable=self._writable)
        if os.path.basename(request.path) in self._named:
            own = judge_at_once(self._policy, request)
            # A denial by a rule or the floor is final. One by the default is not, because a rule
            # may name the program by its path on the machine.
            if own and (own.action != "deny" or own.decided_by == "default"):
                for twin in self.on_host(request):
                    verdict = judge_at_once(self._policy, twin)
                    if verdict and verdict.action == "escalate" and verdict.grant is None:
                        return twin
        return request

    def holds(self, request: ExecRequest) -> bool:
        """Whether the request names a file of the image."""
        return request._writable == self._writable  # noqa: SLF001

    def on_host(self, request: ExecRequest) -> Iterator[ExecRequest]:
        """The same request, for each of the machine's programs of that name."""
        name = os.path.basename(request.path)
        first = shutil.which(name, path=safe_path(self._path, self._can_write))
        for path in filter(None, (first, *map(shutil.which, self._named.get(name, ())))):
            argv = (path, *request.argv[1:])
            twin = describe.from_command_line(argv, request.cwd, request.gate, self._can_write)
            yield replace(
                twin,
                argv=argv if twin.shebang else (name, *argv[1:]),
                pid=request.pid,
                where=request.where,
                parent=request.parent,
            )

    @cached_property
    def _folders(self) -> frozenset[str]:
        return frozenset(self._container.environment({})["PATH"].split(":"))

    def _writable(self, request: ExecRequest) -> bool:
        """The broker cannot follow the image's links, so it trusts only a direct path."""
        if request.path != request.program and os.path.dirname(request.path) not in self._folders:
            return True
        files = (request.path, request.program, request.interpreter, *request.shebang[:1])
        changing = (*self._shared, *self._container.image.volumes)
        return any(
            not os.path.isabs(file) or within_any(file, changing) or self._can_write(file)
            for file in filter(None, files)
        )
