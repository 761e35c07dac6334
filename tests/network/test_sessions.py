"""Connections from real sessions, in a network that has only loopback."""

import errno
import platform
import socket
import subprocess
import threading

import anyio
import pytest

from execbroker import Answer, EscalateServer, Policy, SandboxError, Verdict
from support import ROOT, SLOWDOWN, execbroker, hosts, open_fds, records, require, wait_until
from support.hosts import NAMES, connects, python, said, traced, until
from support.network import certificate, echo, http_server, isolated, read_all, tcp_server

notices, serve = hosts.notices, hosts.serve


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@isolated
async def test_curl_reaches_an_allowed_name_and_both_ends_are_recorded(
    serve, gate, logs, outside, backend
):
    cert = certificate(outside, "a.example")
    with http_server(port=443, tls=cert), http_server(port=80) as plain:
        await serve().exec("true")
        before = open_fds()
        command = f"curl -sS --cacert {cert.path} https://A.example./ http://a.example/x"
        result = await serve('host("a.example")').exec(command)
        assert result.stdout == b"hello\nhello\n", result.stderr
        await until(lambda: open_fds() == before)
    assert plain.requests == [("a.example", "/x")]
    assert connects(logs) == [("a.example", 443, "allow"), ("a.example", 80, "allow")]
    (curl,) = [each for each in records(logs, "exec") if each["argv"][0] == "curl"]
    expected = (curl["seq"], curl["pid"]) if gate == "trace" else (None, None)
    assert {(each["exec"], each["pid"]) for each in records(logs, "connect")} == {expected}
    ends = records(logs, "disconnect")
    assert len(ends) == 2 and all(e["sent"] and e["received"] and "failure" not in e for e in ends)


@pytest.mark.promise(
    "With no rule, no host is reached, and the refusal is logged.", under="reach only the hosts"
)
@isolated
async def test_with_no_rule_a_refusal_is_one_line_with_the_rule(serve, gate, logs, notices):
    with http_server(port=80) as server:
        result = await serve().exec("curl -s http://a.example/ http://a.example/")
    assert result.exit_code and server.connections == 0
    assert connects(logs) == [("a.example", 80, "deny")] * 2
    (line,) = [each for each in said(result, notices).splitlines() if "may not connect" in each]
    assert ("curl" if gate == "trace" else "a program") in line and 'host("a.example"' in line


@pytest.mark.promise(
    "An allowed address does not lead to another name, nor an allowed name to a denied address.",
    under="reach only the hosts",
)
@isolated
async def test_another_name_in_the_greeting_must_be_allowed_too(serve, logs):
    with http_server(port=80) as server:
        async with serve('host("a.example")').start_session() as session:
            assert (await session.exec("curl -s -H 'Host: b.example' a.example")).exit_code
        assert server.requests == []
        failure = records(logs, "disconnect")[0]["failure"]
        assert "asked for b.example, which is not allowed" in failure
        await serve(f"host({list(NAMES)})").exec("curl -s -H 'Host: b.example' a.example")
        assert server.requests == [("b.example", "/")]


@pytest.mark.promise(
    "An allowed address does not lead to another name, nor an allowed name to a denied address.",
    under="reach only the hosts",
)
@isolated
async def test_a_denied_address_is_not_reached_through_a_name(serve, logs):
    with http_server(port=80) as server:
        await serve('host("a.example")\nhost("127.0.0.1", action="deny")').exec("curl a.example")
    assert server.connections == 0 and "denies" in records(logs, "disconnect")[0]["failure"]


@isolated
async def test_a_literal_address_and_a_range(serve, logs):
    with http_server(port=8001, address="0.0.0.0") as server:
        rules = 'host("127.0.0.9", port=8001)\nhost("192.0.2.0/24", port=8002)'
        result = await serve(rules).exec("curl -s 127.0.0.9:8001; curl -s 192.0.2.7:8002")
    assert result.stdout == b"hello\n" and server.connections == 1
    assert connects(logs) == [("127.0.0.9", 8001, "allow"), ("192.0.2.7", 8002, "allow")]
    ends = sorted(records(logs, "disconnect"), key=lambda each: each["connect"])
    assert "failure" not in ends[0] and "unreachable" in ends[1]["failure"]


@pytest.mark.parametrize("family", ["AF_INET", "AF_INET6"])
@isolated
async def test_the_peer_is_the_address_that_the_client_asked_for(serve, logs, family):
    client = f"""
address = socket.getaddrinfo("a.example", 7000, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][4][0]
address = address if "{family}" == "AF_INET" else "::ffff:" + address
sock = socket.socket(socket.{family})
sock.setblocking(False)
while sock.connect_ex((address, 7000)) not in (0, {errno.EISCONN}):
    pass
sock.setblocking(True)
assert sock.getpeername()[:2] == (address, 7000), sock.getpeername()
sock.sendall(b"ping")
sock.shutdown(socket.SHUT_WR)
print(sock.makefile().read())
"""
    with tcp_server(echo, 7000):
        result = await serve('host("a.example", port=7000)').exec(
            python(client), timeout=30 * SLOWDOWN
        )
    assert result.stdout == b"ping\n", result.stderr
    assert len(connects(logs)) == 1


@traced
@isolated
async def test_a_blocking_connect_learns_that_the_server_is_down(serve):
    client = 'print(socket.socket().connect_ex(("a.example", 80)))'
    assert int((await serve('host("a.example")').exec(python(client))).stdout) == errno.ECONNREFUSED


@traced
@isolated
async def test_a_client_that_never_completes_its_connection_is_given_up(serve, logs, monkeypatch):
    monkeypatch.setattr("execbroker.network.redirect._PATIENCE", 0.05)
    client = """
sock = socket.socket(socket.AF_INET6)
sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
print(sock.connect_ex(("::ffff:" + socket.gethostbyname("a.example"), 80)))
"""
    with tcp_server(echo, 80):
        async with serve('host("a.example")').start_session() as session:
            assert int((await session.exec(python(client))).stdout) == errno.ENETUNREACH
            await until(lambda: records(logs, "disconnect"))
    assert "did not complete" in records(logs, "disconnect")[0]["failure"]


@isolated
async def test_the_end_of_each_connection_is_recorded_while_the_session_goes_on(serve, logs):
    with http_server(port=80):
        async with serve('host("a.example")').start_session() as session:
            result = await session.exec("curl -sH 'Connection: close' 'a.example/[1-30]'")
            await until(lambda: len(records(logs, "disconnect")) == 30)
    assert result.stdout == b"hello\n" * 30
    ends = records(logs, "disconnect")
    assert sorted(e["connect"] for e in ends) == [c["seq"] for c in records(logs, "connect")]
    assert not any("failure" in end for end in ends)


@isolated
async def test_the_last_bytes_of_a_command_arrive_after_it_has_gone(serve):
    got = []
    with tcp_server(lambda sock: got.append(len(read_all(sock))), 7000):
        command = "head -c 3000000 /dev/zero > /dev/tcp/a.example/7000"
        await serve('host("a.example", port=7000)').exec(command)
        assert wait_until(lambda: got) == [3000000]


@isolated
async def test_udp_and_traffic_within_the_sandbox_are_not_recorded(serve, logs, notices):
    client = """
for family, address in (socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"):
    server = socket.create_server(("", 0), family=family)
    socket.create_connection((address, server.getsockname()[1]))
print(socket.socket().connect_ex(("127.0.0.1", 9)))
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.connect(("a.example", 80))
udp.send(b"x")
udp.recv(1)
"""
    result = await serve('host("a.example")').exec(python(client), timeout=30 * SLOWDOWN)
    assert int(result.stdout) == errno.ECONNREFUSED and b"ConnectionRefused" in result.stderr
    assert connects(logs) == notices == []


@isolated
async def test_a_rule_for_localhost_opens_one_port_of_the_machine(serve, gate, logs, notices):
    with http_server(port=5432), http_server(port=5433) as other:
        command = "curl -s localhost:5432 127.0.0.1:5432 localhost:5433"
        result = await serve('host("localhost", port=5432)').exec(command)
    assert result.stdout == b"hello\nhello\n" and other.connections == 0
    assert connects(logs)[:2] == [("localhost", 5432, "allow")] * 2
    if gate == "trace":
        assert 'host("localhost", port=5433)' in said(result, notices)


@traced
@isolated
async def test_a_listener_inside_wins_over_a_rule_for_localhost(serve, logs):
    client = """
server = socket.create_server(("", 5432))
socket.create_connection(("localhost", 5432)).send(b"inside")
print(server.accept()[0].recv(9).decode())
"""
    with tcp_server(echo, 5432) as machine:
        result = await serve('host("localhost", port=5432)').exec(
            python(client), timeout=30 * SLOWDOWN
        )
    assert (result.stdout, machine.connections, connects(logs)) == (b"inside\n", 0, [])


DEV_SERVER = python("""
server = socket.create_server(("127.0.0.1", 3000))
open("ready", "w").close()
for _ in range(int(sys.argv[1])):
    with server.accept()[0] as client:
        client.recv(999)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\ndev")
""")


@isolated
async def test_a_dev_server_is_reached_from_the_machine_the_sandbox_and_a_grant(
    serve, logs, workspace
):
    rules = 'rule("curl", action="escalate", grant=grant(hosts=["a.example"]))'
    async with serve(rules, expose=[3000]).start_session() as session:
        assert subprocess.run(["curl", "-s", "127.0.0.1:3000"]).returncode == 7
        async with anyio.create_task_group() as group:
            group.start_soon(session.exec, f"{DEV_SERVER} 3")
            await until(lambda: records(logs, "expose"))
            assert (await anyio.run_process(["curl", "-s", "127.0.0.1:3000"])).stdout == b"dev"
            assert (await session.exec("curl -sS localhost:3000")).output == b"dev"
            inside = "exec 3<>/dev/tcp/127.0.0.1/3000; echo >&3; tail -c3 <&3"
            assert (await session.exec(inside)).output == b"dev"
        await until(lambda: len(records(logs, "expose")) == 2)
        socket.create_server(("127.0.0.1", 3000)).close()
    assert [each["action"] for each in records(logs, "expose")] == ["open", "close"]
    assert connects(logs) == []


@pytest.mark.promise("A grant's hosts are its command's alone.", under="reach only the hosts")
@isolated
async def test_the_sandbox_cannot_pose_as_a_service_that_a_grant_names(serve, workspace):
    rules = 'rule("curl", action="escalate", grant=grant(hosts=["localhost:3000"]))'
    with http_server(port=3000):
        command = f"{DEV_SERVER} 1 & until [ -e ready ]; do sleep .01; done; curl -s localhost:3000"
        assert (await serve(rules).exec(command, timeout=30 * SLOWDOWN)).stdout == b"hello\n"


@pytest.mark.promise("A grant's hosts are its command's alone.", under="reach only the hosts")
@isolated
async def test_only_the_granted_command_has_the_grants_hosts(serve, gate, logs):
    rules = 'host("b.example")\nrule("env", action="escalate", grant=grant(hosts=["a.example"]))'
    rules += '\nrule("curl", action="escalate", grant=grant(hosts=["a.example"]))'
    fetch = "exec 3<>/dev/tcp/a.example/80 && printf 'GET /no HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3"
    with http_server(port=80) as server:
        async with serve(rules).start_session() as session:
            assert (await session.exec("curl -s a.example b.example")).stdout == b"hello\nhello\n"
            await session.exec(fetch)
            if gate == "trace":
                await session.exec(["env", "bash", "-c", fetch])
    assert server.requests == [("a.example", "/"), ("b.example", "/")]
    assert connects(logs)[-1] == ("a.example", 80, "deny")


@isolated
async def test_parallel_connections_share_one_question_and_the_client_is_not_frozen(
    serve, workspace
):
    questions = []

    async def approver(question):
        questions.append(question.connection)
        await until((workspace / "all-begun").exists)
        return Answer("session")

    client = """
socks = [socket.create_connection(("a.example", 80), 30) for _ in range(20)]
open("all-begun", "w").close()
print(sum(sock.send(b"\\0") and len(sock.recv(1)) for sock in socks))
"""
    with tcp_server(echo, 80):
        result = await serve("default_host(ask=True)", approver=approver).exec(python(client))
    assert result.stdout == b"20\n", result.stderr
    assert [(each.host, each.port) for each in questions] == [("a.example", 80)]


@traced
@pytest.mark.parametrize("timeout", [None, 30])
@isolated
async def test_a_signal_reaches_a_client_that_waits_and_withdraws_its_question(
    serve, logs, workspace, timeout
):
    async def approver(question):
        (workspace / "asked").touch()
        await anyio.sleep_forever()

    client = python(f'socket.create_connection(("a.example", 80), {timeout}).recv(1)')
    command = f"{client} & until [ -e asked ]; do sleep .01; done; kill $!; wait $!; echo $?"
    async with serve("default_host(ask=True)", approver=approver).start_session() as session:
        assert (await session.exec(command, timeout=30 * SLOWDOWN)).stdout == b"143\n"
        await until(lambda: connects(logs) == [("a.example", 80, "deny")])


@traced
@isolated
async def test_a_blocking_connect_starts_again_after_a_signal_that_is_handled(serve, workspace):
    async def decide(connection):
        if not (workspace / "asked").exists():
            (workspace / "asked").touch()
            await anyio.sleep_forever()
        return Verdict.run()

    (workspace / "client.c").write_text("""
        #include <fcntl.h>
        #include <netdb.h>
        #include <signal.h>
        #include <unistd.h>
        static void handle(int number) { creat("handled", 0600); }
        int main(void) {
            struct addrinfo *to;
            char byte;
            int fd = socket(AF_INET, SOCK_STREAM, 0);
            getaddrinfo("a.example", "80", 0, &to);
            signal(SIGALRM, handle);
            if (fork() == 0) {
                while (access("asked", F_OK))
                    usleep(50000);
                return kill(getppid(), SIGALRM);
            }
            return connect(fd, to->ai_addr, 16) || write(fd, "", 1) != 1 || read(fd, &byte, 1) != 1;
        }""")
    subprocess.run(["cc", "-o", "client", "client.c"], cwd=workspace, check=True)
    with tcp_server(echo, 80) as server:
        result = await serve(connect_policy=decide).exec("./client", timeout=30 * SLOWDOWN)
    assert (result.exit_code, server.connections) == (0, 1) and (workspace / "handled").exists()


@isolated
async def test_a_rule_is_removed_while_a_connection_is_open(serve, logs, workspace, outside):
    (rules := outside / "a.rules").write_text(f"host({list(NAMES)})")
    client = """
a, b = (socket.create_connection((name, 80)) for name in ("a.example", "b.example"))
a.send(b"\\0"), a.recv(1), b.send(b"\\0"), b.recv(1), open("open", "w").close()
try:
    a.recv(1)
except ConnectionResetError:
    print(b.send(b"x") and b.recv(1).decode())
"""

    async def remove_rule(session):
        await until((workspace / "open").exists)
        rules.write_text('host("b.example")')
        await session.reload_rules()

    with tcp_server(echo, 80):
        server = serve(Policy.load(rules))
        async with server.start_session() as session, anyio.create_task_group() as group:
            group.start_soon(remove_rule, session)
            assert (await session.exec(python(client), timeout=30 * SLOWDOWN)).stdout == b"x\n"
    assert "no longer" in records(logs, "disconnect")[0]["failure"]
    await until(lambda: "execbroker-relay" not in [each.name for each in threading.enumerate()])


@isolated
async def test_a_reload_gives_a_session_its_first_hosts(serve, outside):
    (rules := outside / "a.rules").write_text("")
    with http_server(port=80), http_server(port=8000):
        async with serve(Policy.load(rules), watch_rules=True).start_session() as session:
            command = "curl -4s http://a.example/ http://127.0.0.1:8000/"
            assert (await session.exec(command)).stdout == b""
            rules.write_text('host("a.example")\nhost("localhost", port=8000)')
            assert (await session.exec(command)).stdout == b"hello\nhello\n"


@traced
@isolated
async def test_connections_beyond_the_budget_fail_and_the_session_goes_on(serve, monkeypatch):
    monkeypatch.setattr("execbroker.wire.budget.MAX_DESCRIPTORS", 8)
    client = "socks = [socket.socket() for _ in range(6)]\n"
    client += 'print(*(sock.connect_ex(("a.example", 80)) for sock in socks))'
    with tcp_server(echo, 80):
        result = await serve('host("a.example")').exec(python(client))
    assert list(map(int, result.stdout.split())) == [0] * 4 + [errno.ENOBUFS] * 2


@pytest.mark.promise(
    "Where hosts cannot be enforced, rules give no network.", under="reach only the hosts"
)
@isolated
async def test_a_relay_that_cannot_be_set_up_leaves_no_network(serve, notices, monkeypatch):
    monkeypatch.setattr("execbroker.network.sandbox_side.NAME_SERVER", "192.0.2.1")
    with http_server(port=80) as server:
        result = await serve('host("a.example")').exec("curl -s a.example")
    assert result.exit_code and server.connections == 0 and "cannot be set up" in notices[0]


@pytest.mark.promise(
    "Where hosts cannot be enforced, rules give no network.", under="reach only the hosts"
)
@traced
@isolated
async def test_a_backend_that_cannot_enforce_hosts_gives_none(serve, notices, workspace):
    with pytest.raises(SandboxError, match="need bubblewrap or a container"):
        EscalateServer(workspace=workspace, sandbox="landlock", allow_hosts=["a.example"])
    with http_server(port=80) as server:
        async with serve('host("localhost", port=80)', sandbox="landlock").start_session() as s:
            assert (await s.exec("true")).stderr == b"" and not notices
            assert all([(await s.exec("curl -s 127.0.0.1")).exit_code for _ in range(2)])
    assert server.connections == 0 and sum("have no effect" in each for each in notices) == 1


@isolated
def test_doctor_tries_a_connection(gate, workspace):
    done = execbroker("doctor", "--gate", gate, cwd=workspace)
    assert b"ok    network    a trial connection was judged" in done.stdout


@traced
@pytest.mark.parametrize("way", ["own-filter", "i386", "socketcall"])
@isolated
async def test_connect_is_seen_however_it_is_made(serve, logs, workspace, way):
    source = ROOT / "tests/support/odd_connect.c"
    if way != "own-filter" and platform.machine() != "x86_64":
        return pytest.skip("only x86-64 has these calls")
    subprocess.run(["cc", "-no-pie", "-o", "client", source], cwd=workspace, check=True)
    if way != "own-filter":
        plain = subprocess.run([workspace / "client", way]).returncode
        require(plain == errno.ECONNREFUSED, "this kernel has no 32-bit system calls")
    with tcp_server(echo, 80) as server:
        assert (await serve().exec(f"./client {way}")).exit_code == errno.ECONNREFUSED
        assert (await serve('host("localhost", port=80)').exec(f"./client {way}")).exit_code == 0
    assert server.connections == 1
    assert sorted(action for *_, action in connects(logs)) == ["allow", "deny"]
