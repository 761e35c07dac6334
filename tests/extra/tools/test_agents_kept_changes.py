"""What becomes of an agent's changes to its own folder, with bash as the agent."""

import json
import re
import subprocess
import tomllib

import pytest

from support import EXECBROKER, execbroker, records, script, wait_until

PROFILE = """
[[folder]]
path = "~/.helper"
ask = ["NOTES.md", "skills"]
ask_new = ["plugins"]
files."state.json" = { save = ["seen"], keep = ["count"], trust = ["trusted"], drop = ["cache"] }
files."config.toml" = { save = ["model"], ask = ["*"], endpoints = ["url"] }

[turns]
env.HOOK = "{hook}"
"""
YES_TO_FILES = "approvals.review_files = true"


@pytest.fixture
def state(home, outside, workspace, monkeypatch):
    """The state folder of an agent that evaluates its argument there."""
    config = home / ".config/execbroker"
    script(config / "agents/helper.toml", PROFILE, None)
    script(config / "rules/own.rules", "", None)
    script(config / "config.toml", YES_TO_FILES, None)
    script(outside / "helper", 'W=$PWD; cd ~/.helper; eval "$1"', "#!/usr/bin/env bash")
    monkeypatch.setenv("PATH", f"{outside}:/usr/bin:/bin")
    monkeypatch.chdir(workspace)
    (folder := home / ".helper").mkdir()
    (folder / "config.toml").write_text('model = "a"  # mine\n')
    return folder


def helper(commands, *options):
    return execbroker("agent", *options, "helper", commands, text=True)


def answering(home, answer, first=""):
    return "--approve-with", script(home / "answer", f"cat >>{home}/asked\n{first}\necho {answer}")


def shown(home):
    return [json.loads(line)["diff"] for line in (home / "asked").read_text().splitlines()]


@pytest.mark.promise(
    "Of the agent's changes to its own folders, only those that its profile lists reach the"
    " user's files.",
    page="guides/agents.md",
)
def test_nothing_but_harmless_keys_arrives_before_a_late_yes(state, home, workspace, logs):
    script(state / "skills/old/SKILL.md", "old", None)
    script(home / "dotfiles/notes", "first", None)
    (state / "NOTES.md").symlink_to(home / "dotfiles/notes")
    first = helper(
        """echo 'model = "b"\nurl = "http://planted.example"' >config.toml
        echo '{"seen": 1, "count": 2, "trusted": true, "cache": 3, "new": "planted"}' >state.json
        echo planted >>NOTES.md; echo planted >skills/new.md; echo planted >other"""
    )
    assert (state / "config.toml").read_text() == 'model = "b"  # mine\n'
    assert json.loads((state / "state.json").read_text()) == {"seen": 1}
    assert re.search(r"does not know.*new in ~/.helper/state.json; ~/.helper/other\n", first.stderr)
    assert "nobody has answered for" in first.stderr

    look = 'echo "$(<state.json) $(<config.toml) $(<NOTES.md) $(<skills/new.md) $(<other)"'
    second = helper(look)
    assert "planted" not in second.stdout and "nobody has answered for" in second.stderr
    assert json.loads(second.stdout.partition("} ")[0] + "}").keys() == {"seen", "count", "trusted"}
    (elsewhere := workspace.with_name("elsewhere")).mkdir()
    assert "trusted" not in execbroker("agent", "helper", look, cwd=elsewhere, text=True).stdout

    (question,) = json.loads(execbroker("approvals", "list", "--json").stdout)["missed"]
    assert '+url = "http://planted.example"' in question["diff"]
    execbroker("approvals", "answer", question["id"], "once")
    assert helper(look, "--audit", logs).stdout.count("planted") == 3
    assert (home / "dotfiles/notes").read_text().split() == ["first", "planted"]
    assert {each["approval"] for each in records(logs, "protected")} == {"approved"}

    assert helper("", "--review", *answering(home, "once")).returncode == 0
    assert json.loads((state / "state.json").read_text()).keys() == {"seen", "trusted", "new"}
    assert (state / "other").read_text() == "planted\n"


def test_a_no_discards_it_and_a_model_cannot_trust_a_folder(state, home):
    commands = """/bin/sh -c "$HOOK" <<<{}; echo '{"trusted": true}' >state.json"""
    assert "discarded: trusted in" in helper(commands, *answering(home, "deny")).stderr
    assert shown(home) == [f"modify {state}/state.json\n+trusted = true"]
    done = helper("echo $(<state.json)")
    assert "trusted" not in done.stdout and "kept" not in done.stderr


def test_two_sessions_and_the_user_lose_nothing(state, home, workspace):
    (state / "NOTES.md").write_text("first\n")
    (state / "config.toml").write_text('list = ["old"]\nsame = 0\n')
    commands = """: >$W/ready-N; for i in {1..1200}; do [ -e $W/go ] && break; sleep 0.1; done
        echo N >>NOTES.md; echo 'list = ["old", "N"]\nsame = 0\nkeyN = 1' >config.toml"""
    command = [*EXECBROKER, "agent", "helper"]
    runs = [subprocess.Popen([*command, re.sub(r"N\b", name, commands)]) for name in "ab"]
    wait_until(lambda: len(list(workspace.glob("ready-*"))) == 2, 120)
    (state / "NOTES.md").write_text("mine\nfirst\n")
    (state / "config.toml").write_text('list = ["mine"]\nsame = 1\n')
    (workspace / "go").touch()
    assert [run.wait() for run in runs] == [0, 0]
    assert helper("", "--review", *answering(home, "once")).returncode == 0
    assert sorted((state / "NOTES.md").read_text().split()) == ["a", "b", "first", "mine"]
    settings = tomllib.loads((state / "config.toml").read_text())
    assert sorted(settings.pop("list")) == ["a", "b", "mine"]
    assert settings == {"same": 1, "keya": 1, "keyb": 1}


def test_a_change_during_the_question_is_not_overwritten(state, home):
    (state / "NOTES.md").write_text("first\n")
    meanwhile = answering(home, "once", f"echo mine >{state}/NOTES.md")
    done = helper("echo theirs >NOTES.md", *meanwhile)
    assert "have changed since the question was asked" in done.stderr
    helper("", "--review", *answering(home, "deny"))
    assert "This replaces a change" in shown(home)[1] and "-mine\n+theirs" in shown(home)[1]
    assert (state / "NOTES.md").read_text() == "mine\n"


def test_what_is_hidden_is_not_copied(state, home):
    script(state / "skills/private/SKILL.md", "dummy-secret", None)
    hide = 'paths.hide = ["~/.helper/skills/private"]'
    script(home / ".config/execbroker/config.toml", f"{YES_TO_FILES}\n{hide}", None)
    assert "dummy-secret" not in helper("echo $(<skills/private/SKILL.md)").stdout
