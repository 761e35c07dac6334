"""Conditions, options, asking and grants."""

import json
import os
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.model import ExecRequest, Grant
from execbroker.policy import Policy
from execbroker.policy.execs import matching
from support import execbroker, records, script


def call(line, *, writable=False, cwd="/", **fields):
    argv = tuple(shlex.split(line))
    program = f"/x/{argv[0]}"
    return ExecRequest(program=program, argv=argv, cwd=cwd, _writable=lambda _: writable, **fields)


def outcomes(rule, request):
    """Whether the rule matches when it denies, and when it escalates."""
    return tuple(
        Policy.parse(f'rule({rule}, action="{action}")')(request).action == action
        for action in ("deny", "escalate")
    )


BOTH, WIDE, NEITHER = (True, True), (True, False), (False, False)


@pytest.mark.parametrize(
    ("rule", "line", "expected"),
    [
        ('"git", ["push"]', "git -C dir --no-pager push", BOTH),
        ('"git", ["push"]', "git -C push pull", NEITHER),
        ('"git", ["push"]', "git --no-pager log push", NEITHER),
        ('"git", ["push"]', "git -C", NEITHER),
        ('"git", ["push"]', "git -c a=b push", WIDE),
        ('"git", ["push"]', "git --exec-path=. push", WIDE),
        ('"git", ["push"]', "git --new push", WIDE),
        ('"git", ["push"]', "git --new value push", WIDE),
        ('"git", ["push"]', "git push --receive-p=./x", WIDE),
        ('"git", ["clean"]', 'git commit -m "undo git clean -fdx"', NEITHER),
        ('"git", ["commit"]', "git commit -c HEAD", BOTH),
        ('"git"', "git --version", BOTH),
        ('"git"', "git -C a -c a=b push", WIDE),
        ('"git"', "git --new push", WIDE),
        ('"git", ["-c", "a=b"]', "git -c a=b push", BOTH),
        ('"git", ["-c", "a=b"]', "git -c a=b -c c=d push", WIDE),
        ('"npm", ["ci"]', "npm --prefix app ci", BOTH),
        ('"npm", ["ci"]', "npm ci --script-shell=./x", WIDE),
        ('"docker", ["ps"]', "docker -l debug ps", BOTH),
        ('"docker", ["ps"]', "docker --config . ps", WIDE),
        ('"kubectl", ["get"]', "kubectl -n a get pods", BOTH),
        ('"kubectl", ["get"]', "kubectl get pods --kubeconfig x", WIDE),
        ('"cargo", ["fetch"]', "cargo +nightly fetch", WIDE),
        ('"cargo", ["fetch"]', "cargo fetch -Zx", WIDE),
        ('"gh", ["pr", "merge"]', "gh pr -R a/b merge", WIDE),
        ('"other", ["go"]', "other -v go", WIDE),
        ('"other", ["go"]', "other go -v", BOTH),
        ('"rm", ["-r", "a"], exact=True', "rm -r a", BOTH),
        ('"rm", ["-r", "a"], exact=True', "rm -r a b", NEITHER),
        ('"git", has=["-f", "--force"]', "git push a --force", BOTH),
        ('"git", has=["-f", "--force"]', "git push -uf a", WIDE),
        ('"git", has="--force"', "git push --force-with-lease", NEITHER),
        ('"git", has="--track"', "git switch --track=direct a", BOTH),
        ('"git", has="--track=direct"', "git switch --track=inherit a", NEITHER),
        ('"other", has="a"', "other a=b", NEITHER),
        ('"other", has="-a"', "other -a=b", WIDE),
        ('"npm", ["publish"]', "npm --json true publish", WIDE),
        ('"npm", ["publish"]', "npm --yes null publish", WIDE),
        ('"npm", ["help"]', "npm help ci --viewer=./x", WIDE),
        ('"tofu", unless=[["fmt"]]', "tofu -chdir=a fmt", NEITHER),
        ('"tofu", unless=[["fmt"]]', "tofu -chdir=fmt apply", BOTH),
        ('"tofu", unless=[["fmt"]]', "tofu -chdir fmt apply", BOTH),
        ('"other", unless=[["fmt"]]', "other -x fmt apply", WIDE),
        ('"git", unless=[["log"]]', "git -c a=b log", WIDE),
    ],
)
def test_deny_matches_widely_and_escalate_narrowly(rule, line, expected):
    assert outcomes(rule, call(line)) == expected


WORDS = ["push", "pull", "-C", "-c", "--new", "-P", "--", "a=b"]


@given(st.lists(st.sampled_from(WORDS), max_size=5))
def test_whatever_a_rule_would_escalate_it_would_deny(words):
    for rule in ('"git", ["push"]', '"git", unless=[["pull"]]', '"git", ["push"], exact=True'):
        assert outcomes(rule, call(" ".join(["git", *words]))) != (False, True)


@pytest.mark.parametrize(
    ("line", "cwd", "expected"),
    [
        ("git push", "/srv/app/src", BOTH),
        ("git push", "/srv/apple", NEITHER),
        ("git -C app push", "/srv", WIDE),
        ("git -C /srv/other push", "/srv/app", WIDE),
    ],
)
def test_cwd_is_a_folder_and_all_below_it(line, cwd, expected):
    assert outcomes('"git", cwd="/srv/app/"', call(line, cwd=cwd)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"parent": call("make")}, BOTH),
        ({}, NEITHER),
        ({"parent": call("sh", parent=call("make"))}, WIDE),
        ({"parent": call("make"), "gate": "shell"}, WIDE),
        ({"parent": call("make", gate="shell")}, WIDE),
        ({"parent": call("make", writable=True)}, WIDE),
    ],
)
def test_only_a_parent_that_cannot_be_faked_escalates(fields, expected):
    assert outcomes('"a", parent="make"', call("a", **fields)) == expected


def test_deny_beats_ask_which_beats_allow():
    policy = Policy.parse(
        'rule("a", action="escalate")\nrule("a", ["b"], ask=True)\nrule("a", ["b", "c"], "deny")'
    )
    got = [policy(call(line)) for line in ("a", "a b", "a b c")]
    assert [(each.action, each.ask, each.rule) for each in got] == [
        ("escalate", False, "<rules>:1"),
        ("escalate", True, "<rules>:2"),
        ("deny", False, "<rules>:3"),
    ]
    assert policy.asks and not Policy.parse('rule("a")').asks


def test_a_grant_beats_none_and_grants_add_up():
    policy = Policy.parse(
        'rule("a", action="escalate", watch=False)\n'
        'rule("a", action="escalate", grant=grant(network=True), children=["b"])\n'
        'rule("a", action="escalate", grant=grant(write=["~/c"], sockets=["$S"]))'
    )
    verdict = policy(call("a"))
    assert verdict.grant == Grant(network=True, write=["~/c"], sockets=["$S"])
    assert (verdict.children, verdict.watch, len(policy.grants)) == (("b",), True, 2)


def test_a_writable_program_gets_only_the_grants_that_were_meant_for_one():
    policy = Policy.parse(
        'rule("a", action="escalate", grant=grant(secrets=["S"]))\n'
        'rule("a", ["w"], action="escalate", writable=True, grant=grant(network=True))\n'
        'rule("a", ["q"], ask=True)'
    )
    plain, willing, asked = (policy(call(line, writable=True)) for line in ("a", "a w", "a q"))
    assert (plain.action, plain.grant) == ("run", None)
    assert (willing.writable, willing.grant) == (True, Grant(network=True))
    assert (asked.action, asked.ask, asked.writable) == ("escalate", True, False)


def test_the_default_is_for_what_no_rule_matches():
    policy = Policy.parse('default("deny", reason="No.")\nrule("a", ["b"])\nrule("q", ask=True)')
    assert [policy(call(line)).action for line in ("a b", "a c", "q")] == ["run", "deny", "run"]
    borrowed = policy(replace(call("z"), argv=("q",)))
    assert (borrowed.action, borrowed.reason, borrowed.decided_by) == ("deny", "No.", "default")
    asking = Policy.parse("default(ask=True)")
    assert asking.asks and asking(call("z")).ask


@pytest.mark.promise("No rule lifts the floor.", page="reference/rules.md")
def test_no_rule_lifts_the_floor():
    policy = Policy.parse('rule("mkfs.ext4", action="escalate")')
    assert policy(call("mkfs.ext4 /dev/sda1")).decided_by == "floor"


@pytest.mark.parametrize("shape", ['"p{}"', '"p7", ["run", "{}"]', '"p7", has="{}"'])
def test_a_verdict_among_a_thousand_rules_tests_only_one(shape, monkeypatch):
    policy = Policy.parse("\n".join(f'rule({shape.format(n)}, action="deny")' for n in range(1000)))
    tested, real = [], matching.wide_miss
    monkeypatch.setattr(matching, "wide_miss", lambda *args: tested.append(args) or real(*args))
    assert policy(call("p7 run 7")).rule == "<rules>:8"
    assert len(tested) == 1


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("line", "argv", "action"),
    [
        ("X=1 gh api u", "gh api u", "deny"),
        ("bash -lc 'PATH={bin}; gh api u >o'", "gh api u", "deny"),
        ("git -C dir push", "git -C dir push", "escalate"),
        ("git -c a=b push", "git -c a=b push", "run"),
        ("git commit -m 'undo git clean -fdx'", "git commit -m 'undo git clean -fdx'", "run"),
    ],
)
def test_a_real_run_gets_the_verdict_that_check_gives(line, argv, action, workspace, outside, logs):
    stubs = [str(script(outside / name, f": >ran; : >{outside}/out")) for name in ("gh", "git")]
    rules = outside / "a.rules"
    rules.write_text(
        'rule("gh", ["api"], "deny", "Ask for it.")\n'
        'rule("git", ["push"], "escalate")\nrule("git", ["clean"], "deny")'
    )
    common = ["--rules", rules, "--workspace", workspace, "--gate", "trace"]
    options = {"cwd": workspace, "env": os.environ | {"PATH": f"{outside}:/usr/bin:/bin"}}
    said = execbroker("check", *common, "--json", "--", *shlex.split(argv), **options)
    ran = execbroker("run", *common, "--audit", logs, "-c", line.format(bin=outside), **options)
    [record] = [each for each in records(logs, "exec") if each["program"] in stubs]
    for field in ("action", "where", "rule", "grant", "reason"):
        assert json.loads(said.stdout)[field] == record[field]
    assert record["action"] == action
    assert (workspace / "ran").exists() == (action != "deny")
    assert (outside / "out").exists() == (action == "escalate")
    assert (b"Execution denied: Ask for it." in ran.stderr) == (action == "deny")


def test_check_lists_the_nearest_miss_first(workspace, outside):
    rules = outside / "a.rules"
    rules.write_text('rule("git", ["pull"], "deny")\nrule("git", ["push"], "deny", has="-f")')
    said = execbroker("check", "--rules", rules, "--json", "--", "git", "push", cwd=workspace)
    assert [miss["rule"] for miss in json.loads(said.stdout)["misses"]] == [
        "a.rules:2",
        "a.rules:1",
    ]
