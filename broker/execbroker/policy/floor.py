"""The floor: what no rule, approval or mode lifts."""

from __future__ import annotations

import os

from ..model import ExecRequest, Verdict


def floor(request: ExecRequest) -> Verdict | None:
    """The denial, if `request` is below the floor."""
    if os.path.basename(request.path).startswith("mkfs"):
        return Verdict(action="deny", reason="making a file system", decided_by="floor")
    return None
