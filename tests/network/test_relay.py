import random
import signal
import socket
import ssl
import struct
import threading
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import anyio
import pytest
from anyio.to_thread import run_sync

from execbroker.network import relay as relay_module
from execbroker.network.flow import MOST_PIPES
from execbroker.network.relay import Link, Relay
from support import open_fds
from support.network import certificate, isolated, read_all, tcp_server

REQUEST = b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n"


def pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname(), timeout=30)
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return near, listener.accept()[0]


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


@asynccontextmanager
async def relaying(allows=None):
    """Gives a function that makes a client, a server and their link. Nothing may be left open."""
    before = open_fds()

    async def settle(link):
        if all([allows and await allows(name) for name in link.doubts]):
            relay.go_on(link)
        else:
            relay.cut(link)

    def changed(link):
        connect.told.append(link)
        if not link.closed:
            group.start_soon(settle, link)

    async def connect(outside=None):
        client, inside = pair()
        server, outside = (None, outside) if outside else pair()
        for sock in filter(None, (client, server)):
            sockets.enter_context(sock)
        relay.add(link := Link(inside, outside, "a.example"))
        return client, server, link

    async with anyio.create_task_group() as group:
        with closing(Relay(group.start_soon, changed)) as relay, ExitStack() as sockets:
            connect.relay, connect.told = relay, []
            yield connect
            group.cancel_scope.cancel()
    await until(lambda: open_fds() == before)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@isolated
async def test_both_ways_with_a_half_close_while_the_loop_is_blocked(backend):
    up, down = b"\0" + random.Random(1).randbytes(9_000_000), random.Random(2).randbytes(7_000_000)

    def send(sock, data):
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)

    async with relaying() as connect:
        client, server, link = await connect()
        for source, sink, data in [(client, server, up), (server, client, down)]:
            threading.Thread(target=send, args=[source, data]).start()
            assert read_all(sink) == data
        await until(lambda: connect.told == [link])
        assert (link.sent, link.received, link.failure) == (len(up), len(down), "")


@isolated
async def test_a_server_that_speaks_first_and_single_bytes_pass_at_once():
    async with relaying() as connect:
        client, server, _ = await connect()
        for byte in b"PING me\nand more":
            for source, sink in [(server, client), (client, server)]:
                source.send(bytes([byte]))
                assert sink.recv(9) == bytes([byte])


@pytest.mark.parametrize("host", [b"A.Example.:80", b"b.example"])
@isolated
async def test_a_request_for_an_allowed_name_arrives_whole(host):
    async def allows(name):
        client.sendall(b"more")
        client.shutdown(socket.SHUT_WR)
        await anyio.sleep(0.02)
        return name == "b.example"

    async with relaying(allows) as connect:
        client, server, _ = await connect()
        client.sendall(REQUEST % host)
        if host != b"b.example":
            await allows("")
        assert await run_sync(read_all, server) == REQUEST % host + b"more"


@pytest.mark.parametrize(
    ("data", "failure"),
    [
        (REQUEST % b"b.example", "b.example"),
        (REQUEST % b"127.1", "names no valid host"),
        (REQUEST % b"a b", "malformed"),
        (REQUEST[:-2] % b"b.example", "took over 0.1 seconds"),
    ],
)
@isolated
async def test_another_name_is_cut_before_the_server_gets_a_byte(data, failure):
    async def allows(name):
        return False

    relay_module.GREETING_SECONDS = 0.1
    async with relaying(allows) as connect:
        client, server, link = await connect()
        client.sendall(data)
        await until(lambda: link.closed)
        assert failure in (link.failure or link.doubts) and link.sent == 0
        for sock in (client, server):
            with pytest.raises(ConnectionResetError):
                sock.recv(1)


@isolated
async def test_tls_passes_through_for_its_own_name_only(tmp_path):
    made = certificate(tmp_path, "a.example", "b.example")

    def talk(sock, name):
        context = ssl.create_default_context(cafile=made.path)
        with context.wrap_socket(sock, server_hostname=name) as secure:
            return secure.recv(9)

    with tcp_server(lambda sock: sock.sendall(b"secret"), 443, tls=made):
        async with relaying() as connect:
            client, _, link = await connect(socket.create_connection(("127.0.0.1", 443)))
            assert await run_sync(talk, client, "a.example") == b"secret"
            client, _, link = await connect(socket.create_connection(("127.0.0.1", 443)))
            with pytest.raises(OSError):
                await run_sync(talk, client, "b.example")
            await until(lambda: link.closed)
            assert link.doubts == ["b.example"] and link.sent == 0


@isolated
async def test_a_reset_stays_a_reset_and_follows_the_last_bytes():
    async with relaying() as connect:
        for _ in range(20):
            client, server, link = await connect()
            server.sendall(b"413 too large")
            reset(server)
            assert client.recv(99) == b"413 too large"
            with pytest.raises(ConnectionResetError):
                client.recv(99)
            await until(lambda link=link: link.closed)
            assert link.failure == ""


def fill(sock):
    """Send until nothing more is taken, and return what was sent."""
    sent, block = bytearray(), b"\0" + random.Random(sock.fileno()).randbytes(1 << 18)
    sock.settimeout(0.03)
    with suppress(TimeoutError):
        while len(sent) < 1 << 27:
            sent += block[: sock.send(block)]
    assert len(sent) < 1 << 27, "the relay buffers without a bound"
    sock.settimeout(30)
    return sent


@isolated
async def test_a_client_that_leaves_in_mid_download_ends_the_link_without_a_sigpipe():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    async with relaying() as connect:
        for half_closed in (False, True):
            client, server, link = await connect()
            if half_closed:
                client.shutdown(socket.SHUT_WR)
            fill(server)
            client.close()
            await until(lambda link=link: link.closed)


@isolated
async def test_stalled_readers_beyond_the_pipes_lose_nothing_and_hold_up_nobody():
    async with relaying() as connect:
        before, threads = open_fds(), threading.active_count()
        links = [await connect() for _ in range(12)]
        sent = [fill(server) for _, server, _ in links]
        relays_own = 2 + 2 * MOST_PIPES
        assert open_fds() <= before + 4 * len(links) + relays_own
        assert threading.active_count() == threads + 1
        for (client, server, _), data in reversed(list(zip(links, sent, strict=True))):
            server.close()
            assert read_all(client) == data


@isolated
async def test_urgent_data_does_not_end_or_stall_the_stream():
    async with relaying() as connect:
        client, server, _ = await connect()
        data = fill(server)
        reader = threading.Thread(target=lambda: got.append(read_all(client)))
        got = []
        reader.start()
        server.send(b"!", socket.MSG_OOB)
        server.sendall(b"after")
        server.close()
        reader.join()
        assert got == [data + b"after"]


@pytest.mark.parametrize("how", ["cut", "close"])
@isolated
async def test_ending_on_request_resets_both_sides(how):
    async with relaying() as connect:
        client, server, link = await connect()
        server.send(b"part")
        assert client.recv(9) == b"part"
        connect.relay.cut(link) if how == "cut" else connect.relay.close()
        assert link.closed and link.received == 4
        for sock in (client, server):
            with pytest.raises(ConnectionResetError):
                sock.recv(1)
