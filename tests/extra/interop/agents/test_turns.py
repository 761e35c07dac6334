"""Two prompts to each real agent in its full-screen interface, and undo by turn."""

import json
import os
import subprocess

import pytest
from drivers import DRIVERS, PORT, Opencode
from scripted_model import DONE, scripted_model
from tmux import window

from support import EXECBROKER, records, script, wait_until
from support.network import isolated
from support.undoing import snapshot


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    (workspace / "notes").write_text("the user's\n")
    return request.param(home, workspace)


def own(agent, *words):
    done = subprocess.run(
        [*EXECBROKER, *words], cwd=agent.workspace, env=agent.env, capture_output=True, text=True
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


@isolated
def test_undo_takes_back_one_prompt_at_a_time(agent, home, workspace, logs):
    arguments = agent.interactive()
    settings = (home / agent.settings).read_text()
    wait = "for i in {1..250}; do test -e helped && break; sleep 0.1; done"
    scripts = {
        "SCRIPT-ONE": [
            agent.shell("echo one >>notes; mkdir made; echo one >made/by-shell"),
            agent.create(workspace / "one.md", "by the file tool"),
        ],
        "SCRIPT-TWO": [
            agent.create(workspace / "two.md", "by the file tool"),
            agent.subagent("SCRIPT-HELP"),
            agent.shell(f"{wait}; echo two >>notes; rm -r made one.md"),
        ],
        "SCRIPT-HELP": [agent.shell("touch helped")],
    }

    def files():
        found = snapshot(workspace)
        return {name: found[name] for name in found if name.split("/")[0] not in (".git", "hook")}

    trees = [files()]
    refuser = script(agent.tools / "refuser", "echo deny")  # Some agents try other hosts.
    command = agent.command(*arguments, options=["--audit", logs, "--approve-with", refuser])
    with scripted_model(scripts, PORT) as model, window(command, agent, rows=100) as screen:
        screen.expect(agent.ready)
        for count, name in enumerate(["SCRIPT-ONE", "SCRIPT-TWO"], 1):
            screen.enter(name)
            try:
                wait_until(lambda n=name: len(model.results.get(n, ())) == len(scripts[n]), 120)
                wait_until(lambda n=count: screen.text().count(DONE) >= n, 120)
            finally:
                print(screen.text())
            trees.append(files())
        screen.enter(agent.quit)
        assert "execbroker-turn" not in screen.expect("exited with 0")
    assert {"made/by-shell", "one.md"} <= trees[1].keys() - trees[2].keys()
    assert {"two.md", "helped"} <= trees[2].keys()
    assert (workspace / "hook").exists() or agent.name == "opencode"  # the user's own hook
    assert (home / agent.settings).read_text() == settings
    assert "execbroker-turn" not in json.dumps(model.requests)

    turns = records(logs, "turn")
    print(turns)
    assert [each["turn"] for each in turns] == [1, 2]
    assert all(each["ids"]["session_id"] for each in turns)
    assert "SCRIPT-ONE" not in json.dumps(records(logs))
    review = own(agent, "changes")
    assert "Turn 1: SCRIPT-ONE" in review and "Turn 2: SCRIPT-TWO" in review
    for tree in (trees[1], trees[0]):
        own(agent, "undo", "--turn")
        assert files() == tree


@isolated
def test_the_plugin_makes_opencode_wait_for_no_registry(home, workspace, logs):
    agent = Opencode(home, workspace)
    agent.interactive()
    scripts = {"SCRIPT-ONE": [agent.shell("env >seen")]}
    with scripted_model(scripts, PORT):
        done = agent.run(*agent.headless("SCRIPT-ONE"), options=["--audit", logs])
    assert done.returncode == 0, done.stderr
    assert len(records(logs, "turn")) == 1
    assert {each["port"] for each in records(logs, "connect")} == {PORT}
    seen = (workspace / "seen").read_text()
    assert "fetch_retries" not in seen and "execbroker-turn" not in seen
    assert os.listdir(home / ".config/opencode") == ["opencode.json"]
