"""One session's limits: adding up what its jobs use, and ending the one that goes too far.

The keepers always count processes, since a cgroup only makes `fork` fail, and ends nothing. They
measure memory too, unless the session has a cgroup.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Literal

import anyio

from ..base.ending import KILLED, Ending
from ..decision.recorder import Recorder
from ..errors import BrokerError
from ..keeper.job import Job
from ..setup import Setup
from ..wire.line import Line
from ..wire.protocol import Kind
from .cgroups import Cgroup, find_home, own_cgroups

_Limit = Literal["memory", "processes"]
_LOOK_AGAIN = 0.05  # seconds
_LATELY = 0.15  # This is in seconds. A keeper measures its job about three times in that span.


class Limits:
    """Making one can be slow, and so can `close`."""

    def __init__(self, setup: Setup) -> None:
        self.settings = limits = setup.settings.limits
        self.notify = setup.notify
        self.meters: set[Meter] = set()
        self.cgroup: Cgroup | None = None
        self.why_no_cgroup = ""
        if not os.path.exists("/proc/thread-self/children"):
            raise BrokerError("[limits] needs a kernel that is built with CONFIG_PROC_CHILDREN")
        if setup.backend.has_own_cgroup:
            # Joining ours would take a process out of the cgroup that confines it.
            self.why_no_cgroup = "the sandbox may have a cgroup of its own"
            return
        try:
            home = find_home(own_cgroups())
            self.cgroup = Cgroup.for_session(home, limits.memory_bytes, limits.process_ceiling)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            self.why_no_cgroup = where + (error.strerror or str(error))

    def impose(self, line: Line, recorder: Recorder) -> Callable[[Job], Meter]:
        """Tell a new job keeper the limits. Call the result once the job exists."""
        cgroup = self.cgroup and self.cgroup.for_job()
        with ExitStack() as stack:
            paths = cgroup.entrances if cgroup else []
            fds = [stack.enter_context(open(path, "wb", 0)).fileno() for path in paths]
            memory = 0 if cgroup else self.settings.memory_bytes
            line.send(Kind.LIMITS, [self.settings.processes, memory], fds=fds)
        return lambda job: Meter(self, job, recorder, cgroup)

    def check(self) -> None:
        """As in the kernel, the one that forks pays for processes, and the largest for memory.

        Each keeper reports at its own times, so the report that passes the limit may come from a
        job that hardly grew. The job that has grown most is therefore the one that ends.
        """
        if 0 < self.settings.processes < sum(each.processes for each in self.meters):
            max(self.meters, key=Meter.growth).end("processes")
        elif 0 < self.settings.memory_bytes < sum(each.memory for each in self.meters):
            max(self.meters, key=lambda each: each.memory).end("memory")

    def close(self) -> None:
        if self.cgroup:
            self.cgroup.remove()


class Meter:
    """What one job uses."""

    def __init__(self, limits: Limits, job: Job, recorder: Recorder, cgroup: Cgroup | None) -> None:
        self._limits = limits
        self._job = job
        self._recorder = recorder
        self._cgroup = cgroup
        self._message = ""
        self._rises: deque[tuple[float, int]] = deque(maxlen=16)
        """For each of the latest rises in the count of processes, its time and the count before."""
        self.processes = self.memory = 0
        job.on_usage = self._take
        job.explain = partial(self._explain, job.explain)
        self._limits.meters.add(self)

    def _take(self, processes: int, memory: int) -> None:
        if self in self._limits.meters:
            if processes > self.processes:
                self._rises.append((time.monotonic(), self.processes))
            self.processes, self.memory = processes, memory
            self._limits.check()

    def growth(self) -> int:
        """How many processes it has gained lately."""
        since = time.monotonic() - _LATELY
        gains = (self.processes - before for when, before in self._rises if when >= since)
        return max(gains, default=0)

    async def watch(self) -> None:
        """Until the job is gone. The kernel kills one process, and this ends the rest."""
        try:
            while not self._job.gone.is_set():
                with anyio.move_on_after(_LOOK_AGAIN if self._cgroup else None):
                    await self._job.gone.wait()
                self._ask_kernel()
        finally:
            self._limits.meters.discard(self)
        if self._cgroup:
            self._cgroup.remove()

    def _ask_kernel(self) -> None:
        if self._cgroup and self._limits.settings.memory and self._cgroup.ran_out_of_memory():
            self.end("memory")

    def end(self, limit: _Limit) -> None:
        if self._message:
            return
        self._limits.meters.discard(self)
        settings, root = self._limits.settings, self._job.tree.root or self._job.tree.leader
        amount = f"{settings.memory} of memory"
        most = settings.memory_bytes
        if limit == "processes":
            amount, most = f"{settings.processes} processes and threads", settings.processes
        is_left_over = self._job.ending is not None
        what = "what a command left in the background" if is_left_over else "the command"
        self._message = (
            f"{what} was ended: the session passed its limit of {amount} (limits.{limit})"
        )
        self._job.kill()
        self._recorder.note("limit", exec=root and root.seq, limit=limit, most=most)
        if is_left_over:
            self._limits.notify(self._message)

    def _explain(self, explain: Callable[[Ending], Ending], ending: Ending) -> Ending:
        self._ask_kernel()
        return explain(KILLED._replace(failure=self._message) if self._message else ending)
