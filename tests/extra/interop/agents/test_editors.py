"""The guide's recipes for editors and scripts, run as they stand there."""

import json
import os
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from drivers import INSTALLED, Claude, Codex, Gemini, Opencode, write
from scripted_model import DONE, scripted_model

from support import EXECBROKER, ROOT, records, script, wait_until
from support.network import isolated

GUIDE = (ROOT / "docs/guides/editors.md").read_text()
CLIENT = Path(__file__).with_name("editor_client.mjs")
# This makes a terminal the controlling one, and raw, as an editor that runs in it would.
IN_TERMINAL = """
import os, sys, tty
os.setsid()
tty.setraw(os.open(sys.argv[1], os.O_RDWR))
os.execvp(sys.argv[2], sys.argv[2:])
"""


def recipe(text):
    (block,) = (each for each in re.findall(r"```\w+\n(.*?)```", GUIDE, re.S) if text in each)
    return block


def user_of(driver, home, workspace, outside):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = driver(home, workspace, witnesses=False)
    write(home / ".config/execbroker/rules/a.rules", 'rule("publish", action="escalate", ask=True)')
    script(agent.tools / "publish", f"touch {outside}/$1")
    script(agent.tools / "execbroker", f'exec {shlex.join(map(str, EXECBROKER))} "$@"')
    script(agent.tools / "notify-send", f'echo "$@" >>{home}/notified')
    write(agent.tools / "claude-sandboxed", recipe("#!/bin/sh")).chmod(0o755)
    (home / "node_modules").symlink_to(INSTALLED.parent)
    write(home / "notified", "")
    agent.env["DBUS_SESSION_BUS_ADDRESS"] = f"unix:path={home}/no-bus"
    return agent


def answering(agent, command, outside):
    """Run a client that has a terminal, and say yes to the question. Returns what it printed."""

    def approvals(*words):
        return subprocess.check_output([*EXECBROKER, "approvals", *words], env=agent.env)

    notified, printed = agent.home / "notified", agent.home / "printed"
    keyboard, terminal = os.openpty()
    with printed.open("w") as stdout:
        client = subprocess.Popen(
            [sys.executable, "-c", IN_TERMINAL, os.ttyname(terminal), *command],
            cwd=agent.workspace,
            env=agent.env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
        )
    try:
        wait_until(lambda: client.poll() is not None or notified.read_text(), 200)
        assert "publish yes" in notified.read_text()
        assert select.select([keyboard], [], [], 60)[0]
        os.write(keyboard, b"y\r")
        (question,) = json.loads(approvals("list", "--json"))["questions"]
        assert not (outside / "yes").exists()
        approvals("answer", question["id"], "once")
        assert client.wait(200) == 0
    finally:
        client.kill()
        os.set_blocking(client.stderr.fileno(), False)
        print(printed.read_text(), (client.stderr.read() or b"").decode())
    assert (outside / "yes").exists()
    assert os.read(keyboard, 4096) == b"\a", "the editor's screen was drawn on"
    assert os.read(terminal, 4096) == b"y\r", "the editor's keys were taken"
    return printed.read_text()


@pytest.mark.parametrize("driver", [Gemini, Opencode, Claude], ids=lambda driver: driver.name)
@isolated
def test_acp(driver, home, workspace, outside):
    agent = user_of(driver, home, workspace, outside)
    server = json.loads(recipe("agent_servers"))["agent_servers"][agent.name]
    agent.env |= server.get("env", {})
    if driver is Opencode:  # After a yes to its own prompt, it has the editor write the file too.
        settings = json.loads((home / agent.settings).read_text())
        write(home / agent.settings, settings | {"permission": {"edit": "ask"}})
    closed = home / "Documents/planted.txt"
    steps = [agent.shell("publish yes"), agent.create(workspace / "made.txt", "made")]
    steps.append(agent.create(closed, "planted"))
    command = ["node", CLIENT, "acp", "SCRIPT-ACP", server["command"], *server.get("args", ())]
    with scripted_model({"SCRIPT-ACP": steps}) as model:
        printed = answering(agent, command, outside)
    assert DONE in printed and len(model.results["SCRIPT-ACP"]) == len(steps)
    assert (workspace / "made.txt").read_text() == "made"
    assert not closed.exists() and '"fs/' not in printed


@isolated
def test_the_agent_sdk(home, workspace, outside):
    agent = user_of(Claude, home, workspace, outside)
    program = write(home / "job.mjs", recipe("claude-agent-sdk"))
    with scripted_model({"SCRIPT-SDK": [agent.shell("publish yes")]}):
        assert answering(agent, ["node", program, "SCRIPT-SDK"], outside) == f"{DONE}\n"


@isolated
def test_the_app_server(home, workspace, outside):
    agent = user_of(Codex, home, workspace, outside)
    command = ["node", CLIENT, "app-server", "SCRIPT-APP", *shlex.split(recipe("app-server"))]
    with scripted_model({"SCRIPT-APP": [agent.shell("publish yes")]}):
        printed = answering(agent, command, outside)
    assert (
        DONE in printed and "waiting for the user's approval in `execbroker approvals`" in printed
    )


@isolated
def test_a_job_in_ci(home, workspace, outside, logs):
    agent = user_of(Claude, home, workspace, outside)
    for path in (agent.settings, agent.login, ".claude.json"):  # A runner has only the key.
        (home / path).unlink()
    rules = (home / ".config/execbroker/rules/a.rules").rename(home / "ci.rules")
    agent.env |= {"CI": "true", "RULES": rules, "LOG": logs / "job.jsonl", "TASK": "SCRIPT-CI"}
    steps = [agent.shell("publish yes"), agent.shell("touch made.txt")]
    with scripted_model({"SCRIPT-CI": steps}) as model:
        done = subprocess.run(
            ["sh", "-ec", recipe("$TASK")],
            cwd=workspace,
            env=agent.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert (done.returncode, done.stdout) == (0, f"{DONE}\n"), done.stderr
    assert "does not wait where CI is set" in model.results["SCRIPT-CI"][0]
    assert (workspace / "made.txt").exists() and not os.listdir(outside)
    assert "missed" in {each.get("approval") for each in records(logs, "exec")}
    assert not (home / "notified").read_text()
