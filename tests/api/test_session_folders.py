"""How a session sets up its sandbox's folders, and how it clears them up."""

import shutil
import threading

import anyio
import pytest

from execbroker.keeper import places
from execbroker.sandbox import scratch as scratch_module

pytestmark = pytest.mark.anyio


async def test_commands_that_start_together_share_one_profile(make_server, monkeypatch):
    """A second profile would be worked out from files that the first command can change."""
    begun, off_loop = [], places.off_loop
    monkeypatch.setattr(places, "off_loop", lambda work: begun.append(work) or off_loop(work))
    async with make_server().start_session() as session, anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(session.exec, ":")
    assert len(begun) == 1


async def test_the_loop_goes_on_while_a_session_clears_up(make_server, monkeypatch):
    """Clearing up cannot finish until the event loop has answered it."""
    clearing, answered, empty = threading.Event(), threading.Event(), scratch_module._empty
    heard = []

    def slowly(folder):
        clearing.set()
        heard.append(answered.wait(20))
        empty(folder)

    async def answer():
        while not clearing.is_set():
            await anyio.sleep(0.01)
        answered.set()

    async with anyio.create_task_group() as group, make_server().start_session() as session:
        await session.exec(": >$TMPDIR/file")
        monkeypatch.setattr(scratch_module, "_empty", slowly)
        group.start_soon(answer)
    assert heard and all(heard) and not session.tmpdir.exists()


@pytest.mark.parametrize(("variable", "name"), [("TMPDIR", "TMPDIR"), ("XDG_CACHE_HOME", "cache")])
async def test_a_deleted_folder_is_named_with_the_way_out(make_server, variable, name):
    server = make_server('rule("date", action="escalate", grant=grant(network=True))')
    async with server.start_session() as session:
        shutil.rmtree((await session.exec(f"printf %s ${variable}")).stdout)
        result = await session.exec("date")
    last = result.stderr.decode().splitlines()[-1]
    assert result.exit_code == 126
    assert f"this session's {name}" in last and "start a new session" in last
