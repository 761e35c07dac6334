"""What a session tells `execbroker status`. It is worked out on request, so no exec pays for it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence

from ..base.agent_scripts import unwrapped
from ..base.programs import is_shell
from ..base.text import command_line
from ..keeper.job import Job
from ..keeper.refusals import reads_commands
from ..secrets.masking import mask_arguments, mask_text
from .owner import Owner

_LONGEST = 4096


async def handle(owner: Owner) -> dict[str, object]:
    closed = await owner.network.unexposed_ports()
    agents = [job for job in owner.jobs if job.tree.root and job.tree.root.relaunch]
    running = [each for job in owner.jobs for each in _commands(job, agents)]
    began, argv = max(running or _left_behind(owner.jobs), default=(0, ()))
    state = "running" if running else "background" if argv else "idle"
    return {
        "state": "stopping" if owner.stopped else state,
        "command": _shown(argv)[:_LONGEST] if argv else None,
        "command_age": round(time.monotonic() - began, 1) if argv else None,
        "ports": [{"port": port, "url": url} for port, url in owner.network.open_ports().items()],
        "unexposed": [{"port": n, "expose_with": owner.openings().for_port(n)} for n in closed],
    }


def _commands(job: Job, agents: Sequence[Job]) -> Iterator[tuple[float, Sequence[str]]]:
    """The running commands that a model, a person or the application gave, with their start.

    What those start in turn is left out, and so are an agent itself and its own servers.
    """
    above, leader = job.tree.above, job.tree.leader
    by_agent = any(above and above[-1] is agent.tree.moved for agent in agents)
    if job.ending is None and job not in agents and (not above or (by_agent and _script(job.argv))):
        yield job.began, job.argv
    prompt = leader.request if leader and reads_commands(job.argv) else None
    for ruling in job.running():
        if unwrapped(ruling.request.argv) or (prompt and ruling.request.parent is prompt):
            yield ruling.began, ruling.request.argv


def _left_behind(jobs: Iterable[Job]) -> Iterator[tuple[float, Sequence[str]]]:
    """For each command that has ended, the oldest program that it left in the background."""
    for job in jobs:
        if job.ending and (left := [(each.began, each.request.argv) for each in job.running()]):
            yield min(left)


def _script(argv: Sequence[str]) -> str | None:
    """The script, if this is a shell that was given one and no arguments for it."""
    if found := unwrapped(argv):
        return found[0][-1]
    has_script = re.fullmatch(r"(-l )?-l?c( -l)?( --)?", " ".join(argv[1:-1]))
    return argv[-1] if has_script and is_shell(os.path.basename(argv[0])) else None


def _shown(argv: Sequence[str]) -> str:
    script = _script(argv)
    return command_line(mask_arguments(argv)[0]) if script is None else mask_text(script)
