"""Rules in, verdict out."""

from .floor import floor
from .policy import Policy

__all__ = ["Policy", "floor"]
