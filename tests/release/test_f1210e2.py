"""What a user stored with the first release, f1210e2, still works.

Its log is opened in tests/audit/test_audit_views.py.
"""

import dataclasses
import hashlib
import json
import os
import re
import shlex
import shutil

import msgspec
import pytest
from example import RELEASED

from execbroker import EscalateServer, ExecRequest, Grant, Policy, Question, Settings, Verdict
from execbroker.policy.rule_key import rule_key
from support import records

FIXTURES = RELEASED / "f1210e2"
VERDICTS = json.loads((FIXTURES / "verdicts.json").read_text())


def as_json(value):
    return json.loads(json.dumps(value))


def shaped_like(old, new):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: shaped_like(old[key], new[key]) for key in old if key in new}
    return new


# ---- The starter policy and settings


@pytest.fixture
def starter(outside):
    return Policy.load(shutil.copy(FIXTURES / "starter.rules", outside))


def starter_request(command):
    argv = tuple(shlex.split(command))
    return ExecRequest(program=f"/opt/tools/{argv[0]}", argv=argv, cwd="/srv/app")


def starter_question(policy, command):
    request = starter_request(command)
    verdict = policy(request)
    return Question(
        id="",
        request=request,
        rule=verdict.rule,
        reason=verdict.reason,
        where="host",
        workspace="/srv/app",
        session="",
        surface="cli",
    )


def starter_verdict(policy, command):
    return as_json(dataclasses.asdict(policy(starter_request(command))))


def starter_settings():
    """The starter's values on each surface: as it is written, and with every example turned on."""
    text = (FIXTURES / "config.toml").read_text()
    texts = {"as written": text, "examples on": re.sub(r"(?m)^#(?=\S)", "", text)}
    found = {}
    for name, each in texts.items():
        for surface in ("cli", "gateway", "cron"):
            values = as_json(msgspec.to_builtins(Settings.parse(each).for_surface(surface)))
            found[f"{name}, {surface}"] = {k: v for k, v in values.items() if k[0] != "_"}
    return found


def test_the_starter_policy_gives_the_same_verdicts(starter):
    old = {command: each["verdict"] for command, each in VERDICTS.items()}
    new = {command: starter_verdict(starter, command) for command in old}
    # This one changed on purpose: through a link named `vendor`, it could write into cargo's cache.
    assert old.pop("cargo vendor")["action"] == "escalate"
    assert new["cargo vendor"]["action"] == "run"
    assert shaped_like(old, new) == old


def test_the_starter_policys_rules_have_the_same_keys(starter):
    old = {command: each["key"] for command, each in VERDICTS.items() if "key" in each}
    new = {each: rule_key(starter, starter_question(starter, each)) for each in old}
    assert old and new == old


def test_the_starter_settings_have_the_same_values():
    old = json.loads((FIXTURES / "settings.json").read_text())
    assert shaped_like(old, starter_settings()) == old


# ---- Approvals. Each command touches ../outside/marker, which the sandbox cannot write.

GRANT_RULE = """rule("touch", action="escalate", ask=True, env=["TZ"], children=["git-*"],
    unless=[["--help"]], grant=grant(write=["../outside"], secrets=["DUMMY_TOKEN"]))"""
CODEX_RULE = 'prefix_rule(pattern=["touch"], decision="prompt")'


def _callable_policy(request):
    if request.argv[0] != "touch":
        return Verdict.run()
    return Verdict.escalate("It leaves a mark.", ask=True, grant=Grant(write=["../outside"]))


# The policy and the command of each stored approval.
APPROVALS = {
    "grant": (Policy.parse(GRANT_RULE, "mine.rules"), "touch ../outside/marker"),
    "prefix": (Policy.parse(GRANT_RULE, "mine.rules"), "touch -m ../outside/marker"),
    "masked": (
        Policy.parse(GRANT_RULE, "mine.rules"),
        "touch -- ../outside/marker --token=dummy-value",
    ),
    "codex": (Policy.parse(CODEX_RULE, "default.rules"), "touch ../outside/marker"),
    "callable": (_callable_policy, "touch ../outside/marker"),
}


@pytest.mark.parametrize("name", APPROVALS)
def test_a_stored_approval_still_runs_its_command(name, home, workspace, outside, logs):
    policy, command = APPROVALS[name]
    server = EscalateServer(policy, workspace=workspace, audit=logs, gate="trace")
    if name == "grant":
        assert b"there is no approver" in server.exec_blocking(command).stderr
        assert not (outside / "marker").exists()
    text = (FIXTURES / f"approval-{name}.json").read_text()
    text = text.replace("@WORKSPACE@", str(workspace))
    text = text.replace("@TOUCH@", os.path.realpath(shutil.which("touch")))
    folder = home / ".local/state/execbroker/approvals"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{hashlib.sha256(bytes(workspace)).hexdigest()[:32]}.json").write_text(text)
    result = server.exec_blocking(command)
    assert (result.exit_code, result.stderr) == (0, b"")
    assert (outside / "marker").exists()
    assert "remembered" in [record["approval"] for record in records(logs, "exec")]
