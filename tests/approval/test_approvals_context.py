"""A host's functions run in the context of the call that started the command, and in no other."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import anyio
import pytest

from execbroker import BrokerError, EscalateServer, Policy, Verdict, find_bash
from support import records

pytestmark = pytest.mark.anyio

ASK = 'rule("touch", ask=True)'
user = ContextVar("user", default=None)
local = threading.local()


def carry():
    name = local.name

    @contextmanager
    def carried():
        local.name = name
        try:
            yield
        finally:
            del local.name

    return carried


@pytest.mark.promise("No session gets another's questions or context.", under="needs approval")
@pytest.mark.heavy
async def test_fifty_sessions_each_get_only_their_own_questions(make_server, workspace):
    seen, everyone = [], anyio.Event()

    async def approver(question):
        seen.append((user.get(), question.request.argv[1], question.session))
        if len(seen) == 50:
            everyone.set()
        await everyone.wait()
        return int(user.get()) % 2 == 0

    server = make_server(ASK, approver=approver, approval_timeout=90)

    async def work(name):
        user.set(name)
        await server.exec(["touch", name])

    async with anyio.create_task_group() as group:
        for number in range(50):
            group.start_soon(work, str(number))
    assert all(name == file for name, file, _ in seen) and len({each[2] for each in seen}) == 50
    assert sorted(map(int, os.listdir(workspace))) == list(range(0, 50, 2))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("gate", ["trace"])
async def test_an_escalated_commands_children_keep_each_tasks_context(make_server):
    seen, beats = [], set()

    def policy(request):
        if request.argv[0] == "nice":
            return Verdict.escalate()
        seen.append((user.get(), request.argv[1], request.where))
        user.set("spoilt")
        return Verdict.run(ask=True)

    async def approver(question):
        while user.get() not in beats:
            await anyio.sleep(0.01)
        seen.append((user.get(), question.request.argv[1], question.where))
        return True

    server = make_server(
        policy, approver=approver, heartbeat=lambda: beats.add(user.get()), approval_timeout=20
    )

    async def work(name):
        user.set(name)
        await session.exec(["nice", "touch", name])

    async with server.start_session() as session, anyio.create_task_group() as group:
        for name in "ab":
            group.start_soon(work, name)
    assert sorted(seen) == [("a", "a", "host")] * 2 + [("b", "b", "host")] * 2
    assert user.get() is None


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_threads_share_a_blocking_session_but_no_context(make_server, workspace, kind):
    def mine(question):
        return user.get() == local.name == question.request.argv[1]

    async def later(question):
        await anyio.sleep(0.05)
        return mine(question)

    server = make_server(ASK, approver=mine if kind == "sync" else later, carry=carry)

    def work(name):
        user.set(name)
        local.name = name
        return (server.exec_blocking if name == "a" else session.exec)(["touch", name]).exit_code

    local.name = "opener"
    with server.start_blocking_session() as session, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, "abcdef")) == [0] * 6
    assert sorted(os.listdir(workspace)) == list("abcdef")
    assert records(session.audit_path)[-1]["event"] == "seal"
    with pytest.raises(BrokerError, match="not open"):
        session.exec("true")


def test_a_carry_hook_that_fails_runs_nothing(make_server, workspace):
    with pytest.raises(BrokerError, match="carry hook"):
        make_server(ASK, approver=lambda _: True, carry=lambda: 1 / 0).exec_blocking("touch a")
    make_server(ASK, approver=lambda _: True, carry=lambda: None).exec_blocking("touch a")
    assert not os.listdir(workspace)


async def test_a_host_runs_commands_and_spawns_a_shell(workspace, outside, logs, monkeypatch):
    repo, log_path, patched_bash = workspace, logs / "log.jsonl", find_bash()
    monkeypatch.chdir(repo)
    (repo / "Makefile").write_text("test:\n\t@echo tested\n")
    subprocess.run(
        f"git init -q --bare {outside} && git init -q && git remote add origin {outside}"
        " && git config push.default current"
        " && git -c user.name=A -c user.email=a@example.org commit -q --allow-empty -m first",
        shell=True,
        check=True,
    )
    # The remote is local, so git's helper for it must stay outside too.
    (repo / "agent.rules").write_text(
        'rule("git", ["push"], action="escalate", ask=True, children=["*"])'
    )
    asked = []

    async def ask_in_chat(question):
        asked.append(question.request.argv)
        return "once"

    server = EscalateServer(Policy.load("agent.rules"), approver=ask_in_chat, audit=log_path)

    result = await server.exec("make test && git push", cwd=repo, timeout=60)
    assert (result.exit_code, result.stdout, result.timed_out) == (0, b"tested\n", False)
    assert b"new branch" in result.stderr and b"tested" in result.output

    script, base_env = "git push", dict(os.environ)
    async with server.start_session() as session:
        shell = await anyio.open_process(
            [patched_bash, "-c", script], env={**base_env, **session.env}, pass_fds=session.pass_fds
        )
        session.close_client_socket()
        await shell.wait()
    await shell.aclose()
    assert shell.returncode == 0 and asked == [("git", "push")] * 2
