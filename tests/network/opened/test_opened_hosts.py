"""Requests to an opened host from real sessions, and the ways in which proxies have been fooled."""

import gzip
import hashlib
import os
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import asynccontextmanager

import anyio
import pytest

from execbroker import Answer, Policy
from support import hosts, open_fds, records
from support.hosts import python, said, traced, until
from support.network import certificate, echo, isolated, tcp_server
from support.opened import CLIENT, REAL, raw, response, send, site, trusted

notices, serve = hosts.notices, hosts.serve

READ_ONLY = 'host("a.example", methods=["GET", "HEAD"])\n'
ANY_WITH_TOKEN = 'host("a.example")\ncredential("TOKEN", hosts=["a.example"])\n'


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", REAL)


@asynccontextmanager
async def talking(server, source):
    """Start a client. Gives its session, and the other end of its stdin and stdout."""
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rwb", 0) as line:
        async with server.start_session() as session:
            fds = {0: theirs.fileno(), 1: theirs.fileno(), 2: 2}
            await session.spawn(python(CLIENT + source), fds=fds)
            theirs.close()
            yield session, line


def verdicts(logs):
    return [(each["method"], each["path"], each["action"]) for each in records(logs, "request")]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@isolated
async def test_a_download_passes_and_an_upload_gets_a_403_that_names_the_rule(
    serve, logs, outside, notices, backend
):
    rules = READ_ONLY + 'host("a.example", methods=["PUT"], action="deny")'
    upload = "curl -sS --fail-with-body -H 'Authorization: Bearer stranger' -T /etc/passwd"
    with site(trusted(outside)) as server:
        await serve(rules).exec("true")
        before = open_fds()
        result = await serve(rules).exec(
            f"curl -sS https://a.example/x; {upload} https://a.example/y"
        )
        await until(lambda: open_fds() == before)
    assert [(each.method, each.target) for each in server.got] == [("GET", "/x")]
    assert result.exit_code == 22 and result.stdout.startswith(b"okexecbroker: ")
    assert b":2" in result.stdout and "PUT https://a.example/y" in said(result, notices)
    assert verdicts(logs) == [("GET", "/x", "allow"), ("PUT", "/y", "deny")]
    assert server.connections == 1 and len(records(logs, "disconnect")) == 2


@traced
@isolated
async def test_a_request_that_servers_could_read_differently_is_not_sent(
    serve, workspace, outside, logs
):
    refused = {
        "both Content-Length": raw("GET /", "Content-Length: 5", "Transfer-Encoding: chunked"),
        "not a plain path": raw("GET https://b.example/"),
        "`..` segment": raw("GET /open/../closed"),
        "one Authorization": raw("GET /", "Authorization: a", "authorization: b"),
        "capital letters": raw("get /"),
        "x-http-method-override": raw("GET /", "X-HTTP-Method-Override: DELETE"),
        "x_http_method": raw("GET /", "X_HTTP_Method: DELETE"),
        "x-original-url": raw("GET /", "X-Original-URL: /closed"),
        "change its method": raw("GET /?a=1&%5Fmethod=DELETE"),
        "TRACE": raw("TRACE /"),
        "CONNECT": raw("CONNECT b.example:443"),
        "upgrade": raw("GET /", "Connection: Upgrade", "Upgrade: h2c"),
        "GET with a body": raw("GET /", body="secret"),
        "names b.example": raw("GET /", host="b.example"),
        "names a.example:444": raw("GET /", host="a.example:444"),
        "256 headers": raw("GET /", *(f"X-{n}: 1" for n in range(256))),
        "64 KiB": raw("GET /", "X: " + "x" * 200_000),
        "not valid HTTP": raw("GET /", "Authorization : Bearer not-for-the-log"),
    }
    with site(trusted(outside)) as server:
        replies = await send(serve(READ_ONLY + 'host("b.example")'), workspace, refused.values())
    for cause, (status, text) in zip(refused, replies, strict=True):
        assert status in (400, 403, 431) and cause in text, (cause, text)
        assert "not-for-the-log" not in text
    assert server.connections == 0 and {action for *_, action in verdicts(logs)} == {"deny"}
    assert not any(b"not-for-the-log" in each.read_bytes() for each in logs.rglob("*.jsonl"))


@traced
@isolated
async def test_a_host_that_is_opened_only_for_a_credential_takes_odd_requests(
    serve, workspace, outside
):
    hop = raw("GET /h2c", "Connection: Upgrade, X-Kept", "Upgrade: h2c", "X-Kept: 1")
    old = "GET /old HTTP/1.0\r\n\r\n"
    trailer = raw("PUT /", "Transfer-Encoding: chunked", body="1;x\r\na\r\n0\r\nX-Late: 1\r\n\r\n")
    with site(trusted(outside)) as server:
        requests = [raw("GET /_search", body="{}"), hop, old, trailer]
        replies = await send(serve(ANY_WITH_TOKEN), workspace, requests)
    assert [status for status, _ in replies] == [200] * 4
    assert [each.body for each in server.got] == [b"{}", b"", b"", b"a"]
    assert server.got[1].headers == {"host": "a.example", "x-kept": "1"}


@traced
@isolated
async def test_each_request_on_a_connection_is_judged_by_every_reading_of_its_path(
    serve, workspace, outside
):
    rules = READ_ONLY + 'host("a.example", paths=["/closed/*"], action="deny")'
    passing = ["/open/a", "/@scope%2Fname", "/open/a;v=1", "/open/%2e%2e/b"]
    hidden = ["/closed/a", "/open/..;/closed/a", "/open/%2e%2e/closed/a", "/%63losed/a"]
    hidden += ["/open/%252e%252e/closed/a", "//closed/a", "//x/closed/a", "/open\\..\\closed/a"]
    with site(trusted(outside)) as server:
        one_connection = [raw(f"GET {path}") for path in (*passing, *hidden, "/last")]
        replies = await send(serve(rules), workspace, [[*one_connection, raw("DELETE /open/a")]])
    assert [status for status, _ in replies] == [200] * 4 + [403] * len(hidden) + [200, 403]
    assert [each.target for each in server.got] == [*passing, "/last"]
    assert server.connections == 1


@traced
@isolated
async def test_no_other_name_leads_to_an_opened_host_unjudged(serve, outside, notices):
    source = """
for host, name in (("b.example", "a.example"), ("a.example", "b.example")):
    try:
        print(exchange(connect(host, name), "PUT / HTTP/1.1\\r\\nHost: a.example\\r\\n\\r\\n"))
    except OSError:
        print("cut")
with socket.create_connection(("a.example", 443)) as sock:
    sock.sendall(b"SSH-2.0-client\\r\\n\\r\\n")
    print(sock.recv(12).decode())
sys.exit(1)
"""
    with site(trusted(outside)) as server:
        result = await serve(READ_ONLY + 'host("b.example")').exec(python(CLIENT + source))
    assert result.stdout == b"cut\ncut\nHTTP/1.1 400\n" and not server.got
    assert "whose requests must be judged" in said(result, notices)


@traced
@isolated
async def test_a_reload_binds_open_connections(serve, scratch, outside):
    (rules := scratch / "live.rules").write_text(
        'host("a.example")\nhost("b.example", methods=["GET"])'
    )
    source = """
sock = connect()
for line in sys.stdin:
    try:
        print(exchange(sock, "PUT / HTTP/1.1\\r\\nHost: a.example\\r\\n\\r\\n")[0], flush=True)
    except OSError:
        print("cut", flush=True)
        sock = connect()
"""
    seen = []
    with site(trusted(outside)) as server:
        async with talking(serve(Policy.load(rules)), source) as (session, line):
            for text in ("", 'host("a.example", methods=["PUT"])', "", READ_ONLY):
                if text:
                    rules.write_text(text)
                    assert await session.reload_rules()
                line.write(b"\n")
                seen.append((await anyio.to_thread.run_sync(line.readline)).strip())
    assert seen == [b"200", b"cut", b"200", b"403"] and len(server.got) == 2


@traced
@isolated
async def test_a_program_from_before_the_first_opened_host_is_told_to_start_anew(
    serve, scratch, notices
):
    (rules := scratch / "live.rules").write_text('host("a.example")')
    async with serve(Policy.load(rules)).start_session() as session:
        await session.exec("true")
        rules.write_text(READ_ONLY)
        assert await session.reload_rules()
        result = await session.exec("env -i curl -sS https://a.example/")
    assert result.exit_code == 60 and "Start a new session" in said(result, notices)


@traced
@isolated
async def test_a_placeholder_is_swapped_only_as_the_whole_value_of_its_header(
    serve, workspace, outside, logs
):
    elsewhere = raw(
        "POST /?t=$TOKEN", "X-Other: $TOKEN", f"Content-Length: {len(REAL)}", body="$TOKEN"
    )
    inside = raw("GET /", "Authorization: Bearer x$TOKEN")
    with site(trusted(outside)) as server:
        requests = [raw("GET /", "Authorization: Bearer $TOKEN"), elsewhere, inside]
        replies = await send(serve(ANY_WITH_TOKEN), workspace, requests)
    swapped, *others = server.got
    assert [status for status, _ in replies] == [200] * 3
    assert swapped.headers["authorization"] == f"Bearer {REAL}" and REAL not in str(others)
    placeholder = others[0].body.decode()
    assert len(placeholder) == len(REAL) and others[0].headers["x-other"] == placeholder
    assert [each["credential"] for each in records(logs, "request")] == ["TOKEN", None, None]


@traced
@isolated
async def test_a_redirect_is_the_clients_to_follow_and_plain_http_gets_no_secret(serve, outside):
    moved = response(status=302, Location="http://a.example/plain")
    command = 'curl -sS --location-trusted -H "Authorization: Bearer $TOKEN" https://a.example/'
    with site(trusted(outside), lambda *_: moved) as secure, site(None, port=80) as plain:
        result = await serve(ANY_WITH_TOKEN).exec(command)
    assert result.stdout == b"ok" and REAL in str(secure.got)
    assert plain.got[0].headers["authorization"].startswith("Bearer ")
    assert REAL not in str(plain.got)


@traced
@isolated
async def test_a_server_that_repeats_the_header_does_not_give_the_secret_away(
    serve, outside, notices
):
    def repeat(got, sock):
        text = got.headers.get("authorization", f"stored: {REAL}").encode()
        if got.target == "/gzip":
            assert got.headers["accept-encoding"] == "gzip"
            return response(gzip.compress(text), Content_Encoding="gzip")
        sock.sendall(
            b"HTTP/1.1 401 %b\r\nX-Got: %b\r\nTransfer-Encoding: chunked\r\n\r\n" % (text, text)
        )
        for byte in text:
            sock.sendall(b"1\r\n%c\r\n" % byte)
        return b"0\r\nX-Trailer: %b\r\n\r\n" % text

    command = """
    curl -sSi -H "Authorization: Bearer $TOKEN" https://a.example/
    curl -sSi -u "me:$TOKEN" https://a.example/
    curl -sSi https://a.example/later
    curl -sS --compressed -H "Authorization: Bearer $TOKEN" https://a.example/gzip
    """
    with site(trusted(outside), repeat) as server:
        result = await serve(ANY_WITH_TOKEN).exec(command)
    basic = b64encode(f"me:{REAL}".encode()).decode()
    assert server.got[1].headers["authorization"] == f"Basic {basic}"
    output = said(result, notices) + result.stdout.decode()
    assert output.count("X-Got: ") == 3 and REAL[8:] not in output and basic[12:] not in output
    assert result.exit_code and "held a real credential" in output


@traced
@isolated
async def test_both_bodies_stream(serve, outside):
    """Each side sends more only when the other has seen the last part, so a buffer would hang."""

    def in_turns(sock):
        seen = b""
        for word, reply in (
            (b"100-continue", b"HTTP/1.1 100 Continue\r\n\r\n"),
            (b"first", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n"),
            (b"second", b"3\r\ntwo\r\n0\r\n\r\n"),
        ):
            while word not in seen:
                seen += sock.recv(1 << 16) or word
            sock.sendall(reply)
        while sock.recv(1 << 16):
            pass

    head = raw("PUT /", "Authorization: $TOKEN", "Expect: 100-continue", "Content-Length: 11")
    source = f"""
sock, seen = connect(), b""
head = {head!r}.replace("$TOKEN", os.environ["TOKEN"]).encode()
for text, word in ((head, b"100 Continue"), (b"first", b"one"), (b"second", b"two")):
    sock.sendall(text)
    while word not in seen:
        seen += sock.recv(999) or sys.exit("closed")
"""
    with tcp_server(in_turns, port=443, tls=trusted(outside)):
        result = await serve(ANY_WITH_TOKEN).exec(python(CLIENT + source), timeout=90)
    assert result.exit_code == 0, result.stderr


@traced
@isolated
async def test_large_bodies_arrive_whole_and_a_short_one_is_an_error(serve, workspace, outside):
    (workspace / "data").write_bytes(data := os.urandom(6 << 20))

    def answer(got, sock):
        if got.target == "/back":
            return response(got.body)
        chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"
        whole = b"HTTP/1.0 200 OK\r\n\r\nuntil the end\n"
        sock.sendall(
            {"/length": response(b"abcd")[:-2], "/chunks": chunked, "/end": whole}.get(
                got.target, b""
            )
        )

    command = """
    curl -sS -H "Authorization: $TOKEN" -T data https://a.example/back | sha256sum
    for path in length chunks nothing; do curl -so /dev/null https://a.example/$path; echo $?; done
    curl -sS https://a.example/end
    """
    with site(trusted(outside), answer):
        result = await serve(ANY_WITH_TOKEN).exec(command)
    digest = hashlib.sha256(data).hexdigest()
    assert result.stdout.decode() == f"{digest}  -\n18\n18\n52\nuntil the end\n", result.stderr


@traced
@isolated
async def test_what_a_command_sends_as_it_exits_still_arrives(serve, outside):
    source = f"connect().sendall({raw('PUT /last', body='words')!r}.encode())"
    with site(trusted(outside)) as server:
        await serve(ANY_WITH_TOKEN).exec(python(CLIENT + source))
        await until(lambda: server.got)
    assert server.got[0].body == b"words"


@traced
@isolated
async def test_a_websocket_is_a_write_and_carries_bytes_only_after_a_101(serve, outside):
    def answer(got, sock):
        if got.target != "/accepts":
            return response(status=400)
        sock.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhi ")
        return echo(sock)

    rules = READ_ONLY + 'host("a.example", methods=["POST"], paths=["/accepts", "/declines"])'
    source = f"""
for path in ("/read-only", "/declines", "/accepts"):
    sock, seen = connect(), b""
    head = {raw("GET PATH", "Connection: Upgrade", "Upgrade: websocket")!r}.replace("PATH", path)
    sock.sendall(head.encode() + {raw("DELETE /smuggled")!r}.encode())
    while b"smuggled" not in seen:
        seen += sock.recv(999) or sys.exit("closed")
    print(seen[9:12].decode(), b"hi DELETE" in seen)
"""
    with site(trusted(outside), answer) as server:
        result = await serve(rules).exec(python(CLIENT + source), timeout=90)
    assert result.stdout == b"403 False\n400 False\n101 True\n", result.stderr
    assert [each.target for each in server.got] == ["/declines", "/accepts"]


@traced
@isolated
async def test_a_server_is_checked_before_it_gets_anything(serve, outside, notices):
    trusted(outside, "b.example")
    command = 'curl -sS --fail-with-body -H "Authorization: $TOKEN" https://a.example/'
    with site(certificate(outside, "a.example")) as server:
        result = await serve(ANY_WITH_TOKEN).exec(command)
    assert result.exit_code and not result.stdout and not server.got
    assert "certificate of a.example is not trusted" in said(result, notices)


@traced
@isolated
async def test_a_client_or_server_that_cannot_work_is_explained(serve, outside, notices):
    cert = trusted(outside)
    wants_client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    wants_client.load_cert_chain(*cert)
    wants_client.load_verify_locations(cert.path)
    wants_client.verify_mode = ssl.CERT_REQUIRED
    source = """
try:
    own = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    own.wrap_socket(socket.create_connection(("a.example", 443)), server_hostname="a.example")
except ssl.SSLError:
    print("pinned")
sock = connect()
sock.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
sock.recv(1)
try:
    exchange(connect(), "GET / HTTP/1.1\\r\\nHost: a.example\\r\\n\\r\\n")
except OSError:
    print("cut")
sys.exit(1)
"""
    with site(wants_client):
        result = await serve(READ_ONLY).exec(python(CLIENT + source))
    assert result.stdout == b"pinned\ncut\n", result.stderr
    lines = said(result, notices).splitlines()
    for cause in ("pins its certificates", "only HTTP/2", "client's certificate"):
        assert any(cause in line and 'host("a.example")' in line for line in lines), (cause, lines)


@traced
@isolated
async def test_a_yes_that_comes_after_the_client_has_left_sends_nothing(serve, outside, logs):
    asked, left = threading.Event(), anyio.Event()

    async def approver(question):
        asked.set()
        await left.wait()
        return Answer("once")

    source = f"""
sock = connect()
sock.sendall({raw("PUT /late", body="x")!r}.encode())
input()
sock.close()
input()
"""
    rules = READ_ONLY + "default_host(ask=True)"
    with site(trusted(outside)) as server:
        async with talking(serve(rules, approver=approver), source) as (_, line):
            await until(asked.is_set)
            line.write(b"\n")
            await until(lambda: records(logs, "disconnect"))
            left.set()
    assert server.connections == 0 and verdicts(logs) == [("PUT", "/late", "deny")]
