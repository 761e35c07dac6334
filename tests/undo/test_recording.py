"""Recording changes nothing for a command or for the application, and is no way past a guard."""

import fcntl
import os
import resource
import sqlite3
import subprocess
import threading
from contextlib import closing

import anyio
import pytest

from execbroker import Settings, Verdict
from execbroker.undo.store.layout import store_dir
from support import PYTHON, wait_until
from support.undoing import SQL, sql, undo


@pytest.fixture
def gate():
    return "trace"


def python(server, *words):
    result = anyio.run(server.exec, [PYTHON, "-ISc", *words])
    assert result.exit_code == 0, result
    return result.stdout.decode()


DEEP = """
import os, sys
top = os.getcwd()
def link(fd, to):
    os.link(f"/proc/self/fd/{fd}", to, src_dir_fd=fd)
def nameless():
    os.mkdir(f"{top}/gone")
    fd = os.open(f"{top}/gone", os.O_TMPFILE | os.O_WRONLY)
    os.rmdir(f"{top}/gone")
    return fd
for _ in range(20):
    os.mkdir("d" * 250); os.chdir("d" * 250)
os.mkdir("folder")
for name in ("plain", "folder/tasks.json"):
    open(name, "w").close()
for attempt in sys.argv[1:]:
    try: exec(attempt)
    except OSError: pass
    else: print(attempt)
"""


def test_a_long_path_is_no_way_to_a_protected_file(make_server, workspace):
    allowed = ['open("other", "w")', 'os.rename("other", f"{top}/other")']
    refused = [
        'open(".envrc", "w")',
        'os.link("plain", f"{top}/.envrc")',
        'link(os.open("plain", os.O_RDONLY), f"{top}/.envrc")',
        'link(nameless(), f"{top}/.envrc")',
        'os.mkdir(f"{top}/sub"); link(nameless(), f"{top}/sub/.envrc")',
        'os.rename("plain", f"{top}/sub/.envrc")',
        'os.rename("folder", f"{top}/.vscode")',
    ]
    try:
        assert python(make_server(), DEEP, *allowed, *refused).splitlines() == allowed
        assert not {".envrc", ".vscode"} & {*os.listdir(workspace), *os.listdir(workspace / "sub")}
    finally:
        subprocess.run(["rm", "-rf", "d" * 250], cwd=workspace, check=True)


def test_the_application_keeps_its_hold_on_a_database(make_server, workspace):
    path, server = workspace / "app.db", make_server()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("pragma journal_mode=wal; create table t(n); insert into t values (1)")
        for _ in range(2):
            python(server, SQL, "app.db", "insert into t values (2)")
        db.execute("insert into t values (3)")
        assert sql(path, "select sum(n) from t") == "8"
    wait_until(lambda: all(each.name != "execbroker-locks" for each in threading.enumerate()))


def test_the_application_keeps_its_lock_on_a_file(make_server, workspace):
    take = "import fcntl; fcntl.lockf(open('held', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with open(workspace / "held", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        anyio.run(make_server().exec, "echo more >>held")
        done = subprocess.run([PYTHON, "-ISc", take], cwd=workspace, capture_output=True)
    assert b"BlockingIOError" in done.stderr


def test_a_removed_file_that_is_still_open_has_no_link_in_the_store(make_server, workspace):
    (workspace / "large").write_bytes(data := os.urandom(300_000))
    script = "exec 3<large; rm large; stat -Lc %h /dev/fd/3; echo later >/dev/fd/3"
    assert anyio.run(make_server().exec, script).stdout == b"0\n"
    assert undo(workspace) == 0
    assert (workspace / "large").read_bytes() == data


def test_a_hard_link_takes_nothing_hidden_to_the_store(make_server, workspace):
    for name, text in {"first": "1", "plain": "dummy-plain", ".env": "dummy-secret"}.items():
        (workspace / name).write_text(text)
    server = make_server(
        lambda request: Verdict.escalate() if "dash" in request.argv else Verdict.run(),
        settings=Settings.parse('[paths]\nhide = [".env"]'),
    )
    script = "dash -c 'rm first; ln .env a; ln plain b; rm a b'"
    assert anyio.run(server.exec, script).exit_code == 0
    data = b"".join(path.read_bytes() for path in store_dir().glob("*.data"))
    assert b"dummy-plain" in data and b"dummy-secret" not in data


def test_a_broker_without_descriptors_says_what_it_missed(make_server, workspace):
    (workspace / "large").write_bytes(os.urandom(300_000))
    script = """at() { until test -e "$1" || ((SECONDS > 30)); do :; done; }
        echo >first; at go; exec 3>large; at end"""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    async def until(condition):
        with anyio.fail_after(30):
            while not condition():
                await anyio.sleep(0.005)

    async def starve():
        await until((workspace / "first").exists)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            os.mkdir(workspace / "go")
            await until(lambda: not (workspace / "large").stat().st_size)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            os.mkdir(workspace / "end")

    async def both():
        async with anyio.create_task_group() as group:
            group.start_soon(starve)
            assert (await make_server().exec(script)).exit_code == 0

    anyio.run(both)
    assert undo(workspace) == 1
    assert (workspace / "first").exists()


def test_a_hidden_file_is_not_saved_under_a_new_name(make_server, workspace):
    for name in ("a/.env", "b/.env", "c/.env", "d/.env"):
        (workspace / name).parent.mkdir()
        (workspace / name).write_text("dummy-secret")
    (workspace / "first").touch()
    server = make_server(
        lambda request: Verdict.escalate() if "dash" in request.argv else Verdict.run(),
        settings=Settings.parse('[paths]\nhide = ["[a-d]/.env", "*.key"]'),
    )
    # The last command looks into the spools as well, which are gone afterwards.
    script = f"""set -e; rm first
        dash -c 'mv a/.env old; rm old; mv b moved; mv moved again; rm -r again'
        dash -c 'mv c/.env kept; mv d/.env reused; mv reused d/.env'
        echo >kept; echo dummy-plain >reused; /bin/rm reused
        dash -c 'cp d/.env new.key; /bin/rm new.key; cat {store_dir()}/*.spool >spools'"""
    result = anyio.run(server.exec, script)
    assert result.exit_code == 0, result.stderr
    data = b"".join(path.read_bytes() for path in store_dir().glob("*.data"))
    assert b"dummy-plain" in data
    assert b"dummy-secret" not in data + (workspace / "spools").read_bytes()
