"""The rows about connections. Each runs in a network namespace that has only loopback."""

from __future__ import annotations

import functools
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peers
from harness import (
    EXECBROKER,
    Bench,
    Contender,
    InvalidRun,
    Line,
    Ratio,
    clocked,
    processor_ratios,
    race,
    records,
)
from rows import MAX_GROWTH, compare, resident_megabytes

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

HOST = "bench.example"
PEER = "sandbox-runtime"
LEAST_SPEED = 0.5
_BLOCK = 1 << 22
_ORDINARY_PORT = 8080


def _serve(listener: socket.socket) -> None:
    """Answer `GET /N?` with N bytes, and no more: a slow server flatters every ratio."""
    block = bytes(_BLOCK)
    while True:
        with suppress(OSError, ValueError), listener.accept()[0] as sock:
            left = int(sock.recv(4096).partition(b"/")[2].partition(b"?")[0])
            head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % left
            sock.sendall(head, socket.MSG_MORE)
            while left:
                left -= sock.send(memoryview(block)[:left])


class _Ordinary(BaseHTTPRequestHandler):
    """The same answers from Python's own server, which stands for a small local service."""

    def do_GET(self) -> None:
        size = int(self.path[1:].partition("?")[0])
        self.send_response(200)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        self.wfile.write(bytes(size))

    def log_message(self, format: str, *args: object) -> None:
        pass


def _in_namespace(module: str, name: str, bench: Bench, rounds: int) -> list[Line]:
    from support.network import enter_namespace

    try:
        enter_namespace()
    except OSError as error:
        raise InvalidRun(f"cannot make a network namespace: {error}") from None
    bench.env = {name: v for name, v in bench.env.items() if not name.lower().endswith("_proxy")}
    bench.settings.write_text(f'[network]\nresolve = {{ "{HOST}" = "127.0.0.1" }}\n')
    listener = socket.create_server(("127.0.0.1", 80))
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    ordinary = ThreadingHTTPServer(("127.0.0.1", _ORDINARY_PORT), _Ordinary)
    threading.Thread(target=ordinary.serve_forever, daemon=True).start()
    return list(getattr(sys.modules[module], name).__wrapped__(bench, rounds))


def isolated(row: Callable[[Bench, int], Iterator[Line]]) -> Callable[[Bench, int], list[Line]]:
    @functools.wraps(row)
    def forked(bench: Bench, rounds: int) -> list[Line]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(_in_namespace, row.__module__, row.__name__, bench, rounds).result()

    return forked


def _require_relayed(log: Path, count: int, size: int) -> None:
    allowed = ended = 0
    for record in records(log):
        allowed += {"event": "connect", "host": HOST, "action": "allow"}.items() <= record.items()
        ended += record["event"] == "disconnect" and record["received"] > size
    if (allowed, ended) != (count, count):
        raise InvalidRun(f"of {count} connections, the log shows {allowed} and {ended} whole ends")


class _Fetch:
    """`count` requests for `size` bytes each, by one curl or by a curl for each."""

    def __init__(
        self, bench: Bench, count: int, size: int, *, one_curl: bool = True, port: int = 80
    ) -> None:
        self._port = port
        self._bench, self._count, self._size, self._one_curl = bench, count, size, one_curl

    def script(self, host: str = HOST, options: str = "") -> str:
        curl = f"curl -fsS {options} 'http://{host}:{self._port}/{self._size}?"
        if self._one_curl:
            return f"{curl}[1-{self._count}]' >/dev/null"
        return f"for ((i = 0; i < {self._count}; i++)); do {curl}1' >/dev/null; done"

    def plain(self) -> float:
        return self._bench.bash(self.script(options=f"--resolve {HOST}:{self._port}:127.0.0.1"))

    def brokered(self, gate: str) -> float:
        log = self._bench.new_log()
        options = "--gate", gate, "--allow-host", f"{HOST}:{self._port}"
        seconds = self._bench.brokered(self.script(), log, *options)
        _require_relayed(log, self._count, self._size)
        return seconds

    def peer(self) -> Contender | str:
        # It cannot pin a name, and its NO_PROXY would send curl to the sandbox's own loopback.
        script = self.script("127.0.0.1", "--noproxy none.example")
        return peers.sandbox_runtime(self._bench, clocked(script), "127.0.0.1")


@isolated
def download(bench: Bench, rounds: int) -> Iterator[Line]:
    size = bench.sized(2_000_000_000)
    fetch = _Fetch(bench, 1, size)
    contenders = {"plain": fetch.plain, "ours": functools.partial(fetch.brokered, "trace")}
    if not isinstance(peer := fetch.peer(), str):
        contenders[PEER] = peer
    times = race(contenders, rounds)
    speeds = {name: Ratio.of(times["plain"], each) for name, each in times.items()}
    rates = {name: f"{size / sorted(t)[rounds // 2] / 1e9:.2f} GB/s" for name, t in times.items()}
    yield Line(
        f"The speed of a {size / 1e9:g} GB download",
        f"{speeds['ours']}, {rates['ours']}",
        f"at least {LEAST_SPEED:.2f}x",
        speeds["ours"].median >= LEAST_SPEED,
        f"plain curl {rates['plain']}; {PEER} {speeds.get(PEER, peer)}",
        processor=processor_ratios(times, "plain"),
    )
    first, log = _Fetch(bench, 1, 1).script(), bench.new_log()
    yield memory_during(bench, log, first, fetch.script(), "--allow-host", HOST)
    _require_relayed(log, 2, 1)


def memory_during(bench: Bench, log: Path, first: str, second: str, *options: str) -> Line:
    """The `first` request and a file change load what `second` needs, so only its bytes count."""
    script = f"set -e; {first}; : >began; /bin/true; echo; read; {second}; : >done; read"
    argv = [EXECBROKER, "run", "--gate=trace", "--audit", log, *options, "-c", script]
    with bench.start(argv) as broker:
        assert broker.stdin and broker.stdout
        broker.stdout.readline()
        before = peak = resident_megabytes(broker.pid)
        os.write(broker.stdin.fileno(), b"\n")
        while not (bench.workspace / "done").exists():
            if broker.poll() is not None:
                raise InvalidRun("the download failed")
            time.sleep(0.02)
            peak = max(peak, resident_megabytes(broker.pid))
    return Line(
        "The broker's memory during that download",
        f"{peak:.1f} MB at most, {peak - before:+.1f} MB",
        f"at most +{MAX_GROWTH} MB",
        peak - before <= MAX_GROWTH,
        "",
    )


@isolated
def requests(bench: Bench, rounds: int) -> Iterator[Line]:
    count = bench.sized(500)
    for one_curl, port, client in (
        (False, 80, "each from a new curl"),
        (True, _ORDINARY_PORT, "from one curl to `http.server`"),
        (True, 80, "from one curl to a minimal server"),
    ):
        fetch = _Fetch(bench, count, 100, one_curl=one_curl, port=port)
        yield compare(
            f"{count:,} short requests on new connections, {client}, trace gate",
            3,
            rounds,
            functools.partial(fetch.brokered, "trace"),
            ("plain curl", fetch.plain),
            {"shell gate": functools.partial(fetch.brokered, "shell"), PEER: fetch.peer()},
            ahead_of=PEER,
            warm_up=False,
        )
