"""`execbroker status` among 200 live sessions. Run it with -s to see the time that it takes."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from support import execbroker, wait_until

HOSTS, EACH = 10, 20
HOST = """
import asyncio, contextlib, sys
from execbroker import EscalateServer, Policy

async def main():
    server = EscalateServer(Policy.parse(""), workspace=".")
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(int(sys.argv[1])):
            session = await stack.enter_async_context(server.start_session())
            await session.spawn("sleep 900", fds={})
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


def states():
    return [each["state"] for each in json.loads(execbroker("status", "--json").stdout)]


@pytest.mark.timeout(900)
def test_200_sessions_are_listed_with_the_suspended_and_without_the_killed(workspace):
    argv = [sys.executable, "-c", HOST, str(EACH)]
    options = {"cwd": workspace, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        hosts = []
        for _ in range(HOSTS):
            hosts.append(stack.enter_context(subprocess.Popen(argv, **options)))
        assert [host.stdout.readline() for host in hosts] == [b"ready\n"] * HOSTS
        wait_until(lambda: states() == ["running"] * HOSTS * EACH)
        times = []
        for _ in range(5):
            began = time.monotonic()
            states()
            times.append(time.monotonic() - began)
        print(f"status with {HOSTS * EACH} sessions: {statistics.median(times):.2f} s")

        stack.callback(hosts[0].send_signal, signal.SIGCONT)
        hosts[0].send_signal(signal.SIGSTOP)
        os.waitpid(hosts[0].pid, os.WUNTRACED)
        hosts[1].kill()
        hosts[1].wait()
        found = states()
        assert (len(found), found.count("suspended")) == ((HOSTS - 1) * EACH, EACH)
    assert states() == []
