"""execbroker decides what an agent may execute. This is its whole public API."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .approval.inbox import Inbox
    from .approval.program import ProgramApprover
    from .bash import find_bash
    from .blocking import BlockingSession
    from .dropin.listener import DropInShell
    from .errors import AuditError, BrokerError, RulesError, SandboxError, SettingsError
    from .executor import CommandExecutor
    from .model import Command, Connection, ExecRequest, ExecResult, Grant, Verdict
    from .policy import Policy
    from .process import SandboxProcess
    from .question import Answer, Approver, Question
    from .server import EscalateServer
    from .session import EscalationSession
    from .settings import Settings
    from .terminal import Terminal
    from .version import __version__

__all__ = [
    "Answer",
    "Approver",
    "AuditError",
    "BlockingSession",
    "BrokerError",
    "Command",
    "CommandExecutor",
    "Connection",
    "DropInShell",
    "EscalateServer",
    "EscalationSession",
    "ExecRequest",
    "ExecResult",
    "Grant",
    "Inbox",
    "Policy",
    "ProgramApprover",
    "Question",
    "RulesError",
    "SandboxError",
    "SandboxProcess",
    "Settings",
    "SettingsError",
    "Terminal",
    "Verdict",
    "__version__",
    "find_bash",
]

# Each name is imported on first use, so that a command loads only what it needs.
_HOMES = {
    ".approval.inbox": ("Inbox",),
    ".approval.program": ("ProgramApprover",),
    ".bash": ("find_bash",),
    ".blocking": ("BlockingSession",),
    ".errors": ("AuditError", "BrokerError", "RulesError", "SandboxError", "SettingsError"),
    ".executor": ("CommandExecutor",),
    ".model": ("Command", "Connection", "ExecRequest", "ExecResult", "Grant", "Verdict"),
    ".policy": ("Policy",),
    ".process": ("SandboxProcess",),
    ".question": ("Answer", "Approver", "Question"),
    ".dropin.listener": ("DropInShell",),
    ".server": ("EscalateServer",),
    ".session": ("EscalationSession",),
    ".settings": ("Settings",),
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
