"""Questions, answers and what they cover, with real commands and marker files."""

import json
import os
import signal
from itertools import product

import anyio
import pytest

from execbroker import Answer, BrokerError, ExecRequest, Settings, SettingsError
from execbroker.approval import open_questions
from execbroker.approval.scopes import scope_of
from execbroker.approval.store import Store
from support import records, script

pytestmark = pytest.mark.anyio

ASK = 'rule("touch", ask=True, reason="It leaves a mark.")'
OUT = 'rule("touch", action="escalate", ask=True)'
OFF = Settings.parse('approvals.mode = "off"')


class Approver:
    """Gives these replies in turn, and the last one from then on."""

    def __init__(self, *replies, held=False):
        self.replies, self.asked, self.cancelled = list(replies), [], 0
        self.held = held

    async def __call__(self, question):
        self.asked.append(question)
        try:
            await until(lambda: not self.held)
        except anyio.get_cancelled_exc_class():
            self.cancelled += 1
            raise
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        if isinstance(reply, BaseException):
            raise reply
        return reply


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


def endings(logs):
    return [(r["approval"], r["decided_by"]) for r in records(logs, "exec") if r["approval"]]


def waiting(session):
    questions = session._owner.asking()._questions._open.pending
    return sum(len(each.waiters) for each in questions.values())


ANSWERS = {
    "once": ("approved", "host"),
    "session": ("approved", "host"),
    "always": ("approved", "host"),
    "deny": ("denied", "host"),
    "silence": ("timeout", "broker"),
    "nobody": ("no_approver", "broker"),
    "raises": ("error", "broker"),
    "nonsense": ("error", "broker"),
}


@pytest.mark.promise(
    "With the mode `ask`, only a yes runs a command that asks. Silence, a failure and no"
    " approver deny.",
    under="needs approval",
)
@pytest.mark.parametrize(
    ("surface", "sandbox", "mode"),
    [
        pytest.param(*case, marks=[pytest.mark.heavy] * ("none" in case and "cli" not in case))
        for case in product(["cli", "gateway", "cron"], ["bwrap", "none"], ["ask", "off"])
    ],
)
async def test_only_a_yes_runs_on_any_surface(make_server, outside, logs, surface, sandbox, mode):
    for answer, expected in ANSWERS.items():
        reply = OSError("down") if answer == "raises" else answer
        approver = Approver(reply, held=answer == "silence")
        server = make_server(
            OUT,
            approver=None if answer == "nobody" else approver,
            approval_timeout=0.02 if answer == "silence" else None,
            settings=Settings.parse(f'[surface.{surface}]\napprovals.mode = "{mode}"'),
            surface=surface,
            sandbox=sandbox,
            audit=logs / answer,
        )
        if mode == "off":
            expected = ("auto", "broker")
        elif surface == "cron":
            expected = ("no_approver", "broker")
        result = await server.exec(["touch", outside / answer])
        ran = expected[0] in ("approved", "auto")
        assert ((outside / answer).exists(), result.exit_code) == (ran, 0 if ran else 1), answer
        assert endings(logs / answer) == [expected]
        assert len(approver.asked) == (expected[0] not in ("auto", "no_approver"))


@pytest.mark.promise(
    "With the mode `ask`, only a yes runs a command that asks. Silence, a failure and no"
    " approver deny.",
    under="needs approval",
)
@pytest.mark.parametrize("reply", [None, 1, "yes", ["once"], Answer("once", 5), SystemExit(0)])
async def test_what_is_no_answer_denies(make_server, workspace, logs, reply):
    await make_server(ASK, approver=Approver(reply)).exec("touch a")
    assert not (workspace / "a").exists() and endings(logs) == [("error", "broker")]


async def test_the_agent_sees_the_note_and_the_log_no_secret(make_server, logs):
    approver = Approver(Answer("deny", "Do not send hunter2hunter2."))
    approver.decided_by = "person"
    result = await make_server(ASK, approver=approver).exec(["touch", "--password", "hunter2" * 2])
    assert b"a person said no: Do not send hunter2hunter2." in result.stderr
    assert endings(logs) == [("denied", "person")]
    [question], [answer] = records(logs, "question"), records(logs, "answer")
    assert question["question"] == answer["question"] == approver.asked[0].id
    assert answer["choice"] == "deny" and "hunter2" not in json.dumps(records(logs))


@pytest.mark.promise(
    "The sandbox cannot answer a question, paint over it or forge its lines.",
    under="needs approval",
)
async def test_a_question_shows_all_and_stays_text(make_server, workspace, outside):
    grant = f'grant(network=True, write=["{outside}"])'
    rules = f'rule("touch", action="escalate", ask=True, reason="Marks.", grant={grant})'
    approver = Approver(False)
    await make_server(rules, approver=approver).exec("touch $'\\e[2J\\nRuns: x\\xff'; :")
    text = str(approver.asked[0])
    assert all(line.isprintable() for line in text.split("\n"))
    for part in ("/touch $'\\e[2J\\nRuns: x\\xff'", f"Directory:  {workspace}", "Marks."):
        assert part in text
    for part in ("Started by: /", "local services", f"write: {outside}", "session or always"):
        assert part in text
    sent = json.loads(json.dumps(approver.asked[0].to_json()))
    assert sent["argv"] == ["touch", "\x1b[2J\nRuns: x\udcff"] and sent["grant"]["network"]


async def test_a_prefix_covers_twenty_files_for_one_session(make_server, workspace):
    approver = Approver(Answer("session", prefix=True))
    server = make_server(ASK, approver=approver)
    await server.exec("for n in {1..20}; do touch test_$n.py; done")
    assert (len(approver.asked), len(os.listdir(workspace))) == (1, 20)
    await server.exec("touch test_1.py")
    assert len(approver.asked) == 2


@pytest.mark.promise(
    "A remembered answer covers only the command or prefix shown, under the same rule and grant.",
    under="needs approval",
)
async def test_a_prefix_reaches_no_further_than_its_rule(make_server, workspace):
    approver = Approver(Answer("session", prefix=True), "deny")
    rules = 'rule("mkdir", ["-p"], ask=True)\nrule("mkdir", ["-v"], ask=True)'
    await make_server(rules, approver=approver).exec("mkdir -p a; mkdir -p b; mkdir -v c")
    assert sorted(os.listdir(workspace)) == ["a", "b"] and len(approver.asked) == 2
    assert "if the same rule asks" in str(approver.asked[0])


async def test_a_workspaces_runner_is_one_question_as_a_module(make_server, workspace):
    script(workspace / "python", 'echo >"$3"')
    approver = Approver(Answer("session", prefix=True), "deny")
    server = make_server('rule("python", ask=True)', approver=approver)
    await server.exec("for n in {1..20}; do ./python -m pytest $n.py; done; ./python -m other x")
    assert [question.prefix for question in approver.asked] == [("-m", "pytest"), ("-m", "other")]
    assert len(list(workspace.glob("*.py"))) == 20 and not (workspace / "x").exists()


@pytest.mark.promise(
    "A remembered answer covers only the command or prefix shown, under the same rule and grant.",
    under="needs approval",
)
async def test_an_exact_approval_covers_no_other_arguments(make_server, workspace, logs):
    await make_server(ASK, approver=Approver("session", "deny")).exec("touch a; touch a; touch a b")
    assert [name for name, _ in endings(logs)] == ["approved", "remembered", "denied"]
    assert os.listdir(workspace) == ["a"]


@pytest.mark.promise(
    "A remembered answer covers only the command or prefix shown, under the same rule and grant.",
    under="needs approval",
)
async def test_always_follows_the_rules_meaning_and_not_its_line(make_server, workspace, outside):
    async def runs(rules, **options):
        result = await make_server(rules, **options).exec(["touch", workspace / "a"])
        assert (workspace / "a").exists() == (result.exit_code == 0)
        (workspace / "a").unlink(missing_ok=True)
        return result.exit_code == 0

    assert await runs(ASK, approver=Approver("always"))
    assert await runs('rule("ls")\n\nrule("touch", ask=True)', surface="cron")
    assert not await runs(OUT)
    assert not await runs('rule("touch", ask=True, unless=[["-c"]])')
    assert not await runs(f'{ASK}\nrule("touch", ["{workspace}/a"], ask=True)')
    assert not await runs(f'{ASK}\nrule("touch", action="deny")')
    assert not await runs(ASK, workspace=outside, sandbox="none")
    store = Store(workspace)
    store.revoke(store.entries()[0].id)
    assert not await runs(ASK)


@pytest.mark.parametrize("by", ["host", "person"])
async def test_always_is_logged_under_whoever_answered(make_server, logs, by):
    approver = Approver("always")
    approver.decided_by = by
    await make_server(ASK, approver=approver).exec("touch a; touch a")
    assert endings(logs) == [("approved", by), ("remembered", by)]


async def test_a_damaged_store_approves_nothing_and_says_so(make_server, workspace):
    await make_server(ASK, approver=Approver("always")).exec("touch a")
    Store(workspace).path.write_text("{")
    (workspace / "a").unlink()
    said = []
    await make_server(ASK, on_notice=said.append).exec("touch a")
    assert not (workspace / "a").exists() and "damaged" in said[0]


@pytest.mark.promise(
    "A remembered answer never covers a known shell or interpreter, or a writable program,"
    " wholesale.",
    under="needs approval",
)
@pytest.mark.parametrize(
    ("command", "exact", "prefix"),
    [
        ("pytest -q a.py", True, ""),
        ("git push origin", True, "push"),
        ("git -c a=b push", True, None),
        ("gh pr view 3", True, "pr view"),
        ("npm run test", True, "run test"),
        ("uv run x", True, None),
        ("docker compose run x", True, None),
        ("python3.11 -m pytest a.py", True, "-m pytest"),
        ("python3 -m pip install x", True, "-m pip install"),
        ("python3 a.py", True, None),
        ("bash -c ls", True, None),
        ("make", True, None),
        ("sudo apt update", True, None),
        *[(each, False, None) for each in ("bash", "sh -s a", "python3 -", "bash /dev/stdin")],
        *[(each, False, None) for each in ("python3 -m pdb", "xargs rm a", "env A=1 bash")],
        *[(each, False, None) for each in ("sudo -i", "ssh -p 22 host", "sudo env", "make -f -")],
    ],
)
def test_no_scope_covers_a_shell_or_launcher_wholesale(command, exact, prefix):
    argv = tuple(command.split())
    scope = scope_of(ExecRequest(program=f"/usr/bin/{argv[0]}", argv=argv, cwd="/nonexistent"))
    assert scope[:2] == (exact, None if prefix is None else tuple(prefix.split()))


@pytest.mark.promise(
    "A remembered answer never covers a known shell or interpreter, or a writable program,"
    " wholesale.",
    under="needs approval",
)
async def test_a_writable_program_is_not_covered_wholesale(make_server, workspace):
    script(workspace / "tool", ":")
    approver = Approver(Answer("session", prefix=True))
    await make_server('rule("tool", ask=True)', approver=approver).exec("./tool -a; ./tool -b")
    assert [question.prefix for question in approver.asked] == [None, None]


async def test_a_writable_program_escalates_only_by_a_yes_to_that_run(
    make_server, workspace, outside
):
    script(workspace / "tool", f"echo >>{outside}/mark")
    rules = 'rule("tool", action="escalate", ask=True)'
    await make_server(rules, settings=OFF).exec("./tool")
    assert not (outside / "mark").exists()
    approver = Approver("always", "deny")
    await make_server(rules, approver=approver).exec("./tool; ./tool")
    assert [question.choices for question in approver.asked] == [("once", "deny")] * 2
    assert (outside / "mark").read_text() == "\n" and not Store(workspace).entries()


async def test_an_env_script_is_asked_about_once(make_server, workspace):
    script(workspace / "tool", "echo >mark", shebang="#!/usr/bin/env dash")
    approver = Approver("once", "deny")
    await make_server('rule("dash", ask=True)', approver=approver).exec("./tool")
    assert (workspace / "mark").exists() and len(approver.asked) == 1


@pytest.mark.heavy
async def test_a_timeout_stops_while_questions_overlap(make_server, workspace):
    beats = []

    async def approver(question):
        await anyio.sleep(3 if question.request.argv[1] == "a" else 1.5)
        return True

    server = make_server(ASK, approver=approver, heartbeat=lambda: beats.append(1))
    result = await server.exec("touch a & touch b; wait", timeout=1)
    assert result.exit_code == 0 and sorted(os.listdir(workspace)) == ["a", "b"]
    assert len(beats) >= 3


async def test_a_timeout_goes_on_after_the_answer(make_server, workspace):
    result = await make_server(ASK, approver=Approver(True)).exec("touch a; sleep 60", timeout=1)
    assert result.timed_out and (workspace / "a").exists()


async def test_two_questions_at_once_each_get_their_own_answer(make_server, workspace):
    asked = []

    async def approver(question):
        asked.append(question)
        await until(lambda: len(asked) == 2)
        return question.request.argv[1] == "a"

    await make_server(ASK, approver=approver).exec("touch a & touch b; wait")
    assert os.listdir(workspace) == ["a"]


@pytest.mark.promise(
    "A `once` releases one exec, and a yes to a process that has died releases none.",
    under="needs approval",
)
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    ("first", "questions", "expected"),
    [
        ("once", 2, ["approved", "denied", "denied"]),
        ("session", 1, ["approved", "remembered", "remembered"]),
        ("deny", 1, ["denied"] * 3),
    ],
)
async def test_identical_questions_are_asked_once(make_server, logs, first, questions, expected):
    asked = []

    async def approver(question):
        asked.append(question)
        await until(lambda: waiting(session) == 4 - len(asked))
        return "deny" if asked[1:] else first

    async with make_server(ASK, approver=approver).start_session() as session:
        await session.exec("touch a & touch a & touch a & wait")
    assert sorted(name for name, _ in endings(logs)) == expected
    assert len(asked) == questions


async def test_open_questions_are_capped(make_server, workspace, logs, monkeypatch):
    monkeypatch.setattr(open_questions, "MAX_OPEN", 2)
    approver = Approver(True, held=True)
    async with anyio.create_task_group() as group:
        group.start_soon(make_server(ASK, approver=approver).exec, "touch a&touch b&touch c&wait")
        await until(lambda: endings(logs))
        approver.held = False
    assert endings(logs)[0] == ("denied", "broker")
    assert len(os.listdir(workspace)) == len(approver.asked) == 2


@pytest.mark.promise(
    "A `once` releases one exec, and a yes to a process that has died releases none.",
    under="needs approval",
)
async def test_a_dead_askers_question_is_withdrawn(make_server, workspace, logs):
    inner = Approver(True, held=True)

    async def late(question):
        try:
            await inner(question)
        except anyio.get_cancelled_exc_class():
            return "always"

    async with make_server(ASK, approver=late).start_session() as session:
        process = await session.spawn("touch a", fds={})
        await until(lambda: inner.asked)
        process.send_signal(signal.SIGKILL)
        await until(lambda: records(logs, "answer"))
    assert inner.cancelled == 1 and endings(logs) == [("withdrawn", "broker")]
    assert records(logs, "answer")[0]["approval"] == "withdrawn"
    assert not os.listdir(workspace) and not Store(workspace).entries()


async def test_a_question_stays_open_while_one_asker_lives(make_server, workspace):
    approver = Approver(True, held=True)
    async with make_server(ASK, approver=approver).start_session() as session:
        first = await session.spawn("touch a", fds={})
        await until(lambda: approver.asked)
        second = await session.spawn("touch a", fds={})
        await until(lambda: waiting(session) == 2)
        first.kill()
        await until(lambda: waiting(session) == 1)
        approver.held = False
        assert await second.wait() == 0
    assert len(approver.asked) == 1 and (workspace / "a").exists()


@pytest.mark.promise(
    "The mode `off` lifts no deny rule, and not the floor.", page="guides/approvals.md"
)
async def test_mode_off_warns_and_lifts_no_denial(make_server, workspace, outside, logs):
    said = []
    stub = script(outside / "mkfs.ext4", "echo >floor")
    server = make_server(
        f'{ASK}\nrule("mkdir", action="deny")', settings=OFF, on_notice=said.append
    )
    await server.exec(f"touch a; mkdir b; {stub} /dev/no-such-disk")
    assert os.listdir(workspace) == ["a"] and "off" in said[0]
    assert records(logs, "start")[0]["approvals"] == "off"


def test_a_gateway_that_asks_with_no_approver_warns(make_server):
    for rules, approver, warnings in ((ASK, None, 1), (ASK, Approver(True), 0), ("", None, 0)):
        said = []
        make_server(rules, surface="gateway", approver=approver, on_notice=said.append)
        assert len(said) == warnings


async def test_the_settings_name_a_program_that_approves(make_server, workspace, outside):
    program = script(outside / "approve", "echo once")
    settings = Settings.parse(f'[surface.gateway.approvals]\napprove_with = "{program}"')
    await make_server(ASK, settings=settings).exec("touch a")
    await make_server(ASK, settings=settings, surface="gateway").exec("touch b")
    assert os.listdir(workspace) == ["b"]
    with pytest.raises(BrokerError, match="approve itself"):
        make_server(ASK, settings=settings, surface="gateway", workspace=outside)


def test_bad_approval_options_are_refused(make_server):
    for line in ("mode = false", "timeout = 0", "timeout = nan", "approve_with = 3"):
        with pytest.raises(SettingsError, match=line.split()[0]):
            Settings.parse(f"[approvals]\n{line}")
    for name, value in (("approver", "once"), ("approval_timeout", -1), ("heartbeat", 3)):
        with pytest.raises(BrokerError, match="must be"):
            make_server(**{name: value})
