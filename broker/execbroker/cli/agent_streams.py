"""What follows from an agent's streams: where the person is asked, and whether Ctrl-V is ours."""

from __future__ import annotations

import argparse
import os
import stat

from msgspec.structs import replace

from ..agents.launch import Agent
from ..setup import Setup
from .options import load_setup
from .stdio.streams import Streams


def setup_for(agent: Agent, args: argparse.Namespace, streams: Streams) -> Setup:
    if streams.terminal is None and all(map(_is_channel, (0, 1))):
        from ..approval.driven import DrivenInbox
        from ..approval.inbox import TellingInbox

        setup = load_setup(args)
        if isinstance(setup.approver, TellingInbox):
            setup = replace(setup, approver=DrivenInbox(setup.settings.approvals.timeout))
    else:
        setup = load_setup(args, streams=streams)
    setup = agent.fit(replace(setup, notify=streams.notify))
    if streams.terminal is not None:
        streams.terminal.paste = agent.desktop.paste
    return setup


def _is_channel(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
