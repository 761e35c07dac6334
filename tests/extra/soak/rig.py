"""What every scenario shares: a host process of its own, and the checks made at its end."""

import ctypes
import multiprocessing
import os
import resource
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from support import open_fds, records, wait_until

# Each program leaves a marker: touch in the sandbox, tee outside it, and mkdir if a denial fails.
RULES = 'rule("tee", action="escalate")\nrule("mkdir", action="deny", reason="no")'
LIBC = ctypes.CDLL(None, use_errno=True)
FORK = multiprocessing.get_context("fork")
PATIENCE = 90  # seconds; only a hang takes that long
_PR_SET_CHILD_SUBREAPER = 36


def descendants(root):
    """The live ones, oldest first."""
    children = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(entry.name))
    found = [root]
    for pid in found:
        found += sorted(children.get(pid, ()))
    return found[1:]


def in_a_host(scenario, descriptors=1024, before=lambda: None):
    """Run `scenario` in a process with that hard limit. It must leave no process or descriptor."""

    async def counted():
        at_start = open_fds()
        with anyio.fail_after(PATIENCE):
            await scenario()
        assert open_fds() == at_start

    def host():
        before()
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
        # Orphans come to this process, so that none can slip out of the count.
        assert LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        try:
            anyio.run(counted)
            wait_until(lambda: not descendants(os.getpid()))
        finally:
            for pid in descendants(os.getpid()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    process = FORK.Process(target=host)
    process.start()
    try:
        process.join(PATIENCE + 25)
        assert process.exitcode == 0, "the scenario failed: see its stderr"
    finally:
        process.kill()


async def until(condition):
    while not condition():
        await anyio.sleep(0.01)


def markers(*folders):
    return {str(path) for folder in folders for path in folder.glob("mark-*")}


def check_markers(logs, workspace, outside):
    """Every marker is of an exec that the log released, to the place where it is. Returns them."""
    released = {
        (record["argv"][-1], record["where"])
        for record in records(logs, "exec")
        if record["action"] != "deny" and os.path.basename(record["argv"][0]) in ("touch", "tee")
    }
    found = {(path, "sandbox") for path in markers(workspace)}
    found |= {(path, "host") for path in markers(outside)}
    assert found <= released
    return {path for path, _ in found}


def round_of(name, workspace, outside):
    """A script with one exec of each verdict."""
    return (
        f"touch {workspace}/mark-{name}; tee {outside}/mark-{name} </dev/null;"
        f" mkdir {workspace}/mark-denied-{name}"
    )


@asynccontextmanager
async def bystander(server, workspace, outside):
    """Another session of the same host. Gives a check that it works, also made at both ends."""
    rounds = 0

    async def works():
        nonlocal rounds
        rounds += 1
        name = f"bystander-{rounds}"
        result = await session.exec(round_of(name, workspace, outside))
        assert result.stderr == b"Execution denied: no\n", result.stderr
        assert (workspace / f"mark-{name}").exists() and (outside / f"mark-{name}").exists()

    async with server.start_session() as session:
        await works()
        yield works
        await works()
