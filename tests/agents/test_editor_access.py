"""An agent's way to the editor, with bash as the agent."""

import json
import os

import pytest

from support import execbroker, records, script
from support.network import isolated, tcp_server

PROFILE = 'editors = ["~/.helper/ide/*.lock", "$TMPDIR/ide-{uid}/*.json", "~/.helper/ipc/a.sock"]'
HEAR = "hear() { read -r line </dev/tcp/127.0.0.1/$1 && echo $line || echo refused; }; "


@pytest.fixture
def helper(home, outside, workspace, scratch, logs, monkeypatch):
    """Runs an agent that evaluates its argument, and gives `answer` to each question."""
    script(home / ".config/execbroker/agents/helper.toml", PROFILE, None)
    script(home / ".config/execbroker/rules/own.rules", "", None)
    script(outside / "helper", 'eval "$1"', "#!/usr/bin/env bash")
    monkeypatch.setenv("PATH", f"{outside}:/usr/bin:/bin")
    monkeypatch.chdir(workspace)

    def run(commands, answer):
        approver = script(outside / "approver", f"echo {answer}")
        options = ["--approve-with", approver, "--audit", logs]
        done = execbroker("agent", *options, "helper", HEAR + commands, text=True)
        print(done.stderr)
        return done

    return run


def editor(home):
    return tcp_server(lambda sock: sock.sendall(b"editor\n"))


def announce(home, port, pid=None):
    about = {"pid": pid or os.getpid(), "authToken": "dummy-token"}
    return script(home / f".helper/ide/{port}.lock", json.dumps(about), None)


@isolated
def test_one_answer_lasts_for_the_agent_and_never_for_a_command(helper, home, logs):
    with editor(home) as server:
        lock = announce(home, port := server.port)
        command = f"bash -c '{HEAR} hear {port}; cat {lock}'"
        done = helper(f"hear {port}; hear {port}; {command}", "once")
        assert done.stdout.split() == ["editor", "editor", "refused"]
        assert "only the agent itself may reach" in done.stderr
        assert helper(f"hear {port}; hear {port}", "deny").stdout.split() == ["refused"] * 2
    assert len(records(logs, "question")) == 2


@isolated
def test_always_holds_for_the_editors_next_port(helper, home):
    for answer in ("always", "deny"):
        with editor(home) as server:
            announce(home, server.port)
            assert helper(f"hear {server.port}", answer).stdout == "editor\n"
    assert "connect to the agent's editor" in execbroker("approvals", "list", text=True).stdout


@isolated
def test_turning_approvals_off_does_not_open_the_editor(helper, home, logs):
    script(home / ".config/execbroker/config.toml", 'approvals.mode = "off"', None)
    with editor(home) as server:
        announce(home, server.port)
        done = execbroker("agent", "--audit", logs, "helper", f"{HEAR} hear {server.port}")
    assert done.stdout == b"refused\n"
    assert "does not open your editor" in str(records(logs, "connect"))


@isolated
def test_only_a_live_editors_own_file_is_copied(helper, home, scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch / "tmp"))
    script(scratch / f"tmp/ide-{os.getuid()}/a.json", '{"port": 7004}', None)
    announce(home, 7001)
    announce(home, 7002, pid=1 << 30)
    (home / ".helper/ide/7003.lock").symlink_to(script(home / "private.json", "{}", None))
    done = helper("cd ~/.helper/ide && echo *; cd $TMPDIR/ide-$UID && echo *", "deny")
    assert done.stdout.split() == ["7001.lock", "a.json"]
