"""What the rows share: a scratch machine, paired timing, and the check of the log."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent
EXECBROKER = str(BIN / "execbroker")

Contender = Callable[[], float]
"""Does the work once, and returns the seconds that it took."""


class InvalidRun(Exception):
    """The work was not done as the row says, so its time means nothing."""


@dataclass(frozen=True)
class Line:
    """One line of the table."""

    work: str
    measured: str
    must_reach: str
    met: bool
    beside: str
    aim: str = ""
    processor: str = ""


@dataclass(frozen=True)
class Ratio:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, times: Sequence[float], base: Sequence[float]) -> Ratio:
        """Round by round, so that a slow spell of the machine weighs on both alike."""
        ratios = [ours / theirs for ours, theirs in zip(times, base, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Times(list[float]):
    """A contender's time in each round."""

    processor = 0.0
    """The mean seconds of processor time that a round took, with its start-up."""

    def processor_over(self, base: Times) -> float:
        return self.processor / base.processor if base.processor > 0 else math.nan


def processor_seconds() -> float:
    """What the machine has used, apart from the benchmark's own setting up and checking.

    Only the machine's count has every process: that of a parent lacks orphans and servers.
    """
    with open("/proc/stat") as file:
        user, nice, system, _, _, irq, softirq = map(int, file.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK") - time.process_time()


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Times]:
    """Each one's times. They take turns to go first."""
    names = list(contenders)
    times = {name: Times() for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            before = processor_seconds()
            times[name].append(contenders[name]())
            times[name].processor += (processor_seconds() - before) / rounds
    return times


def processor_ratios(times: Mapping[str, Times], base: str) -> str:
    """The table's cell for processor time. execbroker's own times are named "ours"."""
    ours = times["ours"]
    if min(each.processor for each in times.values()) <= 0:
        return "too short to measure"
    cells = [f"{ours.processor_over(times[base]):.2f}x, {duration([ours.processor])}"]
    others = (name for name in times if name not in (base, "ours"))
    cells += [f"{name} {times[name].processor_over(times[base]):.2f}x" for name in others]
    return "; ".join(cells)


def duration(times: Sequence[float]) -> str:
    seconds = statistics.median(times)
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def clocked(script: str) -> str:
    """`script`, timing itself, which leaves out the start of whatever runs it."""
    return f'set -e; start=$EPOCHREALTIME; {script}; echo "clock $start $EPOCHREALTIME"'


def read_clock(output: str) -> float:
    words = output.replace(",", ".").split()[-3:]  # the decimal mark is the locale's
    if len(words) != 3 or words[0] != "clock":
        raise InvalidRun(f"the script did not finish: {output[-500:]}")
    return float(words[2]) - float(words[1])


def records(log: Path) -> Iterator[dict[str, Any]]:
    with log.open("rb") as file:
        yield from map(json.loads, file)


def require_logged(log: Path, count: int, name: str = "true", action: str = "run") -> None:
    """That `name` got this verdict `count` times, from the policy, in a bubblewrap session."""
    where, decided_by = ("host", "rule") if action == "escalate" else ("sandbox", "default")
    wanted = {"event": "exec", "action": action, "where": where, "decided_by": decided_by}
    found, sandboxed = 0, False
    for record in records(log):
        sandboxed |= record.get("sandbox") == "bwrap"
        found += wanted.items() <= record.items() and os.path.basename(record["argv"][0]) == name
    if not sandboxed:
        raise InvalidRun("the log shows no bubblewrap sandbox")
    if found != count:
        raise InvalidRun(f"the log shows {found} of {count} execs of {name} as {action}")


class Bench:
    """A scratch home with the starter policy, an allowed host and caches, and a workspace."""

    def __init__(self, folder: Path, scale: float) -> None:
        self.folder, self._scale, self._logs = folder, scale, 0
        self.workspace, home = folder / "workspace", folder / "home"
        self.workspace.mkdir()
        home.mkdir()
        # MAKEFLAGS would carry `make bench`'s own jobs and variables into the build.
        # NODE_EXTRA_CA_CERTS would slow the start of the peers that run on Node.
        dropped = ("XDG_", "MAKE", "MFLAGS", "EXECBROKER_SOCKET", "CODEX_", "NODE_")
        self.env = {name: v for name, v in os.environ.items() if not name.startswith(dropped)}
        self.env["HOME"] = str(home)
        self.run([EXECBROKER, "init", "--no-registries"])
        self.settings = home / ".config/execbroker/config.toml"
        self.starter = home / ".config/execbroker/rules/starter.rules"
        self.hosts = self.starter.with_name("hosts.rules")
        self.hosts.write_text('host("allowed.example")\n')
        for cache in (".cache/pip", ".npm", ".cargo"):
            (home / cache).mkdir(parents=True)

    def sized(self, count: int) -> int:
        return max(1, round(count * self._scale))

    def new_log(self) -> Path:
        self._logs += 1
        return self.folder / f"{self._logs}.jsonl"

    def start(self, argv: Sequence[str | Path], **options: Any) -> subprocess.Popen[str]:
        options = {"env": self.env, "stdin": subprocess.PIPE, **options}
        return subprocess.Popen(
            argv, cwd=self.workspace, stdout=subprocess.PIPE, text=True, **options
        )

    def run(self, argv: Sequence[str | Path], **options: Any) -> str:
        with self.start(argv, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **options) as child:
            output, errors = child.communicate()
        if child.returncode:
            raise InvalidRun(f"{argv[0]} exited with {child.returncode}: {errors[-500:]}")
        return output

    def wall(self, argv: Sequence[str | Path], **options: Any) -> float:
        start = time.perf_counter()
        self.run(argv, **options)
        return time.perf_counter() - start

    def bash(self, script: str, *prefix: str) -> float:
        return read_clock(self.run([*prefix, "bash", "-c", clocked(script)]))

    def brokered(self, script: str, log: Path, *options: str | Path) -> float:
        output = self.run([EXECBROKER, "run", "--audit", log, *options, "-c", clocked(script)])
        return read_clock(output)

    def without_undo(self, script: str) -> float:
        """Time `script` behind the trace gate, with the usual settings except that undo is off."""
        log, settings = self.new_log(), self.folder / "no-undo.toml"
        settings.write_text(f"undo.enabled = false\n{self.settings.read_text()}")
        seconds = self.brokered(script, log, "--gate", "trace", "--config", settings)
        if any(record["event"] == "file" and "refused" not in record for record in records(log)):
            raise InvalidRun("the log shows changes, though undo is off")
        return seconds
