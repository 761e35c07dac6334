"""Codex's `.rules` files. tests/extra/interop/codex compares with Codex itself."""

import shlex

import pytest

from execbroker import ExecRequest, Policy, RulesError
from support import script


def judge(policy, command, **fields):
    policy = Policy.parse(policy) if isinstance(policy, str) else policy
    argv = tuple(shlex.split(command))
    path = argv[0] if argv[0].startswith("/") else f"/opt/bin/{argv[0]}"
    return policy(ExecRequest(**{"program": path, "cwd": "/srv/app", **fields}, argv=argv))


@pytest.mark.parametrize(
    ("decision", "action", "ask"),
    [("allow", "escalate", False), ("prompt", "escalate", True), ("forbidden", "deny", False)],
)
def test_each_decision_becomes_a_verdict(decision, action, ask):
    text = f'\nprefix_rule(["git", ["push", "pull"]], "{decision}", justification="Why.")'
    verdict = judge(text, "git pull origin")
    assert (verdict.action, verdict.ask, verdict.reason) == (action, ask, "Why.")
    assert verdict.rule == "<rules>:2"
    assert verdict.children == (("*",) if action == "escalate" else None)
    assert judge(text, "git status").decided_by == "default"


def test_the_strictest_decision_wins_across_both_languages():
    text = 'prefix_rule(["git"])\nprefix_rule(["git", "push"], "prompt")\n'
    text += 'rule("git", ["push", "-f"], action="deny")'
    assert not judge(text, "git log").ask
    assert judge(text, "git push").ask
    assert judge(text, "git push -f").action == "deny"


def test_allow_does_not_reach_past_options_and_forbidden_does():
    assert judge('prefix_rule(["git", "push"])', "git -C x push").action == "run"
    assert judge('prefix_rule(["git", "push"], "forbidden")', "git -C x push").action == "deny"


def test_allow_does_not_escalate_a_writable_program():
    assert judge('prefix_rule(["tool"])', "tool", _writable=lambda _: True).action == "run"


def test_host_executable_limits_escalation_across_files_and_the_last_one_counts(scratch):
    files = [scratch / "a.rules", scratch / "b.rules"]
    files[0].write_text('prefix_rule(["tool"])\nhost_executable("tool", ["/a/tool"])')
    files[1].write_text('host_executable("tool", ["/b/tool"])')
    policy = Policy.load(*files)
    assert judge(policy, "/a/tool").action == "run"
    assert judge(policy, "/b/tool").action == "escalate"


def test_an_unlisted_path_is_still_denied_or_asked_about_and_stays_in_the_sandbox():
    text = 'host_executable("tool", ["/a/tool"])\nprefix_rule(["tool", "x"], "forbidden")\n'
    text += 'prefix_rule(["tool", "y"], "prompt")'
    assert judge(text, "/b/tool x").action == "deny"
    verdict = judge(text, "/b/tool y")
    assert (verdict.action, verdict.ask) == ("run", True)


@pytest.mark.parametrize(("decision", "action"), [("allow", "escalate"), ("forbidden", "deny")])
def test_canonical_matching_ignores_case_and_composition(decision, action):
    text = f'prefix_rule(["Tool", "caf\u00e9"], "{decision}", canonical_matching=%s)'
    assert judge(text % True, "tOOL CAFE\u0301").action == action
    assert judge(text % True, "tool cafe").action == "run"
    assert judge(text % False, "Tool CAF\u00c9").action == "run"


def test_a_relative_program_counts_from_the_working_directory():
    text = 'prefix_rule(["./deploy"])'
    assert judge(text, "/srv/app/deploy").action == "escalate"
    assert judge(text, "/opt/deploy").action == "run"
    assert judge('prefix_rule(["./deploy"], "forbidden")', "/srv/app/deploy").action == "deny"


def test_network_rule_loads_with_a_warning():
    (warning,) = Policy.parse('\nnetwork_rule("a.example", "https", "allow")').warnings
    assert "<rules>:2" in warning
    assert "no effect" in warning


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ("prefix_rule([])", "pattern is empty"),
        ('prefix_rule(["x"], "forbiden")', "did you mean 'forbidden'"),
        ('prefix_rule(["x"], justificaton="y")', "did you mean 'justification'"),
        ('prefix_rule(["x", "a"], match=["x b"])', "does not match"),
        ('prefix_rule(["x"], not_match=[["x", "b"]])', "not_match"),
        ('prefix_rule(["x"], match=["/b/x"])\nhost_executable("x", ["/a/x"])', "does not match"),
        ('host_executable("x", ["bin/x"])', "absolute"),
        ('network_rule("a.example", "ftp", "allow")', "protocol"),
    ],
)
def test_a_mistake_names_its_line_and_cause(call, problem):
    with pytest.raises(RulesError, match=f"<rules>:2: .*{problem}"):
        Policy.parse(f"\n{call}")


@pytest.mark.anyio
async def test_allow_takes_a_program_and_its_children_outside(make_server, outside, workspace):
    tool = script(outside / "tool", f'sh -c ": > {outside}/$1"')
    server = make_server('prefix_rule(["tool", "yes"])')
    await server.exec(f"{tool} yes; {tool} no", cwd=workspace)
    assert (outside / "yes").exists()
    assert not (outside / "no").exists()


def below(*commands):
    """The last of these execs, each of which was started by the one before."""
    parent = None
    for argv in map(shlex.split, commands):
        parent = ExecRequest(program=f"/opt/bin/{argv[0]}", argv=argv, cwd="/", parent=parent)
    return parent


@pytest.mark.parametrize(
    ("above", "shell", "tool"),
    [
        ([], "deny", "escalate"),
        (["timeout 5 sh -c x tool"], "deny", "escalate"),
        (["xargs sh tool"], "deny", "escalate"),
        (["bash build.sh"], "run", "escalate"),
        (["make"], "run", "run"),
        (["make sh", "sh -c x"], "run", "run"),
        (["git commit", "sh .git/hooks/pre-commit"], "run", "run"),
    ],
)
def test_what_a_program_starts_for_itself_is_not_what_codex_judged(above, shell, tool):
    policy = Policy.parse(
        'prefix_rule(["sh", "-c"], "forbidden")\nprefix_rule(["tool"])\n'
        'prefix_rule(["rm"], "forbidden")\nprefix_rule(["ssh"], "prompt")'
    )
    chain = ("bash -c x", *above)
    assert policy(below(*chain, "sh -c x")).action == shell
    assert policy(below(*chain, "tool")).action == tool
    assert policy(below(*chain, "rm x")).action == "deny"
    assert policy(below(*chain, "ssh x")).ask


@pytest.mark.anyio
async def test_make_works_though_its_shell_is_forbidden(make_server, outside, workspace):
    (workspace / "Makefile").write_text(f"all:\n\techo a >made; touch {outside}/x || true\n")
    server = make_server('prefix_rule(["sh", "-c"], "forbidden")\nprefix_rule(["touch"])')
    assert (await server.exec("make", cwd=workspace)).exit_code == 0
    assert (workspace / "made").exists() and not (outside / "x").exists()
    assert (await server.exec("sh -c true")).exit_code
