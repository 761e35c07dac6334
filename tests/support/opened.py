"""A TLS site that keeps all that it is sent, and a client that sends bytes exactly as given."""

import json
import os
from contextlib import contextmanager
from typing import NamedTuple

import h11

from support.hosts import python
from support.network import certificate, tcp_server

REAL = "tok_R3alS3cretValue0123456789abcdefXYZ"


class Got(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


def response(body=b"ok", status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{lines}\r\n".encode() + body


def trusted(folder, name="a.example"):
    """A certificate that the broker trusts. Call this in an `isolated` test."""
    made = certificate(folder, name)
    os.environ["SSL_CERT_FILE"] = str(made.path)
    return made


@contextmanager
def site(tls, answer=lambda got, sock: response(), port=443):
    """`answer` returns the bytes of a response, or None to close. `.got` lists the requests."""

    def attend(sock):
        while True:
            http, body = h11.Connection(h11.SERVER, 1 << 20), b""
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Request):
                    head = event
                elif isinstance(event, h11.Data):
                    body += event.data
                else:
                    if http.they_are_waiting_for_100_continue:
                        sock.sendall(
                            http.send(h11.InformationalResponse(status_code=100, headers=[]))
                        )
                    if not (data := sock.recv(1 << 16)):
                        return
                    http.receive_data(data)
            headers = {name.decode(): value.decode() for name, value in head.headers}
            server.got.append(Got(head.method.decode(), head.target.decode(), headers, body))
            if (reply := answer(server.got[-1], sock)) is None:
                return
            sock.sendall(reply)

    with tcp_server(attend, port=port, tls=tls) as server:
        server.got = []
        yield server


def raw(line, *headers, body="", host="a.example"):
    """A request's text. `$TOKEN` in it stands for that variable of the sandbox."""
    framed = any(each.lower().startswith(("content-length", "transfer-")) for each in headers)
    length = [f"Content-Length: {len(body)}"] if body and not framed else []
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, *length, "", body])


CLIENT = """
import http.client, json, os, ssl
context = ssl.create_default_context()
def connect(host="a.example", name=None):
    sock = socket.create_connection((host, 443), 60)
    return context.wrap_socket(sock, server_hostname=name or host)
def exchange(sock, text):
    sock.sendall(text.replace("$TOKEN", os.environ.get("TOKEN", "")).encode("latin-1"))
    reply = http.client.HTTPResponse(sock, method=text.split()[0])
    reply.begin()
    return reply.status, f"{reply.reason}\\n{reply.headers}{reply.read().decode('latin-1')}"
"""

_SEND_ALL = """
replies = []
for texts in json.load(open("requests.json")):
    with connect() as sock:
        replies += [exchange(sock, text) for text in texts]
print(json.dumps(replies))
"""


async def send(session, workspace, requests):
    """Each item is a request, or a list of them for one connection. Gives (status, text) pairs."""
    lists = [[each] if isinstance(each, str) else each for each in requests]
    (workspace / "requests.json").write_text(json.dumps(lists))
    result = await session.exec(python(CLIENT + _SEND_ALL), timeout=100)
    assert result.exit_code == 0, result.stderr.decode()
    return [tuple(each) for each in json.loads(result.stdout)]
