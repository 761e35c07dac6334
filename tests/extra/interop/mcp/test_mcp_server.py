"""`execbroker mcp` under the SDK's own client, in both protocol eras."""

import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from execbroker import Answer
from execbroker.approval.inbox import waiting
from support import EXECBROKER, execbroker, records, script, tagged
from support.greeter import greeter  # noqa: F401

pytestmark = pytest.mark.anyio

OLD, NEW = "2025-11-25", "2026-07-28"
YES = types.ElicitResult(action="accept")
only_new = pytest.mark.parametrize("era", [NEW])


@pytest.fixture(params=[OLD, NEW])
def era(request):
    return request.param


@pytest.fixture
def marker(outside):
    return outside / "marker"


@pytest.fixture
def words(scratch, workspace, logs):
    rules = scratch / "rules.star"
    rules.write_text('rule("touch", action="escalate", ask=True)')
    return ["mcp", f"--rules={rules}", f"--workspace={workspace}", f"--audit={logs}"]


@pytest.fixture
def connect(era, words, home):
    @asynccontextmanager
    async def connect(reply=None, *options):
        async def elicit(_context, params):
            return await reply(params) if callable(reply) else reply

        server = StdioServerParameters(
            command=sys.executable,
            args=[*EXECBROKER[1:], *words, *options],
            env={"HOME": str(home)},
        )
        mode = "legacy" if era == OLD else "auto"
        async with Client(server, mode=mode, elicitation_callback=reply and elicit) as client:
            assert client.protocol_version == era
            yield client

    return connect


async def shell(client, command, **more):
    return (await client.call_tool("shell", {"command": command, **more})).structured_content


async def one_round(client, command, **more):
    return await client.session.call_tool(
        "shell", {"command": command}, allow_input_required=True, **more
    )


async def until(condition):
    with anyio.fail_after(30):
        while not (value := condition()):
            await anyio.sleep(0.02)
    return value


async def test_a_call_gives_status_output_and_timeout_and_refuses_bad_input(connect, workspace):
    (workspace / "sub").mkdir()
    async with connect() as client:
        (tool,) = (await client.list_tools()).tools
        assert list(tool.input_schema["properties"]) == ["command", "workdir", "timeout_ms"]
        # `cat` would hang, or eat the protocol, if it had the server's stdin.
        result = await shell(client, r"cat; pwd; printf '\377' >&2; exit 3", workdir="sub")
        assert (result["exit_code"], result["output"]) == (3, f"{workspace}/sub\n\ufffd")
        result = await shell(client, "sleep 600", timeout_ms=200, workdir=None)
        assert (result["exit_code"], result["timed_out"]) == (124, True)
        assert (await shell(client, "seq 100000"))["truncated"]
        for bad in ({}, {"command": "\0"}, {"command": ":", "timeout_ms": 0}, {"cmd": ":"}):
            refused = await client.call_tool("shell", bad)
            assert refused.is_error and refused.content[0].text.startswith("execbroker: ")
        assert (await shell(client, "true"))["exit_code"] == 0


@pytest.mark.promise(
    "MCP: only a yes in time runs a command that asks, and it answers only its own call.",
    under="needs approval",
)
async def test_only_a_yes_runs_the_command(connect, marker, logs):
    replies = [
        types.ElicitResult(action="decline"),
        types.ElicitResult(action="cancel"),
        types.ElicitResult(action="accept", content={"choice": "deny"}),
        types.ElicitResult(action="accept", content={"choice": "maybe"}),
        YES,
        types.ElicitResult(action="decline"),  # so the empty yes was for once
        types.ElicitResult(action="accept", content={"choice": "session"}),
    ]

    async def reply(params):
        assert str(marker) in params.message and "required" not in params.requested_schema
        return replies.pop(0)

    async with connect(reply) as client:
        for runs in (False, False, False, False, True, False, True, True):
            result = await shell(client, f"touch {marker}")
            assert (marker.exists(), result["exit_code"] == 0) == (runs, runs)
            marker.unlink(missing_ok=True)
    assert not replies
    asked = [each for each in records(logs, "exec") if each.get("approval")]
    assert [(each["approval"], each["decided_by"]) for each in asked[:4]] == [
        ("denied", "person"),
        ("timeout", "broker"),
        ("denied", "person"),
        ("error", "broker"),
    ]


@pytest.mark.promise(
    "MCP: only a yes in time runs a command that asks, and it answers only its own call.",
    under="needs approval",
)
async def test_no_answer_denies_and_a_late_yes_runs_nothing(connect, marker, logs):
    async def late(_params):
        await until(lambda: any(each.get("approval") == "timeout" for each in records(logs)))
        return YES

    async with connect(late, "--approval-timeout=0.5") as client:
        assert "nobody answered" in (await shell(client, f"touch {marker}"))["output"]
    assert not marker.exists()


@pytest.mark.promise("MCP: `workdir` gives no write access.", under="write only the workspace")
async def test_a_workdir_outside_the_workspace_gains_no_write_access(connect, outside, marker):
    async with connect() as client:
        result = await shell(client, "pwd; echo >marker", workdir=str(outside))
    assert result["output"].startswith(f"{outside}\n") and result["hint"]
    assert not marker.exists()


async def test_a_background_server_outlives_its_call_and_ends_with_the_session(connect, workspace):
    listener = script(
        workspace / "listen",
        "import socket\n"
        "server = socket.create_server(('127.0.0.1', 0))\n"
        "print(server.getsockname()[1], flush=True)\n"
        "while True:\n"
        "    with server.accept()[0] as peer: peer.sendall(b'hello')",
        f"#!{sys.executable}",
    )
    async with connect() as client:
        await shell(client, f"{listener} >port & until [ -s port ]; do sleep .05; done")
        assert (await shell(client, "cat </dev/tcp/127.0.0.1/$(<port)"))["output"] == "hello"
    await until(lambda: not tagged(str(listener)))


async def test_progress_comes_and_cancelling_kills_the_command(connect, workspace):
    tag, seen = str(workspace / "sleeper"), []

    async def progress(_seconds, _total, message):
        seen.append(message)

    async with connect() as client:
        async with anyio.create_task_group() as tasks:
            arguments = {"command": f"exec -a {tag} sleep 600"}
            tasks.start_soon(client.call_tool, "shell", arguments, None, progress)
            await until(lambda: "running" in seen and tagged(tag))
            tasks.cancel_scope.cancel()
        await until(lambda: not tagged(tag))
        assert (await shell(client, "true"))["exit_code"] == 0


async def test_a_client_that_cannot_elicit_leaves_it_to_the_inbox(connect, marker):
    async with connect() as client, anyio.create_task_group() as tasks:
        tasks.start_soon(shell, client, f"touch {marker}")
        (question,) = await until(waiting)
        assert not marker.exists()
        question.answer(Answer("once"))
    assert marker.exists()


async def test_a_background_jobs_later_question_goes_to_the_inbox(connect, workspace, marker):
    async with connect(YES) as client:
        await shell(client, f"(until [ -e go ]; do sleep .05; done; touch {marker}) &")
        (workspace / "go").touch()
        (question,) = await until(waiting)
        result = await client.call_tool("shell", {"command": "true"})
        assert "execbroker approvals" in result.content[0].text and not marker.exists()
        question.answer(Answer("once"))
        await until(marker.exists)


@only_new
async def test_questions_past_the_tenth_round_go_to_the_inbox(connect, outside):
    async with connect(YES) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(shell, client, f"for n in {{1..11}}; do touch {outside}/$n; done")
        (question,) = await until(waiting)
        assert len(list(outside.iterdir())) == 10
        question.answer(Answer("once"))
    assert (outside / "11").exists()


@pytest.mark.promise(
    "MCP: only a yes in time runs a command that asks, and it answers only its own call.",
    under="needs approval",
)
@only_new
async def test_state_serves_once_and_only_for_its_own_call(connect, outside):
    a, b = outside / "a", outside / "b"
    async with connect(YES) as client:
        first, second = [await one_round(client, f"touch {path}") for path in (a, b)]
        for asked, path in ((first, a), (second, b)):
            (request,) = asked.input_requests.values()
            assert str(path) in request.params.message
        both = dict.fromkeys([*first.input_requests, *second.input_requests], YES)

        async def resume(path, state):
            return await one_round(
                client, f"touch {path}", request_state=state, input_responses=both
            )

        for path, state in ((b, first.request_state), (a, "made up")):
            with pytest.raises(MCPError, match="request state"):
                await resume(path, state)
        await resume(a, first.request_state)
        a.unlink()
        with pytest.raises(MCPError, match="request state"):
            await resume(a, first.request_state)
    assert not a.exists() and not b.exists()


@only_new
async def test_a_parked_command_is_killed_at_its_deadline(connect, workspace, marker):
    tag = str(workspace / "sleeper")
    command = f"touch {marker}; exec -a {tag} sleep 600"
    async with connect(YES, "--approval-timeout=3") as client:
        asked = await one_round(client, command)
        assert tagged(tag)
        await until(lambda: not tagged(tag))
        late = dict.fromkeys(asked.input_requests, YES)
        result = await one_round(
            client, command, request_state=asked.request_state, input_responses=late
        )
    assert "was killed" in result.content[0].text and not marker.exists()


@pytest.mark.parametrize("stop", [None, signal.SIGTERM])
def test_stdout_is_only_protocol_and_the_end_seals_the_log(words, logs, stop):
    hello = {
        "protocolVersion": OLD,
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    call = {"name": "shell", "arguments": {"command": "echo noise; sleep 600 &"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*EXECBROKER, *words], **pipes) as server:
        for number, (method, params) in enumerate([("initialize", hello), ("tools/call", call)]):
            request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            assert "result" in json.loads(server.stdout.readline())
        server.send_signal(stop) if stop else server.stdin.close()
        assert server.stdout.read() == ""
        assert server.wait() == (-stop if stop else 0)
    (log,) = logs.glob("*.jsonl")
    assert execbroker("audit", "verify", log).returncode == 0


async def test_only_a_yes_opens_a_connection(connect, scratch, greeter):  # noqa: F811
    (scratch / "rules.star").write_text(greeter.rule)
    replies = [types.ElicitResult(action="decline"), YES]

    async def reply(params):
        assert params.message.startswith("May this connect?") and greeter.target in params.message
        return replies.pop(0)

    async with connect(reply) as client:
        for visits in (0, 1):
            result = await shell(client, greeter.command)
            assert result["output"].count("hello") == greeter.visits == visits


async def test_refusals_are_explained_in_the_text_and_in_the_fields(connect, marker):
    async with connect() as client:
        command = f"echo >{marker}; exec 3<>/dev/tcp/refused.example/443"
        result = await client.call_tool("shell", {"command": command})
    hint = result.structured_content["hint"]
    assert str(marker) in hint and "refused.example" in hint
    assert hint in result.content[0].text.partition("Output:")[0]
    assert not marker.exists()


async def test_a_protected_file_asks_with_its_diff(connect, workspace):
    replies, path = [types.ElicitResult(action="decline"), YES], workspace / ".envrc"

    async def reply(params):
        assert ".envrc" in params.message and "+export A=1" in params.message
        return replies.pop(0)

    async with connect(reply) as client:
        for allowed in (False, True):
            result = await shell(client, "echo 'export A=1' >.envrc")
            assert (result["exit_code"] == 0) == allowed, result
            assert (path.exists() and path.read_text() == "export A=1\n") == allowed
    assert not replies


@only_new
async def test_after_a_stop_the_server_stays_to_say_why_calls_fail(connect, workspace, logs):
    async with connect() as client:
        (start,) = records(logs, "start")
        assert execbroker("stop", start["session"]).returncode == 0
        assert records(logs)[-1]["event"] == "seal"
        result = await client.call_tool("shell", {"command": "touch ran"})
        assert result.is_error
        assert "execbroker stop" in result.content[0].text
    assert not (workspace / "ran").exists()
