"""A command does the same through an opened host as it does with no broker."""

import gzip
import os
import socket
import ssl
import struct
import subprocess
import threading
import time

import anyio
import pytest

from support import hosts, open_fds
from support.hosts import said, traced, until
from support.network import certificate, connect_proxy, isolated, tcp_server
from support.opened import REAL, response, site, trusted

notices, serve = hosts.notices, hosts.serve

OK, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"Transfer-Encoding: chunked\r\n\r\n"
ZIPPED = gzip.compress(b"text " * 50_000)
STAYING = {
    "/ok": response(),
    "/204": b"HTTP/1.1 204 No Content\r\n\r\n",
    "/304": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    "/103": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + response(),
    "/head": OK + b"Content-Length: 9\r\nX-MiXed: a\r\nX-MiXed: \xe9\r\n\r\n",
    "/head-of-unknown-length": OK + b"\r\n",
    "/chunks": OK + CHUNKED + b"1\r\na\r\n1\r\nb\r\n0\r\nX-Late: 1\r\n\r\n",
    "/gzip": response(ZIPPED, Content_Encoding="gzip"),
}
CLOSING = {
    "/goodbye": OK + b"Connection: close\r\n\r\nuntil the end",
    "/abrupt": OK + b"Connection: close\r\n\r\nuntil a crash",
    "/reset": OK + b"Connection: close\r\n\r\nuntil a reset",
    "/short": response(b"abcd")[:-2],
    "/silent": b"",
    "/unannounced": response(),
    "/old": response().replace(b"1.1", b"1.0"),
    "/refuses": response(b"too large", 413, Connection="close"),
    "/no-http": b"220 another protocol\r\n\r\n",
}

LOCAL = 'host("localhost", port=8080, methods=["GET"])'
TRUST = ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
SCRIPT = """
c() { curl -s -m 20 -H "Authorization: $TOKEN" "$@"; echo " [$(($? > 0))]"; }
for at in https://localhost:8443 http://127.0.0.1:8080; do
    c -i $at/204 $at/304 $at/103 $at/chunks $at/ok
    c -I $at/head $at/head-of-unknown-length $at/head
    c --compressed $at/gzip | cksum
    c --http1.0 $at/ok $at/ok
    for each in goodbye abrupt reset short silent no-http; do c -i $at/$each; done
    c $at/unannounced $at/unannounced $at/old $at/old $at/ok
    c -T large $at/refuses
    c -T large -H Expect: $at/refuses
done
git ls-remote https://localhost:8443/abrupt 2>&1 | grep -c 'non-properly terminated'
c http://localhost:8081/nobody-listens
c https://localhost:8444/not-trusted
"""


def by_path(sock):
    """Answers each head at once, and reads no body."""
    with sock.makefile("rb") as lines:
        while first := lines.readline():
            while lines.readline().strip():
                pass
            path = first.split()[1].decode().partition("/info/")[0]
            sock.sendall((STAYING | CLOSING)[path])
            if path in ("/reset", "/refuses"):
                time.sleep(0.1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if path == "/goodbye" and isinstance(sock, ssl.SSLSocket):
                sock.unwrap()
            if path in CLOSING:
                return


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", REAL)


@pytest.mark.heavy
@traced
@isolated
async def test_curl_sees_what_it_would_see_without_the_broker(serve, workspace, outside):
    (workspace / "large").write_bytes(bytes(40 << 20))
    rules = 'host("localhost", port=[8080, 8081, 8443, 8444])\n'
    rules += 'credential("TOKEN", hosts=["localhost"])'
    with (
        tcp_server(by_path, port=8443, tls=trusted(outside, "localhost")),
        tcp_server(by_path, port=8444, tls=certificate(outside, "other", "localhost")),
        tcp_server(by_path, port=8080),
    ):
        env = os.environ | dict.fromkeys(TRUST, os.environ["SSL_CERT_FILE"])
        direct = subprocess.run(["bash", "-c", SCRIPT], cwd=workspace, env=env, capture_output=True)
        async with serve(rules).start_session() as session:
            await session.exec("curl -s http://localhost:8080/ok")
            await anyio.sleep(0.1)
            before = open_fds()
            brokered = await session.exec(SCRIPT, timeout=100)
            await until(lambda: "execbroker-http" not in str(threading.enumerate()))
            await until(lambda: open_fds() <= before)
    assert direct.stdout.count(b"too large [0]") == 4
    assert brokered.stdout.splitlines() == direct.stdout.splitlines()


@traced
@isolated
async def test_a_client_that_has_finished_sending_gets_every_answer(serve):
    source = """
sock = socket.create_connection(("::1", 8080))
sock.sendall(b"GET /ok HTTP/1.1\\r\\nHost: [::1]:8080\\r\\n\\r\\n" * 3)
sock.shutdown(socket.SHUT_WR)
print(sock.makefile().read().count("ok"))
"""
    with tcp_server(by_path, port=8080, address="::1"):
        result = await serve(LOCAL).exec(hosts.python(source))
    assert result.stdout == b"3\n", result.stderr


@traced
@isolated
async def test_a_client_that_reads_until_the_server_closes_is_not_left_waiting(serve):
    source = """
for path in (b"/old", b"/unannounced"):
    sock = socket.create_connection(("localhost", 8080), 30)
    sock.sendall(b"GET %b HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n" % path)
    print("Connection: close" in sock.makefile().read())
"""
    with tcp_server(by_path, port=8080):
        result = await serve(LOCAL).exec(hosts.python(source))
    assert result.stdout == b"True\nFalse\n", result.stderr


@traced
@isolated
async def test_no_two_clients_share_a_connection_to_the_server(serve):
    with tcp_server(by_path, port=8080) as server:
        result = await serve(LOCAL).exec("for n in 1 2; do curl -s localhost:8080/{ok,ok,ok}; done")
    assert (result.stdout, server.connections) == (b"ok" * 6, 2)


@traced
@isolated
async def test_an_opened_host_is_reached_through_the_users_proxy(serve, outside):
    rules = 'host("c.example", methods=["GET"])\ncredential("TOKEN", hosts=["c.example"])'
    with (
        site(trusted(outside, "c.example"), port=0) as server,
        connect_proxy({"c.example:443": server.port}) as proxy,
    ):
        os.environ["https_proxy"] = f"http://127.0.0.1:{proxy.port}"
        result = await serve(rules).exec('curl -sS -H "Authorization: $TOKEN" https://c.example/')
    assert result.stdout == b"ok" and proxy.requests == ["c.example:443"], result.stderr
    assert server.got[0].headers["authorization"] == REAL


@traced
@isolated
async def test_a_server_that_is_down_fails_the_command_and_is_named(serve, workspace, notices):
    result = await serve('host("a.example", methods=["GET"])').exec(
        "curl -so file https://a.example"
    )
    assert result.exit_code and not (workspace / "file").exists()
    assert "a.example:443 failed" in said(result, notices)
