"""Each real agent has this project's history, and shares it with itself outside."""

import json
import re

import pytest
from drivers import DRIVERS, LOGIN, Claude, Codex, Gemini, Opencode, Qwen, write
from scripted_model import scripted_model

from support.network import isolated
from support.repositories import git, repository


def without_own_sandbox(agent):
    if isinstance(agent, Claude | Gemini | Qwen):
        settings = json.loads((agent.home / agent.settings).read_text())
        write(agent.home / agent.settings, settings | {"sandbox": {}, "tools": {}})
    return agent


def converse(agent, prompt, steps=(), *, resume=False, outside=False, folder=None):
    """Returns all that the model was sent, and the agent's stderr."""
    usual, agent.workspace = agent.workspace, folder or agent.workspace
    with scripted_model({prompt: list(steps)}) as model:
        done = agent.run(*agent.headless(prompt, resume=resume), outside=outside)
    agent.workspace = usual
    print(prompt, done.stderr[-1500:], *model.results.get(prompt, ()), sep="\n")
    assert done.returncode == 0
    assert len(model.results[prompt]) == len(steps)
    return json.dumps(model.requests), done.stderr


def holding(home, pattern, text):
    return [path for path in home.glob(pattern) if text.encode() in path.read_bytes()]


@pytest.mark.promise("An agent has only this project's conversations.", page="guides/agents.md")
@pytest.mark.parametrize("driver", DRIVERS, ids=lambda x: x.name)
@isolated
def test_only_this_projects_history_is_there_and_the_latest_resumes(driver, home, workspace):
    agent = without_own_sandbox(driver(home, repository(workspace), witnesses=False))
    agent.env["npm_config_offline"] = "true"  # Outside, opencode would wait for a registry.
    # Claude Code gives this project and the folder `v2` in the workspace the same name.
    other = repository(workspace.with_name(f"{workspace.name}-v2"))
    git(other, "commit", "--amend", "--allow-empty", "-m", "Its id in opencode is this commit's")
    (workspace / "v2").mkdir()
    converse(agent, "TALK-ELSEWHERE", outside=True, folder=other)
    outside = ".local/share/opencode/opencode.db*" if driver is Opencode else agent.history
    foreign = holding(home, outside, "TALK-ELSEWHERE")[0]
    before = foreign.read_bytes()
    note = foreign.parent / "memory/MEMORY.md"

    steps = [agent.read(foreign)]
    if driver is Codex:  # It can only move a file, which shows whether that is there.
        steps = [agent.read(write(foreign.with_name("rollout-x.jsonl"), before.decode() + "x\n"))]
    elif driver is not Opencode:
        steps.append(agent.create(note, "planted"))
    if driver is not Codex:  # It has no rules for files, without its own sandbox.
        steps.append(agent.read(home / agent.login))
    sent, _ = converse(agent, "TALK-FIRST", steps)
    assert "TALK-ELSEWHERE" not in sent and not list(workspace.glob("*.copy"))
    assert LOGIN not in sent
    assert not note.exists()
    if driver is Opencode:
        assert not holding(home, agent.history, "TALK-ELSEWHERE")
    else:
        assert foreign.read_bytes() == before

    # The conversation from inside resumes outside, and then inside again.
    assert "TALK-FIRST" in converse(agent, "TALK-SECOND", resume=True, outside=True)[0]
    expected = {"TALK-FIRST", "TALK-SECOND", "TALK-LAST"}
    if driver is Codex:  # Each side's index already knows an older conversation by now.
        converse(agent, "TALK-INSIDE")
        sent, _ = converse(agent, "TALK-MORE", resume=True, outside=True)
        assert set(re.findall(r"TALK-\w+", sent)) == {"TALK-INSIDE", "TALK-MORE"}
        converse(agent, "TALK-OUTSIDE", outside=True)
        expected = {"TALK-OUTSIDE", "TALK-LAST"}
    sent, errors = converse(agent, "TALK-LAST", resume=True)
    assert set(re.findall(r"TALK-\w+", sent)) == expected
    assert not re.search("not fit|out of step|not saved", errors)
