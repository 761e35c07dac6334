"""Real clients behind real proxies, and clients that look closely at names and addresses.

Only the proxies can look up the servers' names, so an answer proves the way that it took.
"""

import json
import shutil
import socket
import subprocess
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress

import pytest

from support import SLOWDOWN, hosts, require, wait_until
from support.hosts import connects, python, said, traced
from support.network import certificate, echo, http_server, isolated, tcp_server

notices, serve = hosts.notices, hosts.serve
pytestmark = pytest.mark.anyio

PASSWORD = "dummy-proxy-password"
PORTS = {"http": 3128, "https": 3129, "socks5h": 1080}
SCHEMES = pytest.mark.parametrize("scheme", PORTS)
TINYPROXY = f"Port 3128\nListen 127.0.0.1\nConnectPort 443\nBasicAuth me {PASSWORD}\n"


def url(scheme, host="proxy.example"):
    return f"{scheme}://me:{PASSWORD}@{host}:{PORTS[scheme]}"


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def to_tinyproxy(client):
    """The TLS front of the https:// proxy."""

    def pour(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            socket.socket.shutdown(sink, socket.SHUT_WR)

    with socket.create_connection(("127.0.0.1", 3128)) as proxy:
        back = threading.Thread(target=pour, args=[proxy, client], daemon=True)
        back.start()
        pour(client, proxy)
        back.join(20 * SLOWDOWN)


@contextmanager
def company(folder, monkeypatch, pages=None):
    """Three proxies, of which the HTTP ones tunnel only to 443, and a site behind them."""
    require(shutil.which("tinyproxy") and shutil.which("microsocks"), "needs two proxies")
    cert = certificate(folder, "far.example", "proxy.example")
    monkeypatch.setenv("SSL_CERT_FILE", str(cert.path))
    (folder / "hosts").write_text("127.0.0.1 localhost far.example other.example denied.example\n")
    (folder / "tinyproxy.conf").write_text(TINYPROXY)
    knowing = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/"]
    knowing += ["--ro-bind", folder / "hosts", "/etc/hosts"]
    commands = [
        ["tinyproxy", "-d", "-c", folder / "tinyproxy.conf"],
        ["microsocks", "-i", "127.0.0.1", "-u", "me", "-P", PASSWORD],
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    proxies = [subprocess.Popen(knowing + command, **quiet) for command in commands]
    try:
        wait_until(lambda: listens(3128) and listens(1080))
        with (
            tcp_server(to_tinyproxy, 3129, tls=cert),
            http_server(pages, 443, tls=cert) as secure,
            http_server(pages, 80) as plain,
            http_server(pages, 8080) as other,
        ):
            yield cert, lambda: [*secure.requests, *plain.requests, *other.requests]
    finally:
        for proxy in proxies:
            proxy.kill()
            proxy.wait()


def behind_proxy(serve, rules, network=""):
    return serve(rules, network, names=["proxy.example"])


@traced
@SCHEMES
@isolated
async def test_each_kind_of_proxy_carries_tls_and_plain_http(serve, outside, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY" if scheme == "socks5h" else "HTTPS_PROXY", url(scheme))
    big = bytes(range(256)) * 20_000
    with company(outside, monkeypatch, {"/": b"hello\n", "/big": big}) as (cert, _):
        server = behind_proxy(serve, 'host("far.example", port=[80, 443, 8080])')
        sites = ["https://far.example", "http://far.example", "http://far.example:8080"]
        urls = " ".join(f"{site}/ {site}/big" for site in sites)
        result = await server.exec(f"curl -fsS --cacert {cert.path} {urls} >got")
    assert result.exit_code == 0, result
    assert (outside.parent / "workspace/got").read_bytes() == (b"hello\n" + big) * 3


@SCHEMES
@pytest.mark.parametrize("host", ["proxy.example", "127.0.0.1"])
@isolated
async def test_a_client_that_is_told_of_the_proxy_is_judged_by_its_real_host(
    serve, outside, logs, notices, monkeypatch, scheme, host
):
    monkeypatch.setenv("HTTPS_PROXY", url("http"))
    monkeypatch.setenv("ALL_PROXY", url(scheme, host))
    with company(outside, monkeypatch) as (_, requests):
        server = behind_proxy(serve, 'host("far.example", methods=["GET"])\nhost("other.example")')
        curl = f"curl -fsS -x {scheme}://{host}:{PORTS[scheme]}"
        result = await server.exec(
            f"{curl} https://far.example/ http://far.example/ http://other.example/ || exit 9;"
            f"{curl} -d x https://far.example/ && exit 8; {curl} http://denied.example/ && exit 7;"
            f"{curl} https://denied.example/"
        )
        assert sorted(name for name, _ in requests()) == ["far.example"] * 2 + ["other.example"]
    assert result.stdout == b"hello\n" * 3 and result.exit_code not in (0, 7, 8, 9), result
    assert {each[0] for each in connects(logs)} == {
        "far.example",
        "other.example",
        "denied.example",
    }
    assert 'host("denied.example")' in said(result, notices)
    assert f'host("{host}"' not in said(result, notices)


@traced
@isolated
async def test_git_and_npm_work_with_the_proxy_in_their_own_settings(
    serve, outside, home, workspace, monkeypatch
):
    require(shutil.which("npm"), "needs npm")
    monkeypatch.setenv("HTTPS_PROXY", url("http"))
    package = {"name": "a", "dist-tags": {"latest": "1.2.3"}}
    package["versions"] = {"1.2.3": {"name": "a", "version": "1.2.3"}}
    pages = {
        "/a": json.dumps(package).encode(),
        "/r/info/refs": b"1" * 40 + b"\trefs/heads/main\n",
        "/r/HEAD": b"ref: refs/heads/main\n",
    }
    with company(outside, monkeypatch, pages) as (cert, _):
        (home / ".gitconfig").write_text(
            f"[http]\nproxy = {url('http')}\nsslCAInfo = {cert.path}\n"
        )
        (workspace / ".npmrc").write_text(
            f"https-proxy=http://proxy.example:3128\ncafile={cert.path}\nupdate-notifier=false\n"
        )
        result = await behind_proxy(serve, 'host("far.example")').exec(
            "git config http.proxy && git ls-remote https://far.example/r main"
            " && npm view --registry https://far.example/ a version"
        )
    assert result.stdout.endswith(b"refs/heads/main\n1.2.3\n"), result
    assert b"proxy.example:3128" in result.stdout and PASSWORD.encode() not in result.stdout


@traced
@pytest.mark.parametrize("source", ["variable", "setting"])
@isolated
async def test_another_protocol_goes_directly_unless_a_setting_requires_the_proxy(
    serve, outside, notices, monkeypatch, source
):
    monkeypatch.setenv("HTTPS_PROXY", url("http"))
    monkeypatch.setattr("execbroker.network.dial.Dialler._look_up", to_loopback)
    rules = 'host(["db.example", "127.0.0.1"], port=[5432, 3306])'
    client = python(
        'first, second = (socket.create_connection(("db.example", at)) for at in (5432, 3306))\n'
        'first.send(b"\\0ping"); print(first.recv(5), second.recv(5))'
    )
    with (
        company(outside, monkeypatch),
        tcp_server(echo, 5432) as database,
        tcp_server(lambda sock: sock.sendall(b"ready"), 3306),
    ):
        setting = f'proxy = "{url("http")}"' if source == "setting" else ""
        result = await behind_proxy(serve, rules, setting).exec(client)
    if source == "variable":
        assert result.stdout == b"b'\\x00ping' b'ready'\n", result
    else:
        assert result.exit_code and database.connections == 0
        assert "proxy.example:3128 failed: it answered with status 403" in said(result, notices)


async def to_loopback(self, host):
    return ["127.0.0.1"]


@traced
@isolated
async def test_plain_http_reaches_no_other_host_through_the_proxy_and_never_shows_its_password(
    serve, monkeypatch
):
    heard = []

    def quoting_proxy(sock):
        while request := sock.recv(1 << 16):
            heard.append(request)
            status = b"403 No" if request.startswith(b"CONNECT") else b"400 Quoted"
            sock.sendall(b"HTTP/1.1 %s\r\n\r\n%s" % (status, request))

    monkeypatch.setenv("HTTPS_PROXY", url("http"))
    client = python(
        'sock = socket.create_connection(("far.example", 80))\n'
        'for target in ("/", "http://denied.example/"):\n'
        '    sock.send(f"GET {target} HTTP/1.1\\r\\nHost: far.example\\r\\n\\r\\n".encode())\n'
        "    print(sock.recv(4096), flush=True)"
    )
    with tcp_server(quoting_proxy, 3128):
        result = await behind_proxy(serve, 'host("far.example")').exec(client)
    code = b64encode(f"me:{PASSWORD}".encode()).rstrip(b"=")
    assert heard[1].startswith(b"GET http://far.example/ HTTP/1.1\r\n") and code in heard[1]
    assert b"Proxy-Authorization: Basic ***" in result.stdout and code not in result.stdout
    assert result.exit_code and not any(b"denied" in request for request in heard)


@traced
@isolated
async def test_an_https_proxy_that_is_not_trusted_gets_nothing(
    serve, outside, notices, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", url("https"))
    heard = []
    with tcp_server(heard.append, 3129, tls=certificate(outside, "proxy.example")):
        result = await behind_proxy(serve, 'host("far.example")').exec("curl https://far.example/")
    assert not heard and "its certificate is not trusted" in said(result, notices)


@isolated
async def test_a_name_is_looked_up_over_tcp_and_other_records_are_refused(serve):
    require(shutil.which("dig"), "needs dig")
    with http_server(port=80):
        result = await serve('host("a.example")').exec(
            "RES_OPTIONS=use-vc curl -fsS a.example && dig +tcp +short a.example"
            " && dig +short a.example && host -t mx a.example"
        )
    page, by_tcp, by_udp, mail = result.stdout.decode().splitlines()
    assert page == "hello" and by_tcp == by_udp
    assert result.exit_code and "REFUSED" in mail


@traced
@isolated
async def test_a_fetcher_that_refuses_private_addresses_takes_a_public_host(
    serve, fetched, outside
):
    for name in ("request-filtering-agent", "ipaddr.js"):
        shutil.copytree(fetched / "node_modules" / name, outside / "node_modules" / name)
    (outside / "fetch.js").write_text(
        'const url = process.argv[2], agent = require("request-filtering-agent").useAgent(url);\n'
        'require("http").get(url, {agent}, (response) => response.pipe(process.stdout));\n'
    )
    check = 'import ipaddress; print(ipaddress.ip_address(socket.gethostbyname("a.b")).is_global)'
    with http_server(port=80):
        result = await serve('host(["a.example", "localhost"], port=80)').exec(
            f"{python(check)}; node {outside}/fetch.js http://a.example/"
            f" && node {outside}/fetch.js http://localhost/"
        )
    assert result.stdout == b"True\nhello\n" and b"private IP" in result.stderr, result
