"""A debugger gets nothing past the broker, and reaches only the commands of its own sandbox."""

# ruff: noqa: F811 (pytest finds an imported fixture by its name)

import errno
import select
import shutil
import socket
import subprocess

import anyio
import pytest

from execbroker import Verdict
from support import ROOT, records
from support.network import isolated
from support.tracing import build, built, gate, mark  # noqa: F401

each_way = pytest.mark.parametrize("way", ["memory", "registers"])
each_backend = pytest.mark.parametrize("sandbox", ["auto", "landlock"])
AWAIT_PID = "for _ in {1..6000}; do [ -e pid ] && break; sleep 0.01; done"
SEIZE = f"{AWAIT_PID}; debugger seize $(<pid); touch done"
REFUSALS = (b"seize: Operation not permitted\n", b"seize: No such process\n")
REASON = b"debugger can attach only to a traced process of its own sandbox"


@pytest.fixture(scope="session")
def compiled(built):
    return build(built / "debugger", (ROOT / "tests/support/debugger_stub.c").read_text())


@pytest.fixture(autouse=True)
def debugger(compiled, outside):
    return shutil.copy(compiled, outside)


@pytest.mark.promise("A debugger cannot change an exec once it is judged.", under="A debugger")
@each_way
def test_an_exec_is_judged_as_the_debugger_left_it(make_server, mark, workspace, logs, way):
    server = make_server('rule("mark", action="deny")')
    assert server.exec_blocking(f"debugger {way} exec /bin/true {mark}", timeout=60).exit_code == 0
    assert not (workspace / "made").exists()
    seen = {
        (record.get("path", record["program"]), record["action"])
        for record in records(logs, "exec")
    }
    assert seen >= {("/bin/true", "run"), (mark, "deny")}


@pytest.mark.promise("A debugger cannot redirect a checked file change.", under="A debugger")
@each_way
def test_a_file_change_is_judged_as_the_debugger_left_it(make_server, workspace, way):
    result = make_server().exec_blocking(f"debugger {way} open plain .envrc", timeout=60)
    assert (workspace / "plain").exists() and b".envrc" in result.stderr
    assert not (workspace / ".envrc").exists()


@pytest.mark.promise("A debugger cannot redirect a judged connection.", under="A debugger")
@each_way
@isolated
def test_a_connection_is_judged_as_the_debugger_left_it(make_server, logs, way):
    with socket.create_server(("127.0.0.1", 7001)), socket.create_server(("127.0.0.1", 7002)) as no:
        server = make_server(
            'host("localhost", port=7001)\nhost("localhost", port=7002, action="deny")'
        )
        server.exec_blocking(f"debugger {way} connect 7001 7002", timeout=60)
        assert not select.select([no], [], [], 0)[0]
    seen = {(record["port"], record["action"]) for record in records(logs, "connect")}
    assert seen == {(7001, "allow"), (7002, "deny")}


@pytest.mark.promise("A debugger cannot resume a process that is being judged.", under="A debugger")
@pytest.mark.anyio
async def test_a_process_that_waits_for_its_verdict_cannot_be_moved(make_server, mark, workspace):
    async def policy(request):
        if request.program != mark:
            return Verdict.run()
        (workspace / "asked").touch()
        while not (workspace / "tried").exists():
            await anyio.sleep(0.01)
        return Verdict.deny("no")

    result = await make_server(policy).exec(f"debugger hurry exec {mark}", timeout=60)
    requests = ("continue", "step", "call", "poke", "detach")
    expected = [f"{request}: No such process" for request in requests]
    assert result.stdout.decode().splitlines() == [*expected, "exited"]
    assert not (workspace / "made").exists()


@each_backend
@pytest.mark.anyio
async def test_it_reaches_another_command_of_the_session(make_server, sandbox):
    server = make_server(sandbox=sandbox)
    async with server.start_session() as session, anyio.create_task_group() as group:
        group.start_soon(session.exec, "debugger idle")
        result = await session.exec(SEIZE, timeout=60)
    assert result.output == b"seize: done\n"


@pytest.mark.promise("A debugger cannot attach to a keeper.", under="A debugger")
@each_backend
@pytest.mark.parametrize("keeper", ["$PPID", "$(cut -d' ' -f4 /proc/$PPID/stat)"])
def test_it_does_not_reach_a_keeper(make_server, sandbox, keeper):
    result = make_server(sandbox=sandbox).exec_blocking(f"debugger seize {keeper}; :", timeout=60)
    assert result.stdout == REFUSALS[0] and REASON in result.stderr


@pytest.mark.promise("A debugger cannot attach outside its sandbox.", under="A debugger")
@each_backend
def test_it_does_not_reach_a_process_outside(make_server, debugger, workspace, sandbox):
    with subprocess.Popen([debugger, "idle"], cwd=workspace):
        result = make_server(sandbox=sandbox).exec_blocking(SEIZE, timeout=60)
    assert result.stdout in REFUSALS and REASON in result.stderr


@pytest.mark.promise("A debugger cannot attach to an escalated command.", under="A debugger")
@each_backend
@pytest.mark.parametrize("terms", ["", "grant=grant(network=True)"])
@pytest.mark.parametrize("target", ["$(<pid)", "$!"], ids=["command", "wrapper"])
def test_it_does_not_reach_an_escalated_command(make_server, sandbox, terms, target):
    server = make_server(f'rule("debugger", ["idle"], action="escalate", {terms})', sandbox=sandbox)
    line = f"debugger idle & {AWAIT_PID}; debugger seize {target}; touch done; wait $!"
    result = server.exec_blocking(line, timeout=60)
    assert result.exit_code == 0 and result.stdout in REFUSALS


@pytest.mark.promise("A debugger cannot fake the kernel's permission.", under="A debugger")
@pytest.mark.parametrize("faked", ["", errno.EFAULT, 0])
def test_its_own_landlock_rules_hold(make_server, faked):
    line = f"debugger idle & {AWAIT_PID}; debugger confined $! {faked}; touch done; wait"
    assert make_server().exec_blocking(line, timeout=60).stdout == REFUSALS[0]


@pytest.mark.promise("A debugger cannot hide an argument from a filter.", under="A debugger")
def test_a_call_runs_with_the_first_argument_that_filters_see(make_server):
    """Only Arm keeps two copies of it, so `make test-vm` runs this too."""
    assert make_server().exec_blocking("debugger first exit", timeout=60).stdout == b"same\n"


def test_only_a_debugger_pays_for_debugging(make_server):
    result = make_server().exec_blocking("debugger cost", timeout=60)
    assert result.stdout == b"before: free\ndebugger: stops\ndetached: free\nchild: free\n"
