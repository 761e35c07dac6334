"""The real SDK's Runner, driven by a scripted model."""

import asyncio
import re
import socket
from typing import NamedTuple

import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tracing.provider import DefaultTraceProvider
from openai.types.responses import ResponseFunctionShellToolCall

from agents import Agent, Runner, ShellTool, set_trace_provider
from execbroker import BrokerError
from execbroker.integrations.openai_agents import shell_executor, shell_function_tool
from support import ROOT, records, tagged, wait_until
from support.greeter import greeter  # noqa: F401

pytestmark = pytest.mark.anyio

RULES = """
rule("mkdir", action="escalate")
rule("mkfifo", action="deny", reason="No pipes.")
"""


class Reply(NamedTuple):
    status: int | str
    stdout: str
    stderr: str


@pytest.fixture
def gate():
    return "trace"  # the suite's environment has no patched bash


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    provider = DefaultTraceProvider()  # it has no exporter
    provider.set_disabled(True)
    set_trace_provider(provider)
    attempts = []

    def refuse(*args, **_):
        attempts.append(args)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not attempts


def shell_call(number, commands, **limits):
    action = {"commands": commands, **limits}
    return ResponseFunctionShellToolCall(
        type="shell_call", id=f"i{number}", call_id=f"c{number}", status="completed", action=action
    )


async def drive(tool, calls):
    """What the model was told of each call."""
    model = ScriptedModel([*([call] for call in calls), [assistant_message("done")]])
    result = await Runner.run(Agent(name="test", model=model, tools=[tool]), "go")
    assert result.final_output == "done"
    told = model.calls[-1].input
    return [item["output"] for item in told if item.get("type", "").endswith("_output")]


def from_entry(entry):
    outcome = entry["outcome"]
    return Reply(outcome.get("exit_code", outcome["type"]), entry["stdout"], entry["stderr"])


async def by_executor(broker, *calls, **options):
    tool = ShellTool(executor=shell_executor(broker, **options))
    items = [shell_call(n, [command], **limits) for n, (command, limits) in enumerate(calls)]
    return [from_entry(entry) for (entry,) in await drive(tool, items)]


async def by_function(broker, *calls, **options):
    items = [
        function_call("shell", {"command": command, **limits}, call_id=f"c{n}")
        for n, (command, limits) in enumerate(calls)
    ]
    form = r"(?:timed out|exit code: (\d+))(?:\nstdout:\n(.*?))?(?:\nstderr:\n(.*))?"
    texts = await drive(shell_function_tool(broker, **options), items)
    parts = [re.fullmatch(form, text, re.DOTALL).groups("") for text in texts]
    return [Reply(int(code) if code else "timeout", out, err) for code, out, err in parts]


@pytest.fixture(params=[by_executor, by_function])
def run(request):
    return request.param


@pytest.fixture(params=["server", "session", "blocking session"])
async def broker(request, make_server):
    server = make_server(RULES)
    if request.param == "server":
        yield server
    elif request.param == "session":
        async with server.start_session() as session:
            yield session
    else:
        with server.start_blocking_session() as session:
            yield session


@pytest.mark.promise(
    "OpenAI Agents: the rules apply, and the model cannot raise the timeout.",
    page="guides/integrations.md",
)
async def test_a_run_gets_run_escalate_deny_and_a_timeout(run, broker, workspace, outside, logs):
    tag = str(workspace / "sleeper")
    ran, confined, escalated, denied, late = await run(
        broker,
        ("touch ran; echo hello", {}),
        (f"touch {outside}/confined", {}),
        (f"mkdir {outside}/escalated", {}),
        ("mkfifo denied", {}),
        (f"echo early; (exec -a {tag} sleep 60); touch late", {"timeout_ms": 1500}),
    )
    assert (ran, escalated) == ((0, "hello\n", ""), (0, "", ""))
    assert confined.status == 1
    assert confined.stderr.count("execbroker: ") == 1  # the hint
    assert denied == (1, "", "Execution denied: No pipes.\n")
    assert late[:2] == ("timeout", "early\n")
    assert not tagged(tag)
    assert [path.name for path in workspace.iterdir()] == ["ran"]
    assert [path.name for path in outside.iterdir()] == ["escalated"]
    assert {record["action"] for record in records(logs, "exec")} == {"run", "escalate", "deny"}


@pytest.mark.promise(
    "OpenAI Agents: the rules apply, and the model cannot raise the timeout.",
    page="guides/integrations.md",
)
@pytest.mark.parametrize("asked", [None, 0, 10**400], ids=["none", "zero", "huge"])
async def test_the_model_cannot_raise_the_timeout(run, make_server, asked):
    (reply,) = await run(make_server(), ("sleep 60", {"timeout_ms": asked}), timeout=0.2)
    assert reply.status == "timeout"


@pytest.mark.parametrize("asked, allowed", [(200, 5000), (5000, 200), (None, 200)])
async def test_long_output_keeps_its_ends_and_the_denial(run, make_server, asked, allowed):
    call = ("seq -f é%g 99999; mkfifo denied", {"max_output_length": asked})
    (reply,) = await run(make_server(RULES), call, max_output_length=allowed)
    assert len(reply.stdout + reply.stderr) == 200
    assert re.fullmatch(r"é1\n[^[]*\[\.\.\. left out \.\.\.\][^[]*é99999\n", reply.stdout)
    assert reply.stderr == "Execution denied: No pipes.\n"


async def test_no_room_for_output_still_gives_the_status(run, make_server):
    assert await run(make_server(), ("seq 9; exit 3", {"max_output_length": 0})) == [(3, "", "")]


async def test_bytes_that_are_not_text_are_replaced(run, make_server):
    assert await run(make_server(), (r"printf 'a\377'", {})) == [(0, "a\ufffd", "")]


async def test_a_failure_of_the_broker_is_told_to_the_model(run, make_server, workspace):
    async with make_server().start_session() as session:
        (bad,) = await run(session, ("touch marker\0", {}))
    (closed,) = await run(session, ("touch marker", {}))
    for reply in bad, closed:
        assert reply.status == 125
        assert reply.stderr.startswith("execbroker: ")
    assert not (workspace / "marker").exists()


async def test_a_negative_timeout_runs_nothing(make_server, workspace):
    (reply,) = await by_function(make_server(), ("touch marker", {"timeout_ms": -1}))
    assert reply == (125, "", "execbroker: timeout_ms cannot be -1\n")
    assert not (workspace / "marker").exists()


async def test_commands_of_a_call_share_a_session_and_stop_at_a_timeout(make_server, workspace):
    commands = ["echo kept >/tmp/note; false", "cat /tmp/note", "sleep 60", "touch marker"]
    tool = ShellTool(executor=shell_executor(make_server()))
    (entries,) = await drive(tool, [shell_call(0, commands, timeout_ms=1500)])
    assert [from_entry(each)[:2] for each in entries] == [(1, ""), (0, "kept\n"), ("timeout", "")]
    assert not (workspace / "marker").exists()


async def test_cancelling_the_run_ends_the_command(run, make_server, workspace):
    tag = str(workspace / "sleeper")
    task = asyncio.create_task(run(make_server(), (f"touch up; exec -a {tag} sleep 60", {})))
    await asyncio.to_thread(wait_until, (workspace / "up").exists)
    assert tagged(tag)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(wait_until, lambda: not tagged(tag))


@pytest.mark.parametrize("make", [shell_executor, shell_function_tool])
def test_bad_arguments_are_refused_at_once(make, make_server):
    with pytest.raises(BrokerError, match="a server or a session"):
        make("agent.rules")
    for name, value in [("timeout", 0), ("timeout", None), ("max_output_length", -1)]:
        with pytest.raises(BrokerError, match=name):
            make(make_server(), **{name: value})


def test_the_example_in_the_manual_runs(workspace, monkeypatch, capsys):
    page = (ROOT / "docs/guides/integrations.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    model = ScriptedModel([[shell_call(0, ["touch ran"])], [assistant_message("done")]])
    monkeypatch.setattr("agents.Agent", lambda **options: Agent(**options, model=model))
    monkeypatch.chdir(workspace)
    (workspace / "agent.rules").write_text(RULES)
    exec(source, {})
    assert capsys.readouterr().out == "done\n"
    assert (workspace / "ran").exists()


@pytest.mark.parametrize("through", [by_executor, by_function])
async def test_only_a_yes_opens_a_connection(make_server, greeter, through):  # noqa: F811
    replies = ["deny", "once"]
    server = make_server(greeter.rule, approver=lambda asked: asked.connection and replies.pop(0))
    refused, allowed = await through(server, (greeter.command, {}), (greeter.command, {}))
    assert f"may not connect to {greeter.target}" in refused.stderr
    assert (refused.stdout, allowed.stdout, greeter.visits) == ("", "hello\n", 1)
