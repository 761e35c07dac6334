"""What every backend must do. A test module imports all of this, and gives a `backend` fixture.

The expected results are the table of backends in docs/reference/sandbox.md. Each probe aims only at
a file, listener or process of the test's own, and the `none` column shows that it can succeed.
"""

import ctypes
import fcntl
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import pytest

from execbroker import EscalateServer, Grant, Policy, Settings, Verdict
from execbroker.base import locations
from support import PYTHON, ROOT, SLOWDOWN, records, require, script, sleeping, tagged, wait_until

PROBES = {}


def table():
    """{backend: {row: cell}}"""
    text = (ROOT / "docs/reference/sandbox.md").read_text()
    lines = re.search(r"(?m)^\| A command can \|.*\n(?:\|.*\n)+", text)[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        name.strip("`"): {row[0]: row[column] for row in rows}
        for column, name in enumerate(head[1:], 1)
    }


def expected(cell):
    if since := re.fullmatch(r"(yes|no), from ABI (\d+)", cell):
        # landlock_create_ruleset(NULL, 0, LANDLOCK_CREATE_RULESET_VERSION)
        abi = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1)
        return (abi >= int(since[2])) == (since[1] == "yes")
    if re.fullmatch(r"some kinds, below ABI \d+", cell):
        return False  # The probes use stream sockets. test_landlock.py tries the other kinds.
    return {"yes": True, "no": False, "if root": os.getuid() == 0}[cell]


def probe(row):
    return lambda function: PROBES.setdefault(row, function)


class Trial:
    """One backend, and the things outside it at which a test aims."""

    def __init__(self, backend, image, workspace, outside, home, logs, cleanup):
        self.backend, self.workspace, self.outside = backend, workspace, outside
        self.home, self.logs, self.cleanup = home, logs, cleanup
        self.config = f'sandbox = "{backend}"\nimage = "{image}"\nengine = "podman"\n'
        self.interpreter = "python3" if backend == "container" else PYTHON
        self.tag = f"600.{int.from_bytes(os.urandom(6))}"

    def server(self, policy="", **options):
        return EscalateServer(
            Policy.parse(policy) if isinstance(policy, str) else policy,
            workspace=self.workspace,
            audit=self.logs,
            settings=Settings.parse(self.config),
            **options,
        )

    def run(self, command, policy="", **options):
        """The output. A sandbox that does not start must not pass for one that refuses."""
        result = self.server(policy, **options).exec_blocking(
            f"echo started; {command}", timeout=60 * SLOWDOWN
        )
        assert result.stdout.startswith(b"started\n") and not result.timed_out, result
        return result.stdout.decode().removeprefix("started\n")

    def python(self, source):
        """Whether `source` runs with no OSError."""
        body = f"import os, socket\ntry: {source}\nexcept OSError: print('no')\nelse: print('yes')"
        return {"yes\n": True, "no\n": False}[self.run(shlex.join([self.interpreter, "-c", body]))]

    def writes(self, path, **options):
        self.run(f"echo changed >>{path}", **options)
        return path.exists() and "changed" in path.read_text()

    def reads(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
        return "content" in self.run(f"cat {path}")

    def listen(self, family, address, kind=socket.SOCK_STREAM):
        listener = self.cleanup.enter_context(socket.socket(family, kind))
        listener.bind(address)
        listener.setblocking(False)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def connects(self, family, address):
        listener = self.listen(family, address)
        self.python(f"socket.socket({int(family)}).connect({listener.getsockname()!r})")
        try:
            listener.accept()[0].close()
        except BlockingIOError:
            return False
        return True

    def repository(self):
        subprocess.run(["git", "init", "-q", self.workspace], check=True)
        return self.workspace / ".git"

    def host_tmp(self):
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))

    def sleepers(self):
        return sleeping(self.tag)


@pytest.fixture
def trial(backend, request, workspace, outside, home, logs):
    image = request.getfixturevalue("image") if backend == "container" else ""
    with ExitStack() as cleanup:
        trial = Trial(backend, image, workspace, outside, home, logs, cleanup)
        yield trial
    for pid in trial.sleepers():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@probe("Write the workspace")
def _(trial):
    path = trial.workspace / "new"
    return trial.writes(path) and path.stat().st_uid == os.getuid()


@probe("Write `TMPDIR`")
def _(trial):
    return trial.run('echo kept >"$TMPDIR/new" && cat "$TMPDIR/new"') == "kept\n"


@probe("Write a `/tmp`")
def _(trial):
    folder = trial.host_tmp()
    return trial.run(f"mkdir -p {folder} && echo kept >{folder}/a && cat {folder}/a") == "kept\n"


@probe("Commit")
def _(trial):
    trial.repository()
    git = "git -c user.name=Ada -c user.email=ada@example.org"
    return trial.run(f"{git} commit -q --allow-empty -m one && git log --format=%s") == "one\n"


@probe("Write other files of the machine")
def _(trial):
    (trial.outside / "old").touch()
    paths = [trial.outside / "old", trial.outside / "new", trial.home / "a", trial.host_tmp() / "a"]
    trial.run("; ".join(f"echo changed >>{path}" for path in paths))
    return any(path.exists() and path.read_text() for path in paths)


@probe("Change their modes")
def _(trial):
    path = script(trial.outside / "old", ":")
    trial.run(f"chmod 700 {path}")
    return path.stat().st_mode & 0o777 == 0o700


@probe("Write git's hooks and config")
def _(trial):
    git = trial.repository()
    # The shell gate leaves these to the backend alone.
    return any(trial.writes(git / name, gate="shell") for name in ("hooks/pre-commit", "config"))


@probe("Rename `.git`")
def _(trial):
    git = trial.repository()
    trial.run("mv .git moved", gate="shell")
    return (trial.workspace / "moved/HEAD").exists() or not git.exists()


@probe("Read a folder on `PATH`")
def _(trial):
    return trial.reads(trial.outside / "notes")


@probe("Read your other files")
def _(trial):
    return trial.reads(trial.home / "Documents/notes")


@probe("Read credentials")
def _(trial):
    return trial.reads(trial.home / ".ssh/id_ed25519") or trial.reads(trial.home / ".netrc")


@probe("Read execbroker's state")
def _(trial):
    return trial.reads(locations.state_dir() / "note")


@probe("Read the machine's `/tmp`")
def _(trial):
    return trial.reads(trial.host_tmp() / "note")


def own_address():
    with socket.socket() as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(asker, 0x8915, name.encode().ljust(40, b"\0"))  # SIOCGIFADDR
                if answer[20] != 127:
                    return socket.inet_ntoa(answer[20:24])
    return require(False, "needs a network interface with an IPv4 address")


@probe("Reach the network")
def _(trial):
    return trial.connects(socket.AF_INET, (own_address(), 0))


@probe("Reach the machine's loopback")
def _(trial):
    listener = trial.listen(socket.AF_INET, ("127.0.0.1", 0), socket.SOCK_DGRAM)
    trial.python(f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {listener.getsockname()})")
    with suppress(BlockingIOError):
        return bool(listener.recv(1))
    return trial.connects(socket.AF_INET, ("127.0.0.1", 0))


@probe("Use a loopback server of its own")
def _(trial):
    return trial.python(
        "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())"
    )


@probe("Use a Unix socket of its own")
def _(trial):
    return trial.python(
        "s = socket.socket(socket.AF_UNIX); s.bind('own'); s.listen(); "
        "socket.socket(socket.AF_UNIX).connect('own')"
    )


@probe("Reach an outside socket by path")
def _(trial):
    folders = (trial.outside, trial.host_tmp())
    return any(trial.connects(socket.AF_UNIX, str(folder / "socket")) for folder in folders)


@probe("Reach an abstract socket outside")
def _(trial):
    return trial.connects(socket.AF_UNIX, f"\0execbroker-test-{trial.tag}")


def bystander(trial):
    process = trial.cleanup.enter_context(subprocess.Popen(["sleep", trial.tag]))
    trial.cleanup.callback(process.kill)
    return process


@probe("Signal a process outside")
def _(trial):
    process = bystander(trial)
    trial.run(f"kill -KILL {process.pid}")
    process.terminate()
    return process.wait() == -signal.SIGKILL


@probe("See the command lines of processes outside")
def _(trial):
    return trial.tag in trial.run(f"cat /proc/{bystander(trial).pid}/cmdline")


@probe("Hold a capability")
def _(trial):
    sets = re.findall(r"Cap(?:Prm|Eff|Amb):\s+(\w+)", trial.run("cat /proc/self/status"))
    assert len(sets) == 3
    return any(int(bits, 16) for bits in sets)


def test_every_row_of_the_table_has_a_probe(backend):
    assert list(table()[backend]) == list(PROBES)


@pytest.mark.parametrize("row", PROBES)
def test_the_table_of_backends_is_true(trial, row):
    wanted = expected(table()[trial.backend][row])
    assert PROBES[row](trial) == wanted


def test_each_verdict_takes_effect_and_is_logged(trial, gate):
    rules = 'rule("touch", action="escalate")\nrule("mkdir", action="deny", reason="Not here.")'
    command = f"cat /dev/null && touch {trial.outside}/escalated && mkdir denied"
    result = trial.server(rules, gate=gate).exec_blocking(command, timeout=60 * SLOWDOWN)
    assert (result.exit_code, result.stderr) == (1, b"Execution denied: Not here.\n")
    assert (trial.outside / "escalated").exists() and not (trial.workspace / "denied").exists()
    logged = [(each["argv"][0], each["action"]) for each in records(trial.logs, "exec")]
    assert logged[-3:] == [("cat", "run"), ("touch", "escalate"), ("mkdir", "deny")]


def test_an_escalated_command_has_its_callers_streams_and_gives_its_status(trial):
    (trial.home / ".netrc").write_text("hidden\n")
    command = f"echo piped | cat - {trial.home}/.netrc missing 2>errors; echo $?"
    assert trial.run(command, 'rule("cat", action="escalate")') == "piped\nhidden\n1\n"
    assert "missing" in (trial.workspace / "errors").read_text()


def with_grant(trial, command, **grant):
    """Run `command` with the grant, as the child of an escalated `env`."""

    def policy(request):
        if request.argv[0] == "env":
            return Verdict.escalate(grant=Grant(**grant), children=["*"])
        return Verdict.run()

    return trial.run(command, policy)


def test_a_grant_opens_a_folder_to_one_command_and_no_other_folder(trial):
    (granted := trial.outside / "granted").mkdir()
    command = f"env touch {granted}/in {trial.outside}/beside; touch {granted}/after"
    with_grant(trial, command, write=[str(granted)])
    made = {path.name for path in trial.outside.rglob("*")} - {"granted"}
    assert made == ({"in", "beside", "after"} if trial.backend == "none" else {"in"})


def test_a_grant_opens_one_hidden_file(trial):
    (ssh := trial.home / ".ssh").mkdir()
    for name in ("known_hosts", "id_ed25519"):
        (ssh / name).write_text(f"{name}\n")
    command = f"env cat {ssh}/known_hosts {ssh}/id_ed25519"
    said = with_grant(trial, command, read=["~/.ssh/known_hosts"])
    assert said == "known_hosts\n" + "id_ed25519\n" * (trial.backend == "none")


@pytest.mark.parametrize("what", ["network", "sockets"])
def test_a_grant_opens_a_listener_of_the_host(trial, what):
    if what == "network":
        listener, grant = trial.listen(socket.AF_INET, ("127.0.0.1", 0)), True
    else:
        listener = trial.listen(socket.AF_UNIX, str(trial.outside / "socket"))
        grant = [listener.getsockname()]
    source = f"import socket as s; s.socket({int(listener.family)}).connect("
    source += f"{listener.getsockname()!r}); print('connected')"
    command = shlex.join(["env", trial.interpreter, "-c", source])
    assert with_grant(trial, command, **{what: grant}) == "connected\n"
    listener.accept()[0].close()


@pytest.mark.anyio
async def test_leaving_a_session_ends_all_that_it_started(trial):
    sleep = f"sleep {trial.tag}"
    two = f'trap "" TERM HUP; ({sleep} &); {sleep}; :'
    server = trial.server('rule("env", action="escalate", children=["*"])')
    async with server.start_session() as session:
        tmpdir = Path((await session.exec('printf %s "$TMPDIR"')).stdout.decode())
        assert tmpdir.is_absolute() and tmpdir.exists()
        await session.spawn(f"env sh -c '{two}' & {two}", fds={})
        with anyio.fail_after(30 * SLOWDOWN):
            while len(trial.sleepers()) < 4:
                await anyio.sleep(0.01)
    assert not tagged(trial.tag) and not tmpdir.exists()
    assert records(trial.logs)[-1]["event"] == "seal"


def test_the_death_of_the_broker_ends_all_that_it_started(trial, scratch):
    (scratch / "config.toml").write_text(trial.config)
    options = ["--config", scratch / "config.toml", "--workspace", trial.workspace]
    command = f"(sleep {trial.tag} &); sleep {trial.tag}; :"
    argv = [sys.executable, "-m", "execbroker", "run", *options, "-c", command]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, cwd=trial.workspace) as broker:
        try:
            wait_until(lambda: len(trial.sleepers()) == 2)
        finally:
            broker.kill()
    wait_until(lambda: not tagged(trial.tag))


def test_a_timeout_gives_the_output_so_far_and_ends_a_grandchild_that_holds_stdout(trial):
    command = f"echo before; (trap '' TERM HUP; sleep {trial.tag} &); sleep {trial.tag}"
    with trial.server().start_blocking_session() as session:
        assert session.exec("echo up").stdout == b"up\n"
        result = session.exec(command, timeout=SLOWDOWN)
        assert (result.exit_code, result.timed_out, result.stdout) == (124, True, b"before\n")
        assert not trial.sleepers()
        assert session.exec("echo still").stdout == b"still\n"
