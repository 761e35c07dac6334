"""The rows that show how a cost grows with the size of a job or of a repository."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import EXECBROKER, Bench, Line, read_clock, require_logged
from rows import compare

THREADS = """
import os, sys, threading, time
count = int(sys.argv[1])
threading.stack_size(1 << 18)
for _ in range(count):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
start = time.perf_counter()
for _ in range(count):
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()
print("clock", start, time.perf_counter(), flush=True)
os._exit(0)
"""


def threads(bench: Bench, rounds: int) -> Iterator[Line]:
    count = bench.sized(3000)
    argv = [sys.executable, "-c", THREADS, str(count)]

    def ours() -> float:
        log = bench.new_log()
        output = bench.run([EXECBROKER, "run", "--gate=trace", "--audit", log, "--", *argv])
        require_logged(log, 1, Path(sys.executable).name)
        return read_clock(output)

    work = f"{count:,} short threads beside {count:,} idle ones, trace gate"
    base = "plain Python", lambda: read_clock(bench.run(argv))
    yield compare(work, 2, rounds, ours, base, {}, aim=1.3, warm_up=False)


def _add_submodules(bench: Bench, root: Path, count: int) -> None:
    """As `git submodule update --init` leaves them, without the time that it takes."""
    bench.run(["git", "init", "-q", root])
    names = [f"module{number}" for number in range(count)]
    for name in names:
        git = root / ".git/modules" / name
        for folder in (git / "hooks", git / "objects", git / "refs", root / name):
            folder.mkdir(parents=True)
        (git / "HEAD").write_text("ref: refs/heads/main\n")
        (git / "config").write_text(f"[core]\n\tworktree = ../../../{name}\n")
        (root / name / ".git").write_text(f"gitdir: ../.git/modules/{name}\n")
    entries = (f'[submodule "{name}"]\n\tpath = {name}\n\turl = ./{name}\n' for name in names)
    (root / ".gitmodules").write_text("".join(entries))
    links = (word for name in names for word in ("--cacheinfo", f"160000,{'1' * 40},{name}"))
    bench.run(["git", "-C", root, "update-index", "--add", *links])


def submodules(bench: Bench, rounds: int) -> Iterator[Line]:
    many, few = bench.sized(1000), bench.sized(100)

    def start_in(count: int) -> float:
        log, root = bench.new_log(), bench.workspace / str(count)
        script = f"cd {shlex.quote(str(root))}; /bin/true"
        seconds = bench.wall([EXECBROKER, "run", "--audit", log, "--workspace", root, "-c", script])
        require_logged(log, 1)
        return seconds

    for count in {many, few}:
        _add_submodules(bench, bench.workspace / str(count), count)
    work, base = f"A start with {many:,} submodules", (f"with {few:,}", partial(start_in, few))
    yield compare(work, 10, rounds, partial(start_in, many), base, {}, aim=2)
