"""What a command would get, worked out without running or logging anything."""

from __future__ import annotations

import os
from collections.abc import Sequence

import anyio.from_thread

from ..base.application_call import ApplicationCall
from ..errors import BrokerError
from ..model import ExecRequest
from ..sandbox import Scratch
from ..setup import Setup
from . import describe
from .judge import judge, judge_at_once
from .plan import Mode, Plan, plan


def preview(
    setup: Setup, argv: Sequence[str], cwd: str | os.PathLike[str] | None
) -> tuple[ExecRequest, Plan]:
    if isinstance(argv, str) or not argv or any("\0" in word for word in argv):
        raise BrokerError("check takes a program and its arguments, as a list")
    writable, scratch = setup.session_writable(), Scratch()
    try:
        profile = setup.fit(setup.profile(scratch.tmpdir), scratch)
        writable.add_sandbox(profile, setup.builtin_backend.writable(profile))
    finally:
        scratch.remove()
    directory = os.path.realpath(os.path.join(setup.workspace.root, cwd or ""))
    request = describe.from_command_line(argv, directory, setup.gate, writable.can_write)
    if (verdict := judge_at_once(setup.policy, request)) is None:
        with anyio.from_thread.start_blocking_portal() as portal:
            verdict = portal.call(judge, setup.policy, request, ApplicationCall(setup.carry))
    return request, plan(request, verdict, None, None, Mode(setup.gate, setup.approvals_off))
