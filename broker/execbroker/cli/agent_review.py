"""The questions about what an agent has changed in its own settings, in a session of their own."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Sequence
from functools import partial

import anyio
from msgspec.structs import replace

from ..agents.kept import Kept
from ..agents.lasting import waiting
from ..agents.review import Review
from ..approval import missed
from ..approval.presence import presence_of
from ..base.tasks import race
from ..base.text import printable, say
from ..runtime.owner import Lease
from ..setup import Setup
from .options import load_setup
from .run import not_ignored
from .stdio.streams import Streams


def before_start(args: argparse.Namespace, agent: str, program: str, workspace: str) -> None:
    """Act on the answers that missed questions have had since, and name what still waits."""
    kept, answered = Kept(agent, workspace), []
    for name in filter(str.isdigit, kept.names()):
        try:
            batch = kept.batch(name)
        except (OSError, ValueError) as error:
            say(printable(str(error)))
            continue
        if batch.missed and missed.has_answer(workspace, batch.missed):
            answered.append(name)
        else:
            say(waiting(agent, batch, "nobody has answered for"))
    if answered:
        review(args, agent, program, answered, may_wait=False)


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
