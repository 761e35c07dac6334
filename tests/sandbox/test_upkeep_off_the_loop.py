"""The application's event loop keeps running while a sandbox's mounts are made and renewed."""

import asyncio
import threading

import anyio
import pytest

from execbroker import BrokerError, SandboxError
from execbroker.sandbox.backends.upkeep import Mounts
from execbroker.sandbox.protect import git as git_protection
from support import script
from support.repositories import repository

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("gate", ["trace"])]


@pytest.fixture
async def steps(monkeypatch):
    """Each slow step waits for a sign of life from the loop, which it cannot get on that loop."""
    alive, seen = threading.Event(), []

    def waiting(owner, name):
        step = getattr(owner, name)

        def wait_first(*args):
            alive.clear()
            seen.append((name, alive.wait(5)))
            return step(*args)

        monkeypatch.setattr(owner, name, wait_first)

    async def beat():
        while True:
            alive.set()
            await anyio.sleep(0.001)

    waiting(Mounts, "_mount")
    waiting(git_protection._Walk, "run")
    async with anyio.create_task_group() as group:
        group.start_soon(beat)
        yield seen
        group.cancel_scope.cancel()


@pytest.mark.parametrize(
    "rule",
    ["", 'rule("git", action="escalate")', 'rule("git", action="escalate", grant=grant())'],
    ids=["staged", "outside", "granted"],
)
async def test_mounting_and_walking_never_hold_the_loop(make_server, workspace, steps, rule):
    repository(workspace)
    async with make_server(rule).start_session() as session:
        await session.exec("true")
        assert {name for name, _ in steps} == {"_mount", "run"}
        at_start = len(steps)
        script(workspace / ".envrc", "# mine", shebang=None)
        await session.exec("git config user.name A; echo theirs >>.envrc")
    assert {name for name, _ in steps[at_start:]} == {"_mount", "run"}
    assert all(was_alive for _, was_alive in steps)
    assert (workspace / ".envrc").read_text() == "# mine\n"


async def test_a_failed_renewal_ends_the_sandbox_though_its_caller_is_cancelled(
    make_server, workspace, monkeypatch
):
    loop, failed = asyncio.get_running_loop(), []

    def fail_once(*_):
        if not failed:
            failed.append(loop.call_soon_threadsafe(command.cancel))
            raise SandboxError("no room")

    async with make_server().start_session() as session:
        await session.exec("true")
        monkeypatch.setattr("execbroker.keeper.upkeep._LOOK_AGAIN", 60)
        monkeypatch.setattr(Mounts, "is_due", lambda *_: asyncio.current_task() is command)
        monkeypatch.setattr(Mounts, "renew", fail_once)
        command = asyncio.ensure_future(session.exec("true"))
        await asyncio.wait([command])
        assert failed and command.cancelled()
        with pytest.raises(SandboxError, match="no room"):
            await session.exec("touch marker")
    assert not (workspace / "marker").exists()


async def test_a_session_that_closes_while_its_mounts_are_made_says_so(
    make_server, workspace, monkeypatch
):
    repository(workspace)
    attach, began, closing = Mounts.attach, threading.Event(), threading.Event()

    def attach_late(mounts):
        began.set()
        closing.wait(5)
        return attach(mounts)

    monkeypatch.setattr(Mounts, "attach", attach_late)
    async with make_server().start_session() as session:
        command = asyncio.ensure_future(session.exec("touch marker"))
        await asyncio.to_thread(began.wait, 5)
        asyncio.get_running_loop().call_later(0.2, closing.set)
    with pytest.raises(BrokerError, match="the session is closed"):
        await command
    assert not (workspace / "marker").exists()
