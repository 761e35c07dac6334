"""Pipes, sockets, devices and new mounts reach the machine although their folder is read-only."""

import os
import select
import socket
import stat
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from execbroker import Grant, Verdict
from execbroker.sandbox.backends.bwrap import Bubblewrap
from support import EXECBROKER, PYTHON, records


@pytest.fixture
def gate():
    return "trace"


def granting(**grant):
    def policy(request):
        if request.argv[:2] == ("env", "GRANTED=1"):
            return Verdict.escalate(grant=Grant(**grant), children=["*"])
        return Verdict.run()

    return policy


@contextmanager
def reader(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        yield pipe


@pytest.mark.promise("No named pipe outside takes a write.", under="the machine's sockets")
def test_no_pipe_outside_is_written(make_server, workspace, outside, home, logs):
    (workspace / "write").write_text(f"""
        echo x >{outside}/pipe; echo x 1<>{outside}/pipe
        ln -sf {outside}/pipe link; echo x >link
        exec 3<{outside}/pipe; echo x >/dev/fd/3
        test -p ~/.npm/_cacache/pipe && echo x 1<>~/.npm/_cacache/pipe && echo overlay
        for own in pipe /tmp/pipe; do mkfifo $own; cat $own & echo own >$own; wait; rm $own; done
        echo substituted > >(cat); wait $!""")
    with reader(outside / "pipe") as pipe, reader(home / ".npm/_cacache/pipe") as cached:
        server = make_server(granting(network=True))
        result = server.exec_blocking("bash write; env GRANTED=1 bash write", timeout=60)
        assert (pipe.read(), cached.read()) == (None, None)
    assert result.stdout == b"overlay\nown\nown\nsubstituted\n" * 2, result.stderr
    assert result.stderr.count(b"Read-only file system") == 8
    assert f"{outside}/pipe" in {r["path"] for r in records(logs, "file") if r.get("refused")}


def test_a_pipe_that_was_given_or_granted_is_written(make_server, workspace, outside):
    with reader(outside / "pipe") as pipe:
        argv = [*EXECBROKER, "run", "--", "bash", "-c", "echo given >/dev/stdout"]
        subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, stdout=pipe, check=True)
        server = make_server(granting(write=[str(outside)]))
        server.exec_blocking(f"env GRANTED=1 bash -c 'echo granted >{outside}/pipe'")
        assert pipe.read() == b"given\ngranted\n"


CONNECT = """import errno, os, socket, sys
def address(name):
    return name.replace("@", "\\0")
kept = []
for name in sys.argv[1:]:
    if "own" in name:
        kept.append(socket.create_server(address(name), family=socket.AF_UNIX))
    kind = socket.SOCK_DGRAM if "datagram" in name else socket.SOCK_STREAM
    print(errno.errorcode.get(socket.socket(socket.AF_UNIX, kind).connect_ex(address(name)), "ok"))
    if "own" in name and "@" not in name:
        os.unlink(name)
"""


@pytest.mark.parametrize("abi", [0, pytest.param(8, marks=pytest.mark.heavy)])
def test_without_landlock_the_keeper_refuses_the_machines_sockets(
    make_server, workspace, outside, monkeypatch, abi
):
    launch = Bubblewrap.launch

    @contextmanager
    def on_an_older_kernel(self, profile, command):
        with launch(self, profile, command) as started:
            at = started.argv.index("--scope")
            started.argv[at:at] = ["--max-abi", str(abi)]
            yield started

    monkeypatch.setattr(Bubblewrap, "launch", on_an_older_kernel)
    monkeypatch.chdir(workspace)
    (workspace / "connect.py").write_text(CONNECT)
    (workspace / "link").symlink_to(outside / "tool")
    abstract = f"@{workspace.parent.name}"
    outcomes = {  # in the session's sandbox, and with a grant of the network and one socket
        "server": ("EACCES", "EACCES"),
        "datagram": ("EACCES", "EACCES"),
        "link": ("EACCES", "EACCES"),
        f"{outside}/tool": ("EACCES", "EACCES"),
        f"{outside}/granted": ("EACCES", "ok"),
        abstract: ("ECONNREFUSED", "EPERM"),
        "stale": ("ECONNREFUSED", "ECONNREFUSED"),
        "missing": ("ENOENT", "ENOENT"),
        **dict.fromkeys(("own", "/tmp/own", f"{abstract}-own"), ("ok", "ok")),
    }
    with ExitStack() as stack:

        def listen(name):
            return stack.enter_context(socket.create_server(name, family=socket.AF_UNIX))

        listen("stale").close()
        listen(f"{outside}/granted")
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind("datagram")
        servers = [listen(name) for name in ("server", f"{outside}/tool", f"\0{abstract[1:]}")]
        command = f"{PYTHON} -IS connect.py {' '.join(outcomes)}"
        server = make_server(granting(network=True, sockets=[f"{outside}/granted"]))
        result = server.exec_blocking(f"{command}; env GRANTED=1 {command}", timeout=60)
        assert select.select(servers, [], [], 0)[0] == []
    expected = [each[column] for column in (0, 1) for each in outcomes.values()]
    assert result.stdout.decode().split() == expected, result.stderr


MOUNTS = """set -e
mount --make-rshared /
mount -t tmpfs none "$1/before"; echo before >"$1/before/file"
mkfifo started go
"${@:2}" run -- bash -c "echo >started; read <go
    cat $1/before/file inside/file; touch $1/before/new $1/later/new; true" &
read -t 60 <>started
mount -t tmpfs none "$1/later"; mount -t tmpfs none inside; echo inside >inside/file
echo >go; wait $!
ls "$1/before" "$1/later" | grep -c new || true
"""


def test_what_is_mounted_later_is_not_writable_outside_the_workspace(workspace, outside):
    """All of it happens in a namespace of the test's own, where mounts spread as under systemd."""
    for folder in (outside / "before", outside / "later", workspace / "inside"):
        folder.mkdir()
    argv = ["unshare", "-Urm", "bash", "-c", MOUNTS, "bash", outside, *EXECBROKER]
    done = subprocess.run(
        argv, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True, timeout=100
    )
    assert done.stdout == b"before\ninside\n0\n", done.stderr


def test_root_changes_no_mode_in_dev_or_proc(workspace, scratch):
    """The entry in /proc belongs to the sandbox's own network, and the device to the test."""
    script = "chmod 400 /proc/self/net/dev; stat -c %a /proc/self/net/dev"
    enter = ["unshare", "-Ur"]
    if is_root := os.getuid() == 0:  # Nobody else can make a device.
        os.mknod(device := scratch / "null", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        enter = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" /dev/null && exec "$@"', device]
        script += "; chmod 666 /dev/null /dev/fd/3 3</dev/null; touch /dev/null"
    argv = [*enter, *EXECBROKER, "run", "--", "bash", "-c", script]
    done = subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"444\n"), done.stderr
    assert not is_root or device.stat().st_mode & 0o777 == 0o600
