"""Small helpers that many tests share."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# For use in a sandbox. The link in .venv may be under /tmp, from where no program gets a grant.
PYTHON = os.path.realpath(sys.executable)
# `make test-vm` sets this, to stretch the time that tests wait under emulation.
SLOWDOWN = int(os.environ.get("TEST_SLOWDOWN", "1"))
IN_CI = bool(os.environ.get("CI"))  # The tests themselves run without the variable.


def require(condition, why):
    """Skip on a machine that lacks a feature; in CI that is a failure."""
    if not condition:
        (pytest.fail if IN_CI else pytest.skip)(why)


def script(path, body, shebang="#!/bin/sh"):
    """Write an executable stub."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{shebang}\n{body}\n" if shebang else f"{body}\n")
    path.chmod(0o755)
    return path


def wait_until(condition, seconds=20):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds * SLOWDOWN
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


GATES = ["trace", "shell"]
EXECBROKER = [sys.executable, "-m", "execbroker"]


@functools.cache
def _stored_authority():
    with tempfile.TemporaryDirectory() as state:
        code = "from execbroker.credentials.certificates import store; store.authority()"
        subprocess.run([sys.executable, "-c", code], env={"XDG_STATE_HOME": state}, check=True)
        return Path(state, "execbroker/authority.key").read_bytes()


def _lend_authority():
    """The first session in a home folder makes one, which adds half to the time of its start."""
    folder = Path.home() / ".local/state/execbroker"
    if any(part.startswith("execbroker-test-") for part in folder.parts):
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            (folder / "authority.key").touch(0o600, exist_ok=False)
            (folder / "authority.key").write_bytes(_stored_authority())


def execbroker(*args, **options):
    """Run the command line, and return the completed process with its output as bytes."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    if args[:1] == ("run",) and "env" not in options and "XDG_STATE_HOME" not in os.environ:
        _lend_authority()
    return subprocess.run(
        [*EXECBROKER, *args], capture_output=True, timeout=100 * SLOWDOWN, **options
    )


def records(log, event=None):
    """The records of an audit log, or of every log in a folder."""
    files = sorted(log.glob("*.jsonl")) if log.is_dir() else [log]
    found = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    return [record for record in found if event in (None, record["event"])]


def tagged(tag):
    """The live processes that have `tag` in their command line, whatever their namespace."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if tag.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
    return found


def sleeping(tag):
    """The live `sleep` processes whose argument is `tag`."""
    found = []
    for pid in tagged(f"sleep\0{tag}"):
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() == "sleep\n":
                found.append(pid)
    return found


def open_fds():
    return len(os.listdir("/proc/self/fd"))
