"""The rows for the cost of recording changes. The `build` row records them too."""

from __future__ import annotations

import os
import random
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import EXECBROKER, Bench, InvalidRun, Line, records
from rows import compare


def _fill(folder: Path, count: int, largest: int) -> None:
    """Files of seeded sizes and contents, 50 to a folder."""
    source = random.Random(count)
    for number in range(count):
        path = folder / str(number // 50) / f"{number}.txt"
        if number % 50 == 0:
            path.parent.mkdir(parents=True)
        path.write_bytes(source.randbytes(source.randint(0, largest)))


def require_saved(log: Path, change: str, count: int) -> None:
    files = [record for record in records(log) if record["event"] == "file"]
    found = sum(each["change"] == change and each["path"].endswith(".txt") for each in files)
    if found != count or any("unsaved" in each for each in files):
        raise InvalidRun(f"the log shows {found} of {count} files as {change}, or some as unsaved")


def unpack(bench: Bench, rounds: int) -> Iterator[Line]:
    count, archive = bench.sized(3000), bench.folder / "files.tar"
    _fill(bench.folder / "files", count, 8192)
    with tarfile.open(archive, "w") as tar:
        tar.add(bench.folder / "files", "files")
    shutil.rmtree(bench.folder / "files")
    # The last exec waits until the broker has dealt with every change.
    script = f"tar -xf {archive}; rm -r files; /bin/true"

    def ours() -> float:
        log = bench.new_log()
        seconds = bench.brokered(script, log, "--gate", "trace")
        require_saved(log, "create", count)
        require_saved(log, "delete", count)
        return seconds

    base = "plain bash", partial(bench.bash, script)
    yield compare(f"Unpack and remove {count:,} files of up to 8 KB", 2.5, rounds, ours, base, {})


def edit(bench: Bench, rounds: int) -> Iterator[Line]:
    many, few = bench.sized(200_000), bench.sized(200)

    def edit_in(count: int) -> float:
        log, folder = bench.new_log(), bench.workspace / str(count)
        options = ["--gate", "trace", "--audit", str(log), "--workspace", str(folder)]
        seconds = bench.wall([EXECBROKER, "run", *options, "-c", f"echo >>{folder}/0/0.txt"])
        require_saved(log, "modify", 1)
        return seconds

    for count in {many, few}:
        _fill(bench.workspace / str(count), count, 0)
    os.sync()
    work = f"One `execbroker run` that edits a file among {many:,}"
    base = f"among {few:,}", partial(edit_in, few)
    yield compare(work, 1.2, rounds, partial(edit_in, many), base, {})
