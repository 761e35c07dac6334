"""A server on one side of a sandbox, and a command on the other that must not take it for dead."""

import ctypes
import functools
import glob
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import require
from support.hints import User
from support.network import isolated
from support.repositories import git, repository

_CLONE_NEWUSER = 0x10000000
PORT = 6399
SERVE = f"{sys.executable} -m http.server -b 127.0.0.1 {PORT}"


@pytest.fixture
def user(scratch, home, workspace):
    return User(scratch, home, workspace)


def until(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.02)
    pytest.fail("it never came to pass")


def written(path):
    return until(lambda: path.exists() and path.read_text())


def listens(port=PORT):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def bash(command, cwd):
    return subprocess.run(["bash", "-c", command], cwd=cwd, capture_output=True, text=True)


def stop_as_hinted(done, server):
    assert done.returncode and server.poll() is None
    bash(re.search(rf"run (kill -\d+ {server.pid}) yourself", done.stderr)[1], "/")


@contextmanager
def running(command, cwd, **more):
    """A process outside, which is ended with its group."""
    argv = ["bash", "-c", f"exec {command}"] if isinstance(command, str) else command
    env = os.environ | {"PWD": str(cwd)}
    with subprocess.Popen(argv, cwd=cwd, env=env, start_new_session=True, **more) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def other_session(command, workspace):
    """A session that has run `command`, and stays open."""
    argv = [sys.executable, "-m", "execbroker", "run", "-c", f"{{ {command}; }} >&2; echo $?; read"]
    with running(argv, workspace, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as session:
        assert session.stdout.readline() == b"0\n"
        yield
        session.communicate(b"\n")


def with_postgres(test):
    """PostgreSQL refuses root, so root runs the whole test under another number."""

    @isolated
    @functools.wraps(test)
    def prepared(user, workspace):
        folders = glob.glob("/usr/lib/postgresql/*/bin")
        require(folders, "needs PostgreSQL")
        if os.geteuid() == 0:
            assert ctypes.CDLL(None).unshare(_CLONE_NEWUSER) == 0
            for name, text in (("setgroups", "deny"), ("uid_map", "1 0 1"), ("gid_map", "1 0 1")):
                Path("/proc/self", name).write_text(text)
        os.environ["PATH"] += f":{folders[0]}"
        os.environ.update(PGDATA="pgdata", PGHOST="127.0.0.1", PGDATABASE="postgres")
        assert bash("initdb -N -A trust", workspace).returncode == 0
        with (workspace / "pgdata/postgresql.conf").open("a") as settings:
            settings.write("unix_socket_directories = ''\nfsync = off\nshared_buffers = 1MB\n")
        test(user, workspace)

    return prepared


START, STOP = "pg_ctl -D pgdata -l log start", "pg_ctl -D pgdata stop"


@with_postgres
def test_postgres_outside(user, workspace):
    lock = workspace / "pgdata/postmaster.pid"
    with running("postgres", workspace) as server:
        until(lambda: "ready" in written(lock))
        assert bash("psql -c 'create table t as select 7'", workspace).returncode == 0
        before, second = lock.read_text(), user.run(START)
        assert second.returncode and f"process {server.pid} runs outside" in second.stderr
        assert "already exists" in (workspace / "log").read_text() and lock.read_text() == before
        stop_as_hinted(user.run(STOP), server)
        assert server.wait() == 0
    lock.write_text(before)  # It is stale now.
    done = user.run(f"{START} && psql -h 127.0.0.1 -Atc 'table t' postgres")
    assert done.stdout.endswith("\n7\n"), done


@with_postgres
def test_an_escalated_pg_ctl(user, workspace):
    user.add_rule('rule("pg_ctl", action="escalate")')
    failed = user.run(command := f"{START} && psql -h 127.0.0.1 -c '' postgres && {STOP}")
    advised = re.search(r"remove the rule at .*:(\d+)", failed.stderr)
    assert failed.returncode and advised and "in time" not in failed.stderr, failed
    assert not (workspace / "pgdata/postmaster.pid").exists()
    lines = user.rules.read_text().splitlines(keepends=True)
    del lines[int(advised[1]) - 1]
    user.rules.write_text("".join(lines))
    assert user.run(command).returncode == 0


@with_postgres
def test_postgres_inside(user, workspace):
    lock = workspace / "pgdata/postmaster.pid"
    with other_session(START, workspace):
        before = lock.read_text()
        assert user.run(START).returncode
        try:
            assert bash(START, workspace).returncode
        finally:
            if lock.read_text() != before:
                bash("pg_ctl stop -m immediate", workspace)
        assert lock.read_text() == before
        assert "still in use" in (workspace / "log").read_text()
    assert lock.exists()  # The session's end has left it stale.
    assert bash(f"{START} && pg_ctl stop", workspace).returncode == 0


@pytest.mark.promise(
    "A live process outside keeps its pid file, and gets no signal.", page="reference/sandbox.md"
)
@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_scripts_pid_file(user, workspace, is_daemon):
    moves = "import os, time; os.chdir('/'); time.sleep(300)"
    with running([sys.executable, "-c", moves] if is_daemon else "sleep 300", workspace) as server:
        (workspace / "x.pid").write_text(f"{server.pid}\n")
        done = user.run(
            'p=$(cat x.pid); for c in "kill -0 $p" "kill -0 -- -$p" "kill $p" "kill -9 -- -$p"'
            ' "rm x.pid" ": >x.pid" "mv x.pid y" "touch y; mv y x.pid" "cat /proc/$p/cmdline"; do'
            ' (eval "$c"); printf %s $?; done; false'
        )
        assert done.stdout == "001111111" and server.poll() is None
        assert (workspace / "x.pid").read_text() == f"{server.pid}\n"
        stop_as_hinted(done, server)
        assert server.wait() == -signal.SIGTERM
    assert user.run("! kill -0 $(cat x.pid) && rm x.pid").returncode == 0


@pytest.mark.promise(
    "A process that works elsewhere looks like none at all.", page="reference/sandbox.md"
)
def test_a_process_that_works_elsewhere_stays_unknown(user, workspace):
    with subprocess.Popen(["true"]) as dead, running("sleep 300", "/") as live:
        dead.wait()
        command = "echo N >x.pid; kill -0 N; kill N; rm x.pid; false"
        results = [user.run(command.replace("N", str(each.pid))) for each in (dead, live)]
        assert results[0].stderr.replace(str(dead.pid), str(live.pid)) == results[1].stderr
        assert "a sandbox sees only its own" in results[1].stderr and live.poll() is None


def test_a_lock_of_the_kernels_can_be_waited_for(user, workspace):
    with running("bash -c 'exec 9>x.lock; flock 9; echo $$ >&9; exec sleep 300'", workspace):
        written(workspace / "x.lock")
        assert user.run("exec 9>x.lock && flock -n -E 7 9").returncode == 7


def test_own_locks_and_sockets_are_no_obstacle(user):
    listen = (
        "import socket as s, os; a = s.socket(s.AF_UNIX); a.bind('s'); a.listen(); os.remove('s')"
    )
    done = user.run(
        f'sleep 300 & echo $! >x.pid; rm x.pid && kill $! && {sys.executable} -c "{listen}"'
    )
    assert (done.returncode, done.stderr) == (0, "")


@isolated
def test_redis(user, workspace):
    redis = "redis-server --save '' --pidfile r.pid"
    with running(f"{redis} --port {PORT} --unixsocket r.sock", workspace):
        until((workspace / "r.sock").exists)
        pid, inode = written(workspace / "r.pid"), (workspace / "r.sock").stat().st_ino
        done = user.run(f"timeout 20 {redis} --port {PORT}")
        assert done.returncode == 1 and f"may not listen on port {PORT}" in done.stderr
        done = user.run(f"timeout 20 {redis} --port 0 --unixsocket r.sock")
        assert done.returncode == 1 and "r.sock: it belongs to a server" in done.stderr
        assert (written(workspace / "r.pid"), (workspace / "r.sock").stat().st_ino) == (pid, inode)
    assert user.run("rm r.sock r.pid").returncode == 0


@isolated
def test_a_port_of_another_session_but_not_of_another_project(user, workspace):
    bind = f"{sys.executable} -c \"import socket; socket.create_server(('', {PORT}))\""
    with running(SERVE, "/"):
        until(listens)
        assert user.run(bind).returncode == 0
    wait = f"for i in {{1..600}}; do sleep .05; (: </dev/tcp/127.0.0.1/{PORT}) && break; done"
    with other_session(f"{SERVE} & {wait}", workspace):
        assert "Address already in use" in user.run(bind).stderr


@isolated
def test_nginx(user, workspace):
    nginx = shutil.which("nginx", path="/usr/sbin:/usr/bin") + " -p . -e log -c n.conf"
    (workspace / "n.conf").write_text("daemon off; master_process off; pid n.pid; events {}")
    with running(nginx, workspace) as server:
        pid = written(workspace / "n.pid")
        assert user.run(f"timeout 20 {nginx}").returncode == 1
        assert written(workspace / "n.pid") == pid
        stop_as_hinted(user.run(f"{nginx} -s stop"), server)
        assert server.wait() == 0


def test_git_gc(user, workspace):
    repository(workspace)
    with running("sleep 300", workspace) as collector:
        (workspace / ".git/gc.pid").write_text(f"{collector.pid} {socket.gethostname()}")
        assert "gc is already running" in user.run("git gc").stderr
    assert user.run("git gc").returncode == 0
    assert git(workspace, "count-objects").stdout.startswith("0 ")


def test_vim(user, workspace):
    (workspace / "f").write_text("a\n")
    editor = ["vim", "-u", "NONE", "--not-a-term", "-c", "preserve | w ready", "f"]
    with running(editor, workspace, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
        written(workspace / "ready")
        assert "STILL RUNNING" in (done := user.run("vim -u NONE -r")).stdout + done.stderr


@isolated
def test_chromium(user, workspace):
    chromium = "chromium --headless --no-sandbox --disable-gpu --user-data-dir=profile"
    lock = workspace / "profile/SingletonLock"
    with running(f"{chromium} --remote-debugging-port=0 about:blank", workspace):
        until(lock.is_symlink)
        owner, done = lock.readlink(), user.run(f"{chromium} --dump-dom about:blank")
        assert done.returncode and "SingletonLock: it belongs to process" in done.stderr
        assert lock.readlink() == owner


@pytest.mark.parametrize(
    "command", [f"lsof -ti:{PORT}", f"fuser {PORT}/tcp", "pgrep -f http.serve[r]"]
)
@isolated
def test_looking_for_a_server(user, command):
    with running(SERVE, "/") as server:
        until(listens)
        done = user.succeeds_by_following(command, "sandbox")
        assert str(server.pid) in done.stdout.split()
