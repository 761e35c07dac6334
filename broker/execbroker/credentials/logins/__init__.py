"""Finding the user's own logins."""

from __future__ import annotations

from collections.abc import Mapping

from ...sandbox.session_writable import SessionWritable
from ...setup import Setup
from ..login import Found
from ..placeholders import Placeholders


def find(
    setup: Setup, env: Mapping[str, str], placeholders: Placeholders, writable: SessionWritable
) -> Found:
    """The logins of the tools in `setup.policy.logins`. `env` is the broker's own variables.

    It is called once, off the loop, before the session's profile is built.
    """
    return Found()
