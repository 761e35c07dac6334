import socket
from contextlib import suppress

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.network import dial
from execbroker.network.dial import DialError, denying_rule, is_own, opened
from execbroker.network.proxies import socks, upstream
from execbroker.network.proxies.address import Proxy
from execbroker.network.proxies.streams import Stream
from support import open_fds
from support.network import connect_proxy, isolated, read_all, tcp_server


def banner(sock):
    sock.sendall(b"220 ready\n")


def dialling(pins=None, proxy=None, resolver=None):
    return dial.Dialler(pytest.fail, pins, lambda port: proxy, resolver)


def resolver(*answers):
    """Gives each answer once, and notes the names in `.asked`."""

    async def resolve(name):
        resolve.asked.append(name)
        return answers[len(resolve.asked) - 1]

    resolve.asked = []
    return resolve


async def fetch(dialler, host, port, named=()):
    with await opened(dialler.dial(host, port, exact=True, named=named.__contains__)) as sock:
        sock.settimeout(20)
        return read_all(sock)


@isolated
async def test_a_pin_localhost_and_a_named_address_need_no_lookup_and_no_proxy():
    dialler = dialling({"a.example": "127.0.0.1"}, Proxy("127.0.0.1", 1), resolver())
    with tcp_server(banner) as server:
        for host, named in [("a.example", []), ("localhost", []), ("127.0.0.1", ["127.0.0.1"])]:
            assert await fetch(dialler, host, server.port, named) == b"220 ready\n"


@isolated
async def test_a_name_that_resolves_to_loopback_is_not_dialled():
    with socket.create_server(("127.0.0.1", 80)) as listener:
        # The machine's own resolver reads this as loopback, and asks no name server.
        for dialler, host in [(dialling(), "127.1"), (dialling(resolver=resolver(["::1"])), "a.b")]:
            with pytest.raises(DialError, match="a loopback address"):
                await fetch(dialler, host, 80)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@isolated
async def test_the_checked_address_is_dialled_after_one_lookup(backend):
    resolve = resolver(["127.0.0.2", "127.0.0.4", "127.0.0.3"], ["127.0.0.2"])
    with tcp_server(banner, 80, "127.0.0.2") as guarded, tcp_server(banner, 80, "127.0.0.3"):
        named = ["127.0.0.3", "127.0.0.4"]
        assert await fetch(dialling(resolver=resolve), "a.example", 80, named) == b"220 ready\n"
    assert (resolve.asked, guarded.connections) == (["a.example"], 0)


@isolated
async def test_a_silent_address_gives_way_to_the_next_or_times_out_and_leaks_nothing():
    named = ["127.0.0.2", "127.0.0.3"]
    # A listener whose queue is full drops further attempts.
    full = socket.create_server((named[0], 80), backlog=0)
    with full, socket.create_connection((named[0], 80)):
        before = open_fds()
        with socket.create_server((named[1], 80)):
            dialler = dialling(resolver=resolver(named))
            with await dialler.dial("a.b", 80, exact=True, named=named.__contains__)() as sock:
                assert sock.getpeername() == (named[1], 80)
        with pytest.raises(DialError, match="cannot reach localhost: Connection refused"):
            await fetch(dialling(), "localhost", 81)
        dial.DIAL_SECONDS = 0.05
        with pytest.raises(DialError, match=r"no answer in 0\.05 seconds"):
            await fetch(dialling(), named[0], 80, named)
        assert open_fds() == before


@isolated
def test_own_addresses_are_those_that_the_kernel_routes_here():
    assert is_own("127.0.0.9")
    assert not is_own("192.0.2.1") and not is_own("2001:db8::1")


@isolated
async def test_a_proxy_gets_the_name_and_the_credentials():
    with (
        tcp_server(banner) as server,
        connect_proxy({"a.example:443": server.port}, 3128, "Basic bWU6cEBzcw==") as proxy,
    ):
        environ = {"HTTPS_PROXY": "http://me:p%40ss@localhost:3128/", "NO_PROXY": "direct.example"}
        resolve = resolver(["127.0.0.1"])
        dialler = dialling(None, Proxy.choose(None, environ), resolve)
        assert await fetch(dialler, "a.example", 443) == b"220 ready\n"
        with pytest.raises(DialError, match=r"the proxy localhost:3128 failed: .* status 403"):
            await fetch(dialler, "b.example", 443)
        assert await fetch(dialler, "direct.example", server.port, ["127.0.0.1"])
        with pytest.raises(DialError, match="loopback"):
            await fetch(dialler, "127.0.0.1", 25)
        assert proxy.requests == ["a.example:443", "b.example:443"]
        assert resolve.asked == ["direct.example"]
        with pytest.raises(DialError, match="wants a user and password"):
            await fetch(dialling(proxy=Proxy.choose("localhost:3128", environ)), "a.example", 443)


def tunnel(reply):
    """What is left to read after a proxy has given `reply`."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(reply)
        theirs.shutdown(socket.SHUT_WR)
        anyio.run(upstream.tunnel, Proxy("proxy.example", 80), ours, "a.example", 443)
        return read_all(ours)


def test_bytes_behind_the_proxys_answer_are_kept():
    assert tunnel(b"HTTP/1.1 100 Wait\r\n\r\nHTTP/1.0 200 OK\r\n\r\n220\n\n") == b"220\n\n"


@given(st.lists(st.sampled_from([b"HTTP/1.1 ", b"101", b"403", b"\r\n", b"\n"]) | st.binary()))
def test_fuzz_a_proxys_other_answers_are_errors(parts):
    with pytest.raises(OSError):
        tunnel(b"".join(parts))


@given(st.lists(st.sampled_from([b"\5", b"\0", b"\1", b"\2", b"\3", b"\4"]) | st.binary()))
def test_fuzz_either_end_of_socks_ends_or_gives_an_os_error(parts):
    for talk in (lambda s: socks.hear(Stream(s)), lambda s: socks.ask(s, "a", 1, (b"u", b"p"))):
        ours, theirs = socket.socketpair()
        with ours, theirs, suppress(OSError):
            theirs.sendall(b"".join(parts))
            theirs.shutdown(socket.SHUT_WR)
            heard = anyio.run(talk, ours)
            assert heard is None or 0 <= heard[1] < 65536


def test_each_port_gets_the_proxy_that_a_shells_clients_would_use():
    environ = {"http_proxy": "plain.example", "ALL_PROXY": "socks5h://all.example"}
    assert Proxy.choose(None, environ, 80) == Proxy("plain.example", 80)
    assert Proxy.choose(None, environ, 443) == Proxy("all.example", 1080, "socks5h")
    assert Proxy.choose(None, {"http_proxy": "plain.example"}, 443) is None


@pytest.mark.parametrize(
    ("entries", "direct", "proxied"),
    [
        ("Corp.example", "corp.example a.corp.example", "evilcorp.example"),
        ("x, .corp.example,*.b.example", "a.corp.example a.b.example", "example"),
        ("a.example:443 b.example:80", "a.example", "b.example"),
        ("10.0.0.0/8,[fd00::1]:443,fd00::2,2.1", "10.1.2.3 fd00::1 fd00::2", "192.0.2.1 fd00::3"),
        ("*", "a.example 10.0.0.1", ""),
    ],
)
def test_no_proxy(entries, direct, proxied):
    proxy = Proxy.choose("proxy.example", {"no_proxy": entries})
    hosts = f"{direct} {proxied}".split()
    assert [host for host in hosts if proxy.serves(host, 443)] == proxied.split()


def test_an_empty_setting_turns_the_environments_proxy_off():
    assert Proxy.choose("", {"HTTPS_PROXY": "proxy.example"}) is None


@pytest.mark.parametrize("url", ["socks4://u:dummy@p", "http://u:dummy/@p", "u:dummy@p:x", "//"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match="http://") as error:
        Proxy.choose(url, {})
    assert "dummy" not in str(error.value)


@given(st.text("htp:/@[]%.,*1a é"), st.text(":/[].,*1a "))
def test_fuzz_settings_give_a_proxy_or_a_value_error(url, entries):
    proxy = None
    with suppress(ValueError):
        proxy = Proxy.choose(url, {"NO_PROXY": entries})
    if proxy:
        assert proxy.host and 0 < proxy.port < 65536
        assert proxy.serves("b.example", 80) or "*" in entries
        assert proxy.serves("192.0.2.7", 80) or "*" in entries or "/" in entries


@pytest.mark.parametrize("denied", ["64:ff9b::c000:201", "192.0.2.1"])
def test_a_wrapped_address_is_denied_by_a_rule_for_either_form(denied):
    assert denying_rule("64:ff9b::c000:201", {denied: "a.rules:1"}.get) == "a.rules:1"
