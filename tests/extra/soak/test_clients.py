"""A client that floods the socket, stalls, or never reads.

Only the shell gate has a socket that any process may write to. The other session uses each gate.
"""

import os
import resource
import sys
from pathlib import Path

import anyio
import pytest
from rig import RULES, bystander, check_markers, in_a_host, until

from support import open_fds, records

CLIENT = Path(__file__).with_name("client.py")


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@pytest.mark.parametrize("manner", ["flood", "stall", "never-read"])
def test_a_bad_client_holds_only_its_share(make_server, workspace, outside, logs, manner):
    async def scenario():
        server = make_server(RULES)
        async with (
            bystander(server, workspace, outside) as works,
            server.start_session(writable=[workspace]) as session,
        ):
            descriptors, memory = open_fds(), peak_mib()
            async with await anyio.open_process(
                [sys.executable, CLIENT, manner, outside],
                env=os.environ | session.env,
                pass_fds=session.pass_fds,
                cwd=workspace,
                stderr=None,
            ) as client:
                await client.stdout.receive()
                for _ in range(3):
                    await works()
                    assert open_fds() < descriptors + 512 + 16
                assert peak_mib() < memory + 160  # `stall` offers 320 MiB
                await client.stdin.aclose()
                assert await client.wait() == 0
            # The keeper outside stays, and so does the journal that says undo saw nothing.
            await until(lambda: open_fds() <= descriptors + 3)

    in_a_host(scenario)
    assert not any("unread" in path for path in check_markers(logs, workspace, outside))
    cause = "another version" if manner == "flood" else "too many open requests"
    assert any(cause in record["reason"] for record in records(logs, "fault"))
