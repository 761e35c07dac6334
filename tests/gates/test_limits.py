"""Past a limit a request is refused with the reason, and what it held is given back."""

import errno
import os
import resource
import socket

import anyio
import pytest

from execbroker import EscalateServer, Verdict
from execbroker.wire import budget, line, protocol
from execbroker.wire.protocol import Decoder, Kind
from support import ROOT, open_fds, records
from support.frames import connect, exec_frame, header

pytestmark = pytest.mark.anyio

ESCALATE = 'rule("setsid", action="escalate")\nrule("touch", action="escalate")'


async def answer(sock):
    with anyio.fail_after(20):
        await anyio.wait_readable(sock)
    decoder = Decoder()
    decoder.feed(sock.recv(65536))
    frame = decoder.next()
    return frame.kind, *frame.strings


@pytest.fixture
async def socket_of_gate(workspace, logs):
    async with EscalateServer(workspace=workspace, audit=logs).start_session() as session:
        with socket.socket(fileno=os.dup(session.pass_fds[0])) as sock:
            yield sock


async def test_a_line_that_says_nothing_is_told_so_and_closed(socket_of_gate, monkeypatch, logs):
    monkeypatch.setattr(budget, "FIRST_FRAME", 0.05)
    with connect(socket_of_gate) as silent:
        assert await answer(silent) == (Kind.DENY, "the request did not arrive within 0.05 s")
        assert silent.recv(1) == b""
    assert len(records(logs, "fault")) == 1


@pytest.mark.parametrize(
    ("limit", "value", "data", "fd_count"),
    [
        ("MAX_BYTES", 15_000, header(text=20_000) + bytes(10_000), 0),
        ("MAX_DESCRIPTORS", 15, header(fds=10, text=9), 10),
        ("MAX_DESCRIPTORS", 1, b"\x01", 0),
    ],
    ids=["bytes", "descriptors", "lines"],
)
async def test_unfinished_frames_share_one_limit(
    socket_of_gate, monkeypatch, limit, value, data, fd_count
):
    monkeypatch.setattr(budget, limit, value)
    for _ in range(2):  # the second time shows that all was given back
        with connect(socket_of_gate) as first, connect(socket_of_gate) as second:
            for sock in (first, second):
                socket.send_fds(sock, [data], [2] * fd_count)
            kind, reason = await answer(second)
            assert kind is Kind.DENY and reason.startswith("too many open requests")
            with connect(socket_of_gate) as whole:  # which holds nothing
                whole.sendall(exec_frame("true"))
                assert await answer(whole) == (Kind.RUN,)
            first.shutdown(socket.SHUT_WR)
            await anyio.wait_readable(first)
            assert first.recv(1) == b""


async def test_requests_leave_the_host_its_last_descriptors(socket_of_gate):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with connect(socket_of_gate) as sock:
        spare = [os.dup(2) for _ in range(200)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (spare[-1] + 10, limits[1]))
        try:
            kind, reason = await answer(sock)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            line.close_all(spare)
    assert kind is Kind.DENY and "ulimit -n" in reason


@pytest.mark.parametrize(("limit", "value"), [("MAX_WAITING", 1), ("MAX_BYTES", 15_000)])
async def test_an_exec_past_those_that_may_wait_is_denied(
    make_server, monkeypatch, workspace, logs, limit, value
):
    waits, release = anyio.Event(), anyio.Event()

    async def policy(request):
        if "first" in request.argv:
            waits.set()
            await release.wait()
        return Verdict.run()

    monkeypatch.setattr(budget, limit, value)
    touch = "touch -c " + "x " * 150
    async with make_server(policy).start_session() as session:
        first = await session.spawn(touch + "first")
        await waits.wait()
        second = await session.exec(touch.replace("-c", "second"))
        assert second.stderr.startswith(b"Execution denied: too many open requests")
        assert not (workspace / "second").exists()
        release.set()
        assert await first.wait() == 0
        assert (await session.exec(touch)).exit_code == 0
    assert [r["decided_by"] for r in records(logs, "exec") if r["action"] == "deny"] == ["broker"]


async def test_an_escalated_daemon_counts_until_it_ends(make_server, monkeypatch, outside):
    monkeypatch.setattr(budget, "MAX_DESCRIPTORS", 2)
    os.mkfifo(fifo := outside / "fifo")
    marker = outside / "marker"
    async with make_server(ESCALATE).start_session() as session:
        assert (await session.exec(f"setsid -f cat {fifo} &>/dev/null")).exit_code == 0
        refused = await session.exec(f"touch {marker}")
        assert refused.exit_code == 1 and not marker.exists()
        assert refused.stderr.startswith(b"Execution denied: too many open requests")
        await anyio.to_thread.run_sync(fifo.write_bytes, b"")
        with anyio.fail_after(20):
            while not marker.exists():
                await session.exec(f"touch {marker}")


async def test_a_sandbox_holds_no_descriptor_for_its_copies_of_settings(workspace, logs, home):
    async def held():
        async with EscalateServer(workspace=workspace, audit=logs).start_session() as session:
            assert (await session.exec("true")).exit_code == 0
            counts = []
            for _ in range(10):  # The command's own are closed just after its end.
                counts.append(open_fds())
                await anyio.sleep(0.02)
            return min(counts)

    bare = await held()
    for name in (".bashrc", ".profile", ".zshrc"):
        (home / name).write_text("export API_TOKEN=dummy-0123456789abcdef\n")
    assert await held() < bare + 3


async def test_a_frame_waits_while_too_many_descriptors_are_in_flight():
    class Crowded(socket.socket):
        refusals = 3

        def sendmsg(self, *args):
            if Crowded.refusals:
                Crowded.refusals -= 1
                raise OSError(errno.ETOOMANYREFS, "too many references")
            return super().sendmsg(*args)

    ours, theirs = socket.socketpair()
    async with anyio.create_task_group() as group:
        with line.Line(Crowded(fileno=ours.detach()), group.start_soon) as sender, theirs:
            sender.send(Kind.JOB, fds=[2])
            assert await answer_with_fds(theirs) == (protocol.encode(Kind.JOB, fd_count=1), 1)
    assert Crowded.refusals == 0


async def answer_with_fds(sock):
    await anyio.wait_readable(sock)
    data, fds, _ = line.receive_with_fds(sock, 100)
    line.close_all(fds)
    return data, len(fds)


def test_the_manual_gives_the_limits_in_force():
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert f"| {budget.MAX_WAITING:,} |" in page
    assert f"at most {budget.MAX_DESCRIPTORS:,} |" in page
    assert f"| {budget.MAX_BYTES >> 20} MiB |" in page
    assert f"| {budget.FIRST_FRAME} s |" in page
