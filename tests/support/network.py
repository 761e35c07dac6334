"""A network that has only loopback, and servers to put on it.

    @isolated
    def test_fetch(tmp_path):
        with http_server(port=443, tls=certificate(tmp_path, "a.example")) as server:
            ...
        assert server.requests == [("a.example", "/")]

The test's body runs in a forked child, and its fixtures do not. Start servers and sessions in the
body, or they are on the machine's real network. A coroutine function runs on asyncio, or on its
`backend` argument.
"""

import ctypes
import fcntl
import functools
import inspect
import os
import pickle
import signal
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import anyio
import pytest

from support import require

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION_3 = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


def enter_namespace():
    """Move this process, which must have one thread, to a new network with only loopback.

    It keeps its user, gains no capability, and may bind any port. Proxy variables are removed.
    """
    uid, gid = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWNET):
        if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
    if uid and _libc.capset(struct.pack("II", _CAPABILITY_VERSION_3, 0), bytes(24)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def isolated(test):
    """Run the body of `test` in a network namespace of its own."""

    @functools.wraps(test)
    def forked(*args, **kwargs):
        __tracebackhide__ = True
        sys.stdout.flush()
        with tempfile.TemporaryFile() as report:
            if not (child := os.fork()):
                try:
                    pickle.dump(_outcome(test, args, kwargs), report)
                    for stream in (report, sys.stdout, sys.stderr):
                        stream.flush()
                finally:
                    os._exit(0)
            try:
                status = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT).si_status
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child, signal.SIGKILL)  # whatever the test left running
                os.waitpid(child, 0)
            assert report.tell(), f"the test's process died with status {status}"
            report.seek(0)
            outcome, text = pickle.load(report)
        if outcome == "unable":
            require(False, f"cannot make a network namespace: {text}")
        elif outcome == "skipped":
            pytest.skip(text)
        elif outcome == "failed":
            pytest.fail(text, pytrace=False)

    return forked


def _outcome(test, args, kwargs):
    os.setpgid(0, 0)
    try:
        enter_namespace()
    except OSError as error:
        return "unable", str(error)
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        if inspect.iscoroutinefunction(test):
            anyio.run(lambda: test(*args, **kwargs), backend=kwargs.get("backend", "asyncio"))
        else:
            test(*args, **kwargs)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


class Certificate(NamedTuple):
    """`path` is also what a client must trust, as in `curl --cacert`."""

    path: Path
    key: Path


def certificate(folder, *names, authority=True):
    """Make a self-signed certificate for `names` in `folder`."""
    made = Certificate(folder / f"{names[0]}.pem", folder / f"{names[0]}.key")
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-subj", f"/CN={names[0]}", "-out", made.path, "-keyout", made.key]
    command += ["-addext", "subjectAltName=" + ",".join(f"DNS:{name}" for name in names)]
    command += [] if authority else ["-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return made


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 2048

    def __init__(self, address, handler, tls):
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, handler)
        self.port = self.server_address[1]
        self.connections = 0
        self.requests = []
        self.context = tls
        if isinstance(tls, Certificate):
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(*tls)

    def accept_until_shut_down(self):
        with suppress(OSError):
            while True:
                connection = self.get_request()
                self.connections += 1
                self.process_request(*connection)

    def finish_request(self, sock, peer):
        with suppress(OSError):  # Tests cut connections on purpose.
            if self.context:
                sock = self.context.wrap_socket(sock, server_side=True)
            with sock:
                super().finish_request(sock, peer)


@contextmanager
def _serving(handler, address, port, tls):
    interfaces = [name for _, name in socket.if_nameindex()]
    assert not _routes(), f"start servers in the body of an @isolated test, not on {interfaces}"
    with _Server((address, port), handler, tls) as server:
        thread = threading.Thread(target=server.accept_until_shut_down, daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.socket.shutdown(socket.SHUT_RDWR)
            thread.join()


def _routes():
    return Path("/proc/self/net/route").read_text().splitlines()[1:]


def tcp_server(handle, port=0, address="127.0.0.1", tls=None):
    """Call `handle(sock)` in a thread for each connection. It has `.port` and `.connections`.

    `tls` is a Certificate or an ssl.SSLContext.
    """
    return _serving(lambda sock, peer, server: handle(sock), address, port, tls)


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def http_server(pages=None, port=0, address="127.0.0.1", tls=None):
    """Like `tcp_server`, and `.requests` lists the (Host header, path) of each request.

    `pages` maps a path to its bytes, or to a function that gets the BaseHTTPRequestHandler and
    answers by itself. Without `pages`, every path gives "hello" and a newline.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            self.server.requests.append((self.headers["Host"], self.path))
            path = unquote(self.path.partition("?")[0])
            page = b"hello\n" if pages is None else pages.get(path)
            if callable(page):
                self.close_connection = True
                return page(self)
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(404 if page is None else 200)
            self.send_header("Content-Length", str(len(page or b"")))
            if path.endswith("/"):
                self.send_header("Content-Type", "text/html")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(page or b"")

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *args):
            pass

    return _serving(Handler, address, port, tls)


@contextmanager
def connect_proxy(routes, port=0, authorization=None):
    """An HTTP proxy. `routes` maps "host:port" to a port on 127.0.0.1, and the rest gets a 403.

    `.requests` lists each CONNECT's target. With `authorization`, that header value is required.
    """

    def pour(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.server.requests.append(self.path)
            if self.headers["Proxy-Authorization"] != authorization:
                return self.send_error(407)
            if self.path not in routes:
                return self.send_error(403)
            with socket.create_connection(("127.0.0.1", routes[self.path])) as upstream:
                self.send_response(200)
                self.end_headers()
                back = threading.Thread(target=pour, args=[upstream, self.connection], daemon=True)
                back.start()
                pour(self.connection, upstream)
                back.join()

        def log_message(self, *args):
            pass

    with _serving(Handler, "127.0.0.1", port, None) as server:
        yield server
