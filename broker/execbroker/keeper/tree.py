"""What the broker itself knows about the tree that a request comes from."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import Struct, field

from ..base.hostcall import HostCall
from ..decision.describe import CanWrite
from ..decision.recorder import Ruling
from ..decision.routing import Route, route
from ..model import ExecRequest, Gate, Verdict
from .job import Job
from .places import Place


class Tree(Struct, kw_only=True):
    place: Place
    can_write: CanWrite
    env: Mapping[str, str]
    """The variables that the tree began with."""
    notify: Callable[[str], None]
    """Tells whoever reads the command's output."""
    host_call: HostCall
    first: Verdict | None = None
    """The verdict for the tree's first exec, if the broker chose that program itself."""
    allowlist: bool = False
    """Whether its sandboxes get only the allowlist of variables, whatever the surface."""
    rooted: bool = True
    """Whether the first exec is the ancestor of all the rest."""
    root: Ruling | None = None
    """The first exec. Set from the start if the tree is a command that the broker moved."""
    moved: set[Job] = field(default_factory=set)
    """Shared with the tree's job, as `Job.moved`."""
    above: tuple[set[Job], ...] = ()
    """The same of each tree that this one was moved from."""

    def descend_from(self, ruling: Ruling) -> None:
        """If `ruling` is for the tree's first exec, make it the parent of the rest."""
        if self.rooted and self.root is None:
            self.root = ruling

    def route(self, request: ExecRequest, verdict: Verdict, gate: Gate) -> Route:
        if self.place.where == "sandbox" or self.root is None:
            return route(request, verdict, gate)
        return route(request, verdict, gate, (self.root.request, self.root.route.verdict))
