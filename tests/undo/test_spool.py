"""What is about to be destroyed is on disk first, whichever process is killed."""

import os
import signal
import struct
import subprocess
import time
from pathlib import Path

import anyio
import pytest

from execbroker import Settings, Verdict
from execbroker.undo.store import spool
from execbroker.undo.store.layout import store_dir
from support import EXECBROKER, PYTHON
from support.undoing import snapshot, undo


@pytest.fixture
def gate():
    return "trace"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


def job_keeper(broker):
    names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in descendants(broker)}
    return [pid for pid, name in names.items() if name.startswith("execbroker-keep")][-1]


REMOVE = """
import os, shutil, sys
os.unlink("first"); print(flush=True); sys.stdin.readline()
shutil.rmtree("tree"); sys.stdin.readline()
"""


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("victims", ["broker", "keeper", "both"])
def test_all_is_restored_after_a_kill(workspace, victims):
    """The broker is stopped first, so that it has heard of none of the removals."""
    for number in range(2000):
        (folder := workspace / f"tree/{number // 100}").mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_text(f"{number}\n" * 20)
    (workspace / "first").write_text("first")
    before = snapshot(workspace)
    argv = [*EXECBROKER, "run", "--", PYTHON, "-ISc", REMOVE]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, cwd=workspace, stdin=pipe, stdout=pipe, bufsize=0) as broker:
        try:
            broker.stdout.readline()
            keeper = job_keeper(broker.pid)
            broker.send_signal(signal.SIGSTOP)
            broker.stdin.write(b"\n")
            until(lambda: len(os.listdir(workspace / "tree")) < 17)
            if victims != "broker":
                os.kill(keeper, signal.SIGKILL)
            broker.send_signal(signal.SIGCONT if victims == "keeper" else signal.SIGKILL)
            broker.wait(60)
        finally:
            broker.kill()
    assert bool(list(store_dir().glob("*.spool"))) == (victims != "keeper")
    assert undo(workspace) == 0
    assert snapshot(workspace) == before


def test_the_spool_is_used_again_and_again(make_server, workspace):
    for number in range(60):
        (workspace / str(number)).write_bytes(os.urandom(250_000 - number))
    before = snapshot(workspace)
    anyio.run(make_server().exec, "rm *")
    assert not list(store_dir().glob("*.spool"))
    assert undo(workspace) == 0
    assert snapshot(workspace) == before


def test_no_command_reaches_the_spool(make_server, workspace):
    script = f"""touch a b; ls -l /proc/[0-9]*/fd/ {store_dir()}; readlink -v /proc/$PPID/fd/0
        cat /proc/$PPID/comm"""
    result = anyio.run(make_server().exec, script)
    assert b"execbroker-keep" in result.stdout and b"Permission denied" in result.stderr
    assert b"spool" not in result.stdout


def test_what_is_hidden_never_reaches_the_spool(make_server, workspace, outside):
    for name, text in {"first": "1", "plain": "dummy-plain", ".env": "dummy-secret"}.items():
        (workspace / name).write_text(text)
    server = make_server(
        lambda request: Verdict.escalate() if "dash" in request.argv else Verdict.run(),
        settings=Settings.parse('[paths]\nhide = [".env"]'),
    )
    script = f"rm first plain; echo >>.env; rm .env; cat {store_dir()}/*.spool >{outside}/spool"
    assert anyio.run(server.exec, f"dash -c '{script}'").exit_code == 0
    data = (outside / "spool").read_bytes()
    assert b"dummy-plain" in data and b"dummy-secret" not in data


def entry(path, *, mark=7, end=7, size=4, at=24 + 168, action=1, content=4):
    text = path + b"\0\0"
    row = [1, action, 0, 0, 1, 0o100644, 5, 1, size, 0, at, *[0] * 6, -1]
    head = struct.pack("=21q", mark, content, len(text), *row)
    return head + b"data" + text + struct.pack("=q", end)


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (entry(b"/w/a"), 1),
        (entry(b"/w/a")[:-1], 0),
        (entry(b"/w/a", mark=8), 0),
        (entry(b"/w/a", end=8), 0),
        (entry(b"/etc/a"), 0),
        (entry(b"/w/../a"), 0),
        (entry(b"/w/a\0b"), 0),
        (entry(b"/w/a", size=1 << 60), 0),
        (entry(b"/w/a", size=-1), 0),
        (entry(b"/w/a", at=0), 0),
        (entry(b"/w/a", action=99), 0),
        (entry(b"/w/a", content=-168), 0),
    ],
    ids=lambda value: value if isinstance(value, int) else "entry",
)
def test_only_whole_and_sound_entries_are_recovered(scratch, data, count):
    (scratch / "spool").write_bytes(struct.pack("=3q", 7, 0, 1) + data)
    assert len(spool.recover(scratch / "spool", 2, ["/w"])) == count
