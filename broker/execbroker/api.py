"""The whole public API. Applications import these names from `execbroker` itself."""

# `X as X` tells a type checker that the name is exported. The sorter would give each a statement.
# ruff: noqa: I001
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
    RequestEvent as RequestEvent,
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
    Http as Http,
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
    TmpSettings as TmpSettings,
    UndoSettings as UndoSettings,
)
from .terminal import Terminal as Terminal
from .traffic import (
    Credential as Credential,
    HostRequest as HostRequest,
    Push as Push,
    RefUpdate as RefUpdate,
    Scheme as Scheme,
)
