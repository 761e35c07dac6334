"""The real wrapper against a fake broker: anything but a clear Run is a denial, with its cause."""

import os
import socket
import struct
import subprocess
from contextlib import contextmanager

import pytest

from execbroker.base.locations import native
from execbroker.wire import protocol
from execbroker.wire.protocol import Decoder, Kind, encode
from support import script


@pytest.fixture
def marker(workspace):
    return workspace / "marker"


@pytest.fixture
def start(workspace, marker):
    stub = script(workspace / "stub", f": > {marker}", "#!/bin/sh -e")

    def start(variable, *args, pass_fds=()):
        return subprocess.Popen(
            [native("execve-wrapper"), stub, "name", *args],
            env={} if variable is None else {"ESCALATE_SOCKET": str(variable)},
            pass_fds=pass_fds,
            cwd=workspace,
            stderr=subprocess.PIPE,
        )

    return start


@pytest.fixture
def asking(start):
    """Gives a wrapper that has asked, its line, and its EXEC frame."""

    @contextmanager
    def enter(*args):
        gate, client = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with gate, client:
            wrapper = start(client.fileno(), *args, pass_fds=[client.fileno()])
            hello, [fd], _, _ = socket.recv_fds(gate, 2, 2)
        assert hello == bytes([protocol.VERSION])
        with socket.socket(fileno=fd) as line:
            yield wrapper, line, read(line)

    return enter


def read(line):
    decoder = Decoder()
    while (frame := decoder.next()) is None:
        data, fds, _, _ = socket.recv_fds(line, 65536, protocol.MAX_FDS)
        assert data
        decoder.feed(data, fds)
    for fd in frame.fds:
        os.close(fd)
    return frame


def outcome(wrapper):
    said = wrapper.communicate(timeout=20)[1].decode()
    return wrapper.returncode, said


def test_run_starts_the_program_that_was_described(asking, workspace, marker):
    args = ["", "two words", os.fsdecode(b"\xff"), *["x" * 100_000] * 5]
    with asking(*args) as (wrapper, line, frame):
        assert not marker.exists()
        line.sendall(encode(Kind.RUN))
    stub = str(workspace / "stub")
    assert protocol.well_formed(frame)
    assert (frame.kind, frame.numbers) == (Kind.EXEC, (wrapper.pid, 0, 2))
    shell = os.path.realpath("/bin/sh")
    assert frame.strings == [stub, stub, str(workspace), shell, "/bin/sh", "-e", "name", *args]
    assert outcome(wrapper) == (0, "")
    assert marker.exists()


@pytest.mark.parametrize(
    ("variable", "why"),
    [(None, "not set"), ("", "not set"), (77, "is closed")]
    + [(text, "not a descriptor number") for text in ("x", "3x", "-1", "9" * 30)]
    + [(2, "cannot reach the broker")],
)
def test_with_no_broker_it_denies(start, marker, variable, why):
    status, said = outcome(start(variable))
    assert status == 1 and said.startswith("Execution denied: ") and why in said
    assert not marker.exists()


@pytest.mark.promise("With the broker or a keeper gone, nothing more runs.", under="the log fails")
@pytest.mark.parametrize("asked", [False, True], ids=["before the request", "with it unread"])
def test_when_the_broker_is_gone_it_denies(start, marker, asked):
    gate, client = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with gate, client:
        if not asked:
            gate.close()
        wrapper = start(client.fileno(), pass_fds=[client.fileno()])
        if asked:
            gate.recv(1, socket.MSG_PEEK)
    status, said = outcome(wrapper)
    assert status == 1 and ("without a verdict" if asked else "cannot reach the broker") in said
    assert not marker.exists()


def header(version=protocol.VERSION, kind=Kind.RUN, text=0):
    return struct.pack("=BBHII", version, kind, 0, 0, text)


BAD = "bad reply from the broker: "
UNEXPECTED = BAD + "an unexpected frame"
REPLIES = {
    "deny": (encode(Kind.DENY, strings=["Not today."]), 0, "Not today."),
    "none": (b"", 0, "the broker ended the request without a verdict"),
    "half a header": (encode(Kind.RUN)[:-1], 0, BAD + "a truncated frame"),
    "no body": (header(text=4), 0, BAD + "a truncated frame"),
    "version": (header(version=0), 0, BAD + "another version of the protocol"),
    "oversized": (header(text=2**32 - 1), 0, BAD + "an oversized frame"),
    "unknown kind": (header(kind=max(Kind) + 1), 0, BAD + "a malformed frame"),
    "unended string": (header(kind=Kind.DENY, text=1) + b"x", 0, BAD + "a malformed frame"),
    "surplus descriptor": (encode(Kind.RUN), 1, BAD + "the wrong number of descriptors"),
    "missing descriptor": (
        encode(Kind.RUN, fd_count=1),
        0,
        BAD + "the wrong number of descriptors",
    ),
    "run with a descriptor": (encode(Kind.RUN, fd_count=1), 1, UNEXPECTED),
    "run with a number": (encode(Kind.RUN, [0]), 0, UNEXPECTED),
    "run with a string": (encode(Kind.RUN, strings=[""]), 0, UNEXPECTED),
} | {
    f"bare {kind.name}": (encode(kind), 0, UNEXPECTED)
    for kind in Kind
    if kind not in (Kind.RUN, Kind.ESCALATE)
}


@pytest.mark.parametrize(("reply", "fd_count", "why"), REPLIES.values(), ids=REPLIES)
def test_any_other_reply_denies_and_says_why(asking, marker, reply, fd_count, why):
    with asking() as (wrapper, line, _):
        socket.send_fds(line, [reply], [2] * fd_count)
    assert outcome(wrapper) == (1, f"Execution denied: {why}\n")
    assert not marker.exists()


LOST = "execbroker: lost the escalated command: "


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (encode(Kind.EXITED, (42, 0)), (42, "")),
        (encode(Kind.EXITED, (0, 15)), (-15, "")),
        (encode(Kind.NOTICE, (), ["hi"]) + encode(Kind.EXITED, (0, 0)), (0, "execbroker: hi\n")),
        (b"", (126, LOST + "the line closed\n")),
        (encode(Kind.RUN), (126, LOST + "an unexpected frame\n")),
        (encode(Kind.EXITED, (0, 0))[:-1], (126, LOST + "a truncated frame\n")),
    ],
    ids=["exit", "signal", "notice", "hang-up", "late run", "truncated"],
)
def test_after_escalate_it_ends_as_told_and_never_runs_the_program(asking, marker, reply, expected):
    with asking() as (wrapper, line, _):
        line.sendall(encode(Kind.ESCALATE))
        context = read(line)
        assert context.kind is Kind.CONTEXT and protocol.well_formed(context)
        line.sendall(reply)
    assert outcome(wrapper) == expected
    assert not marker.exists()
