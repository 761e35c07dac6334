"""The hook that marks turns, with bash as the agent."""

import json
import os
import subprocess

import pytest
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from execbroker.audit.views import ocsf
from support import EXECBROKER, execbroker, records, script

PROFILE = """
[[folder]]
path = "~/.helper"
files."settings.json".save = ["theme"]

[turns]
env.HOOK = "{hook}"
files."~/.helper/settings.json".hooks = ["{hook}"]
ids = ["chat"]
skip = { helper = "*" }
"""
SETTINGS = '{"hooks": ["the user\'s"]}'


@pytest.fixture
def helper(home, outside, workspace, logs, monkeypatch):
    config = home / ".config/execbroker"
    script(config / "agents/helper.toml", PROFILE, None)
    script(outside / "helper", 'eval "$1"', "#!/usr/bin/env bash")
    (home / ".helper").mkdir()
    (home / ".helper/settings.json").write_text(SETTINGS)
    monkeypatch.setenv("PATH", f"{outside}:/usr/bin:/bin")
    monkeypatch.chdir(workspace)

    def run(commands, rules=""):
        script(config / "rules/own.rules", rules, None)
        done = execbroker("agent", "--audit", logs, "helper", commands, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize("rule", ['default("deny")', 'rule("sh", ask=True)'])
def test_the_hook_needs_no_rule_and_is_no_command(helper, home, workspace, logs, rule):
    done = helper(
        """set -e
        echo "$(<~/.helper/settings.json)" >seen
        sh -c "$HOOK" <<<'{"prompt": "First", "chat": "c1", "other": "x"}'; echo 1 >one
        sh -c "$HOOK" <<<'{"prompt": "Help", "helper": "h1"}'; echo 1 >>one
        sh -c "$HOOK" <<<'not JSON'; echo 2 >two
        """,
        f'{rule}\nrule("helper")',
    )
    turns = [(each["turn"], each["ids"]) for each in records(logs, "turn")]
    assert turns == [(1, {"chat": "c1"}), (2, {})]
    assert not records(logs, "question")
    assert "sh" not in [each["argv"][0] for each in records(logs, "exec")]
    own, added = json.loads((workspace / "seen").read_text())["hooks"]
    assert own == "the user's" and "execbroker-turn" in added
    assert (home / ".helper/settings.json").read_text() == SETTINGS
    assert "not saved" not in done.stderr
    last = execbroker("changes", "--turn", text=True).stdout
    assert "create  two" in last and "  one" not in last and "sh -c" not in last


def test_the_hook_works_for_an_agent_on_a_terminal(helper, home, logs):
    script(home / ".config/execbroker/rules/own.rules", "", None)
    commands = """: </dev/tty && sh -c "$HOOK" <<<'{"chat": "c1"}'"""
    command = ["setsid", "-cw", *EXECBROKER, "agent", "--audit", logs, "helper", commands]
    master, slave = os.openpty()
    with open(master, "rb"), open(slave, "rb"):
        subprocess.run(command, stdin=slave, stdout=slave, check=True, timeout=60)
    assert [each["ids"] for each in records(logs, "turn")] == [{"chat": "c1"}]


def test_a_command_cannot_begin_a_turn(helper, workspace, logs):
    helper("""bash -c 'sh -c "$0" <<<"{}"; echo "[$HOOK]" >seen' "$HOOK" """)
    assert not records(logs, "turn")
    assert (workspace / "seen").read_text() == "[]\n"


@pytest.mark.heavy
def test_every_view_of_the_log_has_the_turn(helper, logs, outside):
    helper("""sh -c "$HOOK" <<<'{"chat": "c\\u001b1"}'""")
    (log,) = logs.glob("*.jsonl")
    assert execbroker("audit", "verify", log).returncode == 0
    for view in ("show", "tree"):
        assert "turn=1 ids=(chat='c\\e1')" in execbroker("audit", view, log, text=True).stdout
    execbroker("audit", "report", log, "-o", outside / "report.html")
    assert "turn: 1" in (outside / "report.html").read_text()
    lines = execbroker("audit", "export", "--format", "ocsf", log).stdout.splitlines()
    (event,) = (each for each in map(json.loads, lines) if each["class_uid"] == 0)
    published = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=ocsf.SCHEMA_VERSION))
    Draft202012Validator(published.get_class_schema("base_event", [])).validate(event)
    assert event["unmapped"]["turn"] == 1
