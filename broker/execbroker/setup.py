"""What a server fixes for all of its sessions."""

from __future__ import annotations

import os
from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import replace

from .base import locations
from .base.hostcall import Carry
from .decision.judge import AnyPolicy
from .executor import CommandExecutor
from .model import Gate, Grant, Surface
from .policy import Policy
from .question import Approver
from .sandbox import Profile, Workspace, Writable, default_profile, granted_writable
from .sandbox.auto import Auto, UndecidedWritable
from .sandbox.writable import touches
from .settings import Settings


class Setup(Struct, frozen=True, kw_only=True):
    policy: AnyPolicy
    workspace: Workspace
    audit: str | None
    gate: Gate
    sandbox: str
    executor: CommandExecutor
    notify: Callable[[str], None]
    surface: Surface
    settings: Settings
    approver: Approver | None = None
    heartbeat: Callable[[], object] | None = None
    carry: Carry | None = None
    sockets: tuple[str, ...] = ()
    auto: Auto = field(default_factory=Auto)

    @property
    def may_fall_back(self) -> bool:
        """Only the command line has someone to read what Landlock cannot enforce."""
        return self.sandbox == "auto" and self.surface == "cli"

    @property
    def backend(self) -> str:
        """`sandbox`, unless that is `auto` and has fallen back."""
        return "landlock" if self.auto.fell_back else self.sandbox

    @property
    def grants(self) -> tuple[Grant, ...]:
        return self.policy.grants if isinstance(self.policy, Policy) else ()

    def profile(self, tmpdir: str, *protect: str | os.PathLike[str]) -> Profile:
        rules = self.policy.files if isinstance(self.policy, Policy) else ()
        profile = default_profile(
            self.workspace, tmpdir=tmpdir, protect=[*rules, *self.settings.files, *protect]
        )
        return replace(profile, sockets=self.sockets)

    def reach(self, profile: Profile, backend: str | None = None) -> Writable:
        """`backend` names the one that was chosen, if any has been."""
        if backend is None and self.may_fall_back:
            return UndecidedWritable(profile, self.auto)
        if (backend or self.sandbox) == "landlock":
            return Writable.of(profile.writable)  # it makes no holes
        return Writable.unknown() if self.sandbox == "none" else Writable(profile)


def program_approver(name: str, policy: AnyPolicy | None, workspace: Workspace) -> Approver:
    """Refuses a program that the sandbox, or a command with a rule's grant, could change."""
    from .approval.program import ProgramApprover

    program = ProgramApprover(name)
    granted = granted_writable(policy.grants if isinstance(policy, Policy) else (), workspace)
    writable = (*workspace.folders, os.path.realpath(locations.cache_dir()), *granted._writable)
    for file in program._files:
        if touches(file, writable):
            raise program._refusal(file)
    return program
