"""Many open connections, and a broker that is killed among them."""

import random
import resource
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from support import EXECBROKER, PYTHON, execbroker, records, tagged, wait_until
from support.network import echo, isolated, tcp_server

CONNECTIONS = 1000
DESCRIPTORS = 4096
LANES = [f"lane{number}.example" for number in range(4)]

# Opens connections until it has enough or is refused, and uses each again when it is told to.
HOLD = """
import socket, sys
def works(sock, number):
    sock.sendall(line := b"%d\\n" % number)
    return sock.recv(99) == line
held = []
try:
    while len(held) < int(sys.argv[1]):
        sock = socket.create_connection(("lane0.example", 80), 60)
        if not works(sock, len(held)):
            break
        held.append(sock)
except OSError:
    pass
print(len(held), flush=True)
input()
print(sum(works(sock, number) for number, sock in enumerate(held)), flush=True)
for sock in held:
    sock.shutdown(socket.SHUT_WR)
    assert sock.recv(1) == b""
    sock.close()
print(works(socket.create_connection(("lane0.example", 80), 60), 0))
"""

# Says its name on one new connection after another, for a bounded time.
CHURN = """
import socket, sys, time
end = time.monotonic() + 60
while time.monotonic() < end:
    with socket.create_connection((sys.argv[1], 80), 60) as sock:
        sock.sendall(sys.argv[1].encode() + b"\\n")
        sock.recv(1)
"""


@pytest.fixture
def broker(gate, home, workspace):
    """Starts `execbroker run` under a hard limit on descriptors, with the lanes allowed."""
    (folder := home / ".config/execbroker").mkdir(parents=True)
    pins = "".join(f'"{lane}" = "127.0.0.1"\n' for lane in LANES)
    (folder / "config.toml").write_text(f"[network.resolve]\n{pins}")
    (rules := folder / "soak.rules").write_text(f"host({LANES})\n")
    (workspace / "hold.py").write_text(HOLD)
    (workspace / "churn.py").write_text(CHURN)

    @contextmanager
    def start(script, log, descriptors=DESCRIPTORS):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # for the test's own server
        argv = ["prlimit", f"--nofile={descriptors}", *EXECBROKER, "run", "--gate", gate]
        argv += ["--rules", rules, "--audit", log, "-c", script]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(argv, cwd=workspace, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def allowed(log):
    return [record for record in records(log, "connect") if record["action"] == "allow"]


def threads(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("Threads:"))


@isolated
def test_a_thousand_connections_stay_open_and_each_is_on_record(broker, logs):
    log = logs / "log.jsonl"
    with tcp_server(echo, 80), broker(f"{PYTHON} hold.py {CONNECTIONS}", log) as process:
        assert process.stdout.readline() == f"{CONNECTIONS}\n", process.communicate("\n")
        assert (len(allowed(log)), records(log, "disconnect")) == (CONNECTIONS, [])
        assert threads(process.pid) < 10
        assert process.communicate("\n") == (f"{CONNECTIONS}\nTrue\n", "")
    ends = {record["connect"]: record for record in records(log, "disconnect")}
    assert len(ends) == CONNECTIONS + 1
    for number, record in enumerate(allowed(log)[:CONNECTIONS]):
        end = ends[record["seq"]]
        assert end["sent"] == end["received"] == 2 * len(f"{number}\n")
    assert execbroker("audit", "verify", log).returncode == 0


@isolated
def test_a_connection_beyond_the_descriptors_is_refused_and_harms_no_other(broker, logs):
    log = logs / "log.jsonl"
    script = f"{PYTHON} hold.py {CONNECTIONS}; exit 1"  # Only a failure is explained.
    with tcp_server(echo, 80), broker(script, log, 512) as process:
        held = int(process.stdout.readline())
        output, errors = process.communicate("\n")
    assert 100 < held < 256
    assert output == f"{held}\nTrue\n", errors
    assert "descriptors" in errors and "Traceback" not in errors
    assert execbroker("audit", "verify", log).returncode == 0


@isolated
def test_a_killed_broker_has_recorded_every_connection_that_got_through(broker, gate, logs):
    chance = random.Random(gate)
    for number in range(5):
        log, heard, tag = logs / f"{number}.jsonl", [], f"{logs}-{number}"

        def note(sock, heard=heard):
            with suppress(OSError):
                heard.append(sock.recv(99).decode().strip())

        script = f"for lane in {' '.join(LANES)}; do {PYTHON} churn.py $lane {tag} & done; wait"
        with tcp_server(note, 80) as server, broker(script, log) as process:
            wait_until(lambda heard=heard: set(heard) == set(LANES), 60)
            time.sleep(chance.uniform(0, 0.3))
            process.send_signal(signal.SIGKILL)
            wait_until(lambda tag=tag: not tagged(tag))
        recorded = Counter(record["host"] for record in allowed(log))
        assert Counter(filter(None, heard)) <= recorded
        assert server.connections <= recorded.total()
        sequence = [record["seq"] for record in records(log)]
        assert sequence == list(range(sequence[0], sequence[-1] + 1))
