"""Connections on a session's request path: their questions and records. None is dialled."""

import json
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import anyio
import pytest

from execbroker import Connection, ExecRequest, Grant, Inbox, ProgramApprover, Verdict
from execbroker.approval import inbox
from execbroker.approval.prompt import Prompt
from execbroker.base.application_call import ApplicationCall
from execbroker.errors import AuditError
from execbroker.network.caller import Caller
from support import execbroker, records, script

pytestmark = pytest.mark.anyio

ASK = 'host("*.corp.example", port=[22, 443], ask=True, reason="Company only.")'
SHELL = ExecRequest(program="/usr/bin/bash", argv=("bash", "-c", "job"), cwd="/")
CURL = ExecRequest(program="/usr/bin/curl", argv=("curl", "\x1b[2J"), cwd="/", parent=SHELL)


@pytest.fixture
def gate():
    return "trace"


def caller(grant):
    quiet = {"notify": Mock(), "refused": Mock(), "while_alive": nullcontext}
    return Caller(grant=grant, app_call=ApplicationCall(None), pid=7, **quiet)


async def connect(session, host="a.corp.example", port=443, request=CURL, grant=None):
    connection = Connection(host, port, request)
    return await session._owner.requests.connect(connection, caller(grant))


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


def answering(reply):
    async def approver(question):
        approver.asked.append(question)
        return reply

    approver.asked = []
    return approver


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("reply", ["once", "session", "deny"])
async def test_twenty_parallel_connections_give_one_question(make_server, logs, reply):
    approver = answering(reply)
    async with make_server(ASK, approver=approver).start_session() as session:
        async with anyio.create_task_group() as group:
            for n in range(20):
                request = ExecRequest(program="/usr/bin/curl", argv=("curl", str(n)), cwd="/")
                group.start_soon(partial(connect, session, request=request))
        assert len(approver.asked) == 1
        await connect(session)
        assert len(approver.asked) == (1 if reply == "session" else 2)
    actions = [record["action"] for record in records(logs, "connect")]
    assert actions == ["deny" if reply == "deny" else "allow"] * 21
    for event in ("question", "answer"):
        assert records(logs, event)[0]["connection"] == {"host": "a.corp.example", "port": 443}


async def test_a_question_lasts_as_long_as_its_last_connection(make_server, logs):
    async with make_server(ASK, approver=Inbox()).start_session() as session:
        async with anyio.create_task_group() as others:
            async with anyio.create_task_group() as first:
                first.start_soon(connect, session)
                await until(inbox.waiting)
                others.start_soon(connect, session)
                await anyio.sleep(0.05)
                first.cancel_scope.cancel()
            await anyio.sleep(0.05)
            assert len(inbox.waiting()) == 1
            others.cancel_scope.cancel()
        await until(lambda: not inbox.waiting())
    assert len(records(logs, "question")) == 1
    found = [(record["action"], record["approval"]) for record in records(logs, "connect")]
    assert found == [("deny", "withdrawn")] * 2


async def test_approvals_of_execs_and_of_connections_never_cover_each_other(make_server):
    approver = answering("always")
    server = make_server(
        lambda request: Verdict.run(ask=True),
        approver=approver,
        connect_policy=lambda connection: Verdict.run(ask=True),
    )
    async with server.start_session() as session:
        await session.exec(["/bin/ls", "a"])
        (first,) = approver.asked
        assert (await connect(session, request=first.request)).approval == "approved"
        other = ExecRequest(program=first.request.program, argv=("ls", "b"), cwd="/")
        assert (await connect(session, "b.corp.example", request=other)).approval == "approved"
        await session.exec(["/bin/ls", "b"])
    assert [bool(question.connection) for question in approver.asked] == [False, True, True, False]


async def test_an_approver_that_always_says_yes_opens_no_host_under_old_rules(make_server):
    approver = answering(True)
    rules = 'default(ask=True)\nnetwork_rule("a.corp.example", "https", "prompt")'
    async with make_server(rules, approver=approver).start_session() as session:
        ruling = await connect(session)
    assert not ruling.allowed and not approver.asked
    assert ruling.notice == (
        "curl may not connect to a.corp.example:443: no rule allows it; to allow it now, ask the"
        f" user to run `{ruling.offer.command}` outside the sandbox; "
        'this rule would allow it: host("a.corp.example")'
    )


async def test_always_from_the_inbox_holds_for_one_host_and_port(make_server, workspace):
    def cli(*words):
        return execbroker("approvals", *words, cwd=workspace, text=True, check=True).stdout

    async with (
        make_server(ASK, approver=Inbox()).start_session() as session,
        anyio.create_task_group() as group,
    ):
        group.start_soon(connect, session)
        await until(inbox.waiting)
        listed, prompt = cli("list"), inbox.waiting()[0].prompt
        assert "Connect to: a.corp.example:443" in listed and "Started by: /usr/bin/bash" in listed
        assert "\x1b" not in listed
        assert prompt.screen(80, 24).startswith("execbroker: may this connect?")
        cli("answer", prompt.id, "always")
    assert "connect to a.corp.example:443" in cli("list")
    async with make_server("\n" + ASK).start_session() as session:
        assert (await connect(session, request=None)).approval == "remembered"
        assert (await connect(session, port=22)).approval == "no_approver"
        assert (await connect(session, "b.corp.example")).approval == "no_approver"
        cli("revoke", "--all")
        assert not (await connect(session)).allowed


async def test_a_program_answers_though_the_connecting_one_is_unknown(make_server, outside):
    approver = ProgramApprover(script(outside / "ask", f"cat >{outside}/seen; echo deny Not now."))
    async with make_server(ASK, approver=approver).start_session() as session:
        ruling = await connect(session, request=None)
    seen = json.loads((outside / "seen").read_text())
    assert seen["connection"] == {"host": "a.corp.example", "port": 443}
    assert (seen["program"], seen["argv"], seen["prefix"]) == ("", [], None)
    assert "not known" in seen["text"]
    assert not ruling.allowed and "Not now. (Company only.)" in ruling.notice


async def test_the_terminal_offers_no_prefix(make_server):
    approver = answering("once")
    async with make_server(ASK, approver=approver).start_session() as session:
        await connect(session)
    keys = Prompt.of(approver.asked[0]).keys()
    assert {"y", "s", "a"} <= keys.keys() and not any(each.prefix for each in keys.values())


async def test_the_applications_function_decides_what_no_rule_does(make_server):
    replies = {
        "yes.example": Verdict.run(),
        "no.example": Verdict.deny("No."),
        "true.example": True,
        "out.example": Verdict.escalate(),
        "banned.example": Verdict.run(),
    }
    server = make_server(
        'host("banned.example", action="deny")',
        connect_policy=lambda connection: replies[connection.host],
        allow_hosts="listed.example",
    )
    async with server.start_session() as session:
        hosts = [*replies, "raises.example", "listed.example", "YES.example"]
        rulings = [await connect(session, host) for host in hosts]
    assert [each.connection.host for each in rulings if each.allowed] == [
        "yes.example",
        "listed.example",
    ]
    assert [each.verdict.decided_by for each in rulings[:4]] == ["host", "host", "broker", "broker"]


async def test_a_grant_with_a_bad_host_denies_the_command(make_server, workspace):
    server = make_server(lambda request: Verdict.escalate(grant=Grant(hosts=["*.com"])))
    result = await server.exec(["touch", "marker"])
    assert b"too wide" in result.stderr and not (workspace / "marker").exists()


async def test_a_connection_is_recorded_or_denied(make_server, logs, monkeypatch):
    def full(*_):
        raise AuditError("the disk is full")

    connection, grant = Connection("a.example", 443, CURL), Grant(hosts=["a.example"])
    async with make_server().start_session() as session:
        owner = session._owner
        ruling = owner.requests.connect_at_once(connection, caller(grant))
        owner.recorder.disconnect(ruling, 3, 5, "it was cut")
        with monkeypatch.context() as patch:
            patch.setattr(type(owner.log), "write", full)
            lost = owner.requests.connect_at_once(connection, caller(grant))
    assert not lost.allowed and "the disk is full" in lost.notice
    (opened,), (closed,) = records(logs, "connect"), records(logs, "disconnect")
    assert (opened["action"], opened["pid"], opened["program"]) == ("allow", 7, "/usr/bin/curl")
    assert opened["grant"]["hosts"] == ["a.example"]
    assert (closed["connect"], closed["sent"], closed["received"]) == (opened["seq"], 3, 5)
    assert closed["failure"] == "it was cut"
