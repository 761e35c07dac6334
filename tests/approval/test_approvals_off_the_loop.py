"""A locked or slow approvals file holds up the command that needs it, and nothing else."""

import fcntl
import os
import threading

import anyio
import pytest

from execbroker.approval import store
from support import records

pytestmark = pytest.mark.anyio

ASK = 'rule("touch", ask=True)'


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def unlock(workspace):
    """Holds the lock on the approvals, and gives the function that releases it."""
    path = store.Store(workspace).path.parent
    path.mkdir(parents=True)
    folder = os.open(path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    yield lambda: fcntl.flock(folder, fcntl.LOCK_UN)
    os.close(folder)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_commands_go_on_while_the_file_is_locked(
    make_server, workspace, logs, unlock, monkeypatch
):
    monkeypatch.setattr(store, "_LOCK_TIMEOUT", 60)
    server = make_server(ASK, approver=lambda _: "always")
    async with server.start_session() as session, anyio.create_task_group() as group:
        group.start_soon(session.exec, "touch mark")
        while not records(logs, "answer"):
            await anyio.sleep(0.01)
        await session.exec("touch mark")
        assert (workspace / "mark").exists()
        assert len(records(logs, "question")) == 1
        assert store.Store(workspace).entries() == []
        unlock()
    assert [entry.args for entry in store.Store(workspace).entries()] == [("mark",)]


async def test_a_lock_that_is_never_released_keeps_the_answer_for_the_session(
    make_server, workspace, logs, unlock, monkeypatch
):
    monkeypatch.setattr(store, "_LOCK_TIMEOUT", 0.05)
    notices = []
    server = make_server(ASK, approver=lambda _: "always", on_notice=notices.append)
    assert (await server.exec("touch mark && rm mark && touch mark")).exit_code == 0
    assert (workspace / "mark").exists()
    assert len(records(logs, "question")) == 1
    assert any("locked" in each and "this session only" in each for each in notices)


async def test_the_file_is_read_hashed_and_written_in_other_threads(make_server, monkeypatch):
    calls = set()

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*args):
            calls.add((name, threading.current_thread() is threading.main_thread()))
            return real(*args)

        monkeypatch.setattr(owner, name, watched)

    watch(store.Store, "entries")
    watch(store, "_document")
    watch(store, "_digest")
    for approver in (lambda _: "always", None):
        result = await make_server(ASK, approver=approver).exec("touch -- --token=dummy-value")
        assert result.exit_code == 0
    assert calls == {("entries", False), ("_document", False), ("_digest", False)}
