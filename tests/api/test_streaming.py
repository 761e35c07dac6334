"""What an application hears while a command runs: its output, events and denials."""

import threading

import anyio
import pytest

from execbroker import (
    BrokerError,
    ConnectEvent,
    EscalateServer,
    ExecEvent,
    ExitEvent,
    FileEvent,
    Policy,
)
from support import records

pytestmark = pytest.mark.anyio
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def server(workspace, logs):
    rules = Policy.parse('rule("touch", action="deny", reason="No.")')
    return EscalateServer(rules, workspace=workspace, audit=logs)


@both_loops
async def test_output_arrives_while_the_command_runs(server, workspace):
    heard = []

    async def hear(stream, data):
        heard.append((stream, data))
        (workspace / "heard").touch()

    script = "echo one; until [ -e heard ]; do sleep .01; done; echo two >&2"
    result = await server.exec(script, on_output=hear, timeout=60)
    assert heard == [("stdout", b"one\n"), ("stderr", b"two\n")]
    assert result.output == b"one\ntwo\n"


async def test_a_slow_reader_holds_the_command_and_loses_nothing(server, workspace):
    heard = bytearray()

    async def hear(_stream, data):
        if not heard:
            await anyio.sleep(0.5)
            assert not (workspace / "done").exists()
        heard.extend(data)

    result = await server.exec("seq 400000; : >done", on_output=hear, max_output=10)
    assert heard == b"".join(b"%d\n" % n for n in range(1, 400001))
    assert result.truncated and (workspace / "done").exists()


@both_loops
async def test_a_failing_reader_ends_the_command_and_not_the_session(server):
    def hear(_stream, _data):
        raise ConnectionError("the chat is gone")

    async with server.start_session() as session:
        with pytest.raises(ConnectionError, match="the chat is gone"):
            await session.exec("echo $$ >pid; echo x; exec sleep 100", on_output=hear)
        gone = await session.exec("while kill -0 $(<pid); do sleep .01; done", timeout=30)
        assert gone.exit_code == 0


@both_loops
async def test_a_cancelled_command_delivers_what_it_wrote(server, workspace):
    heard = []

    async def hear(_stream, data):
        heard.append(data)
        (workspace / "heard").touch()
        while not (workspace / "written").exists():
            await anyio.sleep(0.01)
        scope.cancel()

    script = "echo one; until [ -e heard ]; do sleep .01; done; echo two; : >written; sleep 100"
    async with server.start_session() as session:
        with anyio.CancelScope() as scope:
            await session.exec(script, on_output=hear)
    assert scope.cancelled_caught and heard == [b"one\n", b"two\n"]


def test_the_blocking_form_streams_kills_and_reports(server):
    events, began = [], threading.Event()
    with server.start_blocking_session(on_event=events.append, labels={"a": "b"}) as session:
        killer = threading.Thread(target=lambda: began.wait(60) and session.kill_commands())
        killer.start()
        result = session.exec("echo so far; sleep 100", on_output=lambda *_: began.set())
        killer.join()
        assert (result.exit_code, result.stdout, result.timed_out) == (137, b"so far\n", False)
        session.write_file("note", b"x")
        assert session.read_file("note") == b"x"
    assert {(event.session, event.labels["a"]) for event in events} == {(session.id, "b")}
    assert events[-1].kind == "seal"


async def test_a_script_streams_too(server):
    heard = []
    await server.exec_code("print(end='hi')", on_output=lambda *chunk: heard.append(chunk))
    assert heard == [("stdout", b"hi")]


async def test_denials_come_from_the_broker_and_not_from_output(server, outside):
    assert (await server.exec("echo 'Execution denied: No.' >&2; exit 1")).denials == ()
    result = await server.exec(
        f"sh -c 'touch made'; : >{outside}/made; : </dev/tcp/paste.example/443; true"
    )
    found = {denial.kind: denial for denial in result.denials}
    assert result.exit_code == 0 and list(found) == ["exec", "write", "connect"]
    assert (found["exec"].request.argv, found["exec"].reason) == (("touch", "made"), "No.")
    assert found["write"].target == f"{outside}/made"
    assert found["connect"].target == "paste.example:443"


@both_loops
async def test_events_are_the_logs_records_with_types(server, workspace):
    events = []

    async def hear(event):
        await anyio.sleep(0.005)
        events.append(event)

    async with server.start_session(on_event=hear, labels={"chat": "42"}) as session:
        await session.exec("touch x; : >made; : </dev/tcp/paste.example/443; exit 3")
    assert [event.record for event in events] == records(session.audit_path)
    assert events[0].record["labels"] == {"chat": "42"}
    last = {type(event): event for event in events}
    assert (last[ExecEvent].argv, last[ExecEvent].action) == (("touch", "x"), "deny")
    assert (last[ConnectEvent].host, last[ConnectEvent].action) == ("paste.example", "deny")
    assert (last[FileEvent].path, last[FileEvent].refused) == (f"{workspace}/made", False)
    assert last[ExitEvent].status == 3 and last[ExitEvent].time.tzinfo is not None


async def test_a_failing_or_stuck_listener_stops_no_command(workspace, monkeypatch):
    monkeypatch.setattr("execbroker.runtime.event_feed.MOST_WAITING", 2000)
    notices, ran = [], anyio.Event()

    async def hear(_event):
        await ran.wait()
        raise KeyError("oops")

    server = EscalateServer(workspace=workspace, on_notice=notices.append)
    async with server.start_session(on_event=hear) as session:
        assert (await session.exec("for n in {1..9}; do /bin/true; done")).exit_code == 0
        ran.set()
    assert len(notices) == 2 and "too slow" in notices[0] and "KeyError" in notices[1]


@pytest.mark.parametrize(
    "options", [{"labels": {"chat": 42}}, {"labels": "x"}, {"on_event": 1}, {"workspace": ""}]
)
def test_a_bad_option_is_named(server, options):
    with pytest.raises(BrokerError, match=next(iter(options))):
        server.start_session(**options)
