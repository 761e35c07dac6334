"""Many execs, escalations and sessions at once."""

import os
from contextlib import AsyncExitStack

import anyio
import pytest
from rig import RULES, bystander, check_markers, in_a_host, markers, round_of, until

from execbroker import Policy
from support import execbroker, records
from support.descriptors import escalate_at_once


def test_500_execs_wait_for_their_verdicts_at_once(make_server, workspace, outside, logs):
    async def scenario():
        rules, waiting, release = Policy.parse(RULES), [], anyio.Event()

        async def policy(request):
            if "mark-crowd" in request.argv[-1]:
                waiting.append(request)
                await release.wait()
            return rules(request)

        server = make_server(policy)
        script = f"for i in {{1..500}}; do touch {workspace}/mark-crowd-$i & done; wait"
        async with bystander(server, workspace, outside) as works, server.start_session() as one:
            process = await one.spawn(script)
            await until(lambda: len(waiting) == 500)
            await works()
            assert not list(workspace.glob("mark-crowd-*"))
            release.set()
            assert await process.wait() == 0

    in_a_host(scenario)
    assert sum("crowd" in path for path in check_markers(logs, workspace, outside)) == 500
    assert records(logs, "fault") == []


@pytest.mark.parametrize("count", [200, 400])
def test_escalations_run_at_once_or_are_told_why_not(make_server, workspace, outside, logs, count):
    """200 fit a limit of 1,024 descriptors. 400 do not."""
    errors = workspace / "errors"
    errors.touch()

    def started():
        return sum("crowd" in path for path in markers(outside))

    def refused():
        return errors.read_text().splitlines()

    async def scenario():
        server = make_server(RULES)
        one = f"tee {outside}/mark-crowd-$i <&3 2>>{errors}"
        async with bystander(server, workspace, outside) as works, server.start_session() as crowd:
            reading, writing = os.pipe()
            script = f"for i in {{1..{count}}}; do {one} & done; wait"
            process = await crowd.spawn(script, fds={1: 1, 2: 2, 3: reading})
            os.close(reading)
            await until(lambda: started() + len(refused()) >= count)
            await works()
            os.close(writing)
            assert await process.wait() == 0
            assert (await crowd.exec(f"tee {outside}/mark-after")).exit_code == 0

    in_a_host(scenario)
    check_markers(logs, workspace, outside)
    assert started() >= 200 and started() + len(refused()) == count
    assert bool(refused()) == (count > 200)
    assert all("too many open requests" in line for line in refused())


def test_the_command_line_runs_300_escalations_under_the_usual_soft_limit(workspace, outside, gate):
    escalate_at_once(300, 1024, workspace, outside, gate)


def test_100_sessions_share_one_host(make_server, workspace, outside, logs):
    async def scenario():
        server = make_server(RULES)
        async with AsyncExitStack() as stack:
            sessions = [await stack.enter_async_context(server.start_session()) for _ in range(100)]
            async with anyio.create_task_group() as group:
                for number, session in enumerate(sessions):
                    group.start_soon(session.exec, round_of(number, workspace, outside))

    in_a_host(scenario, descriptors=4096)
    assert len(check_markers(logs, workspace, outside)) == 200
    files = list(logs.glob("*.jsonl"))
    assert len(files) == len(records(logs, "seal")) == 100
    for file in files:  # none has a record of another's
        made = [r["argv"][-1] for r in records(file, "exec") if r["argv"][0] in ("touch", "tee")]
        assert len(made) == 2 and len({os.path.basename(path) for path in made}) == 1
    assert execbroker("audit", "verify", *files).returncode == 0
