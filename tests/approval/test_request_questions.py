"""Requests and pushes on a session's request path: their questions and records. None is sent."""

import json
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import anyio
import pytest

from execbroker import Connection, ExecRequest, Inbox, ProgramApprover, RequestEvent, Verdict
from execbroker.approval import inbox, late_answers
from execbroker.approval.missed import missed
from execbroker.approval.prompt import Prompt
from execbroker.approval.store import Store
from execbroker.approval.traffic_scopes import can_be_remembered
from execbroker.base.application_call import ApplicationCall
from execbroker.decision.commands import command_of
from execbroker.errors import AuditError
from execbroker.integrations.hermes.asking import _headline
from execbroker.keeper.refusals import Refusals
from execbroker.model import Grant
from execbroker.network.caller import Caller
from execbroker.policy import Policy
from execbroker.question import Answer, subject
from execbroker.settings import Settings
from support import execbroker, records, script
from support.traffic import http, over_ssh, push

pytestmark = pytest.mark.anyio

ASK = 'default_host(ask=True)\nhost(["api.example", "forge.example"], methods=["OPTIONS"])\n'
LOGIN = 'credential("TOKEN", hosts=["api.example", "forge.example"], ask=True)\n'
OFF = Settings.parse('approvals.mode = "off"')
TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3
HOOK = "/services/T024BE7LD/B4QGV7ZHE/x9Kq2LmZ8vTr4WbN7cYd1PsH"


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", "dummy-value-of-the-login")


def chain(*commands):
    """The last of these execs, each of which the one before it started."""
    request = None
    for command in commands:
        argv = tuple(command.split())
        request = ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd="/", parent=request)
    return request


def curl():
    return chain("bash", "curl")


def caller(refused=None, grant=None):
    quiet = {"notify": Mock(), "refused": refused or Mock(), "while_alive": nullcontext}
    return Caller(grant=grant, app_call=ApplicationCall(None), pid=7, **quiet)


async def send(session, request, connect=3, refused=None):
    path, who = session._owner.requests, caller(refused)
    return path.request_at_once(request, who, connect) or await path.request(request, who, connect)


async def approvals(session, *requests):
    return [(await send(session, each)).approval for each in requests]


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


def answering(reply):
    async def approver(question):
        approver.asked.append(question)
        await anyio.sleep(0.02)
        return reply

    approver.asked = []
    return approver


async def test_the_record_names_the_credential_and_holds_no_secret(make_server, logs):
    rules, events = LOGIN + 'host("api.example", methods=["GET"])', []
    async with make_server(rules).start_session(on_event=events.append) as session:
        path = session._owner.requests
        opened = path.connect_at_once(Connection("api.example", 443), caller())
        first = http("GET", "/a?key=plain-secret", login=["TOKEN"])
        assert path.request_at_once(first, caller(), opened.seq).allowed
        await send(session, http("GET", f"/t/{TOKEN}/" + "x/" * 5000))
        await send(session, http("POST", HOOK))
        path.refuse_request(http("M" * 999, HOOK), caller(), None, f"it could be {HOOK}")
        await send(session, push("+agent/a"))
    assert records(logs, "connect")[0]["opened"] is True
    one, long, hook, odd, _ = records(logs, "request")
    wanted = {"connect": opened.seq, "exec": None, "method": "GET", "host": "api.example"}
    wanted |= {"path": "/a", "action": "allow", "credential": "TOKEN", "approval": None}
    assert one.items() >= wanted.items() and one["rule"].endswith(":2")
    assert long["path"].startswith("/t/ghp_***/") and len(long["path"]) < 1100
    assert (hook["action"], odd["decided_by"], len(odd["method"])) == ("deny", "broker", 32)
    text = json.dumps(records(logs))
    assert not any(secret in text for secret in ("plain-secret", TOKEN, HOOK[-12:]))
    seen = [event for event in events if isinstance(event, RequestEvent)]
    assert (seen[0].credential, seen[0].push) == ("TOKEN", None)
    assert seen[-1].push == push("+agent/a").push


async def test_a_request_that_cannot_be_recorded_is_refused(make_server, monkeypatch):
    async with make_server('host("api.example", methods=["GET"])').start_session() as session:
        with monkeypatch.context() as patch:
            full = Mock(side_effect=AuditError("the disk is full"))
            patch.setattr(type(session._owner.log), "write", full)
            ruling = await send(session, http("GET", "/"))
    assert not ruling.allowed and "the disk is full" in ruling.notice


async def test_a_refusal_is_explained_once_and_has_a_kind_of_its_own(make_server):
    rules = 'host("api.example", methods=["HEAD"])\n'
    rules += 'git_push("forge.example/acme/app", action="deny", reason="Frozen.")'
    refusals = Refusals()
    reads = [http("GET", f"/{n}", by=curl()) for n in range(20)]
    async with make_server(rules).start_session() as session:
        for each in (*reads, http("PUT", "/\x1b[2J?q=1"), http("POST", HOOK), push("main")):
            await send(session, each, refused=refusals.denied_connection)
    read, write, hook, pushed = refusals.explain()
    assert read == (
        "curl may not send GET https://api.example/0: no rule allows it; to allow it now, ask the"
        f" user to run `execbroker allow --session {session.id} --host api.example` outside the"
        " sandbox; "
        'this rule would allow it: host("api.example", methods=["GET", "HEAD"])'
    )
    assert write.startswith("a program may not send PUT https://api.example/\\e[2J: ")
    assert HOOK[-12:] not in hook
    assert pushed.startswith(
        "a program may not push main to forge.example/acme/app: Frozen. (rule "
    )
    kept = [(each.kind, each.target) for each in refusals.all]
    assert kept[0] == ("request", "GET https://api.example/0")
    assert kept[-1] == ("push", "forge.example/acme/app")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("reply", ["once", "deny"])
async def test_one_answer_stands_for_all_reads_of_a_command(make_server, logs, reply):
    approver, git = answering(reply), chain("bash", "git clone")
    helpers = [replace(chain(name), parent=git) for name in ("git-remote-https", "git-lfs")]
    async with make_server(ASK + LOGIN, approver=approver).start_session() as session:
        async with anyio.create_task_group() as group:
            for n in range(10):
                group.start_soon(send, session, http("GET", f"/{n}", by=helpers[n % 2]))
        await send(session, http("POST", "/fetch", reads=True, by=helpers[0], login=["TOKEN"]))
        (question,) = approver.asked
        assert "Login:      none yet; a yes also lets it use TOKEN" in str(question)
        others = [http("PUT", "/0", by=git), http("GET", "/", "forge.example", by=git)]
        await approvals(session, *others, http("GET", "/0", by=chain("bash", "git clone")))
        assert len(approver.asked) == 4
    found = records(logs, "request")
    assert {record["action"] for record in found} == {"deny" if reply == "deny" else "allow"}
    assert found[10]["answer"] == found[0]["answer"]


@pytest.mark.parametrize(
    ("commands", "first"),
    [
        (["bash", "git clone", "git remote-https", "git-remote-https"], "git clone"),
        (["git clone", "git-remote-https"], "git clone"),
        (["bash", "git clone", "sh -c filter", "git-lfs filter-process"], "git clone"),
        (["bash", "git push", "sh pre-push", "git lfs pre-push", "git-lfs"], "git push"),
        (["bash", "git push", "sh pre-push", "curl"], "curl"),
        (["bash", "npm ci", "sh -c script", "node install.js"], "node install.js"),
        (["bash", "uv sync", "python3 setup.py", "curl"], "python3 setup.py"),
        (["bash", "uv sync", "git fetch", "git-remote-https"], "uv sync"),
        (["bash", "npm ci", "sh -c script", "git-lfs"], "git-lfs"),
    ],
)
def test_where_a_command_begins(commands, first):
    assert " ".join(command_of(chain(*commands), under_agent=False).argv) == first


def test_a_build_script_and_an_agents_child_are_commands_of_their_own():
    built = replace(chain("cargo", "build-script"), _writable=lambda _: True)
    assert command_of(built, under_agent=False) is built
    child = replace(chain("agent", "curl"), where="grant")
    assert command_of(child, under_agent=True) is child
    npm = replace(chain("bash", "npm ci"), shebang=("/usr/bin/env", "node"))
    assert command_of(replace(chain("node npm"), parent=npm), under_agent=False) is npm


async def test_with_no_known_program_an_answer_covers_one_connection(make_server):
    async with make_server(ASK, approver=answering("once")).start_session() as session:
        found = [await send(session, http("GET", "/"), seq) for seq in (3, 3, 4, None, None)]
    assert [each.approval for each in found] == ["approved", "remembered", *["approved"] * 3]


async def test_a_yes_to_a_write_or_a_push_covers_only_the_same_again(make_server):
    by = curl()
    async with make_server(ASK + LOGIN, approver=answering("once")).start_session() as session:
        same = [http("PUT", "/a", by=by, login=["TOKEN"]), push("a", by=by, login=["TOKEN"])]
        assert await approvals(session, http("PUT", "/a", by=by), push("a", by=by), *same) == [
            *["approved"] * 2,
            *["remembered"] * 2,
        ]
        others = [
            *(http(method, path, by=by) for method, path in [("PUT", "/b"), ("DELETE", "/a")]),
            http("GET", "/a", by=by),
            http("PUT", "/a", by=by, login=["UNNAMED"]),
            http("PUT", "/a", by=curl()),
            *(push(*refs, by=by) for refs in (["-a"], ["a", "b"])),
            push("a", by=by, new="3" * 40),
            push("a", by=by, repository="acme/other"),
            over_ssh("a", by=by),
        ]
        assert set(await approvals(session, *others)) == {"approved"}


async def test_an_anonymous_always_covers_no_later_login(make_server):
    async with make_server(ASK, approver=answering("always")).start_session() as session:
        await send(session, http("GET", "/"))
    reads = [http("GET", "/b"), http("GET", "/", login=["TOKEN"]), http("PUT", "/b")]
    for rules in (LOGIN, LOGIN.replace(", ask=True", "")):
        async with make_server(ASK + rules).start_session() as session:
            assert await approvals(session, *reads) == ["remembered", "no_approver", "no_approver"]
    async with make_server(ASK + LOGIN, approver=answering("always")).start_session() as session:
        await send(session, http("GET", "/", "forge.example"))
    async with make_server(ASK + LOGIN).start_session() as session:
        named = http("GET", "/", "forge.example", login=["TOKEN"])
        assert await approvals(session, named) == ["remembered"]


async def test_what_always_stores_is_narrow_and_hidden_from_older_releases(make_server, workspace):
    async with make_server(ASK + LOGIN, approver=answering("always")).start_session() as session:
        await approvals(session, http("POST", "/notes"), push("a", "+b"), over_ssh())
        await approvals(session, http("PUT", "/pkg", login=["TOKEN"]), push("+tags/v1"))
    covered = [http("POST", "/notes"), push("b", new="3" * 40, login=["TOKEN"]), over_ssh()]
    others = [
        *(http("POST", path) for path in ("/notes/1", "/notes?do=delete")),
        *(http(*each, login=["TOKEN"]) for each in [("POST", "/notes"), ("PUT", "/pkg")]),
        *(push(*refs) for refs in (["-a"], ["a", "main"], ["+tags/a"], ["+tags/v1"])),
        push("a", repository="acme/other"),
        over_ssh(repository="acme/other"),
        over_ssh("a"),
    ]
    async with make_server(ASK + LOGIN).start_session() as session:
        assert set(await approvals(session, *covered)) == {"remembered"}
        assert set(await approvals(session, *others)) == {"no_approver"}
    document = json.loads(Store(workspace).path.read_text())
    assert (document["version"], len(document["approvals"])) == (2, 3)
    listed = execbroker("approvals", "list", cwd=workspace, text=True, check=True).stdout
    assert "send POST https://api.example:443/notes  (asked by" in listed
    assert (
        "push a, b to forge.example/acme/app over https://forge.example:443  (with TOKEN" in listed
    )
    assert "read forge.example/acme/app over ssh://forge.example:22" in listed


@pytest.mark.parametrize(
    "path",
    ["/", "/api/v2/", "/graphql", "/api/GraphQL/", "/%67raphql", "/jsonrpc", "/v1/$batch", HOOK],
)
def test_a_write_whose_path_says_nothing_is_never_remembered(path):
    assert not can_be_remembered(http("POST", path), login=False)


async def test_connections_and_requests_never_cover_each_other(make_server):
    approver = answering("always")
    async with make_server("default_host(ask=True)", approver=approver).start_session() as session:
        path, by = session._owner.requests, curl()
        await path.connect(Connection("a.example", 443, by), caller())
        assert await approvals(session, http("GET", "/", "a.example", by=by)) == ["approved"]
        await send(session, http("GET", "/", "b.example", by=by))
        assert (
            await path.connect(Connection("b.example", 443, by), caller())
        ).approval == "approved"


async def test_an_approver_that_knows_only_execs_allows_no_request(make_server, outside, logs):
    def old(question):
        is_curl = question.request.argv[:1] == ("curl",)
        return is_curl or question.connection is not None or question.where != "host"

    sent = http("PUT", f"/\x1b[2J?access_token={TOKEN}&n=1", by=curl(), login=["TOKEN"])
    async with make_server(ASK + LOGIN, approver=old).start_session() as session:
        assert await approvals(session, sent, push("a", by=curl())) == ["denied"] * 2
    program = ProgramApprover(script(outside / "ask", f"cat >{outside}/seen; echo once"))
    async with make_server(ASK + LOGIN, approver=program).start_session() as session:
        assert await approvals(session, sent) == ["approved"]
    seen = json.loads((outside / "seen").read_text())
    assert seen["http"]["method"] == "PUT" and seen["credentials"] == ["TOKEN"]
    assert seen["http"]["url"].startswith("https://api.example/\x1b[2J?access_token=***")
    assert (seen["program"], seen["argv"], seen["sender"]["argv"]) == ("", [], ["curl"])
    assert "connection" not in seen and "push" not in seen
    assert "\x1b" not in seen["text"] and TOKEN not in json.dumps(seen)
    for event in ("question", "answer"):
        found = records(logs, event)
        assert {each["http"]["url"] for each in found if "http" in each} == {
            "https://api.example/\x1b[2J"
        }
        (pushed,) = (each["push"] for each in found if "push" in each)
        assert (pushed["repository"], pushed["refs"][0]["change"]) == (
            "forge.example/acme/app",
            "update",
        )


async def test_a_push_of_hundreds_of_refs_hides_no_dangerous_one(make_server):
    approver, tags = answering("once"), [f"+tags/v{n}" for n in range(400)]
    async with make_server(ASK + LOGIN, approver=approver).start_session() as session:
        await send(session, push("agent/fix", by=curl(), login=["TOKEN"]))
        await send(session, push(*tags, "-main", "tags/stable", "notes/\u202e", by=curl()))
        await send(session, push(*(f"agent/{n}" for n in range(400)), "main", by=curl()))
    small, large, branches = approver.asked
    assert "update 401 branches:\n              main " in Prompt.of(branches).screen(80, 24)
    assert str(small).startswith("Push:       push agent/fix to forge.example/acme/app\n")
    assert "Login:      TOKEN\n" in str(small) and small.http is None
    assert large.choices == ("once", "deny") and len(large.push.refs) == 403
    text = str(large)
    assert all(f" v{n}" in text for n in range(400)) and "\u202e" not in text
    screen = Prompt.of(large).screen(80, 24)
    assert screen.startswith("execbroker: may this push go ahead?") and screen.count("\n") <= 24
    assert "Refs:       delete branch main\n            move tag stable\n" in screen
    assert "create 400 tags" in screen and "[v] view it all" in screen


async def test_a_question_in_the_inbox_is_withdrawn_with_its_caller(make_server, logs):
    async with make_server(ASK, approver=Inbox()).start_session() as session:
        async with anyio.create_task_group() as group:
            group.start_soon(send, session, push("-old"))
            await until(inbox.waiting)
            (waiting,) = inbox.waiting()
            assert "(delete branch old)" in waiting.prompt.text and "push" in waiting.question
            group.cancel_scope.cancel()
        await until(lambda: not inbox.waiting())
    (record,) = records(logs, "request")
    assert (record["action"], record["approval"]) == ("deny", "withdrawn")


async def test_settings_and_surfaces_settle_a_request_as_they_do_a_connection(make_server):
    async def never(_question):
        await anyio.sleep_forever()

    beat = Mock()
    for options, approval in [
        ({"settings": OFF}, "auto"),
        ({"surface": "cron", "approver": answering("once")}, "no_approver"),
        ({"approver": never, "approval_timeout": 0.05, "heartbeat": beat}, "timeout"),
    ]:
        by = curl()
        async with make_server(ASK, **options).start_session() as session:
            both = [http("GET", "/", by=by), push("-main", by=by)]
            assert await approvals(session, *both) == [approval] * 2
    assert beat.called


async def test_the_applications_function_decides_what_no_rule_does(make_server):
    replies = {"api.example": Verdict.run(), "no.example": Verdict.deny("No.")}
    rules = 'host("api.example", methods=["DELETE"], action="deny")'
    server = make_server(rules, connect_policy=lambda connection: replies[connection.host])
    async with server.start_session() as session:
        sent = [http("PUT", "/", host) for host in (*replies, "raises.example")]
        found = [await send(session, each) for each in (*sent, http("DELETE", "/"))]
    assert [(each.allowed, each.verdict.decided_by) for each in found] == [
        (True, "host"),
        (False, "host"),
        (False, "broker"),
        (False, "rule"),
    ]


async def test_a_denial_that_is_loaded_during_the_question_beats_its_yes(make_server, outside):
    (rules := outside / "a.rules").write_text(ASK)

    async def approver(_question):
        rules.write_text(ASK + 'host("api.example", methods=["PUT"], action="deny")')
        assert await session.reload_rules()
        return "once"

    async with make_server(Policy.load(rules), approver=approver).start_session() as session:
        ruling = await send(session, http("PUT", "/a"))
    assert (ruling.allowed, ruling.verdict.decided_by) == (False, "rule")


async def test_an_agent_is_refused_a_host_that_it_can_do_without(make_server, monkeypatch):
    approver, grant = answering("once"), Grant(hosts=["model.example"])
    async with make_server(ASK, approver=approver).start_session() as session:
        path = session._owner.requests
        context = Mock(setup=Mock(agent=Mock(grant=grant, never_ask=("api.example",))))
        monkeypatch.setattr(path, "_context", context)
        at_once = path.request_at_once(http("GET", "/"), caller(grant=grant), 3)
        waited = await path.request(http("GET", "/"), caller(grant=grant), 3)
        assert "can do without" in at_once.notice and not waited.allowed and not approver.asked
        assert (await send(session, http("GET", "/"))).allowed


@pytest.mark.parametrize(
    ("sent", "title", "headline"),
    [
        (push("a"), "this push go ahead", "push a to forge.example/acme/app"),
        (http("PUT", "/a"), "this request be sent", "send PUT https://api.example/a"),
        (over_ssh(), "this request be sent", "fetch from forge.example/acme/app over SSH"),
    ],
)
async def test_a_chat_shows_what_leaves_and_not_a_command(make_server, sent, title, headline):
    approver = answering("once")
    async with make_server(ASK, approver=approver).start_session() as session:
        await send(session, sent)
    (question,) = approver.asked
    assert (subject(question), _headline(question)) == (title, headline)


async def test_a_yes_to_an_lfs_upload_covers_that_commands_files_for_that_repository(make_server):
    approver, sender = answering("once"), chain("bash", "git-lfs")
    store = "/acme/app.git/info/lfs/objects"
    covered = [("POST", f"{store}/batch"), ("PUT", f"{store}/1a"), ("PUT", f"{store}/2b/verify")]
    others = [("DELETE", f"{store}/1a"), ("PUT", f"{store}/1a?a=b"), ("PUT", f"{store}/../../a")]
    others += [("PUT", "/acme/other.git/info/lfs/objects/1a"), ("POST", "/acme/app.git/hooks")]
    async with make_server(ASK, approver=approver).start_session() as session:
        for method, path in [*covered, *others]:
            await send(session, http(method, path, by=sender))
        await send(session, http(*covered[1], by=chain("bash", "git-lfs")))
    assert len(approver.asked) == 1 + len(others) + 1
    assert "once: every upload of a Git LFS file to api.example/acme/app," in str(approver.asked[0])


@pytest.mark.parametrize(
    ("choice", "asked", "retried", "other", "lasts"),
    [
        ("once", http("GET", "/a"), http("GET", "/b"), http("POST", "/a"), False),
        ("session", http("PUT", "/a"), None, http("PUT", "/b"), True),
        ("always", http("PUT", "/a"), None, http("PUT", "/a", login=["TOKEN"]), True),
        ("always", http("PUT", "/a?to=1"), None, http("PUT", "/a?to=2"), False),
        ("once", push("fix"), None, push("fix", new="3" * 40), False),
        ("always", push("fix"), push("fix", new="3" * 40), push("main"), True),
        ("always", push("-fix"), None, push("-main"), False),
    ],
)
async def test_a_late_answer_covers_what_it_showed(
    make_server, choice, asked, retried, other, lasts
):
    server = make_server(ASK + LOGIN, approver=Inbox(), approval_timeout=0.01)
    async with server.start_session() as session:
        assert not (await send(session, asked, connect=1)).allowed
        late_answers.give(missed()[0], Answer(choice))
        assert not (await send(session, other, connect=2)).allowed
        assert (await send(session, retried or asked, connect=3)).allowed
        assert (await send(session, asked, connect=4)).allowed == lasts
