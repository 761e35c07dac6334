"""`execbroker serve`, alone and around an agent."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from execbroker.base.locations import native
from support import EXECBROKER, execbroker, script, wait_until


def client(text, cwd):
    argv = [native("execbroker-bash"), "-c", text]
    return subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)


@contextmanager
def serving(workspace, *options):
    argv = [*EXECBROKER, "serve", *options]
    with subprocess.Popen(argv, cwd=workspace, stderr=subprocess.PIPE) as broker:
        try:
            assert any(b"serving" in line for line in broker.stderr)
            yield broker
        finally:
            broker.terminate()


@pytest.mark.promise(
    "With no broker, or a closed one, the client runs nothing.", under="the log fails"
)
def test_with_no_broker_the_client_refuses_and_says_how_to_start_one(workspace):
    done = client(": >marker", workspace)
    assert done.returncode == 125
    assert b"execbroker serve" in done.stderr
    assert not (workspace / "marker").exists()


def test_a_server_started_by_one_command_answers_the_next(workspace, gate):
    (workspace / "deep").mkdir()
    (workspace / "page").write_text("hello")
    get = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:8123/page').read())"
    with serving(workspace, "--gate", gate) as broker:
        client(f"{sys.executable} -m http.server -b 127.0.0.1 8123 &>/dev/null &", workspace)
        ask = f'no_proxy=* {sys.executable} -c "{get}"'
        wait_until(lambda: client(ask, workspace / "deep").stdout == b"b'hello'\n")
    assert broker.returncode == 0
    assert client(":", workspace).returncode == 125


def test_a_second_broker_is_refused_and_a_stale_socket_is_replaced(workspace):
    with serving(workspace) as first:
        second = execbroker("serve", cwd=workspace)
        assert (second.returncode, b"already served" in second.stderr) == (125, True)
        assert client("exit 7", workspace).returncode == 7
        first.kill()
    with serving(workspace):
        assert client("exit 7", workspace).returncode == 7


def test_when_the_broker_is_killed_the_client_says_so(workspace):
    argv = [native("execbroker-bash"), "-c", ": >begun; sleep 60; : >marker"]
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with serving(workspace) as broker, subprocess.Popen(argv, cwd=workspace, **streams) as shell:
        wait_until((workspace / "begun").exists)
        broker.kill()
        assert b"lost the broker" in shell.communicate(timeout=30)[1]
    assert shell.returncode == 125 and not (workspace / "marker").exists()


@pytest.mark.promise(
    "No sandbox can use or replace the drop-in shell's socket.", under="the machine's sockets"
)
def test_a_named_socket_is_hidden_by_no_mount_and_still_refuses_the_sandbox(
    workspace, outside, monkeypatch
):
    monkeypatch.setenv("EXECBROKER_SOCKET", str(outside / "s"))
    with serving(workspace):
        nested = f"EXECBROKER_SOCKET={outside}/s {native('execbroker-bash')} -c ': >marker'"
        assert client(f"{nested}; echo $?", workspace).stdout == b"125\n"
    assert not (workspace / "marker").exists()


@pytest.mark.promise(
    "No sandbox can use or replace the drop-in shell's socket.", under="the machine's sockets"
)
@pytest.mark.parametrize("name", ["workspace/new", "outside/file"])
def test_a_socket_goes_neither_in_the_workspace_nor_over_a_file(
    name, scratch, workspace, outside, monkeypatch
):
    (outside / "file").write_text("kept")
    monkeypatch.setenv("EXECBROKER_SOCKET", str(scratch / name))
    assert execbroker("serve", cwd=workspace).returncode == 125
    assert (outside / "file").read_text() == "kept"


@pytest.mark.promise(
    "An agent's commands are sandboxed, and the agent is told to end with its broker.",
    under="that a rule names",
)
def test_an_agents_commands_are_sandboxed_and_get_the_real_bash(
    workspace, outside, gate, monkeypatch
):
    monkeypatch.setenv("SHELL", "/bin/bash")
    inner = script(
        outside / "inner",
        'bash -c "echo real"; $SHELL -c "echo real"; echo "$SHELL $PATH"\n'
        "env | grep -e ^CLAUDE_CODE_SHELL= -e ^CLAUDE_CODE_TMPDIR= -e execbroker-shell-\n"
        f"touch {outside}/marker",
    )
    shells = 'bash "$SHELL" "$CLAUDE_CODE_SHELL"'
    body = f": >{outside}/agent; for sh in {shells}; do $sh -c {inner}; done; exit 9"
    agent = script(outside / "launcher", body, "#!/usr/bin/env bash")
    done = execbroker("serve", "--gate", gate, "--", agent, cwd=workspace)
    assert done.stdout.decode() == f"real\nreal\n/bin/bash {os.environ['PATH']}\n" * 3
    assert done.returncode == 9
    assert (outside / "agent").exists()
    assert not (outside / "marker").exists()


@pytest.mark.promise(
    "An agent's commands are sandboxed, and the agent is told to end with its broker.",
    under="that a rule names",
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_agent_and_its_broker_end_together(number, workspace):
    argv = [*EXECBROKER, "serve", "--", "sh", "-c", "echo up; exec sleep 100"]
    with subprocess.Popen(argv, cwd=workspace, stdout=subprocess.PIPE) as broker:
        assert broker.stdout.readline() == b"up\n"
        broker.send_signal(number)
        broker.communicate(timeout=20)  # the agent holds the pipe for as long as it lives
    assert broker.returncode == -number


def test_an_agents_question_goes_to_the_inbox_with_a_notice(workspace, outside):
    rules = outside / "ask.rules"
    rules.write_text('rule("touch", action="run", ask=True)')
    options = ("--rules", rules, "--approval-timeout", "0.3")
    done = execbroker("serve", *options, "--", "bash", "-c", "touch marker", cwd=workspace)
    assert b"execbroker approvals" in done.stderr
    assert not (workspace / "marker").exists()


def test_a_missing_agent_is_named(workspace):
    done = execbroker("serve", "--", "no-such-agent", cwd=workspace)
    assert (done.returncode, b"no-such-agent" in done.stderr) == (127, True)


@pytest.mark.parametrize("shell", ["bash", "/bin/bash"])
def test_an_agent_that_never_uses_the_shell_gets_a_warning(workspace, outside, shell):
    agent = script(outside / "agent", f"{shell} -c :")
    done = execbroker("serve", "--", agent, cwd=workspace)
    assert (b"agent never used execbroker's shell" in done.stderr) == (shell == "/bin/bash")
