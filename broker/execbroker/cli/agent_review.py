"""The questions about what an agent has changed in its own settings, in a session of their own."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import anyio
from msgspec.structs import replace

from ..agents.kept import Kept
from ..agents.review import Review
from ..approval import missed
from ..approval.presence import presence_of
from ..base.tasks import race
from ..base.text import say
from ..runtime.owner import Lease
from ..setup import Setup
from .options import load_setup
from .run import not_ignored
from .stdio.streams import Streams


def answered(kept: Kept, workspace: str) -> list[str]:
    """The batches whose missed question has had an answer since."""
    names = []
    for name in kept.names():
        with suppress(OSError, ValueError):  # A review names the cause.
            if (question := kept.batch(name).missed) and missed.has_answer(workspace, question):
                names.append(name)
    return names


def review(
    args: argparse.Namespace,
    agent: str,
    program: str,
    names: Sequence[str],
    *,
    may_wait: bool = True,
    whole: bool = False,
) -> bool:
    """Ask about these batches. Returns whether all were settled."""

    async def ask(setup: Setup) -> bool:
        # A script or an editor must not wait for a person who is not looking.
        is_heard = whole or presence_of(setup.approver) is None or (os.isatty(0) and os.isatty(2))
        async with Lease(setup) as owner:
            settle = Review(agent, program, owner, may_wait and is_heard, whole).settle
            return all([await settle(name) for name in names])

    async def ask_until_signal(setup: Setup) -> bool:
        ending = not_ignored((signal.SIGHUP, signal.SIGINT, signal.SIGTERM))
        with anyio.open_signal_receiver(*ending) as signals:

            async def interrupted() -> bool:
                await anext(signals)
                say(f"the changes by {agent} wait for `execbroker agent --review {agent}`")
                return False

            return await race(partial(ask, setup), interrupted)

    # No command runs, so nothing is relayed, and the streams are not entered.
    setup = replace(load_setup(args, streams=Streams()), notify=say, one_call=True)
    return anyio.run(ask_until_signal, setup)
