"""The C and Python ends of the protocol, held against each other."""

import os
import re
import runpy
import socket
import struct
import threading

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.wire import protocol
from execbroker.wire.line import Line, LineClosed, close_all
from execbroker.wire.protocol import Decoder, Kind, ProtocolError, Step, Watch
from support import ROOT, open_fds

frames = st.tuples(
    st.sampled_from(Kind),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=6).map(tuple),
    st.lists(st.binary(max_size=12).map(lambda b: os.fsdecode(b.replace(b"\0", b""))), max_size=6),
)
fd_counts = st.integers(0, 4) | st.just(protocol.MAX_FDS)


class C:
    """The C end. A frame is (kind, numbers, strings, fds), and a refusal is its description."""

    def __init__(self, module):
        self.ffi, self.lib = module.ffi, module.lib

    def _with_frame(self, use, kind, numbers, strings, fds):
        new = self.ffi.new
        texts = [new("char[]", os.fsencode(string)) for string in strings]
        arrays = [new("int64_t[]", list(numbers)), new("char *[]", texts), new("int[]", list(fds))]
        return use(new("struct frame *", [kind, len(numbers), len(strings), len(fds), *arrays]))

    def _describe(self, status):
        return self.ffi.string(self.lib.frame_describe(status)).decode()

    def _take(self, fill):
        frame = self.ffi.new("struct frame *")
        if status := fill(frame):
            return self._describe(status)
        assert frame.strings[frame.string_count] == self.ffi.NULL
        strings = [os.fsdecode(self.ffi.string(s)) for s in frame.strings[0 : frame.string_count]]
        numbers, fds = frame.numbers[0 : frame.number_count], frame.fds[0 : frame.fd_count]
        taken = (frame.kind, tuple(numbers), strings, list(fds))
        self.lib.frame_free(frame)
        return taken

    def encode(self, *frame):
        data, size = self.ffi.new("uint8_t **"), self.ffi.new("size_t *")
        if status := self._with_frame(lambda f: self.lib.frame_encode(f, data, size), *frame):
            return self._describe(status)
        return bytes(self.ffi.buffer(self.ffi.gc(data[0], self.lib.free), size[0]))

    def decode(self, data):
        return self._take(lambda frame: self.lib.frame_decode(data, len(data), frame))

    def send(self, sock, *frame):
        return self._with_frame(lambda f: self.lib.frame_send(sock.fileno(), f), *frame)

    def receive(self, sock):
        return self._take(lambda frame: self.lib.frame_receive(sock.fileno(), frame))


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    load = runpy.run_path(str(ROOT / "csrc" / "binding.py"))["load"]
    return C(load(tmp_path_factory.mktemp("binding")))


def python_receive(sock):
    """As `C.receive`, with the broker's own reading and no check of a kind's fields."""
    with pytest.MonkeyPatch.context() as patch, Line(sock.dup(), None) as line:
        patch.setattr(protocol, "well_formed", lambda frame: True)
        try:
            return line.poll(*Kind)
        except LineClosed:
            return "the line closed"
        except ProtocolError as error:
            return str(error)


def deliver(receive, data, fds=()):
    """What an end makes of these bytes and descriptors, followed by a hang-up."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        socket.send_fds(ours, [data], fds)
        ours.shutdown(socket.SHUT_WR)
        return receive(theirs)


def test_both_ends_have_the_same_constants(c):
    kinds = {kind.name: kind.value for kind in Kind}
    assert {name: getattr(c.lib, f"FRAME_{name}") for name in kinds} == kinds
    assert sorted(kinds.values()) == list(range(1, c.lib.FRAME_KIND_END))
    assert [getattr(c.lib, f"STEP_{step.name}") for step in Step] == list(Step)
    for name in ("VERSION", "MAX_FDS", "MAX_NUMBERS", "MAX_TEXT"):
        assert getattr(c.lib, f"FRAME_{name}") == getattr(protocol, name)
    for name in ("LIMIT_COUNT", "LAST_SIGNAL"):
        assert getattr(c.lib, f"ATTRIBUTE_{name}") == getattr(protocol, name)
    for name in ("ATTRIBUTE_COUNT", "SPAWN_PINNED"):
        assert getattr(c.lib, name) == getattr(protocol, name)
    assert len(protocol.encode(Kind.RUN)) == c.lib.FRAME_HEADER_SIZE


def test_the_header_describes_every_kind_in_order():
    header = (ROOT / "csrc/common/frame.h").read_text()
    described = re.findall(r"^    FRAME_(\w+)(?: = 1)?, +/\* [WKB]>", header, re.M)
    assert dict(enumerate(described, 1)) == {kind.value: kind.name for kind in Kind}


@given(frames, fd_counts)
def test_both_ends_encode_alike_and_read_it_back(c, frame, fd_count):
    fds = [-1] * fd_count
    data = protocol.encode(*frame, fd_count)
    assert c.encode(*frame, fds) == data
    decoder = Decoder()
    decoder.feed(data, fds)
    assert decoder.next() == c.decode(data) == (*frame, fds)


@st.composite
def mutated(draw):
    data = bytearray(protocol.encode(*draw(frames)))
    for _ in range(draw(st.integers(0, 3))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))]) + draw(st.binary(max_size=3))


def fd_count_of(data):
    count = struct.unpack_from("=H", data, 2)[0] if len(data) >= 4 else 0
    return count if count <= protocol.MAX_FDS else 0


@pytest.mark.parametrize(
    "inputs",
    [st.binary(max_size=40), st.binary(min_size=11).map(lambda b: b"\1" + b), mutated()],
    ids=["arbitrary", "right version", "mutated"],
)
@given(st.data())
def test_both_ends_accept_and_refuse_the_same_bytes_for_the_same_reason(c, inputs, choices):
    data = choices.draw(inputs)
    before = open_fds()
    outcomes = []
    for receive in (c.receive, python_receive):
        outcome = deliver(receive, data, [2] * fd_count_of(data))
        if not isinstance(outcome, str):
            close_all(outcome[3])
            outcome = (*outcome[:3], len(outcome[3]))
            assert data.startswith(protocol.encode(*outcome))
        outcomes.append(outcome)
    assert outcomes[0] == outcomes[1]
    assert open_fds() == before


@given(st.lists(st.tuples(frames, st.integers(0, 3)), max_size=4), st.integers(1, 40))
def test_python_reads_frames_however_they_are_split_or_joined(c, sent, step):
    stream, arrivals, expected = b"", {}, []
    for frame, fd_count in sent:
        arrivals[len(stream)] = fds = [len(stream) + n for n in range(fd_count)]
        expected.append((*frame, fds))
        stream += c.encode(*frame, fds)
    decoder, got = Decoder(), []
    for at in range(0, len(stream), step):
        fds = [fd for offset in range(at, at + step) for fd in arrivals.get(offset, [])]
        decoder.feed(stream[at : at + step], fds)
        got += iter(decoder.next, None)
    decoder.end()
    assert (got, decoder.fds) == (expected, [])


@given(st.lists(frames, min_size=1, max_size=3), st.integers(1, 20), st.booleans())
def test_c_reads_frames_however_they_are_split_or_joined(c, sent, step, blocking):
    stream = b"".join(protocol.encode(*frame) for frame in sent)
    ours, theirs = socket.socketpair()
    theirs.setblocking(blocking)

    def trickle():
        with ours:
            for at in range(0, len(stream), step):
                ours.sendall(stream[at : at + step])
                os.sched_yield()

    (writer := threading.Thread(target=trickle)).start()
    with theirs:
        got = [c.receive(theirs) for _ in range(len(sent) + 1)]
        writer.join()
    assert got == [*((*frame, []) for frame in sent), "the line closed"]


@given(frames, st.lists(st.integers(0, 1), max_size=5) | st.just([0, 1] * (protocol.MAX_FDS // 2)))
def test_descriptors_cross_either_way_in_order_and_close_on_exec(c, frame, picks):
    before = open_fds()
    with open(__file__) as one, open(os.devnull) as other:
        fds = [(one, other)[pick].fileno() for pick in picks]
        ours, theirs = socket.socketpair()
        with Line(ours, None) as line, theirs:
            line.send(*frame, fds)
            at_c = c.receive(theirs)
            assert c.send(theirs, *frame, fds) == 0
            at_python = python_receive(ours)
        for got in (at_c, at_python):
            assert got[:3] == frame
            assert all(os.path.sameopenfile(*pair) for pair in zip(got[3], fds, strict=True))
            assert not any(map(os.get_inheritable, got[3]))
            close_all(got[3])
    assert open_fds() == before


@given(frames, fd_counts, fd_counts | st.just(protocol.MAX_FDS + 3))
def test_both_ends_refuse_a_wrong_descriptor_count_and_keep_none(c, frame, said, sent):
    sent += sent == said
    before = open_fds()
    for receive in (c.receive, python_receive):
        assert "descriptors" in deliver(receive, protocol.encode(*frame, said), [2] * sent)
    assert open_fds() == before


@pytest.mark.parametrize(
    "fields",
    [
        lambda over: ((0,) * (protocol.MAX_NUMBERS + over), [], []),
        lambda over: ((), ["x" * (protocol.MAX_TEXT - 1 + over)], []),
        lambda over: ((), [], [-1] * (protocol.MAX_FDS + over)),
    ],
    ids=["numbers", "text", "descriptors"],
)
def test_both_ends_draw_each_limit_in_the_same_place(c, fields):
    numbers, strings, fds = fields(0)
    data = protocol.encode(Kind.EXEC, numbers, strings, len(fds))
    decoder = Decoder()
    decoder.feed(data, fds)
    assert c.encode(Kind.EXEC, *fields(0)) == data
    assert c.decode(data) == decoder.next() == (Kind.EXEC, *fields(0))

    numbers, strings, fds = fields(1)
    assert c.encode(Kind.EXEC, *fields(1)) == "an oversized frame"
    with pytest.raises(ValueError, match="over"):
        protocol.encode(Kind.EXEC, numbers, strings, len(fds))
    text = sum(len(string) + 1 for string in strings)
    header = struct.pack("=BBHII", protocol.VERSION, Kind.EXEC, len(fds), len(numbers), text)
    assert deliver(c.receive, header) == deliver(python_receive, header) == "an oversized frame"


def test_a_string_with_a_nul_is_not_encoded_as_two():
    with pytest.raises(ValueError, match="NUL"):
        protocol.encode(Kind.DENY, strings=["a\0b"])


@pytest.mark.anyio
async def test_frames_that_overflow_the_socket_arrive_whole_with_their_descriptors(c):
    big = ["x" * 1_000_000]
    ours, theirs = socket.socketpair()
    async with anyio.create_task_group() as group:
        with Line(ours, group.start_soon) as line, theirs:
            for number in range(3):
                with open(os.devnull) as file:
                    line.send(Kind.SPAWN, [number], big, [file.fileno()])
            for number in range(3):
                *fields, fds = await anyio.to_thread.run_sync(c.receive, theirs)
                close_all(fds)
                assert (*fields, len(fds)) == (Kind.SPAWN, (number,), big, 1)


@pytest.mark.anyio
async def test_closing_a_line_ends_its_sending_though_the_peer_never_reads():
    ours, theirs = socket.socketpair()
    with theirs, anyio.move_on_after(20) as stuck:
        async with anyio.create_task_group() as group:
            with Line(ours, group.start_soon) as line:
                line.send(Kind.NOTICE, strings=["x" * 1_000_000])
                await anyio.wait_all_tasks_blocked()
    assert not stuck.cancelled_caught


def test_the_keeper_and_the_broker_give_watch_the_same_letters():
    source = ROOT / "csrc/keeper/files/watch.c"
    letters = re.findall(r"^    (\w+) = '(.)',", source.read_text(), re.MULTILINE)
    assert dict(letters) == {letter.name: letter.value for letter in Watch}
