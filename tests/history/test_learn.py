"""Learning from the logs of real sessions."""

import os
import shutil
import subprocess

import pytest

from execbroker import ExecRequest, Policy
from support import PYTHON, execbroker, records, require, script


@pytest.fixture
def run(scratch, workspace, outside):
    """Run a script under the text of some rules; return its process and its log."""

    def run(rules, command, *options, approve=True):
        number = len(list(scratch.glob("*.jsonl")))
        file, log = scratch / f"{number}.rules", scratch / f"{number}.jsonl"
        file.write_text(rules)
        approver = script(outside / "approver", "echo once" if approve else "echo deny")
        flags = ["--rules", file, "--audit", log, "--approve-with", approver, *options]
        return execbroker("run", *flags, "-c", command, cwd=workspace), log

    return run


def learn(log, *options):
    done = execbroker("learn", log, *options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def replay(log, rules):
    log.with_suffix(".new").write_text(rules)
    return execbroker("replay", log, "--rules", log.with_suffix(".new"))


def verdict(rules, program, *args):
    request = ExecRequest(program=shutil.which(program), argv=(program, *args), cwd="/")
    return Policy.parse(rules)(request)


@pytest.mark.heavy
def test_rules_learned_from_a_build_replay_it_run_it_and_deny_the_rest(run, workspace, outside):
    require(all(map(shutil.which, ["make", "cc", "git"])), "needs make, cc and git")
    (workspace / "hello.c").write_text("int main(void) { return 0; }\n")
    (workspace / "Makefile").write_text("check:\n\tcc -o hello hello.c\n\t./hello\n")
    (workspace / "test_it.py").write_text(
        "import subprocess, unittest\nclass T(unittest.TestCase):\n"
        "    def test(self): subprocess.run(['./hello'], check=True)\n"
    )
    subprocess.run(["git", "init", "-q", workspace], check=True)
    publish = script(outside / "publish", f"cp hello {outside}/hello")
    original = f"""
rule("publish", action="escalate", ask=True, children=["*"])
rule("mkdir", action="escalate", grant=grant(write=["{outside}/made"]))
"""
    (outside / "made").mkdir()
    build = (
        "set -e; make; git add hello.c; git -c user.name=A -c user.email=a@b commit -q"
        f" --allow-empty -m one; {PYTHON} -m unittest -q; {publish};"
        f" mkdir -p {outside}/made/it"
    )
    done, log = run(original, build)
    assert done.returncode == 0, done.stderr
    rules = learn(log)
    print(rules)
    assert len(rules.splitlines()) < 30 and 'children=["cp"]' in rules and "match=" in rules
    for text in (rules, original):
        replayed = replay(log, text)
        assert replayed.returncode == 0, replayed.stdout
    (outside / "hello").unlink()
    again, second = run(rules, f"{build}; touch marker")
    assert (outside / "hello").exists() and not (workspace / "marker").exists(), again.stderr
    assert [r["argv"][0] for r in records(second, "exec") if r["action"] == "deny"] == ["touch"]
    assert [r["approval"] for r in records(second, "answer")] == ["approved"]
    assert verdict(rules, "git", "push").action == "deny"
    assert verdict(rules, "mkdir", "/other").action == "deny"


@pytest.mark.parametrize("mode", ["ask", "off"])
def test_an_escalation_that_nobody_approved_is_not_proposed(run, scratch, mode):
    (scratch / "config.toml").write_text(f'[approvals]\nmode = "{mode}"\n')
    asks = 'rule("uname", action="escalate", ask=True)'
    _, log = run(asks, "uname", "--config", scratch / "config.toml", approve=False)
    assert records(log, "exec")[-1]["approval"] == {"ask": "denied", "off": "auto"}[mode]
    assert verdict(learn(log), "uname").action == "deny"


def test_asks_and_denials_outlive_a_rule_for_the_same_program(run, gate):
    original = """
rule("uname", ["-a"], action="deny")
rule("uname", ["-r"], ask=True)
rule("uname", ["-m"], action="escalate")
"""
    _, log = run(original, "uname; uname -a; uname -r; uname -m", "--gate", gate)
    rules = learn(log)
    assert verdict(rules, "uname", "-a").action == "deny" and verdict(rules, "uname", "-r").ask
    assert replay(log, rules).returncode == 0


def test_text_from_the_log_stays_text(run, workspace):
    word = 'x")\nrule("id", action="escalate")#\\ \x1b\u2028'
    script(workspace / word, "true")
    script(workspace / os.fsdecode(b"caf\xe9"), "true")
    (workspace / "word").write_text(word)
    command = 'w=$(<word); "./$w"; ./caf*; basename "$w"'
    _, log = run('rule("basename", action="escalate")', command)
    rules = learn(log)
    assert verdict(rules, "id").action == "deny"
    assert verdict(rules, "basename", word).action == "escalate"
    assert all(map(str.isprintable, rules.split("\n")))


def test_a_masked_secret_is_no_pattern_and_its_escalation_asks(run):
    _, log = run('rule("printf", action="escalate")', "env printf %s --token=hunter2hunter2")
    rules = learn(log)
    assert "***" not in rules and "hunter2" not in rules
    assert verdict(rules, "printf", "%s", "other").ask


def test_a_program_of_the_agents_does_not_allow_its_namesake(run, workspace):
    script(workspace / "id", "true")
    assert verdict(learn(run("", "./id")[1]), "id").action == "deny"


def test_an_edited_log_is_refused_unless_trusted(run):
    _, log = run("", "uname")
    log.write_bytes(log.read_bytes().replace(b"uname", b"other"))
    done = execbroker("learn", log)
    assert (done.returncode, done.stdout) == (125, b"") and b"tampered" in done.stderr
    assert learn(log, "--unverified").startswith("# WARNING")
