"""execbroker decides what an agent may execute. This is its whole public API."""

from .approval.inbox import Inbox
from .approval.program import ProgramApprover
from .bash import find_bash
from .blocking import BlockingSession
from .errors import AuditError, BrokerError, RulesError, SandboxError, SettingsError
from .executor import CommandExecutor
from .model import Command, ExecRequest, ExecResult, Grant, Verdict
from .policy import Policy
from .process import SandboxProcess
from .question import Answer, Approver, Question
from .runtime.dropin import DropInShell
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
