"""The rows for the cost of recording changes. The `build` row records them too."""

from __future__ import annotations

import itertools
import os
import random
import shutil
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import EXECBROKER, Bench, InvalidRun, Line, records
from rows import compare


def _random_bytes(largest: int) -> Iterator[bytes]:
    source = random.Random(largest)
    while True:
        yield source.randbytes(source.randint(0, largest))


def _source_code() -> Iterator[bytes]:
    """Python's own modules, over and over. A number keeps the store from sharing their copies."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
    for number, path in enumerate(itertools.cycle(modules)):
        yield b"#" * (number // len(modules)) + b"# %d\n" % number + path.read_bytes()


def _fill(folder: Path, count: int, contents: Iterator[bytes]) -> None:
    """Make `count` files, 50 to a folder."""
    for number in range(count):
        path = folder / str(number // 50) / f"{number}.txt"
        if number % 50 == 0:
            path.parent.mkdir(parents=True)
        path.write_bytes(next(contents))


def require_saved(log: Path, change: str, count: int) -> None:
    files = [record for record in records(log) if record["event"] == "file"]
    found = sum(each["change"] == change and each["path"].endswith(".txt") for each in files)
    if found != count or any("unsaved" in each for each in files):
        raise InvalidRun(f"the log shows {found} of {count} files as {change}, or some as unsaved")


def unpack(bench: Bench, rounds: int) -> Iterator[Line]:
    """The first line is ordinary work. The second is the worst case, which is nearly all stops.

    tar sets each file's mode only if root runs it, so the options make that the same for any user.
    """
    what = "source files from a `.tar.gz`, as an ordinary user's tar does"
    options = "--no-same-owner --no-same-permissions"
    yield _unpack(bench, rounds, what, "files.tar.gz", _source_code(), options)
    what = "files of up to 8 KB from a `.tar`, setting each one's mode"
    yield _unpack(bench, rounds, what, "files.tar", _random_bytes(8192), "--same-permissions")


def _unpack(
    bench: Bench, rounds: int, what: str, name: str, contents: Iterator[bytes], options: str
) -> Line:
    count, archive = bench.sized(3000), bench.workspace / name
    _fill(bench.folder / "files", count, contents)
    bench.run(["tar", "-C", bench.folder, "-caf", archive, "files"])
    shutil.rmtree(bench.folder / "files")
    # The last exec waits until the broker has dealt with every change.
    script = f"tar {options} -xf {archive}; rm -r files; /bin/true"

    def ours() -> float:
        log = bench.new_log()
        seconds = bench.brokered(script, log, "--gate", "trace")
        require_saved(log, "create", count)
        require_saved(log, "delete", count)
        return seconds

    base = "plain bash", partial(bench.bash, script)
    others = {"undo off": partial(bench.without_undo, script)}
    return compare(f"Unpack and remove {count:,} {what}", 2.5, rounds, ours, base, others)


def edit(bench: Bench, rounds: int) -> Iterator[Line]:
    many, few = bench.sized(200_000), bench.sized(200)

    def edit_in(count: int) -> float:
        log, folder = bench.new_log(), bench.workspace / str(count)
        options = ["--gate", "trace", "--audit", str(log), "--workspace", str(folder)]
        seconds = bench.wall([EXECBROKER, "run", *options, "-c", f"echo >>{folder}/0/0.txt"])
        require_saved(log, "modify", 1)
        return seconds

    for count in {many, few}:
        _fill(bench.workspace / str(count), count, itertools.repeat(b""))
    os.sync()
    work = f"One `execbroker run` that edits a file among {many:,}"
    base = f"among {few:,}", partial(edit_in, few)
    yield compare(work, 1.2, rounds, partial(edit_in, many), base, {})
