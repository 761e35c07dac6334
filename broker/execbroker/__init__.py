"""execbroker decides what an agent may execute. This is its whole public API."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .approval.inbox import Inbox
    from .approval.program import ProgramApprover
    from .base.application_call import Carry
    from .bash import find_bash
    from .blocking import BlockingSession, CodeOptions, ExecOptions
    from .dropin.listener import DropInShell
    from .errors import (
        AuditError,
        BrokerError,
        ExpiredError,
        RulesError,
        SandboxError,
        SettingsError,
    )
    from .events import ConnectEvent, Event, ExecEvent, ExitEvent, FileEvent
    from .executor import CommandExecutor
    from .model import (
        Action,
        Approval,
        Command,
        Connection,
        DecidedBy,
        ExecRequest,
        Gate,
        Grant,
        LayerName,
        Stream,
        Surface,
        Verdict,
        Where,
    )
    from .policy import Policy
    from .policy.source import AnyPolicy, ConnectPolicy
    from .process import SandboxProcess
    from .question import Answer, Approver, Choice, Question, Reply
    from .result import Denial, ExecResult
    from .server import EscalateServer
    from .session import EscalationSession
    from .settings import (
        ApprovalSettings,
        AuditSettings,
        EnvSettings,
        GateName,
        LimitSettings,
        NetworkSettings,
        PathSettings,
        SandboxName,
        Settings,
        UndoSettings,
    )
    from .terminal import Terminal
    from .version import __version__

__all__ = [
    "Action",
    "Answer",
    "AnyPolicy",
    "Approval",
    "ApprovalSettings",
    "Approver",
    "AuditError",
    "AuditSettings",
    "BlockingSession",
    "BrokerError",
    "Carry",
    "Choice",
    "CodeOptions",
    "Command",
    "CommandExecutor",
    "ConnectEvent",
    "ConnectPolicy",
    "Connection",
    "DecidedBy",
    "Denial",
    "DropInShell",
    "EnvSettings",
    "EscalateServer",
    "EscalationSession",
    "Event",
    "ExecEvent",
    "ExecOptions",
    "ExecRequest",
    "ExecResult",
    "ExitEvent",
    "ExpiredError",
    "FileEvent",
    "Gate",
    "GateName",
    "Grant",
    "Inbox",
    "LayerName",
    "LimitSettings",
    "NetworkSettings",
    "PathSettings",
    "Policy",
    "ProgramApprover",
    "Question",
    "Reply",
    "RulesError",
    "SandboxError",
    "SandboxName",
    "SandboxProcess",
    "Settings",
    "SettingsError",
    "Stream",
    "Surface",
    "Terminal",
    "UndoSettings",
    "Verdict",
    "Where",
    "__version__",
    "find_bash",
]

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
    ".events": ("ConnectEvent", "Event", "ExecEvent", "ExitEvent", "FileEvent"),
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

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(home, __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
