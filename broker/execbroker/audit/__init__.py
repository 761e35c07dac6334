"""The audit log. Only the writer is imported here, to keep a session's start-up short."""

from .encoding import to_json
from .fields import exec_fields
from .writer import AuditLog

__all__ = ["AuditLog", "exec_fields", "to_json"]
