"""A session's socket, the policies that it calls, and the manual's examples."""

import ast
import asyncio
import os
import re
import subprocess
import sys
import threading

import anyio
import pytest

from execbroker import BrokerError, EscalateServer, Policy, Verdict, find_bash
from support import ROOT, records, script

pytestmark = pytest.mark.anyio

SOCKETS = "find /proc/self/fd/ -lname 'socket:*' -printf '%f '"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def server(workspace, logs):
    """For a caller that spawns for itself, which is always behind the shell gate."""
    rules = 'rule("env", action="escalate")\nrule("touch", action="deny")'
    return EscalateServer(Policy.parse(rules), workspace=workspace, audit=logs)


async def in_own_shell(session, text, workspace):
    return await anyio.run_process(
        [find_bash(), "-c", text],
        env=os.environ | session.env,
        pass_fds=session.pass_fds,
        cwd=workspace,
        stdin=subprocess.DEVNULL,
        check=False,
    )


async def test_the_overlay_holds_just_its_two_variables(server):
    before = dict(os.environ)
    async with server.start_session() as session:
        assert set(session.env) == {"EXEC_WRAPPER", "ESCALATE_SOCKET"}
        assert os.access(session.env["EXEC_WRAPPER"], os.X_OK)
        assert session.pass_fds == (int(session.env["ESCALATE_SOCKET"]),)
        assert session.pass_fds[0] >= 100
        assert dict(os.environ) == before


async def test_the_parents_socket_is_closed_after_the_spawn(server, workspace):
    async with server.start_session() as session:
        (number,) = session.pass_fds
        shell = await anyio.open_process(
            [find_bash(), "-c", "read; touch marker"],
            env=os.environ | session.env,
            pass_fds=session.pass_fds,
            cwd=workspace,
        )
        async with shell:
            session.close_client_socket()
            session.close_client_socket()
            assert session.pass_fds == ()
            assert not os.path.exists(f"/proc/self/fd/{number}")
            await shell.stdin.aclose()
            assert b"touch is denied" in await shell.stderr.receive()
    assert not (workspace / "marker").exists()


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_traced_command_has_neither_socket_nor_overlay(make_server):
    result = await make_server().exec(f"{SOCKETS}; printenv EXEC_WRAPPER ESCALATE_SOCKET")
    assert (result.exit_code, result.output) == (1, b"")


@pytest.mark.parametrize("gate", ["shell"])
async def test_the_host_keeps_no_copy_of_a_spawned_commands_socket(make_server):
    def sockets():
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        return {os.readlink(link) for link in links if os.path.lexists(link)}

    async with make_server().start_session() as session:
        result = await session.exec("sleep 600 & readlink /proc/$$/fd/$ESCALATE_SOCKET")
        assert result.stdout.startswith(b"socket:")
        assert result.stdout.decode().strip() not in sockets()


async def test_an_unrelated_child_does_not_inherit_the_socket(server):
    async with server.start_session() as session:
        probe = ["test", "-e", f"/proc/self/fd/{session.pass_fds[0]}"]
        assert subprocess.run(probe, pass_fds=session.pass_fds).returncode == 0
        assert subprocess.run(probe, close_fds=False).returncode == 1


async def test_an_escalated_command_has_neither_socket_nor_overlay(make_server, logs):
    server = make_server('rule("find", action="escalate")\nrule("printenv", action="escalate")')
    result = await server.exec(f"{SOCKETS}; printenv EXEC_WRAPPER ESCALATE_SOCKET")
    assert (result.exit_code, result.output) == (1, b"")
    assert [record["where"] for record in records(logs, "exec")[1:]] == ["host", "host"]


async def test_an_escalation_from_the_callers_shell_has_no_socket(server, workspace):
    async with server.start_session() as session:
        result = await in_own_shell(session, f"{SOCKETS}; echo; env {SOCKETS}", workspace)
        assert result.stdout == b"%d \n" % session.pass_fds[0]


async def test_a_shell_that_outlives_its_session_is_denied(server, workspace):
    async with server.start_session() as session:
        shell = await anyio.open_process(
            [find_bash(), "-c", "read; mkdir marker"],
            env=os.environ | session.env,
            pass_fds=session.pass_fds,
            cwd=workspace,
        )
    async with shell:
        await shell.stdin.aclose()
        assert b"Execution denied" in await shell.stderr.receive()
    assert not (workspace / "marker").exists()


async def test_a_session_is_used_once_and_only_while_open(make_server):
    session = make_server().start_session()
    with pytest.raises(BrokerError, match="not been entered"):
        await session.exec("true")
    async with session:
        pass
    with pytest.raises(BrokerError, match="closed"):
        await session.exec("true")
    with pytest.raises(BrokerError, match="only once"):
        await session.__aenter__()


def plain(request):
    return Verdict.deny("no touching") if request.argv[0] == "touch" else Verdict.run()


async def coroutine(request):
    await anyio.sleep(0)
    return plain(request)


class Awaited:
    async def __call__(self, request):
        return await coroutine(request)


@pytest.mark.parametrize("policy", [plain, coroutine, Awaited()], ids=["sync", "async", "object"])
async def test_any_callable_is_a_policy(make_server, workspace, policy):
    result = await make_server(policy).exec("mkdir made; touch marker")
    assert (result.exit_code, result.stderr) == (1, b"Execution denied: no touching\n")
    assert os.listdir(workspace) == ["made"]


@pytest.mark.promise("A policy that fails denies.", under="the log fails")
async def test_a_policy_that_fails_denies_on_record(make_server, workspace, logs):
    outcomes = {
        "RuntimeError: broken": RuntimeError("broken"),
        "SystemExit": SystemExit(0),
        "CancelledError": asyncio.CancelledError(),
        "NoneType": None,
        "bool": True,
        "str": "run",
        "no verdict": Verdict(action="allow"),
        "int as its reason": Verdict.run(5),
    }

    async def policy(request):
        if isinstance(outcome := outcomes[request.argv[1]], BaseException):
            raise outcome
        return outcome

    async with make_server(policy).start_session() as session:
        for cause in outcomes:
            result = await session.exec(f"touch '{cause}'")
            assert result.exit_code == 1 and cause.encode() in result.stderr
            assert records(logs, "exec")[-1]["action"] == "deny"
    assert os.listdir(workspace) == []


async def test_a_sync_policy_that_raises_denies(make_server, workspace):
    result = await make_server(lambda request: 1 / 0).exec("touch marker")
    assert b"ZeroDivisionError" in result.stderr
    assert not (workspace / "marker").exists()


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_slow_verdict_holds_up_no_other(make_server, kind):
    count = 45  # more than anyio's own limit on threads
    barrier, asked, everyone = threading.Barrier(count), [], anyio.Event()

    def blocking(request):
        barrier.wait(30)
        return Verdict.run()

    async def waiting(request):
        asked.append(request)
        if len(asked) == count:
            everyone.set()
        await everyone.wait()
        return Verdict.run()

    server = make_server(blocking if kind == "sync" else waiting)
    result = await server.exec(f"for i in {{1..{count}}}; do /bin/echo & done; wait", timeout=40)
    assert result.output == b"\n" * count


async def test_a_late_verdict_runs_nothing(make_server, workspace):
    release = threading.Event()

    def policy(request):
        release.wait(30)
        return Verdict.escalate()

    async with make_server(policy).start_session() as session:
        assert (await session.exec("touch marker", timeout=0.3)).timed_out
        release.set()
        await session.exec("sleep 0.1")
    assert not (workspace / "marker").exists()


@pytest.mark.promise("An exec whose record cannot be written is denied.", under="the log fails")
async def test_a_log_that_cannot_be_written_denies(make_server, workspace):
    def fill_the_disk(request):
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), session._owner.log._fd, inheritable=False)
        return Verdict.run()

    with pytest.raises(BrokerError, match="cannot write the audit log"):  # nor can it be sealed
        async with make_server(fill_the_disk).start_session() as session:
            result = await session.exec("touch marker")
    assert result.exit_code == 1 and b"No space left" in result.stderr
    assert not (workspace / "marker").exists()


async def test_a_build_runs_inside_and_its_push_outside(workspace, outside, logs, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    script(outside / "git", f": >{outside}/pushed")
    (workspace / "Makefile").write_text(f"test:\n\t@echo tested\n\t-@: >{outside}/leaked\n")
    (workspace / "agent.rules").write_text('rule("git", ["push"], action="escalate")')

    server = EscalateServer(Policy.load("agent.rules"), audit=logs / "log.jsonl")
    result = await server.exec("make test && git push", cwd=workspace, timeout=60)

    assert (result.exit_code, result.timed_out) == (0, False)
    assert b"tested\n" in result.stdout
    assert sorted(os.listdir(outside)) == ["git", "pushed"]


@pytest.mark.heavy
async def test_the_manuals_examples_run(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    first, *rest = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/library.md").read_text(), re.S
    )
    await anyio.run_process([sys.executable, "-c", first], stderr=None)
    assert len(rest) >= 4
    names = {}
    for example in rest:
        code = compile(example, "library.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if pending := eval(code, names):
            await pending
