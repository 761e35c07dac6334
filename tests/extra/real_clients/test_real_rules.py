"""What rules about hosts do to curl, from its lookup to the server or the proxy."""

import socket
import subprocess
from base64 import b64encode

import anyio
import pytest

from execbroker import Answer, Policy
from support import EXECBROKER, records, tagged, wait_until
from support.hosts import connects, python, said, until
from support.network import certificate, connect_proxy, http_server, isolated, read_all, tcp_server


@pytest.fixture
def lookups(monkeypatch):
    """Stands in for the machine's resolver. A name's answers are used up one at a time."""

    class Lookups:
        def __init__(self):
            self.asked, self.answers = [], {}

        def __call__(self, name, port, **options):
            self.asked.append(name.decode())
            return real(self.answers[name.decode()].pop(0), port, **options)

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", fake := Lookups())
    return fake


@isolated
async def test_an_empty_list_reaches_nothing(serve):
    with http_server(port=80) as server:
        result = await serve(allow_hosts=[]).exec("curl -s a.example 127.0.0.1")
    assert result.exit_code and server.connections == 0


@isolated
async def test_each_spelling_is_one_name_or_is_refused(serve, logs):
    names = ["a.example", "xn--fa-hia.example"]
    odd = """
for name in (b"b.example\\0.a.example", "::1%x.a.example"):
    try:
        socket.create_connection((name, 80)).recv(1)
    except (OSError, TypeError, ValueError):
        print("refused")
"""
    command = f"LC_ALL=C.UTF-8 curl -sS A.Example a.example. faß.example; {python(odd)}"
    rules = 'host(["a.example", "*.a.example", "faß.example"])'
    with http_server(port=80) as server:
        result = await serve(rules, names=[*names, "b.example"]).exec(command, timeout=60)
    assert result.stdout == b"hello\n" * 3 + b"refused\n" * 2, result.stderr
    allowed = [host for host, _, action in connects(logs) if action == "allow"]
    assert allowed == [names[0], *names] and server.connections == 3


@isolated
async def test_a_wildcard_covers_only_what_is_below_it_and_not_denied(serve, logs):
    names = ["x.y.corp.example", "evilcorp.example", "corp.example", "a.corp.example"]
    rules = 'host("*.corp.example")\nhost("a.corp.example", port=80, action="deny")'
    with http_server(port=80) as server:
        await serve(rules, names=names).exec(f"curl -s {' '.join(names)}")
    assert server.requests == [(names[0], "/")] and server.connections == 1
    assert [action for *_, action in connects(logs)] == ["allow", "deny", "deny", "deny"]


@pytest.mark.promise(
    "Only an allowed name is looked up outside the sandbox.", under="never looked up"
)
@isolated
async def test_only_an_allowed_name_is_looked_up_and_only_once(serve, lookups):
    lookups.answers["c.example"] = ["127.0.0.9", "127.0.0.1"]
    rules = 'host("c.example")\nhost("127.0.0.9", port=80)\nhost("*.denied.example", action="deny")'
    with http_server(port=80, address="127.0.0.9") as checked, http_server(port=80) as other:
        await serve(rules).exec("curl -s d.example SECRET.denied.example c.example")
    assert (lookups.asked, checked.connections, other.connections) == (["c.example"], 1, 0)


@isolated
async def test_a_name_that_resolves_to_loopback_is_refused_in_any_spelling(serve, logs, lookups):
    spellings = ["127.0.0.1", "127.1", "2130706433", "0.0.0.0", "::1", "::ffff:127.0.0.1", "::"]
    lookups.answers["c.example"] = list(spellings)
    with http_server(port=80, address="::") as server:
        await serve('host("c.example")').exec(f"curl -s 'c.example/[1-{len(spellings)}]'")
    failures = [end["failure"] for end in records(logs, "disconnect")]
    assert server.connections == 0 and sum("loopback" in f for f in failures) == len(spellings)


@isolated
async def test_another_tls_name_at_an_allowed_address_is_closed_and_logged(serve, logs, outside):
    cert = certificate(outside, "a.example", "b.example")
    command = f"curl -s --cacert {cert.path} --connect-to ::a.example: https://b.example/"
    with http_server(port=443, tls=cert) as server:
        assert (await serve('host("a.example")').exec(command)).exit_code
    assert server.requests == []
    assert connects(logs) == [("a.example", 443, "allow"), ("b.example", 443, "deny")]


@isolated
async def test_a_redirect_to_a_denied_host_is_denied(serve, logs):
    def redirect(handler):
        handler.wfile.write(b"HTTP/1.0 302 Found\r\nLocation: http://b.example/there\r\n\r\n")

    with http_server({"/": redirect}, 80) as server:
        assert (await serve('host("a.example")').exec("curl -sL a.example")).exit_code
    assert server.requests == [("a.example", "/")]
    assert connects(logs) == [("a.example", 80, "allow"), ("b.example", 80, "deny")]


@pytest.mark.parametrize("source", ["variable", "setting"])
@isolated
async def test_a_session_goes_through_the_upstream_proxy(
    serve, outside, notices, monkeypatch, source
):
    cert = certificate(outside, "far.example")
    authorization = "Basic " + b64encode(b"me:dummy-password").decode()
    url = "http://me:dummy-password@127.0.0.1:3128"
    if source == "variable":
        monkeypatch.setenv("HTTPS_PROXY", url)
    setting = f'proxy = "{url}"' if source == "setting" else ""
    urls = " ".join(f"https://{name}.example/" for name in ("far", "denied", "blocked"))
    with (
        http_server(port=8443, tls=cert),
        connect_proxy({"far.example:443": 8443}, 3128, authorization) as proxy,
    ):
        server = serve('host(["far.example", "blocked.example"])', setting)
        result = await server.exec(f"env >&2; curl -sS --cacert {cert.path} {urls}")
    assert result.stdout == b"hello\n", result.stderr
    assert proxy.requests == ["far.example:443", "blocked.example:443"]
    assert "status 403" in said(result, notices) and "dummy-password" not in said(result, notices)


@isolated
async def test_only_a_command_with_the_whole_network_is_told_of_the_proxy(serve, logs, monkeypatch):
    for name in ("HTTPS_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:3128")
    rules = 'host("far.example")\nrule("printenv", action="escalate", grant=grant(network=True))'
    with http_server(port=8080), connect_proxy({"far.example:80": 8080}, 3128):
        server = serve(rules, '[env]\npassthrough = ["*_PROXY", "*_proxy"]')
        result = await server.exec("curl -sS far.example; printenv HTTPS_PROXY")
    assert result.stdout == b"hello\nhttp://127.0.0.1:3128\n", result.stderr
    assert connects(logs) == [("far.example", 80, "allow")]


@isolated
async def test_a_reload_that_denies_the_address_behind_a_name_ends_its_connection(
    serve, logs, outside
):
    (rules := outside / "a.rules").write_text('host("a.example")')

    async def deny_the_address():
        await until(lambda: server.connections)
        rules.write_text('host("a.example")\nhost("127.0.0.1", action="deny")')
        await session.reload_rules()

    with tcp_server(read_all, 80) as server:
        broker = serve(Policy.load(rules))
        async with broker.start_session() as session, anyio.create_task_group() as group:
            group.start_soon(deny_the_address)
            await session.exec("curl -s a.example", timeout=30)
    assert "no longer" in records(logs, "disconnect")[0]["failure"]


@isolated
async def test_a_yes_opens_nothing_that_was_denied_while_the_question_waited(serve, outside):
    (rules := outside / "a.rules").write_text('host("a.example", ask=True)')

    async def approver(question):
        rules.write_text('host("a.example", action="deny")')
        await session.reload_rules()
        return Answer("once")

    with http_server(port=80) as server:
        async with serve(Policy.load(rules), approver=approver).start_session() as session:
            result = await session.exec("curl -s a.example", timeout=30)
    assert result.exit_code and not result.timed_out and server.connections == 0
    assert "deny" in rules.read_text()


@isolated
def test_when_the_broker_dies_its_connections_end_and_no_more_are_made(gate, workspace, logs):
    begun, ends = [], []

    def hold(sock):
        begun.append(sock.recv(1))
        try:
            ends.append(sock.recv(1))
        except ConnectionResetError:
            ends.append("reset")

    connect = "exec 3<>/dev/tcp/localhost/7000"
    argv = [*EXECBROKER, "run", "--gate", gate, "--audit", logs, "--allow-host", "localhost:7000"]
    argv += ["-c", f"{connect}; echo >&3; read -t 60 <&3; {connect}; sleep 60 # {workspace}"]
    with tcp_server(hold, 7000) as server, subprocess.Popen(argv, cwd=workspace) as broker:
        wait_until(lambda: begun, 60)
        broker.kill()
        wait_until(lambda: ends and not tagged(str(workspace)))
    assert server.connections == 1 and connects(logs) == [("localhost", 7000, "allow")]
    assert ends == ["reset"], "an orderly end would pass for the end of an upload"
