"""`execbroker check`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from execbroker.base.locations import config_dir
from support import script

RULES = """\
rule("stub", ["no"], action="deny", reason="Not\\nthat.")
rule("stub", ["out", "--"], action="escalate", env=["A"])
rule("not-installed", action="deny")
"""


@pytest.fixture
def rules(outside):
    path = outside / "agent.rules"
    path.write_text(RULES)
    return path


@pytest.fixture
def stub(outside, monkeypatch):
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    return script(outside / "stub", f"touch {outside}/ran")


@pytest.fixture
def cli(workspace):
    def run(*args):
        command = [sys.executable, "-m", "execbroker", *args]
        return subprocess.run(
            command, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    return run


@pytest.fixture
def judge(cli, rules):
    def run(*argv, options=()):
        result = cli("check", "--rules", rules, *options, "--json", "--", *argv)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return run


def test_check_explains_a_denial(cli, rules, stub):
    result = cli("check", "--rules", rules, "--", "stub", "no")
    assert result.returncode == 0
    assert result.stdout.splitlines() == [
        "verdict  deny",
        "where    nowhere",
        f"program  {stub}",
        "rule     agent.rules:1",
        r"reason   Not\nthat.",
        "miss     agent.rules:2 (escalate) does not match: the arguments do not start with out --",
    ]


def test_a_reason_is_printed_in_an_ascii_locale(cli, rules, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    rules.write_bytes('rule("a", action="deny", reason="café")'.encode())
    assert r"caf\xe9" in cli("check", "--rules", rules, "--", "a").stdout


def test_check_keeps_every_argument_and_runs_nothing(judge, stub, outside):
    record = judge("stub", "out", "--", "--json")
    assert record["argv"][1:] == ["out", "--", "--json"]
    assert (record["action"], record["where"]) == ("escalate", "host")
    assert (record["rule"], record["decided_by"]) == ("agent.rules:2", "rule")
    assert not (outside / "ran").exists()


def test_a_program_that_is_not_installed_is_still_judged(judge):
    assert judge("not-installed")["action"] == "deny"


def test_a_program_in_the_named_workspace_stays_inside(judge, scratch):
    own = script(scratch / "project/stub", "")
    record = judge(own, "out", "--", options=["--workspace", own.parent])
    assert (record["action"], record["where"]) == ("run", "sandbox")
    assert "can write or replace" in record["reason"]


def test_the_rules_flag_replaces_the_users_files(cli, judge, stub):
    (config_dir() / "rules").mkdir(parents=True)
    (config_dir() / "rules/own.rules").write_text('rule("stub", action="deny")')
    assert "own.rules:1" in cli("check", "stub").stdout
    record = judge("stub")
    assert (record["action"], record["rule"], record["decided_by"]) == ("run", None, "default")


def test_a_bad_rules_file_gives_no_verdict(cli, rules):
    rules.write_text('rule("a", action="dney")')
    result = cli("check", "--rules", rules, "--", "true")
    assert (result.returncode, result.stdout) == (125, "")
    assert result.stderr.startswith(f"execbroker: {rules}:1: unknown action")


@pytest.mark.parametrize("argv", [[], ["--"], ["--", ""]])
def test_check_needs_a_program(cli, argv):
    result = cli("check", *argv)
    assert result.returncode == 125
    assert "needs a program" in result.stderr


@pytest.mark.parametrize(
    ("args", "action", "status", "escapes"),
    [(["no"], "deny", 1, False), (["out", "--"], "escalate", 0, True), (["in"], "run", 7, False)],
)
def test_check_agrees_with_the_real_run(cli, judge, rules, stub, args, action, status, escapes):
    marker = stub.with_name("ran")
    script(stub, f"touch {marker} || exit 7")
    assert judge("stub", *args)["action"] == action
    result = cli("run", "--rules", rules, "--", "stub", *args)
    assert (result.returncode, marker.exists()) == (status, escapes), result.stderr


def test_check_shows_the_question_and_the_grant(cli, judge, rules, stub):
    rules.write_text(
        'rule("stub", action="escalate", grant=grant(network=True, write=["~/.cache/a"]))\n'
        'rule("stub", ask=True)\nrule("stub", has="-f", action="deny")'
    )
    assert cli("check", "--rules", rules, "--", "stub").stdout.splitlines() == [
        "verdict  escalate",
        "ask      a person must approve first",
        "where    grant",
        "grant    write ~/.cache/a",
        "grant    network: the machine's, local services included",
        f"program  {stub}",
        "rule     agent.rules:2",
        "also     agent.rules:1 (escalate) matches",
        "miss     agent.rules:3 (deny) does not match: no argument is -f",
    ]
    record = judge("stub")
    assert (record["ask"], record["matches"]) == (True, ["agent.rules:1", "agent.rules:2"])
    assert record["misses"] == [{"rule": "agent.rules:3", "why": "no argument is -f"}]


def test_check_names_the_option_that_stops_an_escalation(cli, rules, stub):
    script(stub.with_name("git"), "")
    rules.write_text('rule("git", ["push"], action="escalate", ask=True)')
    output = cli("check", "--rules", rules, "--", "git", "-c", "a=b", "push").stdout
    assert "where    sandbox" in output
    assert "only asks: the option -c changes what runs" in output
