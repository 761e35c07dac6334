"""A sandbox's pids are not the machine's, and neither side takes one for the other."""

import os
import re
import subprocess

import pytest

from execbroker.sandbox.backends import first_pid

pytestmark = pytest.mark.parametrize("gate", ["trace"])
KILL = 'rule("kill", action="escalate")'


@pytest.fixture
def sleeper(workspace):
    for _ in range(1100):
        with subprocess.Popen(["sleep", "300"], cwd=workspace) as process:
            if is_fit := process.pid > 1020:  # A smaller argument is not taken for a pid.
                yield process
            process.kill()
        if is_fit:
            return


def begin_at(monkeypatch, *numbers):
    monkeypatch.setattr("execbroker.sandbox.backends.upkeep.first_pids", lambda: numbers)


def test_the_first_pid_is_far_from_the_machines(gate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda path: ["self", "1", "900", "31000"])
        chosen = first_pid.first_pids()
    assert chosen and all(abs(pid - used) > 3000 for pid in chosen for used in (1, 900, 31000))


def test_a_first_pid_that_the_kernel_refuses_is_passed_over(make_server, monkeypatch):
    begin_at(monkeypatch, 1 << 23, 20000, 10000)
    assert 20000 < int(make_server().exec_blocking("echo $$").stdout) < 20100


@pytest.mark.anyio
async def test_the_hint_for_an_escalated_command_has_the_right_pid(make_server):
    async with make_server(KILL).start_session() as session:
        failed = await session.exec("sleep 300 &>/dev/null & echo $! >p; env kill $!")
        pid = re.search(r"to name it there: use (\d+)", failed.hint)[1]
        gone = "timeout 60 tail -s 0.02 --pid $(<p) -f /dev/null"
        assert (await session.exec(f"env kill {pid} && {gone}")).exit_code == 0


@pytest.mark.promise(
    "A sandbox's pid never names another process outside.", page="reference/escalation.md"
)
def test_an_escalated_command_never_gets_a_pid_that_names_another(
    make_server, monkeypatch, sleeper
):
    begin_at(monkeypatch, sleeper.pid - 20)
    spawn = f"for i in {{1..20}}; do sleep 300 &>/dev/null & [ $! = {sleeper.pid} ] && break; done"
    result = make_server(KILL).exec_blocking(f"{spawn}; env kill {sleeper.pid}")
    assert b"another process has that number" in result.output and sleeper.poll() is None


@pytest.mark.promise("A process outside gets no signal.", page="reference/sandbox.md")
@pytest.mark.parametrize("sandbox", ["bwrap", "landlock"])
def test_a_neighbour_is_alive_but_gets_no_signal(make_server, sleeper, workspace, sandbox):
    (workspace / "x.pid").write_text(str(sleeper.pid))
    command = "p=$(<x.pid); kill -0 $p && ! kill $p && ! rm x.pid"
    result = make_server(sandbox=sandbox).exec_blocking(command)
    assert result.exit_code == 0 and sleeper.poll() is None, result.output


@pytest.mark.anyio
@pytest.mark.parametrize("isolate", [False, True])
async def test_only_an_isolated_session_ignores_another(
    make_server, monkeypatch, workspace, isolate
):
    begin_at(monkeypatch, 25000)
    async with make_server().start_session() as first:
        pid = int((await first.exec("sleep 300 &>/dev/null & echo $!")).stdout)
        begin_at(monkeypatch, 10000)
        async with make_server().start_session(workspace=workspace, isolate=isolate) as second:
            assert (await second.exec(f"kill -0 {pid}")).exit_code == isolate
