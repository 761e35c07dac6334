"""What the broker itself knows about the tree of processes that a request comes from."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct, field

from ..base.application_call import ApplicationCall
from ..base.ending import Ending
from ..base.paths import within_any
from ..decision import describe
from ..decision.routing import Ruling
from ..model import ExecRequest, Gate, Verdict, Where
from ..sandbox.table import PRIVATE
from ..wire.protocol import Frame
from .places import Place
from .refusals import Refusals

if TYPE_CHECKING:
    from ..decision.image import ImageView


class Tree(Struct, kw_only=True):
    place: Place
    can_write: describe.CanWrite
    image: ImageView | None = None
    """Set if the tree began in a container."""
    env: Mapping[str, str]
    """The variables that the tree began with."""
    notify: Callable[[str], None]
    """Tells whoever reads the command's output."""
    app_call: ApplicationCall
    refusals: Refusals = field(default_factory=Refusals)
    """Those of the whole command, which this tree may be only a part of."""
    first: Verdict | None = None
    """The verdict for the tree's first exec, if the broker chose that program itself."""
    allowlist: bool = False
    """Whether its sandboxes get only the allowlist of variables, whatever the surface."""
    rooted: bool = True
    """Whether the first exec is the ancestor of all the rest."""
    root: Ruling | None = None
    """The first exec. It is set from the start if the tree is a command that the broker moved."""
    leader: Ruling | None = None
    """The first exec that the trace gate asked about."""
    moved: set[Callable[[], None]] = field(default_factory=set)
    """What ends each live job that was started for this tree's execs, or for theirs."""
    above: tuple[set[Callable[[], None]], ...] = ()
    """The `moved` of each tree that this one was moved out of."""
    on_exec: Callable[[Ruling], None] | None = None
    """Is told of each exec before its verdict takes effect."""
    on_run: Callable[[ExecRequest], None] | None = None
    """Is told of each program that is about to run in the tree's own place."""
    intercept: Callable[[ExecRequest], Callable[..., Awaitable[None]] | None] | None = None
    """Picks out the execs that are only messages for the broker, and says what serves their
    wrapper. No program runs for those, so they are not judged."""

    @property
    def under(self) -> Ruling | None:
        """The escalated command that this tree is, if it is one."""
        return None if self.place.where == "sandbox" else self.root

    def read(self, frame: Frame, gate: Gate, parent: Ruling | None) -> ExecRequest:
        """The request in an EXEC frame from this tree."""
        above = parent.request if parent else None
        request = describe.from_frame(frame, gate, self.place.where, above, self.can_write)
        if self.image and request.where != "host" and (seen := self.image.resolve(request)):
            return seen
        return describe.as_read_outside(request, self.can_write) if gate == "shell" else request

    def file_of(self, request: ExecRequest, where: Where | None) -> str | None:
        """The path by which the broker can read the program that runs in `where`, if any."""
        program = request.program
        if where == "host":
            return program
        if self.rooted and (root := self.place.keeper.root):
            if request.gate == "trace" and program.endswith(" (deleted)"):
                return f"{root}/proc/{request.pid}/exe"  # It has no name, as when run from memory.
            return root + program
        if self.image and self.image.holds(request):
            return None
        # A container or the application's sandbox may have a /tmp that is not the machine's.
        return None if (self.image or not self.rooted) and within_any(program, PRIVATE) else program

    def explain_failure(self, ending: Ending) -> None:
        if ending.status:
            for line in self.refusals.explain():
                self.notify(line)

    def descend_from(self, ruling: Ruling) -> None:
        """If `ruling` is for the tree's first exec, make it the parent of the rest."""
        if self.rooted and self.root is None:
            self.root = ruling
