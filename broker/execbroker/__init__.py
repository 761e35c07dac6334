"""execbroker decides what an agent may execute. This is its whole public API."""

import importlib
from typing import TYPE_CHECKING

# `X as X` tells a type checker that the name is exported. The sorter would give each a statement.
# ruff: noqa: I001
if TYPE_CHECKING:
    from .approval.inbox import Inbox as Inbox
    from .approval.program import ProgramApprover as ProgramApprover
    from .base.application_call import Carry as Carry
    from .bash import find_bash as find_bash
    from .blocking import (
        BlockingSession as BlockingSession,
        CodeOptions as CodeOptions,
        ExecOptions as ExecOptions,
    )
    from .dropin.listener import DropInShell as DropInShell
    from .errors import (
        AuditError as AuditError,
        BrokerError as BrokerError,
        ExpiredError as ExpiredError,
        RulesError as RulesError,
        SandboxError as SandboxError,
        SettingsError as SettingsError,
    )
    from .events import (
        ConnectEvent as ConnectEvent,
        Event as Event,
        ExecEvent as ExecEvent,
        ExitEvent as ExitEvent,
        FileEvent as FileEvent,
        TurnEvent as TurnEvent,
    )
    from .executor import CommandExecutor as CommandExecutor
    from .model import (
        Action as Action,
        Approval as Approval,
        Command as Command,
        Connection as Connection,
        DecidedBy as DecidedBy,
        ExecRequest as ExecRequest,
        Gate as Gate,
        Grant as Grant,
        LayerName as LayerName,
        Stream as Stream,
        Surface as Surface,
        Verdict as Verdict,
        Where as Where,
    )
    from .policy import Policy as Policy
    from .policy.source import AnyPolicy as AnyPolicy, ConnectPolicy as ConnectPolicy
    from .process import SandboxProcess as SandboxProcess
    from .question import (
        Answer as Answer,
        Approver as Approver,
        Choice as Choice,
        Question as Question,
        Reply as Reply,
    )
    from .result import Denial as Denial, ExecResult as ExecResult
    from .server import EscalateServer as EscalateServer
    from .session import EscalationSession as EscalationSession
    from .settings import (
        ApprovalSettings as ApprovalSettings,
        AuditSettings as AuditSettings,
        EnvSettings as EnvSettings,
        GateName as GateName,
        LimitSettings as LimitSettings,
        NetworkSettings as NetworkSettings,
        PathSettings as PathSettings,
        SandboxName as SandboxName,
        Settings as Settings,
        UndoSettings as UndoSettings,
    )
    from .terminal import Terminal as Terminal
    from .version import __version__ as __version__

# Each name is imported on first use, so that a command loads only what it needs.
_HOMES = {
    ".approval.inbox": ("Inbox",),
    ".approval.program": ("ProgramApprover",),
    ".base.application_call": ("Carry",),
    ".bash": ("find_bash",),
    ".blocking": ("BlockingSession", "CodeOptions", "ExecOptions"),
    ".dropin.listener": ("DropInShell",),
    ".errors": (
        "AuditError",
        "BrokerError",
        "ExpiredError",
        "RulesError",
        "SandboxError",
        "SettingsError",
    ),
    ".events": ("ConnectEvent", "Event", "ExecEvent", "ExitEvent", "FileEvent", "TurnEvent"),
    ".executor": ("CommandExecutor",),
    ".model": (
        "Action",
        "Approval",
        "Command",
        "Connection",
        "DecidedBy",
        "ExecRequest",
        "Gate",
        "Grant",
        "LayerName",
        "Stream",
        "Surface",
        "Verdict",
        "Where",
    ),
    ".policy": ("Policy",),
    ".policy.source": ("AnyPolicy", "ConnectPolicy"),
    ".process": ("SandboxProcess",),
    ".question": ("Answer", "Approver", "Choice", "Question", "Reply"),
    ".result": ("Denial", "ExecResult"),
    ".server": ("EscalateServer",),
    ".session": ("EscalationSession",),
    ".settings": (
        "ApprovalSettings",
        "AuditSettings",
        "EnvSettings",
        "GateName",
        "LimitSettings",
        "NetworkSettings",
        "PathSettings",
        "SandboxName",
        "Settings",
        "UndoSettings",
    ),
    ".terminal": ("Terminal",),
    ".version": ("__version__",),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(home, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
