"""However a session ends, nothing of it is left."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from execbroker import BrokerError, CommandExecutor, SandboxError, Verdict
from execbroker.sandbox.scratch import sessions_folder
from support import open_fds, records, sleeping, tagged, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]

# Without `children`, the shell that `env` starts would return to the sandbox.
RULES = 'rule("env", action="escalate", children=["*"])'
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
both_places = pytest.mark.parametrize("sandbox", ["bwrap", "none"])


def is_removed(tmpdir):
    """Whether a session's TMPDIR is gone, and with it the folder that is named after it."""
    return not tmpdir.exists() and not list(Path(sessions_folder()).glob(f"*-{tmpdir.name}"))


def ancestors(pid):
    found = []
    with suppress(OSError):
        while pid := int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]):
            found.append(pid)
    return found


def children():
    """Of this process, zombies included."""
    while True:
        # A thread that ends meanwhile hands its children to another, so then look again.
        with suppress(FileNotFoundError, ProcessLookupError):
            lists = Path("/proc/self/task").glob("*/children")
            return {pid for path in lists for pid in path.read_text().split()}


def keepers_above(pid):
    """The job keeper, then the root keeper."""
    line = ancestors(pid)
    ours = line[: line.index(os.getpid())]
    return [p for p in ours if Path(f"/proc/{p}/comm").read_text().startswith("execbroker-keep")]


def is_asleep(pid):
    return "(sleeping)" in Path(f"/proc/{pid}/status").read_text()


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


class Tree:
    """Six sleepers: plain, setsid and double-forked, in the sandbox and escalated."""

    def __init__(self):
        self.tag = f"600.{int.from_bytes(os.urandom(6))}"
        self.sleep = f"sleep {self.tag}"
        three = f'trap "" TERM HUP; setsid {self.sleep} & ({self.sleep} &); {self.sleep}; :'
        self.script = f"/usr/bin/env sh -c '{three}' & {three}"

    def sleepers(self):
        return sleeping(self.tag)

    def grown(self):
        return len(self.sleepers()) == 6


@pytest.fixture
def tree():
    tree = Tree()
    yield tree
    for pid in tagged(tree.tag):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Census:
    """What this process holds, to compare with later."""

    def __init__(self, tree):
        gc.collect()
        self._tree = tree
        self._before = self._take()

    def _take(self):
        tasks = len(anyio.get_running_tasks())
        return open_fds(), children(), tasks, tagged(self._tree.tag)

    def unchanged(self):
        return self._take() == self._before

    async def check(self):
        await anyio.wait_all_tasks_blocked()
        assert self._take() == self._before


async def tmpdir_of(session):
    path = Path(os.fsdecode((await session.exec(': >"$TMPDIR/x"; printf %s "$TMPDIR"')).stdout))
    assert (path / "x").exists()
    return path


@pytest.mark.promise(
    "Escalated processes end with the session, the application, a timeout or `kill()`.",
    page="reference/library.md",
)
@both_loops
@both_places
async def test_leaving_ends_everything(make_server, tree, sandbox, logs):
    census = Census(tree)
    async with make_server(RULES, sandbox=sandbox).start_session() as session:
        tmpdir = await tmpdir_of(session)
        process = await session.spawn(tree.script, fds={})
        await until(tree.grown)
    assert not tagged(tree.tag)
    assert is_removed(tmpdir)
    assert await process.wait() == 137
    assert records(logs)[-1]["event"] == "seal"
    await census.check()


@both_loops
@both_places
async def test_a_cancel_scope_ends_everything(make_server, tree, sandbox):
    census = Census(tree)
    async with anyio.create_task_group() as group:
        group.start_soon(make_server(RULES, sandbox=sandbox).exec, tree.script)
        await until(tree.grown)
        group.cancel_scope.cancel()
    assert not tagged(tree.tag)
    await census.check()


@pytest.mark.heavy_after(4)
@both_places
@pytest.mark.parametrize("whom", ["caller", "caller, again and again", "every task"])
async def test_asyncios_own_cancel_ends_everything(make_server, tree, sandbox, whom):
    census, others = Census(tree), asyncio.all_tasks()
    task = asyncio.create_task(make_server(RULES, sandbox=sandbox).exec(tree.script))
    await until(tree.grown)
    for victim in asyncio.all_tasks() - others if whom == "every task" else [task]:
        victim.cancel()
    while "again" in whom and task.cancel():
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task
    if whom == "caller":
        assert not tagged(tree.tag)
    await until(census.unchanged)


async def test_asyncios_own_cancel_at_each_step_of_start_up_leaves_nothing(make_server, tree):
    server, census, kept = make_server(), Census(tree), []
    for steps in range(1, 14):
        task = asyncio.create_task(server.exec(tree.sleep))
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        kept.append(caught)  # its traceback keeps the session from being dropped
        await census.check()


@both_loops
async def test_a_deadline_during_start_up_leaves_nothing(make_server, tree):
    server, census = make_server(RULES), Census(tree)
    for seconds in (0, 0.001, 0.005, 0.01, 0.02, 0.04, 0.08):
        with anyio.move_on_after(seconds):
            await server.exec(tree.script)
        await census.check()


@both_loops
async def test_leaving_while_other_tasks_wait_for_the_sandbox_refuses_them(make_server, tree):
    async def refused(session):
        with pytest.raises(BrokerError, match="the session is closed"):
            await session.exec(tree.sleep)

    class Slow(CommandExecutor):
        def sandbox_argv(self, argv, writable):
            return ["/bin/sh", "-c", 'sleep 0.5; exec "$@"', "sh", *argv]

    census, server = Census(tree), make_server(executor=Slow())
    async with anyio.create_task_group() as group, server.start_session() as session:
        for _ in range(3):
            group.start_soon(refused, session)
        await anyio.wait_all_tasks_blocked()
    await census.check()


@both_loops
async def test_a_sandbox_that_never_starts_does_not_outlast_a_timeout(
    make_server, tree, monkeypatch
):
    class Stuck(CommandExecutor):
        def sandbox_argv(self, argv, writable):
            return ["/bin/sleep", tree.tag]

    for name in ("runtime.launch.PATIENCE", "keeper.root.PATIENCE", "keeper.root._LAST_CHANCE"):
        monkeypatch.setattr(f"execbroker.{name}", 0.05)
    census = Census(tree)
    with pytest.raises(SandboxError, match="did not start within"):
        await make_server(executor=Stuck()).exec("true", timeout=0.05)
    await census.check()


@both_loops
@both_places
async def test_dropping_ends_everything(make_server, tree, sandbox):
    census = Census(tree)
    session = await make_server(RULES, sandbox=sandbox).start_session().__aenter__()
    tmpdir = await tmpdir_of(session)
    await session.spawn(tree.script, fds={})
    await until(tree.grown)
    del session
    await until(census.unchanged)
    assert is_removed(tmpdir)


@both_loops
async def test_leaving_cancels_a_policy_that_is_still_thinking(make_server, tree, workspace):
    asked = anyio.Event()

    async def policy(request):
        asked.set()
        await anyio.sleep_forever()
        return Verdict.run()

    census = Census(tree)
    async with make_server(policy).start_session() as session:
        await session.spawn("touch marker", fds={})
        await asked.wait()
    await census.check()
    assert not (workspace / "marker").exists()


HOST = """
import os, sys, anyio
from execbroker import EscalateServer, Policy

async def main():
    server = EscalateServer(Policy.parse(rules), gate=gate, sandbox=sandbox)
    global session
    session = await server.start_session().__aenter__()
    await session.spawn("echo $TMPDIR;" + os.environ.pop("SCRIPT"), fds={1: 1})
    await anyio.to_thread.run_sync(sys.stdin.read)

rules, gate, sandbox, loop = sys.argv[1:]
anyio.run(main, backend=loop)
"""


@pytest.mark.promise(
    "Escalated processes end with the session, the application, a timeout or `kill()`.",
    page="reference/library.md",
)
@both_places
@pytest.mark.parametrize("end", ["kill -9", "kill -9, keepers stopped", "asyncio", "trio"])
def test_the_end_of_the_host_ends_everything(make_server, gate, tree, sandbox, workspace, end):
    loop = "trio" if end == "trio" else "asyncio"
    with subprocess.Popen(
        [sys.executable, "-c", HOST, RULES, gate, sandbox, loop],
        cwd=workspace,
        env=os.environ | {"SCRIPT": tree.script},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as host:
        tmpdir = Path(os.fsdecode(host.stdout.readline().strip()))
        wait_until(tree.grown)
        keepers = [keepers_above(pid) for pid in tree.sleepers()]
        if "stopped" in end:
            for pid in dict.fromkeys(pid for pair in keepers for pid in reversed(pair)):
                os.kill(pid, signal.SIGSTOP)
        if "kill" in end:
            host.kill()
    assert host.returncode == (-9 if "kill" in end else 0)
    wait_until(lambda: not tagged(tree.tag))
    wait_until(lambda: not {pid for pair in keepers for pid in pair} & set(tagged("-keeper")))
    if "kill" in end:
        make_server().exec_blocking("true")  # the next session sweeps up
    wait_until(lambda: is_removed(tmpdir))


@both_loops
@both_places
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
async def test_a_lost_job_keeper_takes_its_tree_and_no_other(make_server, tree, sandbox, blow):
    async with make_server(sandbox=sandbox).start_session() as session:
        process = await session.spawn(f"setsid {tree.sleep} & {tree.sleep}", fds={})
        # Past their verdicts: one that arrived later would continue a stopped keeper.
        await until(lambda: sum(map(is_asleep, tree.sleepers())) == 2)
        os.kill(keepers_above(tree.sleepers()[0])[0], blow)
        with anyio.fail_after(20), pytest.raises(BrokerError, match="the keeper died"):
            await process.wait()
        await until(lambda: not tagged(tree.tag))
        assert (await session.exec("echo next")).stdout == b"next\n"


@both_loops
@both_places
async def test_a_killed_root_keeper_fails_closed(make_server, tree, sandbox, workspace):
    census = Census(tree)
    async with make_server(sandbox=sandbox).start_session() as session:
        await session.spawn(tree.sleep, fds={})
        await until(tree.sleepers)
        root = keepers_above(tree.sleepers()[0])[1]
        os.kill(root, signal.SIGKILL)
        await until(lambda: root not in tagged("-keeper"))
        with pytest.raises(BrokerError, match="the keeper died"):
            await session.exec(": >marker")
    assert not (workspace / "marker").exists()
    await census.check()


@both_loops
@both_places
async def test_a_stopped_root_keeper_goes_on_when_it_is_needed(make_server, tree, sandbox):
    census = Census(tree)
    async with make_server(sandbox=sandbox).start_session() as session:
        await session.spawn(tree.sleep, fds={})
        await until(tree.sleepers)
        root = keepers_above(tree.sleepers()[0])[1]
        os.kill(root, signal.SIGSTOP)
        await until(lambda: "(stopped)" in Path(f"/proc/{root}/status").read_text())
        assert (await session.exec("echo next", timeout=20)).stdout == b"next\n"
        os.kill(root, signal.SIGSTOP)
    await census.check()


@both_loops
@both_places
async def test_kill_ends_one_command_with_its_escalations(make_server, tree, sandbox):
    async with make_server(RULES, sandbox=sandbox).start_session() as session:
        process = await session.spawn(tree.script, fds={})
        await until(tree.grown)
        process.kill()
        assert await process.wait() == 137
        await until(lambda: not tagged(tree.tag))


@both_loops
async def test_a_long_session_holds_nothing_for_finished_commands(make_server, tree):
    async with make_server(RULES + '\nrule("id", action="deny")').start_session() as session:
        await session.exec("/usr/bin/env true")
        await anyio.sleep(0.2)
        held = open_fds(), len(anyio.get_running_tasks())
        for _ in range(5):
            await session.exec("/usr/bin/env true; id; cat", input=b"x", timeout=60)
            await session.exec("true", cwd="missing")
        await until(lambda: open_fds() <= held[0] and len(anyio.get_running_tasks()) <= held[1])


def test_a_session_that_is_open_at_exit_keeps_its_folders_until_it_is_closed(workspace):
    program = """if True:
        import atexit, os

        @atexit.register  # before any finalizer exists, so that it runs after them all
        def close():
            print(os.listdir(tmpdir))
            loop.run_until_complete(session.__aexit__(None, None, None))
            print(os.path.exists(tmpdir))

        import asyncio
        from execbroker import EscalateServer

        loop, session = asyncio.new_event_loop(), EscalateServer().start_session()
        loop.run_until_complete(session.__aenter__())
        loop.run_until_complete(session.exec("touch $TMPDIR/kept"))
        tmpdir = session.tmpdir
    """
    said = subprocess.check_output([sys.executable, "-c", program], cwd=workspace, text=True)
    assert said == "['kept']\nFalse\n"
