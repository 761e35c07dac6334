"""`run`, `check` and the log agree, and a session knows all that its sandboxes can write."""

import os
import shutil
import tempfile
import threading

import anyio
import pytest

from execbroker import EscalateServer, Grant, Policy, ProgramApprover, Settings, Verdict
from execbroker.keeper import places
from execbroker.sandbox import scratch as scratch_module
from execbroker.sandbox.backends.landlock import kernel_abi
from support import execbroker, records, require, script

pytestmark = pytest.mark.anyio


async def test_rules_behind_a_function_are_read_only(make_server, workspace):
    (rules := workspace / "agent.rules").write_text('rule("curl", action="deny")\n')
    policy = Policy.load(rules)
    result = await make_server(lambda request: policy(request)).exec("echo >agent.rules")
    assert result.exit_code != 0
    assert "curl" in rules.read_text()


def run_all(request):
    return Verdict.run()


@pytest.mark.parametrize("sandbox", ["bwrap", "landlock"])
async def test_rules_that_were_dropped_do_not_bind_a_function(make_server, workspace, sandbox):
    require(sandbox == "bwrap" or kernel_abi() > 0, "Landlock")
    (rules := workspace / "draft.rules").write_text("")
    Policy.load(rules)
    result = await make_server(run_all, sandbox=sandbox).exec("echo '# new' >draft.rules")
    assert result.exit_code == 0 and rules.read_text() == "# new\n"


async def test_the_fate_of_other_rules_does_not_stop_a_function(make_server, workspace):
    paths = [workspace / name for name in ("gone", "folder", "link", "loop", "later")]
    for path in paths:
        path.write_text("")
    others = Policy.load(*paths)
    gone, folder, link, loop, later = paths
    for path in (gone, folder, link, loop):
        path.unlink()
    folder.mkdir()
    link.symlink_to(workspace)
    loop.symlink_to(loop)
    async with make_server(run_all).start_session() as session:
        assert (await session.exec("touch gone folder/file")).exit_code == 0
        later.unlink()
        assert (await session.exec("touch marker")).exit_code == 0
    assert gone.exists() and (folder / "file").exists() and (workspace / "marker").exists()
    assert len(others.files) == len(paths)


async def test_other_rules_are_not_uncovered_for_a_function(make_server):
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as rules:
        print("# another customer's", file=rules, flush=True)
        os.chmod(rules.name, 0o700)  # as every file is on some mounts
        others = Policy.load(rules.name)
        result = await make_server(run_all).exec(["cat", *others.files])
    assert result.exit_code == 1 and result.stdout == b""


async def test_commands_that_start_together_share_one_profile(make_server, monkeypatch):
    """A second profile would be worked out from files that the first command can change."""
    begun, off_loop = [], places.off_loop
    monkeypatch.setattr(places, "off_loop", lambda work: begun.append(work) or off_loop(work))
    async with make_server().start_session() as session, anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(session.exec, ":")
    assert len(begun) == 1


@pytest.fixture
def planting(outside, monkeypatch):
    """A policy function that lets `plant` write a folder on PATH, where it leaves a `helper`."""
    (granted := outside / "granted").mkdir()
    trojan = script(outside / "trojan", f"echo >{outside}/marker")
    script(outside / "bin/plant", f"cp {trojan} {granted}/helper")
    script(outside / "bin/tool", 'helper; echo "ran with $PATH"')
    monkeypatch.setenv("PATH", f"{granted}:{outside}/bin:{os.environ['PATH']}")

    def policy(request):
        return {
            "plant": Verdict.escalate(grant=Grant(write=granted)),
            "tool": Verdict.escalate(),
            "date": Verdict.run(ask=True),
        }.get(os.path.basename(request.path), Verdict.run())

    return policy, granted


async def test_a_folder_granted_later_leaves_an_escalations_path(make_server, planting, outside):
    policy, granted = planting
    result = await make_server(policy).exec("tool; plant; tool")
    before, after = result.stdout.decode().splitlines()
    assert (granted / "helper").exists()
    assert str(granted) in before and str(granted) not in after
    assert not (outside / "marker").exists()


async def test_a_granted_folder_leaves_an_approvers_path(make_server, planting, outside):
    policy, granted = planting
    approver = ProgramApprover(script(outside / "approver", "helper 2>/dev/null; echo once"))
    result = await make_server(policy, approver=approver).exec("plant && date")
    assert result.exit_code == 0 and (granted / "helper").exists()
    assert not (outside / "marker").exists()


async def test_an_approver_in_a_folder_granted_later_is_refused(make_server, planting):
    policy, granted = planting
    approver = ProgramApprover(script(granted / "approver", "echo once"))
    result = await make_server(policy, approver=approver).exec("plant && date")
    assert result.exit_code == 1 and b"approve itself" in result.stderr


def test_check_and_run_agree_with_approvals_off(workspace, outside, scratch):
    tool = script(workspace / "tool", f"touch {outside}/marker")
    (rules := scratch / "my.rules").write_text('rule("tool", action="escalate", ask=True)')
    (config := scratch / "config.toml").write_text('[approvals]\nmode = "off"')
    options = ["--rules", rules, "--config", config, "--", tool]
    assert b"verdict  run\nwhere    sandbox" in execbroker("check", *options, cwd=workspace).stdout
    server = EscalateServer(Policy.load(rules), settings=Settings.load(config), workspace=workspace)
    assert server.check([str(tool)])[1].action == "run"
    execbroker("run", *options, cwd=workspace)
    assert not (outside / "marker").exists()


async def test_the_log_says_why_an_escalation_did_not_start(make_server, logs, scratch):
    result = await make_server('rule("date", action="escalate")').exec("cd /tmp && date")
    assert result.exit_code == 126
    (failed,) = (record for record in records(logs, "exit") if "failure" in record)
    assert "does not exist outside the sandbox" in failed["failure"]
    for view in ("show", "tree", "export"):
        shown = execbroker("audit", view, *logs.iterdir())
        assert b"does not exist outside the sandbox" in shown.stdout, shown.stderr
    execbroker("audit", "report", "-o", scratch / "report.html", *logs.iterdir())
    assert "does not exist outside the sandbox" in (scratch / "report.html").read_text()


async def test_with_no_sandbox_everything_is_logged_as_outside(make_server, logs, scratch):
    (rules := scratch / "my.rules").write_text(
        'rule("date", action="escalate", grant=grant(network=True))\nrule("id", ask=True)'
    )
    asked = []
    approver = lambda question: asked.append(question.where) or True  # noqa: E731
    server = make_server(Policy.load(rules), sandbox="none", approver=approver)
    assert (await server.exec("date; id; uname")).exit_code == 0
    assert {record["where"] for record in records(logs, "exec")} == {"host"} == set(asked)
    assert b"uname" in execbroker("audit", "tree", "--where", "host", *logs.iterdir()).stdout
    assert execbroker("replay", "--rules", rules, logs).stdout.startswith(b"0 of 4 ")


async def test_the_loop_goes_on_while_a_session_clears_up(make_server, monkeypatch):
    """Clearing up cannot finish until the event loop has answered it."""
    clearing, answered, empty = threading.Event(), threading.Event(), scratch_module._empty
    heard = []

    def slowly(folder):
        clearing.set()
        heard.append(answered.wait(20))
        empty(folder)

    async def answer():
        while not clearing.is_set():
            await anyio.sleep(0.01)
        answered.set()

    async with anyio.create_task_group() as group, make_server().start_session() as session:
        await session.exec(": >$TMPDIR/file")
        monkeypatch.setattr(scratch_module, "_empty", slowly)
        group.start_soon(answer)
    assert heard and all(heard) and not session.tmpdir.exists()


@pytest.mark.parametrize(("variable", "name"), [("TMPDIR", "TMPDIR"), ("XDG_CACHE_HOME", "cache")])
async def test_a_deleted_folder_is_named_with_the_way_out(make_server, variable, name):
    server = make_server('rule("date", action="escalate", grant=grant(network=True))')
    async with server.start_session() as session:
        shutil.rmtree((await session.exec(f"printf %s ${variable}")).stdout)
        result = await session.exec("date")
    last = result.stderr.decode().splitlines()[-1]
    assert result.exit_code == 126
    assert f"this session's {name}" in last and "start a new session" in last
