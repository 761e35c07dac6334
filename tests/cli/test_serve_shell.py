"""The drop-in shell is bash, in the session's sandbox."""

import contextvars
import os
import select
import shlex
import signal
import subprocess
import tempfile
import termios
import time
from contextlib import contextmanager

import pytest

from execbroker import Verdict, find_bash
from execbroker.base.locations import native
from support import EXECBROKER, records, require, script, tagged, wait_until
from support.like_bash import ESCALATE, PLAIN_BASH, Outcome, install_stubs, plain
from support.like_bash_cases import CASES, release


@pytest.fixture
def shell(make_server):
    with make_server().start_blocking_session() as session:
        yield session.open_shell()


@pytest.fixture
def call(workspace):
    def run(program, *args, **options):
        options = {"cwd": workspace, "stdin": subprocess.DEVNULL, "timeout": 100} | options
        return subprocess.run([program, *args], capture_output=True, **options)

    return run


@pytest.mark.parametrize(("row", "action"), CASES)
@pytest.mark.heavy
def test_a_script_behaves_as_under_plain_bash(
    row, action, gate, make_server, call, scratch, outside, logs, monkeypatch
):
    monkeypatch.setenv("PATH", f"{install_stubs(outside)}:{os.environ['PATH']}")
    (scratch / "plain").mkdir()
    expected = plain(row, scratch / "plain")
    assert expected.stdout == row.stdout
    bash = find_bash() if gate == "shell" else PLAIN_BASH
    if expected.stderr:
        require(release(PLAIN_BASH) == release(bash), "bash's messages vary by release")
    with make_server(ESCALATE if action == "escalate" else "").start_blocking_session() as session:
        done = call(session.open_shell().path, "-c", row.text(bash))
    status = done.returncode if done.returncode >= 0 else 128 - done.returncode
    stderr = done.stderr.replace(b"/workspace/", b"/plain/")
    assert Outcome.of(status, done.stdout, stderr) == expected
    on_host = sum(record["where"] == "host" for record in records(logs, "exec"))
    least = row.escalations + (row.unseen if gate == "trace" else 0)
    assert on_host >= least if action == "escalate" else on_host == 0


@contextmanager
def in_terminal(cwd):
    """A user's own interactive bash. Yields its master, and a way to type and await a reply."""
    master, slave = os.openpty()
    argv = ["setsid", "-c", PLAIN_BASH, "--norc", "-i"]
    user = subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=slave, cwd=cwd)

    def converse(keys, reply):
        os.write(master, keys.encode())
        seen, deadline = b"", time.monotonic() + 20
        while reply.encode() not in seen:
            assert select.select([master], [], [], max(0, deadline - time.monotonic()))[0], seen
            seen += os.read(master, 4096)

    try:
        yield master, converse
    finally:
        user.kill()
        user.wait()
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("rules", ["", 'rule("talk", action="escalate")'], ids=["run", "escalate"])
def test_a_terminal_reads_resizes_suspends_and_interrupts(
    rules, make_server, workspace, outside, logs
):
    talk = outside / "talk"
    talk.write_text(
        "#!/bin/sh\necho ready\n"
        'while read -r word </dev/tty; do echo "got $word $(stty size)"; done\n'
    )
    talk.chmod(0o755)
    with (
        make_server(rules).start_blocking_session() as session,
        in_terminal(workspace) as (master, converse),
    ):
        termios.tcsetwinsize(master, (24, 80))
        converse(f"{session.open_shell().path} -c {talk}\n", "ready")
        converse("one\n", "got one 24 80")
        converse("\x1a", "Stopped")
        converse("fg\n", "talk")
        converse("two\n", "got two")
        termios.tcsetwinsize(master, (30, 100))
        time.sleep(0.3)  # nothing shows when the size has come through
        converse("three\n", "got three 30 100")
        converse("\x03", "\n")
        wait_until(lambda: os.tcgetpgrp(master) == os.getsid(os.tcgetpgrp(master)))
        converse("echo status $?\n", "status 130")
    assert any(record["where"] == "host" for record in records(logs, "exec")) == bool(rules)


def test_the_callers_attributes_and_arguments_arrive(shell, call):
    inner = 'umask; ulimit -n; trap -p HUP; echo "$0 $1"; echo three >&3'
    outer = 'umask 077; ulimit -n 177; trap "" HUP; exec "$0" -ec "$1" zero one 3>&1'
    done = call(PLAIN_BASH, "-c", outer, shell.path, inner)
    assert done.stdout == call(PLAIN_BASH, "-c", outer, PLAIN_BASH, inner).stdout
    assert done.stdout.endswith(b"zero one\nthree\n")


def test_a_script_comes_on_stdin_and_a_death_is_a_death(shell, call):
    done = call(shell.path, stdin=None, input=b"echo hi; kill $$")
    assert (done.stdout, done.returncode) == (b"hi\n", -signal.SIGTERM)


@pytest.mark.promise(
    "The caller's folder, and what it has open for reading, give no write access.",
    under="write only the workspace",
)
def test_the_callers_folder_and_descriptors_give_no_write_access(shell, call, outside):
    (outside / "input").write_text("kept\n")
    text = "touch marker; touch /dev/fd/7/marker; cat; echo x >/dev/stdin; echo end"
    done = call(PLAIN_BASH, "-c", '"$0" -c "$1" 7<. <input', shell.path, text, cwd=outside)
    assert done.stdout == b"kept\nend\n"
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("input", "kept\n")]


@pytest.mark.promise(
    "The caller's folder, and what it has open for reading, give no write access.",
    under="write only the workspace",
)
def test_a_file_in_the_hosts_tmp_that_is_lent_for_reading_cannot_be_written(shell, call):
    with tempfile.NamedTemporaryFile("w+", dir="/tmp") as file:
        print("kept", file=file, flush=True)
        with open(file.name) as lent:
            done = call(shell.path, "-c", "cat; echo x >/proc/self/fd/0", stdin=lent)
        file.seek(0)
        assert (done.stdout, file.read()) == (b"kept\n", "kept\n")


def test_a_file_in_the_workspace_is_lent_as_it_is(shell, call, workspace):
    (workspace / "input").touch()
    with open(workspace / "input") as lent:
        assert call(shell.path, "-c", "test -f /dev/stdin", stdin=lent).returncode == 0


def test_ctrl_z_stops_an_agents_command_and_one_fg_resumes_it(workspace, outside):
    text = "echo ready; until [ -e go ]; do sleep 0.05; done; echo woke"
    agent = script(outside / "agent", f"bash -c '{text}'; :")
    with in_terminal(workspace) as (_, converse):
        converse(f"{shlex.join([*EXECBROKER, 'serve', '--', str(agent)])}\n", "ready")
        time.sleep(0.2)  # for the broker to fall idle, or it may relay the key by luck
        converse("\x1a", "Stopped")
        (workspace / "go").touch()
        time.sleep(0.2)  # a command that had not stopped would end now, before we listen
        converse("fg\n", "agent\r\nwoke")


@pytest.mark.promise("The caller's secret variables stay out.", under="credential files are hidden")
def test_secrets_stay_out_unless_passed_through(make_server, call):
    env = {"PLAIN": "1", "A_TOKEN": "2", "B_TOKEN": "3"}
    with make_server().start_blocking_session() as session:
        shell = session.open_shell(passthrough=["B_TOKEN"])
        text = 'echo "$PLAIN,$A_TOKEN,$B_TOKEN,$EXECBROKER_SOCKET,$TMPDIR"'
        done = call(native("execbroker-bash"), "-c", text, env=env | shell.env)
        assert done.stdout.decode() == f"1,,3,,{session.tmpdir}\n"


def test_commands_are_judged_in_the_context_that_opened_the_shell(make_server, call):
    user = contextvars.ContextVar("user")
    with make_server(lambda _: Verdict.deny(user.get())).start_blocking_session() as session:
        shells = {}
        for name in ("ann", "bob"):
            user.set(name)
            shells[name] = session.open_shell()
        for name, shell in shells.items():
            assert name.encode() in call(shell.path, "-c", "/bin/true").stderr


@pytest.mark.promise(
    "With no broker, or a closed one, the client runs nothing.", under="the log fails"
)
def test_closing_refuses_new_commands_and_leaves_running_ones(shell, call, workspace):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": workspace}
    with subprocess.Popen([shell.path, "-c", "echo up; cat"], **pipes) as running:
        assert running.stdout.readline() == b"up\n"
        shell.close()
        assert call(shell.path, "-c", ": >marker").returncode == 125
        assert running.communicate(b"still")[0] == b"still"
    assert not (workspace / "marker").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_clients_group_ends_the_shells_children(number, shell, workspace):
    tag = f"98.{os.getpid()}{number}"
    argv = [shell.path, "-c", "sleep $TAG; :"]
    options = {"env": os.environ | {"TAG": tag}, "cwd": workspace, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(argv, start_new_session=True, **options) as client:
        wait_until(lambda: tagged(tag))
        os.killpg(client.pid, number)
    wait_until(lambda: not tagged(tag))


@pytest.mark.promise(
    "No sandbox can use or replace the drop-in shell's socket.", under="the machine's sockets"
)
@pytest.mark.parametrize("sandbox", ["bwrap", "landlock"])
def test_no_sandbox_can_use_the_socket(sandbox, make_server, workspace):
    from execbroker.sandbox.backends.landlock import kernel_abi

    require(sandbox == "bwrap" or kernel_abi(), "the kernel has no Landlock")
    with make_server(sandbox=sandbox).start_blocking_session() as session:
        argv = [native("execbroker-bash"), "-c", ": >marker"]
        assert session.exec(argv, env=session.open_shell().env).exit_code == 125
    assert not (workspace / "marker").exists()
