"""Replaying the logs of real sessions."""

import json
import shutil

import pytest

from support import execbroker, script

RULES = 'rule("tool", action="escalate", children=["uname"])'


@pytest.fixture
def log(scratch, workspace, outside):
    tool = script(outside / "tool", "uname; id")
    script(workspace / "mine", "true")
    (scratch / "old.rules").write_text(RULES)
    options = ["--rules", scratch / "old.rules", "--audit", scratch / "log.jsonl"]
    done = execbroker("run", *options, "-c", f"{tool}; ./mine", cwd=workspace)
    assert done.returncode == 0, done.stderr
    return scratch / "log.jsonl"


def replay(log, rules, *options):
    log.with_name("new.rules").write_text(rules)
    return execbroker("replay", log, "--rules", log.with_name("new.rules"), *options)


def changes(log, rules):
    done = replay(log, rules, "--json")
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == (1 if found else 0), done.stderr
    return {
        each["program"].rpartition("/")[2]: (each["after"]["where"], each["after"]["ask"])
        for each in found
    }


def test_it_needs_neither_the_programs_nor_the_key(log, home, workspace, outside):
    for folder in (home, workspace, outside):
        shutil.rmtree(folder)
    done = replay(log, RULES)
    assert (done.returncode, done.stdout) == (0, b"0 of 5 verdicts would change\n")
    assert b"not verified" in done.stderr
    assert changes(log, RULES + '\nrule("mine", action="escalate")') == {}  # it was writable


def test_children_parents_and_asks_are_judged_as_in_a_real_run(log):
    moved = {"uname": ("sandbox", False), "id": ("host", False)}
    assert changes(log, RULES.replace("uname", "id")) == moved
    asks = RULES + '\nrule(["id", "mine"], parent="tool", ask=True)'
    assert changes(log, asks) == {"id": ("sandbox", True)}


def test_the_own_shell_is_not_judged_and_what_a_denied_command_started_is_counted_apart(log):
    done = replay(log, 'default(action="deny")')
    assert done.returncode == 1 and b"tool: escalate on the host -> deny" in done.stdout
    assert done.stdout.endswith(b"2 of 5 verdicts would change; 2 more would not be reached\n")


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("terms", ['action="deny"', 'action="escalate", watch=False'])
def test_what_ran_below_an_escalated_command_is_judged_even_if_not_reached(log, terms):
    rules = f'rule("tool", {terms})\nrule("uname", action="deny")'
    assert b"uname: run on the host -> deny" in replay(log, rules).stdout
    tool, uname, *_ = map(json.loads, replay(log, rules, "--json").stdout.splitlines())
    assert (tool["reached"], uname["reached"], uname["after"]["action"]) == (True, False, "deny")


def test_bad_input_is_status_125(log):
    assert replay(log, "rule(").returncode == 125
    whole = log.read_bytes()
    lines = whole.splitlines(keepends=True)
    for bad in (b"", b"text\n", b"".join(lines[:2] + lines[3:]), whole.replace(b"mine", b"ours")):
        log.write_bytes(bad)
        done = replay(log, RULES)
        assert (done.returncode, done.stdout) == (125, b"") and b"Traceback" not in done.stderr
