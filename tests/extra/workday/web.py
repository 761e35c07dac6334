"""HTTP for the test's servers: a whole request in, and a whole reply out."""

import base64
import json
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import unquote

from . import tokens


class Request(NamedTuple):
    method: str
    host: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def account(self):
        """Whose token it has: "user", "stranger" or None. Some indexes take one in the path."""
        kind, _, value = (self.headers["Authorization"] or "").rpartition(" ")
        given = base64.b64decode(value).decode().split(":") if kind.lower() == "basic" else [value]
        given.append(self.path.split("/")[1])
        if tokens.BY_HOST.get(self.host) in given:
            return "user"
        return "stranger" if tokens.STRANGERS in given else None


class Reply(NamedTuple):
    body: bytes = b""
    status: int = 200
    kind: str = "application/json"
    headers: tuple = ()


NOT_FOUND = Reply(status=404)
LOG_IN = Reply(b'{"message": "Log in"}', 401, headers=(("WWW-Authenticate", 'Basic realm="a"'),))


def as_json(value, **more):
    return Reply(json.dumps(value).encode(), **more)


def handler(answer):
    """A function that serves one connection, with the replies of `answer(request)`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def chunks(self):
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()

        def do_GET(self):
            if self.headers["Transfer-Encoding"]:
                body = b"".join(self.chunks())
            else:
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            host = self.headers["Host"].partition(":")[0]
            reply = answer(Request(self.command, host, self.path, self.headers, body))
            self.send_response(reply.status)
            usual = ("Content-Type", reply.kind), ("Content-Length", len(reply.body))
            for name, value in (*usual, *reply.headers):
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body)

        do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

        def log_message(self, *args):
            pass

    return lambda sock: Handler(sock, ("", 0), None)
