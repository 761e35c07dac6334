"""The errors that execbroker raises. Each message names the cause and reads well alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .result import ExecResult


class BrokerError(Exception):
    """execbroker refused to start, or could not do what was asked."""


class RulesError(BrokerError):
    """A rules file cannot be loaded."""


class SettingsError(BrokerError):
    """A settings file cannot be loaded."""


class SandboxError(BrokerError):
    """The sandbox cannot be set up."""


class ExpiredError(SandboxError):
    """The session's container has reached its `lifetime`."""

    result: ExecResult | None = None
    """The output so far, if this ended a command of `exec` or `exec_code`."""


class AuditError(BrokerError):
    """The audit log cannot be written or read."""
