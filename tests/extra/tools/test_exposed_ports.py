"""An exposed port is the machine's port, as it would be in bash."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from urllib.request import urlopen

import pytest

from support import EXECBROKER, PYTHON, SLOWDOWN, execbroker, require, script, wait_until
from support.network import http_server, isolated

PORT = 5173
LOOPBACK = ("127.0.0.1", "::1")
BUSY = "EADDRINUSE"

# It runs each line that it is sent, and answers with "ok" or the name of an errno.
PUPPET = """
import errno, os, sys, threading, time
from socket import *
def new(host, *options, kind=SOCK_STREAM):
    sock = socket(AF_INET6 if ":" in host else AF_INET, kind)
    for option in options:
        sock.setsockopt(*option)
    return sock
REUSE, SHARE = (SOL_SOCKET, SO_REUSEADDR, 1), (SOL_SOCKET, SO_REUSEPORT, 1)
def bind(host="127.0.0.1", port=5173, *options, **more):
    sock = new(host, *options, **more)
    sock.bind((host, port))
    return sock
def serve(name, sock):
    sock.listen()
    def answer():
        while True:
            try:
                with sock.accept()[0] as client:
                    client.sendall(name.encode())
            except ConnectionError:
                pass
            except OSError:
                return
    threading.Thread(target=answer, daemon=True).start()
    return sock
def stop(sock):
    sock.shutdown(SHUT_RDWR)
    sock.close()
print("ready", flush=True)
for line in sys.stdin:
    try:
        exec(line)
        print("ok", flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""


class Session:
    def __init__(self, process):
        self.process = process

    def send(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    def hear(self):
        assert select.select([self.process.stdout], [], [], 60 * SLOWDOWN)[0]
        return self.process.stdout.readline().decode().strip()

    def __call__(self, line):
        self.send(line)
        return self.hear()


@pytest.fixture
def sessions(scratch):
    """Starts sessions, each in a workspace of its own, by default around a puppet."""

    @contextmanager
    def start(count=1, *flags, argv=None, verb="run"):
        command = [*EXECBROKER, verb, "--expose", f"{PORT}-{PORT + 9}", *flags, "--"]
        command += argv or [PYTHON, "-IS", "-c", PUPPET]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with ExitStack() as stack:
            found = []
            for number in range(count):
                (folder := scratch / f"project{number}").mkdir(exist_ok=True)
                (folder / "name").write_text(str(number))
                process = subprocess.Popen(command, cwd=folder, bufsize=0, **pipes)
                stack.enter_context(process)
                stack.callback(process.terminate)
                found.append(Session(process))
            assert argv or all(each.hear() == "ready" for each in found)
            yield found

    return start


def reach(host="127.0.0.1", port=PORT):
    with socket.create_connection((host, port), 60 * SLOWDOWN) as client:
        return client.makefile().read()


def machine_server(host, port=PORT):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def is_free(port=PORT):
    with suppress(OSError), machine_server("127.0.0.1", port), machine_server("::1", port):
        return True
    return False


@isolated
def test_a_port_that_is_busy_at_any_address_of_localhost_fails_the_bind(sessions):
    hosts = ("0.0.0.0", "127.0.0.1", "::", "::1")
    with sessions() as (session,):
        for theirs, ours in zip(hosts, reversed(hosts), strict=True):
            with machine_server(theirs):
                assert session(f"bind({ours!r})") == BUSY
                assert session(f"bind({theirs!r}, {PORT}, REUSE, SHARE)") == BUSY
            assert session(f"s = serve({ours!r}, bind({ours!r}, {PORT}, REUSE))") == "ok"
            assert [reach(host) for host in LOOPBACK] == [ours] * 2
            assert session("stop(s)") == "ok"
            wait_until(is_free)
        assert session.process.communicate()[1] == b""  # It has succeeded, so nothing is said.


@isolated
def test_of_three_sessions_that_bind_at_once_exactly_one_gets_the_port(sessions):
    with sessions(3) as three:
        for _ in range(5):  # After the first round, connections linger in TIME_WAIT.
            for number, each in enumerate(three):
                each.send(f"s = serve('{number}', bind('127.0.0.1', {PORT}, REUSE))")
            results = [each.hear() for each in three]
            assert sorted(results) == [BUSY, BUSY, "ok"]
            winner = results.index("ok")
            assert [reach(host) for host in LOOPBACK] == [str(winner)] * 2
            assert three[winner]("stop(s)") == "ok"
            wait_until(is_free)


@isolated
def test_a_bind_with_no_listen_holds_the_port_and_takes_no_connection(sessions):
    with sessions(2) as (one, other):
        assert one("s = bind()") == "ok"
        assert other("bind()") == BUSY and not is_free()
        with pytest.raises(ConnectionRefusedError):
            reach()
        assert one("s.close()") == "ok"
        wait_until(is_free)
        assert other("s = bind()") == "ok"


@isolated
def test_probes_restarts_and_workers_in_one_session(sessions):
    with sessions() as (session,):
        probe = f"[bind(h, {PORT}, REUSE).listen() for h in ('0.0.0.0', '::', '::1', '127.0.0.1')]"
        assert session(probe) == "ok"
        for name in "abcde":
            assert session(f"s = serve({name!r}, bind('::', {PORT}, REUSE))") == "ok"
            assert reach() == name and session("stop(s)") == "ok"

        workers = f"w = [serve('w', bind('0.0.0.0', {PORT + 1}, SHARE)) for _ in range(20)]"
        assert session(workers) == "ok"
        assert session("[stop(each) for each in w[:-1]]") == "ok"
        assert reach(port=PORT + 1) == "w" and session("stop(w[-1])") == "ok"
        wait_until(lambda: is_free(PORT + 1))

        for host in LOOPBACK:
            assert session(f"serve({host!r}, bind({host!r}, {PORT + 2}))") == "ok"
        assert tuple(reach(host, PORT + 2) for host in LOOPBACK) == LOOPBACK


@isolated
def test_a_socket_that_moves_on_holds_only_the_port_that_it_got(sessions):
    with sessions() as (session,):
        assert session("first, s = bind(), new('')") == "ok"
        assert session(f"s.bind(('', {PORT}))") == BUSY
        assert session(f"s.bind(('', {PORT + 1})); serve('s', s); first.close()") == "ok"
        assert session(f"s.bind(('', {PORT + 2}))") == "EINVAL"
        wait_until(is_free)
        assert reach(port=PORT + 1) == "s" and is_free(PORT + 2)


@isolated
def test_udp_port_0_and_other_ports_stay_the_sandboxes_own(sessions):
    with sessions() as (session,), machine_server("0.0.0.0"), machine_server("0.0.0.0", 7000):
        assert session("u = bind(kind=SOCK_DGRAM)") == "ok"
        assert session("serve('any', bind(port=0))") == "ok"
        assert session("serve('private', bind(port=7000))") == "ok"
        assert session("serve('private', bind(port=7001)); bind()") == BUSY
        assert is_free(7001)


@isolated
def test_a_port_follows_a_forked_server_and_is_given_back_when_that_or_the_broker_dies(sessions):
    with sessions() as (session,):
        assert session(f"s = bind('::', {PORT}, REUSE)") == "ok"
        fork = "pid = os.fork() or (serve('child', s), time.sleep(600)); s.close()"
        assert session(fork) == "ok"

        def answers():
            with suppress(ConnectionRefusedError):
                return reach()

        assert wait_until(answers) == "child"
        assert session("os.kill(pid, 9)") == "ok"
        wait_until(is_free)
        assert session(f"serve('again', bind('::', {PORT}, REUSE))") == "ok" and not is_free()
        os.kill(session.process.pid, signal.SIGKILL)
        wait_until(is_free)


@isolated
def test_a_granted_command_shares_the_ports_with_the_session(sessions, outside):
    (rules := outside / "r.rules").write_text(
        'rule("nice", action="escalate", grant=grant(hosts=["a.example"]))'
    )
    (puppet := outside / "puppet").write_text(PUPPET)
    run = f"{PYTHON} -IS {puppet}"
    command = f"{run} <<<'serve(\"\", bind()); time.sleep(600)' >/dev/null & read; nice {run}"
    flags = ("--rules", str(rules), "--read", str(puppet))
    with sessions(1, *flags, argv=["bash", "-c", command]) as (session,):
        wait_until(
            lambda: subprocess.run(["bash", "-c", f": </dev/tcp/::1/{PORT}"]).returncode == 0
        )
        assert session("") == "ready"
        assert session("bind()") == BUSY
        assert session(f"serve('granted', bind(port={PORT + 1}))") == "ok"
        assert reach(port=PORT + 1) == "granted"


@isolated
def test_the_agents_own_sandbox_has_the_machines_ports_too(sessions, home, outside, monkeypatch):
    script(home / ".config/execbroker/agents/helper.toml", "", None)
    script(home / ".config/execbroker/rules/own.rules", "", None)
    script(outside / "helper", PUPPET, "#!/usr/bin/python3")
    monkeypatch.setenv("PATH", f"{outside}:/usr/bin:/bin")
    with machine_server("::1"), sessions(argv=["helper"], verb="agent") as (agent,):
        assert agent.hear() == "ready" and agent("bind()") == BUSY
        assert agent(f"serve('agent', bind(port={PORT + 1}))") == "ok"
        assert reach(port=PORT + 1) == "agent"


@isolated
def test_http_server_fails_as_in_bash_and_one_line_says_why(workspace):
    argv = [sys.executable, "-m", "http.server", str(PORT)]
    with http_server(port=PORT):
        plain = subprocess.run(argv, cwd=workspace, capture_output=True, timeout=60 * SLOWDOWN)
        done = execbroker("run", "--expose", str(PORT), "--", *argv, cwd=workspace)
    *theirs, ours = done.stderr.splitlines()
    assert (done.returncode, theirs) == (1, plain.stderr.splitlines())
    assert f"port {PORT}: it is exposed on this machine, and is in use there" in ours.decode()


NODE = """
const server = require("http").createServer((_, out) => out.end(require("fs").readFileSync("name")))
let port = 5173
server.on("error", error => { if (error.code != "EADDRINUSE") throw error; server.listen(++port) })
server.listen(port, () => console.log(JSON.stringify(`http://localhost:${port}/`)))
"""


@isolated
def test_node_servers_move_on_and_each_url_works_when_it_is_announced(sessions):
    require(shutil.which("node"), "needs Node")
    with machine_server("::1"), sessions(3, argv=["node", "-e", NODE]) as three:
        urls = []
        for number, each in enumerate(three):
            urls.append(json.loads(each.hear()))
            with urlopen(urls[-1], timeout=60 * SLOWDOWN) as page:
                assert page.read() == b"%d" % number
    assert sorted(urls) == [f"http://localhost:{PORT + n}/" for n in (1, 2, 3)]


@isolated
def test_the_shell_gate_says_at_once_that_the_port_leads_elsewhere(sessions):
    with sessions(1, "--gate", "shell") as (session,):
        with machine_server("::1"):
            assert session("s = serve('late', bind())") == "ok"
            stderr = session.process.stderr
            assert select.select([stderr], [], [], 60 * SLOWDOWN)[0]
            assert f"port {PORT} is not exposed (Address already" in stderr.readline().decode()
        wait_until(
            lambda: subprocess.run(["bash", "-c", f": </dev/tcp/::1/{PORT}"]).returncode == 0
        )
        assert reach() == "late" and session("stop(s)") == "ok"
        wait_until(is_free)
