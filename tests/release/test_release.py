"""What users wrote, stored or typed for the first release (commit f1210e2) still works."""

import copy
import functools
import hashlib
import json
import re
import subprocess
import sys

import pytest
import released
from released import APPROVALS, FIXTURES, breaks, fixture

from execbroker import EscalateServer, Policy
from execbroker.policy.rule_key import rule_key
from support import records

VERDICTS = fixture("verdicts.json")


def python(*words, **options):
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, timeout=100, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def shaped_like(old, new):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: shaped_like(old[key], new[key]) for key in old if key in new}
    return new


@pytest.fixture
def starter():
    return Policy.load(FIXTURES / "starter.rules")


def test_the_starter_policy_gives_the_same_verdicts(starter):
    old = {command: each["verdict"] for command, each in VERDICTS.items()}
    new = {command: released.starter_verdict(starter, command) for command in old}
    # This one changed on purpose: through a link named `vendor`, it could write into cargo's cache.
    assert old.pop("cargo vendor")["action"] == "escalate"
    assert new["cargo vendor"]["action"] == "run"
    assert shaped_like(old, new) == old


def test_the_starter_policys_rules_have_the_same_keys(starter):
    old = {command: each["key"] for command, each in VERDICTS.items() if "key" in each}
    new = {each: rule_key(starter, released.starter_question(starter, each)) for each in old}
    assert old and new == old


def test_the_starter_settings_have_the_same_values():
    old = fixture("settings.json")
    assert shaped_like(old, released.starter_settings()) == old


@pytest.mark.parametrize("name", APPROVALS)
def test_a_stored_approval_still_runs_its_command(name, home, workspace, outside, logs):
    policy, command, _ = APPROVALS[name]
    server = EscalateServer(policy, workspace=workspace, audit=logs, gate="trace")
    if name == "grant":
        assert b"there is no approver" in server.exec_blocking(command).stderr
        assert not (outside / "marker").exists()
    text = (FIXTURES / f"approval-{name}.json").read_text()
    for word, path in released.machine_paths(workspace).items():
        text = text.replace(word, path)
    folder = home / ".local/state/execbroker/approvals"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{hashlib.sha256(bytes(workspace)).hexdigest()[:32]}.json").write_text(text)
    result = server.exec_blocking(command)
    assert (result.exit_code, result.stderr) == (0, b"")
    assert (outside / "marker").exists()
    assert "remembered" in [record["approval"] for record in records(logs, "exec")]


def test_an_approval_is_stored_in_the_same_bytes(workspace, outside):
    def steady(text):
        return re.sub(r'"(time|id)": "[^"]*"', r"\1", text)

    old = (FIXTURES / "approval-grant.json").read_text()
    new = json.loads(released.approve_always("grant", workspace))
    del new["answers"]  # The release ignores a new key here, though not in an entry.
    assert steady(json.dumps(new, indent=2) + "\n") == steady(old)


@pytest.mark.parametrize("name", ["async_session", "blocking_session", "own_policy"])
def test_a_program_prints_the_same(name, workspace):
    program = FIXTURES / "programs" / f"{name}.py"
    assert python(program, cwd=workspace) == program.with_suffix(".out").read_text()


def test_every_name_signature_and_flag_is_still_there():
    new = json.loads(python(released.__file__, "interface"))
    assert list(breaks(fixture("interface.json"), new)) == []


SERVER = "library/EscalateServer/parameters"
RUN = "command line/commands/run/parameters"
GONE = object()


@pytest.mark.parametrize(
    ("path", "value", "compatible"),
    [
        ("library/Newcomer", {}, True),
        (f"{SERVER}/hosts", {"keyword": True, "default": "()"}, True),
        (f"{RUN}/--hosts", {"takes": "None", "default": "None"}, True),
        (f"{RUN}/--gate/choices", ["auto", "trace", "shell", "other"], True),
        ("library/Answer/parameters/choice/required", GONE, True),
        ("library/Inbox", GONE, False),
        ("library/Verdict/members/deny", GONE, False),
        ("library/Grant/fields", ["write"], False),
        ("library/RulesError/bases", ["Exception"], False),
        ("library/EscalateServer/members/exec/async", False, False),
        (f"{SERVER}/audit", GONE, False),
        (f"{SERVER}/surface/default", "'cron'", False),
        (f"{SERVER}/policy/position", 1, False),
        (f"{SERVER}/hosts", {"keyword": True, "required": True}, False),
        (f"{RUN}/--rules", GONE, False),
        (f"{RUN}/--rules/required", True, False),
        (f"{RUN}/--rules/choices", ["mine"], False),
        (f"{RUN}/--surface/default", "'cron'", False),
        (f"{RUN}/--gate/choices", ["auto"], False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(path, value, compatible):
    old = fixture("interface.json")
    new = copy.deepcopy(old)
    *parents, last = path.split("/")
    holder = functools.reduce(dict.__getitem__, parents, new)
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    assert (not list(breaks(old, new))) == compatible
