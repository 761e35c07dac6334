"""What the model and the log say of a real agent's commands, under `agent` and under `serve`."""

import json
import subprocess

import pytest
from drivers import DRIVERS, PORT, write
from scripted_model import DONE, scripted_model

from support import EXECBROKER, execbroker, records, script
from support.network import isolated

COMMAND = "ls -d . && echo 'it''s' \"$HOME\""
SHOWN = """-c 'ls -d . && echo '"'"'it'"'"''"'"'s'"'"' "$HOME"'"""
SCRIPTS = {"claude": "Claude Code", "codex": "Codex", "gemini": "Gemini CLI"}


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    write(home / ".config/execbroker/rules/a.rules", "")
    return request.param(home, workspace)


def converse(agent, logs, *commands):
    with scripted_model({"SCRIPT-MAIN": list(map(agent.shell, commands))}, PORT) as model:
        done = agent.run(*agent.headless("SCRIPT-MAIN"), options=["--audit", logs])
    print(done.stdout, done.stderr[-2000:], *model.results["SCRIPT-MAIN"], sep="\n")
    assert DONE in done.stdout
    return done, model.results["SCRIPT-MAIN"]


def check_the_log(agent, logs):
    lines = execbroker("audit", "show", logs).stdout.decode().splitlines()
    assert (found := [line for line in lines if "ls -d . &&" in line])
    assert all(SHOWN in line and len(line) < 900 for line in found), found
    if agent.name in SCRIPTS:
        assert f"(in a script like {SCRIPTS[agent.name]}'s" in found[0]
        raw = next(each for each in records(logs, "exec") if "ls -d . &&" in each["argv"][-1])
        assert len(raw["argv"][-1]) > len(COMMAND) + 100


@isolated
def test_the_log_has_the_models_command_and_the_model_hears_of_refusals(agent, home, logs):
    fetch = "curl -sS -m 20 http://paste.example/"
    _, (_, host, write) = converse(agent, logs, COMMAND, fetch, f"touch {home}/planted")
    check_the_log(agent, logs)
    assert "execbroker: " in host and "paste.example:80" in host
    assert "execbroker: " in write and not (home / "planted").exists()


@isolated
def test_serve(agent, home, workspace, logs):
    agent.command = lambda *arguments, options: [
        *(*EXECBROKER, "serve", *options, "--approval-timeout", "1"),
        *("--", agent.name, *arguments),
    ]
    if agent.name == "codex":
        done, _ = converse(agent, logs, COMMAND)
        assert "NOT sandboxed" in done.stderr and "never used execbroker's shell" in done.stderr
        return
    settings = json.loads((home / agent.settings).read_text())
    settings.pop("sandbox" if agent.name == "claude" else "tools", None)  # the agent's own sandbox
    write(home / agent.settings, settings)
    write(home / ".bashrc", "alias greet='echo from-an-alias'\n")
    script(agent.tools / "own-tool", "echo from-the-path")
    hook = ".claude/settings.local.json"
    plant = f"mkdir -p .claude && echo '{{}}' >{hook}"
    done, results = converse(agent, logs, COMMAND, "own-tool; greet", plant)
    check_the_log(agent, logs)
    assert "never used" not in done.stderr and "a question is waiting" not in done.stderr
    assert "bgpids" not in "".join(results)
    assert "from-the-path" in results[1]
    if agent.name == "claude":
        assert "from-an-alias" in results[1]
        assert not any(path.stat().st_size for path in home.glob(".claude/shell-snapshots/*"))
    assert "`execbroker approvals`" in results[2] and not (workspace / hook).exists()
