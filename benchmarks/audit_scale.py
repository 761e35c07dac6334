"""Check that show, verify and export stream: bounded memory, and time linear in the records."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from execbroker.audit import AuditLog, exec_fields
from execbroker.model import ExecRequest, Verdict

COMMANDS = [["show"], ["verify"], ["export", "--format", "ocsf"]]
MAX_MEGABYTES = 150
MAX_LIST_RATIO = 12  # for ten times as many sessions
MAX_SLOWDOWN = 1.5  # per record, on four times as many; quadratic time would give 4


class Cost(NamedTuple):
    seconds: float  # of processor time
    megabytes: float  # resident, at the peak


def write_log(path: Path | None, records: int) -> None:
    """A build in which one exec in three gets no exit, so a reader cannot wait for them all."""
    log = AuditLog.create(path)
    seq = 1
    while seq < records - 1:
        argv = ("cc", "-O2", "-Wall", "-Iinclude", "-c", f"src/{seq}.c", "-o", f"build/{seq}.o")
        request = ExecRequest(program="/usr/bin/cc", argv=argv, cwd="/srv/app", pid=seq)
        fields = exec_fields(request, Verdict.run(), parent=2 if seq > 1 else None, where="sandbox")
        seq = log.write("exec", fields)
        if seq % 5 != 2 and seq < records - 1:
            ending = {"pid": request.pid, "status": 0, "signal": None, "duration": 0.05}
            seq = log.write("exit", {"exec": seq, **ending})
    log.seal()


def measure(command: list[str], log: Path) -> Cost:
    argv = [sys.executable, "-m", "execbroker", "audit", *command, str(log)]
    child = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"audit {command[0]} exited with {child.returncode}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def measure_all(large: int, rounds: int) -> Iterator[tuple[str, list[tuple[Cost, Cost]]]]:
    """Each command's name, and for each round its cost on a quarter of `large` and on all."""
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        mock.patch.dict(os.environ, XDG_STATE_HOME=folder),
    ):
        quarter, whole = Path(folder, "quarter.jsonl"), Path(folder, "whole.jsonl")
        write_log(quarter, large // 4)
        write_log(whole, large)
        for command in COMMANDS:
            pairs = [(measure(command, quarter), measure(command, whole)) for _ in range(rounds)]
            yield command[0], pairs


def measure_list(sessions: int, rounds: int) -> list[tuple[Cost, Cost]]:
    """For each round, the cost of `audit list` over a tenth of `sessions` and over all of them."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        few, many = Path(folder, "few"), Path(folder, "many")
        for state, count in ((few, sessions // 10), (many, sessions)):
            # Syncing each log would take most of the time, and no part of what is measured.
            with mock.patch.dict(os.environ, XDG_STATE_HOME=str(state)), mock.patch("os.fsync"):
                for _ in range(count):
                    write_log(None, 20)

        def cost(state: Path) -> Cost:
            with mock.patch.dict(os.environ, XDG_STATE_HOME=str(state)):
                return measure(["list"], state / "execbroker")

        return [(cost(few), cost(many)) for _ in range(rounds)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="in the larger log")
    large = parser.parse_args().records
    sizes = large // 4, large
    failed = False
    for name, (results,) in measure_all(large, 1):
        for size, (seconds, peak) in zip(sizes, results, strict=True):
            print(f"{name:7}{size:10,} records {seconds:7.2f} s CPU {peak:6.1f} MB")
        slowdown = (results[1][0] / sizes[1]) / (results[0][0] / sizes[0])
        good = slowdown <= MAX_SLOWDOWN and all(peak < MAX_MEGABYTES for _, peak in results)
        verdict = "ok" if good else "FAILED"
        print(f"{name:7} time per record x{slowdown:.2f}: {verdict}", flush=True)
        failed |= not good
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
