"""A proxy on loopback that plays every host itself, and never dials out.

    with internet() as net:
        net.serve("auth.example", {"/token": lambda request: reply(request, {"token": "dummy"})})

It answers CONNECT, and ends TLS with a certificate from the authority in ~/certs.
"""

import json
import ssl
import subprocess
import threading
from collections import defaultdict
from contextlib import contextmanager
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from support.network import tcp_server

PROXY_PORT = 3128
PROXY = f"http://127.0.0.1:{PROXY_PORT}"


class Seen(NamedTuple):
    host: str
    method: str
    path: str
    headers: dict


def _issue(path, *extensions, signer=None):
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={path.stem[:60]}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-out", path, "-keyout", path.with_suffix(".key")]
    command += ["-CA", signer, "-CAkey", signer.with_suffix(".key")] if signer else []
    command += [word for each in extensions for word in ("-addext", each)]
    subprocess.run(command, check=True, capture_output=True)


def authority(home):
    """The certificate that signs for every host."""
    if not (path := home / "certs/authority.pem").exists():
        path.parent.mkdir(exist_ok=True)
        _issue(path, "keyUsage=critical,keyCertSign")
    return path


def body(request):
    """Read the body of a BaseHTTPRequestHandler's request."""
    if request.headers["Transfer-Encoding"] != "chunked":
        return request.rfile.read(int(request.headers["Content-Length"] or 0))
    data = b""
    while size := int(request.rfile.readline(), 16):
        data += request.rfile.read(size + 2)[:-2]
    request.rfile.readline()
    return data


def reply(request, content, status=200):
    """Answer with bytes, or else with JSON."""
    is_json = not isinstance(content, bytes)
    data = json.dumps(content).encode() if is_json else content
    request.send_response(status)
    request.send_header("Content-Type", "application/json" if is_json else "text/plain")
    request.send_header("Content-Length", str(len(data)))
    request.send_header("Connection", "close")
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(data)


class Internet:
    def __init__(self, home):
        self.hosts = set()
        """Each host for which a tunnel or a request came."""
        self.requests = []
        """A `Seen` for each request."""
        self._pages = defaultdict(dict)
        self._authority, self._contexts, self._lock = authority(home), {}, threading.Lock()

    def serve(self, host, pages):
        """Add pages to a host. A path may be a glob, and the last added wins. The rest is a 404.

        A page is content for `reply`, or a function that gets the BaseHTTPRequestHandler.
        """
        self._pages[host] = pages | {k: v for k, v in self._pages[host].items() if k not in pages}

    def context(self, host):
        with self._lock:
            if host not in self._contexts:
                path = self._authority.with_name(f"{host}.pem")
                leaf = ["basicConstraints=critical,CA:FALSE", "extendedKeyUsage=serverAuth"]
                _issue(path, *leaf, f"subjectAltName=DNS:{host}", signer=self._authority)
                self._contexts[host] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                self._contexts[host].load_cert_chain(path, path.with_suffix(".key"))
            return self._contexts[host]

    def answer(self, host, request):
        self.hosts.add(host)
        self.requests.append(Seen(host, request.command, request.path, dict(request.headers)))
        path = unquote(urlsplit(request.path).path)
        found = [page for glob, page in self._pages[host].items() if fnmatchcase(path, glob)]
        if found and callable(found[0]):
            return found[0](request)
        body(request)
        reply(request, *found[:1] or ({"error": "no such page"}, 404))


class _Handler(BaseHTTPRequestHandler):
    """Its `server` is the Internet, and its `client_address` is the tunnel's host, if any."""

    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        host, _, port = self.path.rpartition(":")
        self.server.hosts.add(host)
        self.close_connection = True
        self.send_response(200)
        self.end_headers()
        sock = self.connection
        if port != "80":
            sock = self.server.context(host).wrap_socket(sock.dup(), server_side=True)
        with sock:
            _Handler(sock, host, self.server)

    def do_GET(self):
        self.close_connection = True
        self.server.answer(self.client_address or urlsplit(self.path).hostname, self)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def internet():
    """Use this in the body of an @isolated test."""
    net = Internet(Path.home())
    with tcp_server(lambda sock: _Handler(sock, None, net), PROXY_PORT):
        yield net
