"""With the guide's arguments each action is one question, and typing never answers it."""

import json
import re
import shlex
import subprocess
import time

import pytest
from drivers import DRIVERS, Claude, write
from scripted_model import DONE, scripted_model
from tmux import window

from support import ROOT, records, script, wait_until
from support.network import isolated

READY = "Answer, then Enter:"
REST = "no wait, do not touch the release"


def from_the_guide(name):
    section = (ROOT / "docs/guides/agents.md").read_text().partition("## Be asked once")[2]
    if f"{name} has none" in section:
        return []
    return shlex.split(re.search(rf"(?m)^execbroker agent {name} (.*)", section)[1])


def type_until_asked(screen, outside, logs):
    """Begin a sentence, and let the model go on to its next question. Returns what was typed."""
    before, typed = len(records(logs, "question")), ""
    while len(records(logs, "question")) == before:
        assert len(typed) < 800
        screen.tmux("send-keys", "-l", "o ")
        typed += "o "
        (outside / "typing").touch()
        time.sleep(0.5)  # This is the pace of the typing.
    return typed


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def agent(request, home, workspace, outside):
    """Its own settings have it ask about everything."""
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = request.param(home, workspace)
    agent.interactive()
    path = home / agent.settings
    if agent.name == "claude":
        agent.env["IS_SANDBOX"] = "1"  # Without this, root may not skip the permission checks.
        agent.ready = "bypass permissions"
        own = {"permissions": {}, "skipDangerousModePermissionPrompt": True}
        write(path, json.loads(path.read_text()) | own)
    elif agent.name == "opencode":
        write(path, json.loads(path.read_text()) | {"permission": "ask"})
    elif agent.name == "codex":
        write(path, 'approval_policy = "on-request"\n' + path.read_text())
    write(home / ".config/execbroker/rules/a.rules", 'rule("publish", action="escalate", ask=True)')
    script(agent.tools / "publish", f"touch {outside}/$1")
    return agent


@isolated
def test_each_action_is_one_question_which_typing_does_not_answer(agent, workspace, outside, logs):
    def once_typing():
        wait_until((outside / "typing").exists, 120)
        return agent.shell("publish second")

    steps = [
        agent.create(workspace / "notes.md", "plain"),
        agent.shell("mkdir made && rm -r made && touch ran"),
        agent.shell("publish first"),
        agent.create(workspace / ".vscode/tasks.json", "{}"),
        once_typing,
    ]
    command = agent.command(*from_the_guide(agent.name), options=["--audit", logs])
    with scripted_model({"SCRIPT-MAIN": steps}) as model, window(command, agent) as screen:
        screen.expect(agent.ready)
        screen.enter("SCRIPT-MAIN")
        for subject in ("publish first", "+{}"):  # A prompt of the agent's would stop it here.
            screen.expect("execbroker: may", subject, READY)
            screen.enter("yes")
        wait_until(lambda: len(model.results["SCRIPT-MAIN"]) == 4, 120)
        assert (workspace / ".vscode/tasks.json").exists() and (workspace / "ran").exists()

        begun = type_until_asked(screen, outside, logs)
        screen.expect("publish second", READY)  # The user has paused, and goes on unawares.
        screen.enter(REST)
        screen.expect("That is no answer")
        screen.enter("yes")
        screen.expect(DONE)
        screen.tmux("send-keys", "Enter")
        wait_until(lambda: begun + REST in json.dumps(model.requests[-3:]), 120)
    assert (outside / "first").exists() and (outside / "second").exists()
    assert len(records(logs, "answer")) == 3


@isolated
def test_a_question_waits_for_the_end_of_a_sentence(home, workspace, outside, logs):
    agent = Claude(home, workspace, witnesses=False)
    write(home / ".config/execbroker/rules/a.rules", 'rule("publish", action="escalate", ask=True)')
    script(agent.tools / "publish", f"touch {outside}/published")

    def once_typing():
        wait_until((outside / "typing").exists, 120)
        return agent.shell("publish")

    command = agent.command(options=["--audit", logs])
    with scripted_model({"SCRIPT-MAIN": [once_typing]}) as model, window(command, agent) as screen:
        screen.expect(agent.ready)
        screen.enter("SCRIPT-MAIN")
        wait_until(lambda: "SCRIPT-MAIN" in model.results, 120)
        begun = type_until_asked(screen, outside, logs)
        screen.enter(REST)
        screen.expect("publish", READY)
        assert not records(logs, "answer")
        screen.enter("n later")
        screen.expect(DONE)
        screen.tmux("send-keys", "Enter")  # On a slow machine, the typist may have seemed to pause.
        wait_until(lambda: begun + REST in json.dumps(model.requests[-3:]), 120)
    assert "a person said no: later" in model.results["SCRIPT-MAIN"][0]
    assert not (outside / "published").exists()
