"""Reading rules files, and refusing bad ones."""

import re
import subprocess
import sys

import pytest

from execbroker.base.locations import config_dir
from execbroker.errors import RulesError
from execbroker.model import ExecRequest
from execbroker.policy import Policy
from execbroker.policy.loading import limits, trial
from support import ROOT


def judge(policy, name):
    return policy(ExecRequest(program=f"/x/{name}", argv=(name,), cwd="/"))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def test_a_rule_knows_its_line_in_a_loop_or_a_function():
    policy = Policy.parse(
        "def deny(name):\n"
        '    return rule(name, action="deny", reason=f"no {name}")\n'
        'for name in ["a", "b"]:\n'
        "    rule(name)\n"
        'deny("c")\n'
        '[rule(name) for name in ("d",)]\n'
        'rule(\n    "e",\n)\n'
        "deny"
    )
    lines = [judge(policy, name).rule for name in "abcde"]
    assert lines == [f"<rules>:{line}" for line in (4, 4, 2, 6, 7)]
    assert judge(policy, "c").reason == "no c"


@pytest.mark.promise("A bad rules file, or no sandbox, stops the start.", under="the log fails")
@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ('rule("a", acton="deny")', "did you mean 'action'?"),
        ('rule("a", zzz=1)', "the choices are program, args, action, reason, env"),
        ('rule("a", action="Deny")', "did you mean 'deny'?"),
        ('rule("a", action="allow")', "did you mean 'run'?"),
        ('rul("a")', "did you mean `rule`?"),
        ("rule()", "needs a program"),
        ('rule("a", program="b")', "twice"),
        ('rule("a", "b", "c", "d", "e", "f", "g")', "too many arguments"),
        ("rule(None)", "program must be a string or a list of strings, not None"),
        ("rule([])", "empty list"),
        ('rule("")', "program is empty"),
        ('rule("git push")', "did you mean rule('git', ['push'])?"),
        ('rule("~/bin/a")', "relative path"),
        ('rule("/usr/bin/")', "is a folder"),
        ('rule("git-*")', "not matched as a pattern"),
        (r'rule("a\x00")', "NUL"),
        ('rule("a", "b c")', "did you mean ['b', 'c']?"),
        ('rule("a", [9])', "args[0] must be a string or a list of strings, not a number"),
        ('rule("a", ["b", []])', "args[1] is an empty list"),
        ('rule("a", [[["b"]]])', "each item of args[0] must be a string"),
        ('rule("a", reason=True)', "reason must be a string, not True"),
        ('rule("a", env=["A"])', 'only with action="escalate"'),
        ('rule("a", action="escalate", env="A")', "did you mean ['A']?"),
        ('rule("a", action="escalate", env=["A=1"])', "names of variables"),
        ("rule(len)", "only strings and lists"),
        ("a = []; a.append(a); rule(a)", "only strings and lists"),
        ('rule("a" action="deny")', "missing comma"),
        ('rule("a"', "Parse error"),
        ('load("other.rules", "a")', "load() is not available"),
        (r'fail("\x1b[2J")', r"\e[2J"),
        (b"# caf\xe9", "byte 0xe9 is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_a_hint(workspace, source, hint):
    source = source.encode() if isinstance(source, str) else source
    path = write(workspace / "a.rules", b'rule("fine")\n' + source)
    with pytest.raises(RulesError) as caught:
        Policy.load(path)
    assert str(caught.value).startswith(f"{path}:2: ")
    assert hint in str(caught.value).splitlines()[0]


def test_a_mistake_in_a_function_names_the_call_too():
    with pytest.raises(RulesError, match=r"^<rules>:2: .*\(called from line 4\)\n    rule\(x\)$"):
        Policy.parse('def f(x):\n    rule(x)\nf("a")\nf(1)')


def test_a_file_that_cannot_be_loaded_is_named(workspace):
    for path, hint in [
        (workspace / "missing.rules", "No such file"),
        (workspace, "is a folder"),
        (write(workspace / "big.rules", "#" * (2**20 + 1)), "at most 1 MiB"),
        (write(workspace / "wide.rules", 'rule("a")'.encode("utf-16")), "UTF-16"),
        (write(workspace / "bare.rules", 'rule("a")'.encode("utf-16-le")), "not UTF-8"),
    ]:
        with pytest.raises(RulesError, match=f"^{re.escape(str(path))}:.*{hint}"):
            Policy.load(path)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(workspace, mark, end):
    text = '# note\nrule("a", \\\n  action="deny", reason="""x\ny""")\n'
    path = write(workspace / "a.rules", mark + text.replace("\n", end))
    verdict = judge(Policy.load(path), "a")
    assert (verdict.action, verdict.rule, verdict.reason) == ("deny", "a.rules:2", "x\ny")


def test_files_are_absolute_and_loaded_once(workspace, monkeypatch):
    path = write(workspace / "a.rules", "")
    monkeypatch.chdir(workspace)
    assert Policy.load("./a.rules", path).files == (str(path),)


def test_files_of_one_name_are_told_apart(workspace, outside):
    one, other = write(workspace / "a.rules", 'rule("a")'), write(outside / "a.rules", 'rule("b")')
    policy = Policy.load(one, other)
    assert [judge(policy, name).rule for name in "ab"] == [f"{one}:1", f"{other}:1"]


def test_the_users_rules_load_in_order_of_name():
    assert Policy.load_user().files == ()
    folder = config_dir() / "rules"
    for name in ("b.rules", "a.rules", "a.rules~", ".#a.rules"):
        write(folder / name, 'rule("a")')
    policy = Policy.load_user()
    assert policy.files == (str(folder / "a.rules"), str(folder / "b.rules"))
    assert judge(policy, "a").rule == "a.rules:1"


@pytest.mark.parametrize("name", ["rules", "rules/a.rules"])
def test_a_broken_link_among_the_users_rules_is_not_taken_for_no_rules(name):
    path = config_dir() / name
    path.parent.mkdir(parents=True)
    path.symlink_to("missing")
    with pytest.raises(RulesError, match="No such file"):
        Policy.load_user()


def test_the_manuals_rules_load():
    text = (ROOT / "docs/reference/rules.md").read_text()
    policy = Policy.parse("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    assert judge(policy, "curl").action == "deny"


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ('rule("a", ask="yes")', "ask must be True or False"),
        ('rule("a", action="deny", ask=True)', "nothing runs"),
        ('rule("a", unless=["b"])', "list of prefixes"),
        ('rule("a", ["b"], unless=[["c"]])', "from the first argument"),
        ('rule("a", ["b"], unless=[["b"]])', "exempts all"),
        ('rule("a", has=[])', "empty list"),
        ('rule("a", cwd="src")', "starts with / or ~/"),
        ('rule("a", grant=grant())', 'only with action="escalate"'),
        ('rule("a", children=[])', 'only with action="escalate"'),
        ('rule("a", action="escalate", writable=True)', "needs a grant"),
        ('rule("a", action="escalate", grant={"network": True})', "made by grant"),
        ('rule("a", action="escalate", watch=False, children=["b"])', "not seen"),
        ("grant(netwrok=True)", "did you mean 'network'?"),
        ('grant(write="~/a")', "must be a list"),
        ('grant(write=[""])', "empty path"),
        ('grant(write=["~bob/a"])', "not expanded"),
        ('grant(secrets=["AWS_*"])', "whole names"),
        ('default(action="escalate")', "cannot escalate"),
        ("default(); default()", "one default"),
        ('rule("git", ["push"], match=["git pull"])', "do not start with push"),
        ('rule("git", ["push"], action="escalate", match=["git clone -u x"])', "start with push"),
        ('rule("git", match=["hg"])', "another program"),
        ('rule("git", ["push"], not_match=["git -C a push"])', "in not_match"),
        ('rule("git", action="escalate", match=["git -c a=b push"])', "changes what runs"),
        ('rule("a", match=["a \'"])', "cannot be split"),
    ],
)
def test_a_rule_that_cannot_mean_what_it_says_is_refused(source, hint):
    with pytest.raises(RulesError, match=f"^<rules>:2: .*{re.escape(hint)}"):
        Policy.parse(f"\n{source}")


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("for a in range(1 << 30):\n  for b in range(1 << 30):\n    pass", "more than 2 s"),
        ('for a in range(1 << 30):\n  rule("a")', "endless loop"),
        ('a = "xx" * 500000000', "memory"),
        ("def f():\n  f()\nf()", "overflow"),
        ("[" * 200_000 + "]" * 200_000, "nests too deeply"),
    ],
    ids=["loop", "rules", "memory", "recursion", "nesting"],
)
@pytest.mark.heavy
def test_a_file_that_would_hang_or_crash_the_broker_is_refused(source, hint):
    with pytest.raises(RulesError, match=hint):
        Policy.parse(source)


def test_only_a_file_that_computes_costs_a_process(monkeypatch):
    monkeypatch.setattr("sys.executable", "/nonexistent")
    plain = '# a * b\nrule("a", ["*#"], action="escalate", grant=grant(network=True))'
    assert len(Policy.parse(plain).grants) == 1
    for text in ('rule("a" * 2)', 'a = "b"\nrule(a)', 'rule(f"a")', 'rule(["a"][0])'):
        with pytest.raises(RulesError, match="cannot try the file"):
            Policy.parse(text)


def test_a_port_is_a_literal_and_arithmetic_is_not():
    assert limits.is_plain('host("a.example", port=[22, 443])', ["host"])
    assert not limits.is_plain('host("a" * 443)', ["host"])


@pytest.mark.heavy
def test_a_slow_start_does_not_count_as_the_files_time():
    """The process has used the whole allowance before the trial begins."""
    burn = f"while time.process_time() < {trial.MAX_SECONDS + 0.1}: pass"
    code = f"import runpy, time\n{burn}\nrunpy.run_path({trial.__file__!r})['main']('', 'rule')"
    done = subprocess.run([sys.executable, "-c", code], input=b"a = 1 + 1", capture_output=True)
    assert done.stdout == trial.PASSED, done.stderr
