"""Rules in, verdict out."""

from .policy import Policy

__all__ = ["Policy"]
