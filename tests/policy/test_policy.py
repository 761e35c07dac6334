"""Which rule an exec meets, and the verdict that follows."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.model import ExecRequest, Verdict
from execbroker.policy import Policy
from support import script


def call(path, *args, argv0=None, **fields):
    path = str(path)
    fields.setdefault("program", os.path.realpath(path))
    argv = (argv0 or os.path.basename(path), *args)
    return ExecRequest(path=path, argv=argv, cwd="/", **fields)


def action(rules, request):
    return Policy.parse(rules)(request).action


def link(path, target):
    path.symlink_to(target)
    return path


@pytest.fixture
def installed(outside, monkeypatch):
    """A folder of programs on PATH."""
    monkeypatch.setenv("PATH", str(outside))
    return outside


def test_with_no_rules_everything_runs():
    assert Policy()(call("/x/curl")) == Verdict(action="run", decided_by="default")
    assert Policy().files == ()


def test_starlark_is_not_imported_without_a_rules_file():
    code = "import sys, execbroker.policy as p; p.Policy.load_user(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "execbroker.policy" in modules
    assert "starlark" not in modules


@pytest.mark.parametrize("verdict", ["deny", "escalate"])
@pytest.mark.parametrize(
    ("args", "matches"),
    [
        (["remote", "add"], True),
        (["remote", "rm", "origin"], True),
        (["remote"], False),
        ([], False),
        (["remote", "show"], False),
        (["remote", "added"], False),
        (["remote add"], False),
        (["commit", "-m", "remote", "add"], False),
    ],
)
def test_arguments_match_one_by_one_as_a_prefix(verdict, args, matches):
    rules = f'rule(["hg", "git"], ["remote", ["add", "rm"]], action="{verdict}")'
    assert action(rules, call("/x/git", *args)) == (verdict if matches else "run")


def test_a_denial_carries_the_first_matching_rule():
    policy = Policy.parse('\nrule("a", ["x"], "deny", "No x.")\nrule("a", action="deny")', "r")
    assert policy(call("/x/a", "x")) == Verdict(
        action="deny", reason="No x.", rule="r:2", name="a", decided_by="rule"
    )
    assert policy(call("/x/a")).reason == "a is denied by r:3"


def test_an_empty_argv_is_judged():
    assert (
        action('rule("a", action="deny")', ExecRequest(program="/x/a", argv=(), cwd="/")) == "deny"
    )


words = st.sampled_from("abc")
choices = st.lists(words, min_size=1, max_size=2)
rule_sets = st.lists(
    st.tuples(choices, st.lists(choices, max_size=2), st.sampled_from(["run", "escalate", "deny"])),
    max_size=8,
)


@given(rule_sets, words, st.lists(words, max_size=3))
def test_the_verdict_is_that_of_the_first_strongest_matching_rule(rules, name, args):
    expected = ("run", None)
    matching = [
        (["deny", "escalate", "run"].index(verdict), line, verdict)
        for line, (programs, prefix, verdict) in enumerate(rules, 1)
        if name in programs
        and len(args) >= len(prefix)
        and all(arg in allowed for arg, allowed in zip(args, prefix, strict=False))
    ]
    if matching:
        _, line, verdict = min(matching)
        expected = (verdict, f"<rules>:{line}")
    got = Policy.parse("\n".join(f"rule{rule!r}" for rule in rules))(call(f"/x/{name}", *args))
    assert (got.action, got.rule) == expected


@pytest.mark.parametrize(
    "exec_",
    [
        call("/x/tool", program="/x/other"),
        call("/x/other", program="/x/tool"),
        call("/x/other", argv0="/y/tool"),
        call("/x/other", argv0="-tool"),
        call("/x/busybox", "tool"),
        call("/x/tool", interpreter="/x/sh", shebang=("/x/sh",)),
        call("/x/job", interpreter="/x/other", shebang=("/x/tool",)),
        call("/x/job", interpreter="/x/tool", shebang=("/x/other",)),
    ],
)
def test_deny_matches_every_name_that_an_exec_goes_by(exec_):
    assert action('rule("tool", action="deny")', exec_) == "deny"


@pytest.mark.parametrize(
    "exec_",
    [
        call("/tool/other"),
        call("/x/tools"),
        call("/x/echo", "tool"),
        call("/x/job", argv0="tool", interpreter="/x/sh", shebang=("/x/sh",)),
        call("/x/job", interpreter="/x/env", shebang=("/x/env", "-S -u tool sh")),
    ],
)
def test_deny_ignores_a_name_that_is_only_mentioned(exec_):
    assert action('rule("tool", action="deny")', exec_) == "run"


@pytest.mark.parametrize(
    "shebang",
    [
        ("/x/tool", "-u"),
        ("/x/env", "-S tool -u"),
        ("/x/env", "-Stool -u"),
        ("/x/env", "-vS /y/tool -u"),
        ("/x/env", "--split-string=tool -u"),
        ("/x/env", "-S -i -u A --unset B -C/x --chdir=/x -- C='d e' tool '-u'"),
        ("/x/env", r"-S tool\_-u # a comment"),
    ],
)
def test_an_interpreter_is_judged_on_the_arguments_that_it_sees(shebang):
    request = call("/x/job", "go", interpreter=shebang[0], shebang=shebang)
    assert action('rule("tool", ["-u", "/x/job", "go"], action="deny")', request) == "deny"
    assert action('rule("tool", ["go", "/x/job"], action="deny")', request) == "run"


@given(st.text(alphabet="-Su =a'\"\\_#"))
def test_any_env_line_gets_a_verdict(line):
    request = call("/x/job", interpreter="/x/env", shebang=("/x/env", line))
    assert action('rule("env", action="deny")', request) == "deny"


@pytest.mark.parametrize("by_path", [False, True])
def test_a_link_to_a_denied_link_is_denied(installed, workspace, by_path):
    real = script(installed / "snake3.11", "")
    snake = link(installed / "snake3", real)
    policy = Policy.parse(f'rule("{snake if by_path else "snake3"}", action="deny")')
    for path in (snake, real, link(workspace / "a", snake), link(workspace / "b", real)):
        assert policy(call(path)).action == "deny", path


def test_a_link_to_the_system_shell_is_denied(workspace):
    request = call(link(workspace / "other", "/bin/sh"))
    assert action('rule("sh", action="deny")', request) == "deny"


def test_a_link_planted_on_path_is_no_other_name_of_a_system_program(installed):
    link(installed / "sh", "/bin/sh")
    assert action('rule("sh", action="deny")', call(link(installed / "other", "/bin/sh"))) == "deny"


def test_denying_one_applet_leaves_the_others(installed, workspace):
    box = script(installed / "box", "")
    fetch, show = link(installed / "code32", box), link(installed / "code64", box)
    policy = Policy.parse('rule("code32", action="deny")')
    assert policy(call(show)).action == "run"
    assert policy(call(box)).action == "run"
    assert policy(call(fetch)).action == "deny"
    assert policy(call(show, argv0="code32")).action == "deny"
    assert policy(call(link(workspace / "other", fetch))).action == "deny"


@pytest.mark.parametrize("verdict", ["deny", "escalate"])
def test_a_path_matches_that_file_only(verdict, outside, workspace):
    tool = script(outside / "tool", "")
    rules = f'rule("{outside}//tool", action="{verdict}")'
    assert action(rules, call(tool)) == verdict
    assert action(rules, call(link(workspace / "other", tool))) == verdict
    assert action(rules, call(script(workspace / "tool", ""))) == "run"


@pytest.mark.parametrize("verdict", ["deny", "escalate"])
def test_a_path_under_bin_matches_where_bin_leads(verdict):
    request = call(os.path.realpath("/bin") + "/sh")
    assert action(f'rule("/bin/sh", action="{verdict}")', request) == verdict


@pytest.mark.parametrize(
    "exec_",
    [
        call("/x/other", argv0="tool"),
        call("/x/busybox", "tool"),
        call("/x/job", interpreter="/x/tool", shebang=("/x/tool",)),
        call("/x/job", interpreter="/x/env", shebang=("/x/env", "tool")),
    ],
)
def test_escalate_ignores_argv0_and_interpreters(exec_):
    assert action('rule("tool", action="escalate")', exec_) == "run"


def test_an_escalation_is_named_as_called_if_a_rule_has_that_name():
    policy = Policy.parse('rule(["pack", "unpack"], action="escalate")')
    assert policy(call("/x/unpack", program="/x/pack", argv0="z")).name == "unpack"
    assert policy(call("/x/other", program="/x/pack")).name == "pack"


def test_env_adds_up_over_the_matching_rules():
    policy = Policy.parse(
        'rule("git", action="escalate", env=["A", "B"])\n'
        'rule("git", ["push"], action="escalate", env=["B", "C"])\n'
        'rule("git", ["pull"], action="escalate", env=["D"])\n'
    )
    assert policy(call("/x/git", "push")).env == ("A", "B", "C")


def test_a_writable_program_stays_inside_and_the_reason_says_why():
    policy = Policy.parse('rule("gh", action="escalate", env=["A"])')
    verdict = policy(call("/x\n/gh", _writable=lambda _: True))
    assert (verdict.action, verdict.rule, verdict.env) == ("run", "<rules>:1", ())
    assert verdict.reason == r"not escalated, since the sandbox can write or replace /x\n/gh"


def test_writable_is_asked_only_for_an_escalation():
    policy = Policy.parse(
        'rule(["a", "b"], action="escalate")\nrule("b", action="deny")\nrule("c")'
    )
    asked = []
    for name in "abcd":
        policy(call(f"/x/{name}", _writable=lambda request: asked.append(request.path)))
    assert asked == ["/x/a"]
