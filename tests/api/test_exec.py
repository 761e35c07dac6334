"""Running a command and collecting what it wrote."""

import dataclasses
import os
import signal

import anyio
import pytest

from execbroker import BrokerError, CommandExecutor, SandboxError
from support import records, tagged

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
async def session(make_server):
    async with make_server().start_session() as session:
        yield session


@pytest.fixture
def tag():
    return f"600.{int.from_bytes(os.urandom(6))}"


async def test_status_and_bytes_come_back(session):
    result = await session.exec(r"printf 'a\377'; printf b >&2; exit 42")
    assert (result.exit_code, result.stdout, result.stderr) == (42, b"a\xff", b"b")
    assert (result.timed_out, result.truncated, result.hint) == (False, False, None)
    assert (await session.exec("kill -TERM $$")).exit_code == 143
    assert (await session.exec(["printf", "[%s]", "", "$a b"])).stdout == b"[][$a b]"


async def test_a_timeout_returns_the_output_so_far_and_leaves_no_survivor(session, tag):
    await session.exec("true")
    result = await session.exec(f"echo so far; setsid sleep {tag} & sleep {tag}", timeout=0.7)
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, b"so far\n")
    assert not tagged(tag)


async def test_a_grandchild_that_holds_stdout_does_not_hold_up_the_result(make_server, tag):
    result = await make_server().exec(f"setsid sleep {tag} & echo done", timeout=60)
    assert (result.exit_code, result.timed_out, result.stdout) == (0, False, b"done\n")
    assert not tagged(tag)


async def test_input_of_any_size_arrives_or_is_dropped_unread(session):
    data = bytes(range(256)) * 2000
    assert (await session.exec("cat", input=data)).stdout == data
    assert (await session.exec("exit 3", input=data)).exit_code == 3
    assert (await session.exec("cat")).output == b""


async def test_long_output_keeps_its_head_and_tail(session):
    result = await session.exec("printf head; head -c 300000 /dev/zero; printf tail", max_output=8)
    assert result.stdout == result.output == b"head\n[... 300000 bytes left out ...]\ntail"
    assert result.truncated
    exact = await session.exec("printf 1234567", max_output=7)
    assert (exact.stdout, exact.truncated) == (b"1234567", False)


async def test_merged_output_is_in_the_order_written(session):
    result = await session.exec("for i in {1..200}; do echo o; echo e >&2; done", merge_stderr=True)
    assert (result.output, result.stdout, result.stderr) == (b"o\ne\n" * 200,) * 2 + (b"",)


async def test_separate_streams_are_interleaved_as_they_arrive(session):
    result = await session.exec("echo 1 >&2; sleep 0.2; echo 2; sleep 0.2; echo 3 >&2")
    assert (result.output, result.stderr) == (b"1\n2\n3\n", b"1\n3\n")


async def test_cwd_counts_from_the_workspace_and_never_widens_it(session, workspace, outside):
    (workspace / "sub").mkdir()
    assert (await session.exec("pwd", cwd="sub")).stdout == b"%s/sub\n" % bytes(workspace)
    result = await session.exec("touch marker", cwd=outside)
    assert result.exit_code == 1 and result.hint
    assert not (outside / "marker").exists()


async def test_env_is_added_for_one_command(session, home):
    assert (await session.exec("echo $A $HOME", env={"A": "b"})).stdout == b"b %s\n" % bytes(home)
    assert (await session.exec("echo $A")).stdout == b"\n"


async def test_a_missing_folder_or_program_is_named(session):
    result = await session.exec("true", cwd="nowhere")
    assert result.exit_code == 126 and b"nowhere: No such file" in result.stderr
    result = await session.exec(["no-such-program"])
    assert result.exit_code == 127 and b"no-such-program" in result.stderr


async def test_bad_input_is_named_and_the_session_goes_on(session):
    for command, options, cause in [
        ([], {}, "empty"),
        (b"true", {}, "must be text"),
        ("a\0b", {}, "cannot run"),
        ("cat", {"input": "text"}, "must be bytes"),
        ("true", {"env": {"A=": "b"}}, "name of a variable"),
        ("true", {"env": {"A": None}}, "must be text"),
        ("true", {"timeout": 0}, "timeout"),
        ("true", {"max_output": -1}, "max_output"),
    ]:
        with pytest.raises(BrokerError, match=cause):
            await session.exec(command, **options)
    for fds, cause in [({1: 99999}, "not open"), ({-1: 1}, "number of a descriptor")]:
        with pytest.raises(BrokerError, match=cause):
            await session.spawn("true", fds=fds)
    assert (await session.exec("true")).exit_code == 0


async def test_a_background_job_lasts_across_commands_and_can_still_exec(session):
    await session.exec("mkfifo /tmp/in /tmp/out; (read x </tmp/in; echo $x; rev <<<$x >/tmp/out) &")
    result = await session.exec("echo abc >/tmp/in; cat /tmp/out", timeout=20)
    assert result.stdout == b"cba\n"


async def test_a_cancelled_caller_starts_nothing(session, logs):
    await session.exec("true")
    with anyio.CancelScope() as scope:
        scope.cancel()
        await session.spawn(": never", fds={})
    assert scope.cancelled_caught
    await session.exec("true")
    assert not [record for record in records(logs, "exec") if ": never" in record["argv"]]


async def test_a_signal_reaches_a_spawned_command(session, workspace):
    process = await session.spawn(": >ready; sleep 600", fds={})
    while not (workspace / "ready").exists():
        await anyio.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 143


def test_the_blocking_form_needs_no_event_loop(make_server):
    server = make_server()
    assert server.exec_blocking("rev", input=b"abc\n").stdout == b"cba\n"
    with pytest.raises(BrokerError, match="empty"):
        server.exec_blocking([])


async def test_an_executor_brings_a_sandbox_and_prepares_escalations(make_server, workspace, logs):
    class Executor(CommandExecutor):
        def sandbox_argv(self, argv, writable):
            assert str(workspace) in writable
            return ["/bin/sh", "-c", f'echo >>{workspace}/starts; exec "$@"', "sh", *argv]

        async def prepare_escalated(self, request, command):
            if "touch" in request.argv:
                raise RuntimeError("not today")
            return dataclasses.replace(command, env={**command.env, "ADDED": "yes"})

    server = make_server('rule("env", action="escalate")', executor=Executor())
    async with server.start_session() as session:
        assert (await session.exec("env printenv ADDED")).stdout == b"yes\n"
        result = await session.exec("env touch marker")
    assert result.exit_code == 126 and b"not today" in result.stderr
    assert not (workspace / "marker").exists()
    assert (workspace / "starts").read_text() == "\n"
    assert records(logs, "sandbox")[0]["sandbox"] == "executor"


async def test_a_hosts_sandbox_that_fails_is_reported_in_its_own_words(make_server):
    class Broken(CommandExecutor):
        def sandbox_argv(self, argv, writable):
            return ["/bin/sh", "-c", "echo no room >&2"]

    with pytest.raises(SandboxError, match="no room"):
        await make_server(executor=Broken()).exec("true")


async def test_a_background_job_that_holds_no_output_is_not_waited_for(session, monkeypatch, tag):
    monkeypatch.setattr("execbroker.keeper.job.GRACE", 600)
    with anyio.fail_after(30):
        result = await session.exec(f"sleep {tag} >/dev/null 2>&1 & echo started")
    assert (result.exit_code, result.stdout) == (0, b"started\n")
    assert tagged(tag)


@pytest.mark.parametrize("redirect", ["2>/dev/null", ">&2"])
async def test_output_of_a_process_substitution_is_waited_for(
    session, workspace, monkeypatch, redirect
):
    monkeypatch.setattr("execbroker.keeper.job.GRACE", 600)
    result = await session.exec(f"echo late > >(exec {redirect}; sleep 0.1; tee log)")
    assert result.output == (workspace / "log").read_bytes() == b"late\n"
