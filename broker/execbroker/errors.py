"""The errors that execbroker raises. Each message names the cause and reads well alone."""


class BrokerError(Exception):
    """execbroker refused to start, or could not do what was asked."""


class RulesError(BrokerError):
    """A rules file cannot be loaded."""


class SettingsError(BrokerError):
    """A settings file cannot be loaded."""


class SandboxError(BrokerError):
    """The sandbox cannot be set up."""


class AuditError(BrokerError):
    """The audit log cannot be written or read."""
