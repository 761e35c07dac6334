"""The rows about opened hosts, where the broker ends TLS and judges each request."""

from __future__ import annotations

import io
import json
import os
import shutil
import socket
import ssl
import statistics
import tarfile
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha512
from pathlib import Path
from random import Random

import peers
from harness import (
    EXECBROKER,
    Bench,
    Contender,
    InvalidRun,
    Line,
    clocked,
    duration,
    race,
    read_clock,
    records,
)
from network_rows import HOST, PEER, isolated, memory_during
from rows import compare

from execbroker.credentials.certificates import issuing, roots

ADDRESS = "127.0.0.1"
PASSED = f'host("{HOST}")\n'
OPENED = f'host("{HOST}", methods=["GET"])\n'
WITH_CREDENTIAL = f'{OPENED}credential("BENCH_TOKEN", hosts=["{HOST}"])\n'
MOST_DELAY = 0.005  # seconds
_PAUSE = 0.25  # seconds between a stream's events
_BLOCK = 1 << 20
_CURL = 'curl -fsS --http1.1 -H "Authorization: Bearer ${BENCH_TOKEN-}"'


class _Site:
    """A TLS server that every contender trusts, and the ways to run a script against it.

    It has `files`, `/N` with N bytes, and `/events`. A slow server would flatter every ratio.
    """

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.files: dict[bytes, bytes] = {}
        now = time.time()
        key, authority = issuing.new_authority(now - 60, now + 86400)
        leaf = issuing.new_leaf(key, authority, (HOST, ADDRESS, "localhost"), now - 60, now + 86400)
        (own := bench.folder / "server.pem").write_bytes(leaf)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(own)
        # Both sandboxes give clients the system's roots, so plain curl must parse them too.
        system = next(filter(None, map(roots.read, roots.SYSTEM_BUNDLES)), b"")
        (bundle := bench.folder / "bundle.pem").write_bytes(system + authority)
        (extra := bench.folder / "authority.pem").write_bytes(authority)
        unwanted = (*roots.FILE_VARIABLES, "SSL_CERT_DIR")
        bench.env = {name: value for name, value in bench.env.items() if name not in unwanted}
        bench.env |= {"SSL_CERT_FILE": str(bundle), "NODE_EXTRA_CA_CERTS": str(extra)}
        bench.env["BENCH_TOKEN"] = os.urandom(20).hex()
        listener = socket.create_server((ADDRESS, 443), backlog=256)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, raw: socket.socket) -> None:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, ValueError), self._context.wrap_socket(raw, True) as sock:
            lines = sock.makefile("rb")
            while first := lines.readline():
                while lines.readline().strip():
                    pass
                self._answer(sock, first.split()[1].partition(b"?")[0])

    def _answer(self, sock: socket.socket, path: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"
        if path in self.files:
            sock.sendall(head % len(self.files[path]) + self.files[path])
        elif path == b"/events":
            sock.sendall(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                b"Transfer-Encoding: chunked\r\n\r\n"
            )
            for _ in range(2):
                time.sleep(_PAUSE)
                event = b"data: %.6f\n\n" % time.time()
                sock.sendall(b"%x\r\n%s\r\n" % (len(event), event))
            sock.sendall(b"0\r\n\r\n")
        else:
            block = bytes(min(size := int(path[1:]), _BLOCK))
            sock.sendall(head % size + block)
            for left in range(size - len(block), 0, -_BLOCK):
                sock.sendall(block[:left])

    def plain(self, script: str) -> Contender:
        return lambda: read_clock(self._bench.run(["bash", "-c", script]))

    def brokered(self, script: str, rules: str, requests: int) -> Contender:
        def run() -> float:
            self._bench.hosts.write_text(rules)
            log = self._bench.new_log()
            argv = [EXECBROKER, "run", "--gate=trace", "--audit", str(log), "-c", script]
            seconds = read_clock(self._bench.run(argv))
            _require_judged(log, rules, requests)
            return seconds

        return run

    def peer(self, script: str, host: str = ADDRESS) -> Contender | str:
        # It cannot pin a name, and its NO_PROXY would send clients to the sandbox's own loopback.
        script = f"unset NO_PROXY no_proxy; {script}"
        return peers.sandbox_runtime(self._bench, script, host, opened=True)


def _require_judged(log: Path, rules: str, count: int) -> None:
    allowed = [each for each in records(log) if each.get("action") == "allow"]
    requests = [each for each in allowed if each["event"] == "request"]
    spent = sum(bool(each.get("credential")) for each in requests)
    wanted = 0 if rules == PASSED else count, count if rules == WITH_CREDENTIAL else 0
    if not any(each["event"] == "connect" for each in allowed):
        raise InvalidRun("the log shows no connection")
    if (len(requests), spent) != wanted:
        raise InvalidRun(
            f"of {count} requests, the log shows {len(requests)}, {spent} with a token"
        )


def _compare_curl(bench: Bench, rounds: int, work: str, words: str, count: int) -> Line:
    """`words` are curl's, with `{}` for the host."""
    site = _Site(bench)
    named, by_address = (
        clocked(f"{_CURL} {words.format(at)} >/dev/null") for at in (HOST, ADDRESS)
    )
    others = {
        "with a credential": site.brokered(named, WITH_CREDENTIAL, count),
        "passed through": site.brokered(named, PASSED, count),
        PEER: site.peer(by_address),
    }
    ours, plain = site.brokered(named, OPENED, count), site.plain(by_address)
    return compare(work, None, rounds, ours, ("plain curl", plain), others, ahead_of=PEER)


@isolated
def download(bench: Bench, rounds: int) -> Iterator[Line]:
    size = bench.sized(1_000_000_000)
    work = f"A {size / 1e9:g} GB download from an opened host"
    yield _compare_curl(bench, rounds, work, f"https://{{}}/{size}", 1)
    bench.hosts.write_text(WITH_CREDENTIAL)
    first, second = (f"{_CURL} https://{HOST}/{n} >/dev/null" for n in (size // 100 + 1, size))
    yield memory_during(bench, log := bench.new_log(), first, second)
    _require_judged(log, WITH_CREDENTIAL, 2)


@isolated
def requests(bench: Bench, rounds: int) -> Iterator[Line]:
    count = bench.sized(1000)
    words = f"--parallel --parallel-immediate --parallel-max 8 'https://{{}}/100?[1-{count}]'"
    work = f"{count:,} small requests to an opened host, on eight connections"
    yield _compare_curl(bench, rounds, work, words, count)


def _package(name: str) -> bytes:
    """Ten files of 4 KB, which compress about as well as source does."""
    random, packed = Random(name), io.BytesIO()
    files = {f"lib/{number}.js": random.randbytes(2000).hex() for number in range(9)}
    files["package.json"] = json.dumps({"name": name, "version": "1.0.0"})
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def _write_project(folder: Path, host: str, packages: dict[str, bytes]) -> None:
    root = {"name": "app", "dependencies": dict.fromkeys(packages, "1.0.0")}
    locked = {
        f"node_modules/{name}": {
            "version": "1.0.0",
            "resolved": f"https://{host}/{name}.tgz",
            "integrity": f"sha512-{b64encode(sha512(packed).digest()).decode()}",
        }
        for name, packed in packages.items()
    }
    (folder / "package.json").write_text(json.dumps(root))
    lock = {"lockfileVersion": 3, "packages": {"": root, **locked}}
    (folder / "package-lock.json").write_text(json.dumps(lock))


@isolated
def npm(bench: Bench, rounds: int) -> Iterator[Line]:
    if not shutil.which("npm"):
        raise InvalidRun("npm is not installed")
    site, count, folder = _Site(bench), bench.sized(300), bench.workspace
    bench.env = {name: v for name, v in bench.env.items() if not name.lower().startswith("npm_")}
    packages = {name: _package(name) for name in (f"p{number}" for number in range(count))}
    site.files = {f"/{name}.tgz".encode(): packed for name, packed in packages.items()}
    (folder / ".gitignore").write_text("node_modules\n")
    # The cache is where undo ignores it, as it does the usual one.
    flags = "--no-audit --no-fund --no-update-notifier --cache node_modules/.cache"
    flags += " --globalconfig /dev/null"  # The machine's may name other authorities.
    script = clocked(f"npm ci {flags}")

    def afresh(host: str, install: Contender) -> float:
        shutil.rmtree(folder / "node_modules", ignore_errors=True)
        _write_project(folder, host, packages)
        seconds = install()
        if len(list(folder.glob("node_modules/*/package.json"))) != count:
            raise InvalidRun("npm did not install every package")
        return seconds

    # Through a proxy, npm checks a certificate for an address against the name localhost.
    peer = site.peer(script, "localhost")
    yield compare(
        f"`npm ci` of {count} packages from an opened host",
        1.15,
        rounds,
        partial(afresh, HOST, site.brokered(script, OPENED, count)),
        ("passed through", partial(afresh, HOST, site.brokered(script, PASSED, count))),
        {
            "plain npm": partial(afresh, ADDRESS, site.plain(script)),
            PEER: peer if isinstance(peer, str) else partial(afresh, "localhost", peer),
        },
    )


@isolated
def stream(bench: Bench, rounds: int) -> Iterator[Line]:
    """Each event holds the time at which it was sent. A credential is spent, as for a model."""
    site = _Site(bench)
    read = 'read -r _ sent; now=$EPOCHREALTIME; cat >/dev/null; echo "clock $sent $now"'
    named, by_address = (
        f"set -eo pipefail; {_CURL} -N https://{at}/events | {{ {read}; }}"
        for at in (HOST, ADDRESS)
    )
    contenders = {"plain": site.plain(by_address), "ours": site.brokered(named, WITH_CREDENTIAL, 1)}
    if not isinstance(peer := site.peer(by_address), str):
        contenders[PEER] = peer
    times = race(contenders, rounds)
    yield Line(
        f"The way of the first event from an opened host, with {_PAUSE:g} s to the next",
        duration(times["ours"]),
        f"at most {duration([MOST_DELAY])} more than plain curl",
        statistics.median(times["ours"]) - statistics.median(times["plain"]) <= MOST_DELAY,
        f"plain curl {duration(times['plain'])}; "
        f"{PEER} {duration(times[PEER]) if PEER in times else peer}",
    )
