import ssl
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from execbroker.network import greeting as module
from execbroker.network.greeting import LONGEST_GREETING, BadGreeting, Greeting


def hello(name):
    """What OpenSSL really sends first."""
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(data, size):
    parts = [data[start : start + size] for start in range(5, len(data), size)]
    return b"".join(data[:3] + len(part).to_bytes(2) + part for part in parts)


def read(data, cuts=()):
    greeting = Greeting()
    try:
        for start, end in pairwise(sorted({0, len(data), *(c for c in cuts if c < len(data))})):
            if (names := greeting.feed(data[start:end])) is not None:
                return names
    except BadGreeting:
        return "refused"
    return "held" if greeting.recognised else "passing"


HELLO = hello("a.example")
GET = b"GET / HTTP/1.1\r\n"
CASES = {
    "tls": (HELLO, ["a.example"]),
    "tls in small records": (in_records(HELLO, 3), ["a.example"]),
    "tls after an empty record": (b"\x16\x03\x01\0\0" + HELLO, "refused"),
    "tls after an alert": (b"\x15\x03\x01\0\2\1\x5a" + HELLO, "refused"),
    "tls with no name": (hello(None), []),
    "tls with a nul": (HELLO.replace(b"a.example", b"a\0example"), ["a\0example"]),
    "tls cut short": (HELLO[:-1], "held"),
    "http": (GET + b"Accept: */*\r\nhOsT:  A.example:8080 \r\n\r\nbody", ["a.example"]),
    "bare newlines": (b"\r\nget  /a b  http/1.1\nHost: a.example\n\n", ["a.example"]),
    "utf-8 in the path": ("GET /é HTTP/1.1\r\nHost: [::1]:80\r\n\r\n".encode(), ["::1"]),
    "no host": (b"GET / HTTP/1.0\r\n\r\n", []),
    "two hosts": (GET + b"Host: a.example\r\nHost: b.example\r\n\r\n", "refused"),
    "a folded host": (GET + b"Host: a.example\r\n b.example\r\n\r\n", "refused"),
    "a space before the colon": (GET + b"Host : b.example\r\n\r\n", "refused"),
    "a lone return": (GET + b"X: y\rHost: b.example\r\n\r\n", "refused"),
    "a user in the host": (GET + b"Host: b.example@a.example\r\n\r\n", "refused"),
    "absolute": (b"GET http://b.test/x HTTP/1.1\r\nHost: a.test\r\n\r\n", ["b.test", "a.test"]),
    "connect": (b"CONNECT b.example:443 HTTP/1.0\r\n\r\n", ["b.example"]),
    "http/0.9": (b"GET http://b.example/\r\n", ["b.example"]),
    "http cut short": (GET + b"Host: a.example\r\n", "held"),
    "http/2 in clear text": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", []),
    "ssh": (b"SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n", []),
    "postgres": (b"\0\0\0\x08\x04\xd2\x16\x2f", []),
    "redis": (b"GET key\r\n", []),
    "memcached": (b"get http://b.example/\r\n", []),
    "a length of 22": (b"\x16\0\0\0", []),
    "a word with no end": (b"PING", "passing"),
}
splits = st.lists(st.integers(0, 600), max_size=6)


@pytest.mark.parametrize("case", CASES)
def test_names_whole_and_byte_by_byte(case):
    data, expected = CASES[case]
    assert read(data) == expected
    assert read(data, range(len(data))) == expected


def test_a_greeting_has_a_limit_and_a_long_line_of_another_protocol_has_none():
    filler = b"x" * LONGEST_GREETING
    assert read(GET + b"X: " + filler) == "refused"
    assert read(b"GET /" + filler) == "refused"
    assert read(b"\n" * LONGEST_GREETING) == "refused"
    assert read(b"SET key " + filler) == []


@st.composite
def damaged(draw):
    data = bytearray(draw(st.sampled_from([data for data, _ in CASES.values()])))
    for _ in range(draw(st.integers(1, 4))):
        at, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=3))
        data[at : at + draw(st.sampled_from([0, len(new), 2]))] = new
    return bytes(data)


@settings(max_examples=400)
@given(damaged() | st.binary(), splits)
def test_fuzz_any_bytes_get_one_outcome_however_they_are_split(data, cuts):
    assert read(data, cuts) == read(data)


@settings(max_examples=300)
@given(st.integers(5, len(HELLO) - 1), st.integers(0, 255), st.integers(1, 600))
def test_fuzz_no_name_that_openssl_sees_is_missed(at, byte, size):
    data = in_records(HELLO[:at] + bytes([byte]) + HELLO[at + 1 :], size)
    seen, received = [], ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _sock, name, _context: seen.append(name)
    if (outcome := read(data)) in ("refused", "held") or not "".join(outcome).isascii():
        return
    received.write(data)
    with suppress(ssl.SSLError):
        context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    assert set(seen) - {None} <= set(outcome)


@settings(max_examples=300)
@given(
    st.from_regex(rb"[Hh]ost: [-aZ0_.]{1,4}(:[0-9]{0,2})?\r\n", fullmatch=True),
    st.lists(
        st.tuples(
            st.sampled_from([b"Accept", b"hOsT", b"Host ", b" x", b"Content-Length", b"a_b"]),
            st.sampled_from([b":", b": ", b":\t"]),
            st.sampled_from([b"", b"b.example", b"a b ", b"\rHost: b", b"\0", b"\xff"]),
            st.sampled_from([b"\r\n", b"\n"]),
        ).map(b"".join),
        max_size=2,
    ),
)
def test_fuzz_the_shortcut_for_plain_headers_agrees_with_h11(host, others):
    def outcome(read):
        try:
            return read(host + b"".join(others) + b"\r\n")
        except BadGreeting:
            return None

    assert outcome(module._host_header) == outcome(module._parsed_host_header)
