"""A peer that breaks the protocol ends its own request, and nothing else."""

import os
import socket
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from execbroker import EscalateServer, Verdict
from execbroker.wire import protocol
from execbroker.wire.protocol import Kind, encode
from support import open_fds, records
from support.frames import HELLO, connect, exec_frame, header, replies

pytestmark = pytest.mark.anyio

HOST_KEEPER_FDS = 2  # opened by the first Escalate, and kept until the session ends
JOURNAL_FDS = 1  # opened by the first command, to note that undo cannot take it back
ATTRIBUTES = [0o22, 0, 0, 0] + [-1] * (protocol.ATTRIBUTE_COUNT - 4)


async def policy(request):
    if request.argv[-1] == "wait":
        await anyio.sleep_forever()
    return Verdict(action="run" if request.argv[0] == "true" else "escalate")


@pytest.fixture
def undisturbed(workspace, logs):
    """Gives a session's socket. A request that is half sent, and a later one, must be answered."""

    @asynccontextmanager
    async def enter(escalates=False):
        server = EscalateServer(policy, workspace=workspace, audit=logs)
        good = exec_frame("true")
        at_start = open_fds()
        async with server.start_session(writable=[workspace]) as session:
            with socket.socket(fileno=os.dup(session.pass_fds[0])) as gate:
                before = open_fds() + JOURNAL_FDS
                with connect(gate) as earlier:
                    earlier.sendall(good[:20])
                    yield gate
                    earlier.sendall(good[20:])
                    assert await replies(earlier) == [Kind.RUN]
                with connect(gate) as later:
                    later.sendall(good)
                    assert await replies(later) == [Kind.RUN]
                # A job's line closes after its last reply, and a program after its hash.
                with anyio.fail_after(20):
                    while open_fds() != before + escalates * HOST_KEEPER_FDS:
                        await anyio.sleep(0.005)
        assert open_fds() == at_start

    return enter


def faults(logs):
    return [record["reason"].removeprefix("a peer sent ") for record in records(logs, "fault")]


COUNT = "the wrong number of descriptors"
BAD_REQUESTS = {
    "half a header": (exec_frame("true")[:5], 0, "a truncated frame"),
    "half a body": (exec_frame("true")[:-1], 0, "a truncated frame"),
    "truncated with descriptors": (header(fds=2, text=9), 2, "a truncated frame"),
    "much text": (header(text=protocol.MAX_TEXT + 1), 0, "an oversized frame"),
    "many numbers": (header(numbers=2**32 - 1), 1, "an oversized frame"),
    "many descriptors": (header(fds=protocol.MAX_FDS + 1), 0, "an oversized frame"),
    "version": (header(version=protocol.VERSION + 1), 0, "another version of the protocol"),
    "unknown kind": (header(kind=max(Kind) + 1), 0, "a malformed frame"),
    "unended string": (exec_frame("true")[:-1] + b"x", 0, "a malformed frame"),
    "no argv": (encode(Kind.EXEC, (1, 0, 0), ["/"] * 4), 0, "a malformed EXEC frame"),
    "negative count": (encode(Kind.EXEC, (1, 0, -1), ["/"] * 5), 0, "a malformed EXEC frame"),
    "unwanted descriptor": (exec_frame("true", fd_count=1), 1, "a malformed EXEC frame"),
    "missing descriptor": (exec_frame("true", fd_count=1), 0, COUNT),
    "surplus descriptors": (exec_frame("true"), 3, COUNT),
    "flood": (exec_frame("true"), 253, "more descriptors than the broker can take"),
} | {
    f"{kind.name} first": (encode(kind, fd_count=1), 1, f"an unexpected {kind.name} frame")
    for kind in Kind
    if kind is not Kind.EXEC
}


@pytest.mark.promise("A bad frame ends its own request and no other.", under="the log fails")
@pytest.mark.parametrize(("data", "fd_count", "fault"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
async def test_a_bad_request_gets_no_verdict(undisturbed, logs, data, fd_count, fault):
    async with undisturbed() as gate:
        with connect(gate) as line:
            socket.send_fds(line, [data], [2] * fd_count)
            if "truncated" in fault:
                line.shutdown(socket.SHUT_WR)
            assert await replies(line) == []
    assert faults(logs) == [fault]
    assert len(records(logs, "exec")) == 2


async def test_a_frame_before_the_verdict_ends_the_request(undisturbed, logs):
    async with undisturbed() as gate:
        with connect(gate) as line:
            line.sendall(exec_frame("true", "wait") + exec_frame("true"))
            assert await replies(line) == []
    assert faults(logs) == ["an unexpected EXEC frame"]


def context(*targets, fd_count):
    return encode(Kind.CONTEXT, [*ATTRIBUTES, *targets], [], fd_count)


MALFORMED = "a malformed CONTEXT frame"
CONTEXTS = {
    "good": (context(fd_count=1), 1, None),
    "truncated": (context(fd_count=1)[:-1], 1, "a truncated frame"),
    "no directory": (context(fd_count=0), 0, MALFORMED),
    "a target too many": (context(0, 1, fd_count=2), 2, MALFORMED),
    "a target twice": (context(1, 1, fd_count=3), 3, MALFORMED),
    "a negative target": (context(-1, fd_count=2), 2, MALFORMED),
    "no attributes": (encode(Kind.CONTEXT, fd_count=1), 1, MALFORMED),
    "fewer than said": (context(0, fd_count=2), 1, COUNT),
    "more than said": (context(fd_count=1), 2, COUNT),
    "a signal first": (encode(Kind.SIGNAL, (15, 0)), 0, "an unexpected SIGNAL frame"),
}


@pytest.mark.parametrize(("data", "fd_count", "fault"), CONTEXTS.values(), ids=CONTEXTS)
async def test_only_a_good_context_starts_the_command(
    undisturbed, workspace, outside, logs, data, fd_count, fault
):
    marker = outside / "marker"
    async with undisturbed(escalates=True) as gate:
        with connect(gate) as line:
            line.sendall(exec_frame("touch", str(marker), cwd=workspace))
            assert await replies(line, 1) == [Kind.ESCALATE]
            directory = os.open(workspace, os.O_RDONLY)
            socket.send_fds(line, [data], [directory] * fd_count)
            os.close(directory)
            if fault == "a truncated frame":
                line.shutdown(socket.SHUT_WR)
            assert (await replies(line))[-1] == Kind.EXITED
    assert marker.exists() == (not fault)
    assert faults(logs) == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (encode(Kind.SIGNAL, (0, 0)), "no such signal as 0"),
        (encode(Kind.SIGNAL, (15,)), "a malformed SIGNAL frame"),
        (encode(Kind.EXITED, (0, 0)), "an unexpected EXITED frame"),
    ],
)
async def test_a_bad_frame_ends_a_running_command(undisturbed, workspace, logs, data, fault):
    async with undisturbed(escalates=True) as gate:
        reading, writing = socket.socketpair()
        with connect(gate) as line, reading:
            line.sendall(exec_frame("sh", "-c", "echo; exec sleep 100", cwd=workspace))
            assert await replies(line, 1) == [Kind.ESCALATE]
            directory = os.open(workspace, os.O_RDONLY)
            with writing:
                socket.send_fds(line, [context(1, fd_count=2)], [writing.fileno(), directory])
            os.close(directory)
            await anyio.wait_readable(reading)
            assert reading.recv(1) == b"\n"
            line.sendall(data)
            assert await replies(reading) == []  # its stdout closes
    assert faults(logs) == [fault]


async def test_a_bad_greeting_is_dropped_with_its_descriptors(undisturbed):
    async with undisturbed() as gate:
        for hello, copies in [(b"", 1), (b"\xff", 1), (HELLO * 9, 1), (HELLO, 0), (HELLO, 2)]:
            ours, theirs = socket.socketpair()
            with ours:
                ours.sendall(exec_frame("true"))
                with theirs:
                    socket.send_fds(gate, [hello], [theirs.fileno()] * copies)
                assert await replies(ours) == []
        with open(os.devnull) as file, socket.socket(socket.AF_UNIX) as unconnected:
            for no_line in (file, gate, unconnected):
                socket.send_fds(gate, [HELLO], [no_line.fileno()])


@pytest.mark.timeout(30)
@pytest.mark.parametrize("change", ["blocking", "SO_PASSPIDFD"])
async def test_a_peer_that_keeps_the_brokers_end_cannot_stall_or_fill_it(undisturbed, change):
    good = exec_frame("true")
    async with undisturbed() as gate:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(gate, [HELLO], [theirs.fileno()])
            while os.get_blocking(theirs.fileno()):
                await anyio.sleep(0.001)
            if change == "blocking":
                os.set_blocking(theirs.fileno(), True)
            else:
                with suppress(OSError):  # before Linux 6.5 there is no such option to abuse
                    theirs.setsockopt(socket.SOL_SOCKET, 76, 1)
            for part in (good[:5], good[5:]):
                ours.sendall(part)
                await anyio.sleep(0.02)
            assert await replies(ours) == [Kind.RUN]
