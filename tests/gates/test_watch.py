"""`watch=False`: which execs get it, and that debuggers and setuid programs then work."""

import json
import os
import shutil
import subprocess

import pytest

from execbroker import Policy
from execbroker.errors import RulesError
from support import execbroker, records, require, script

DEBUGGERS = {
    "strace": ("strace -e trace=exit_group /bin/false", b"exit_group(1)"),
    "gdb": ("gdb -nx -batch -ex run /bin/false", b"exited with code 01"),
}


@pytest.fixture
def gate():
    return "trace"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ('watch="no"', "watch must be True or False, not a string"),
        ("watch=0", "watch must be True or False, not a number"),
        ("watch=None", "watch must be True or False, not None"),
        ('watch=False, action="deny"', "nothing runs"),
    ],
)
def test_a_bad_watch_is_refused(arguments, complaint):
    with pytest.raises(RulesError, match=complaint):
        Policy.parse(f'rule("gdb", {arguments})')


@pytest.mark.parametrize(
    ("rules", "action", "watch", "line"),
    [
        (["", "watch=True"], "run", True, 1),
        (["", "watch=False"], "run", False, 2),
        (['["other"], watch=False', ""], "run", True, 2),
        (['action="escalate"', 'action="escalate", watch=False'], "escalate", False, 2),
        (["watch=False", 'action="escalate"'], "escalate", True, 2),
        (["watch=False", 'action="deny"'], "deny", True, 2),
    ],
)
def test_only_a_rule_with_the_winning_action_lifts_the_watch(
    make_server, rules, action, watch, line
):
    _, verdict = make_server("\n".join(f'rule("ls", {rule})' for rule in rules)).check(["ls"])
    assert (verdict.action, verdict.watch, verdict.rule) == (action, watch, f"<rules>:{line}")


@pytest.mark.parametrize("action", ["run", "escalate"])
@pytest.mark.parametrize("command", ["./tool", "link/tool", "exec -a tool sh ./tool", "shebang"])
def test_the_sandbox_cannot_claim_an_unwatched_name(
    make_server, workspace, outside, logs, action, command
):
    script(workspace / "tool", "touch marker")
    (workspace / "link").mkdir()
    (workspace / "link" / "tool").symlink_to(script(outside / "other", "touch marker"))
    if command == "shebang":
        command = str(script(outside / "tool", "", f"#!{workspace}/tool"))
    rules = f'rule("tool", action="{action}", watch=False)\nrule("touch", action="deny")'
    result = make_server(rules).exec_blocking(command)
    assert b"touch is denied" in result.stderr and not (workspace / "marker").exists()
    assert not any("watch" in record for record in records(logs, "exec"))


def test_check_shows_it(scratch, workspace):
    (rules := scratch / "a.rules").write_text('rule("ls", watch=False)')
    check = ["check", "--rules", rules, "--workspace", workspace]
    assert b"\nwatch    no" in execbroker(*check, "--", "ls").stdout
    assert b"\nwatch " not in execbroker(*check, "--", "cat").stdout
    assert json.loads(execbroker(*check, "--json", "--", "ls").stdout)["watch"] is False


@pytest.mark.parametrize(("action", "where"), [("run", "sandbox"), ("escalate", "host")])
def test_it_runs_untraced_and_leaves_the_sandbox_only_if_it_escalates(
    make_server, workspace, outside, logs, action, where
):
    body = f"grep TracerPid /proc/self/status; touch inside {outside}/marker; exit 7"
    tool = script(outside / "tool", body)
    server = make_server(f'rule("tool", action="{action}", watch=False)')
    result = server.exec_blocking(f"{tool}; echo $?")
    assert result.stdout == b"TracerPid:\t0\n7\n"
    assert (workspace / "inside").exists()
    assert (outside / "marker").exists() == (where == "host")
    _, record = records(logs, "exec")
    assert (record["program"], record["where"], record["watch"]) == (str(tool), where, False)
    assert [r["status"] for r in records(logs, "exit") if r["exec"] == record["seq"]] == [7]


@pytest.mark.parametrize("name", DEBUGGERS)
def test_a_debugger_works_unwatched(make_server, name):
    require(shutil.which(name), f"needs {name}")
    command, proof = DEBUGGERS[name]
    rule = f'rule("{name}", watch=False)'
    unwatched = make_server(rule).exec_blocking(command, timeout=60).output
    assert proof in unwatched and b"execbroker:" not in unwatched


def test_a_setuid_program_gains_its_owner_only_on_the_host(make_server, outside):
    stub = shutil.copy(shutil.which("id"), outside / "whose")
    os.chown(stub, 65534, 65534)
    stub.chmod(0o4755)
    require(subprocess.check_output([stub, "-u"]) == b"65534\n", "setuid has no effect here")
    for action, owner in (("escalate", b"65534\n"), ("run", b"0\n")):
        server = make_server(f'rule("whose", action="{action}", watch=False)')
        assert server.exec_blocking([str(stub), "-u"]).output == owner


# Only root can make a program that is setuid to another user, so this is a test of root's run.
test_a_setuid_program_gains_its_owner_only_on_the_host.__test__ = os.getuid() == 0
