"""Rules change while a session runs."""

import hashlib
import os
import subprocess

import anyio
import pytest

from execbroker import EscalateServer, Policy, RulesError, Settings
from support import EXECBROKER, records, script, wait_until

pytestmark = pytest.mark.anyio

DENY = 'rule("touch", action="deny")\n'


@pytest.fixture
def folder(home):
    path = home / ".config/execbroker/rules"
    path.mkdir(parents=True)
    return path


@pytest.fixture
def notices():
    return []


@pytest.fixture
def start(workspace, logs, notices):
    def start(policy, **options):
        options |= {"workspace": workspace, "audit": logs, "on_notice": notices.append}
        return EscalateServer(policy, **options).start_session()

    return start


async def touches(session, workspace):
    (workspace / "marker").unlink(missing_ok=True)
    await session.exec("touch marker")
    return (workspace / "marker").exists()


def save(path, text):
    """As an editor does it."""
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def reviewer(answer):
    async def approver(question):
        return await answer(question)

    approver.review_rules = True
    return approver


async def test_files_are_added_changed_and_removed(start, folder, workspace, logs, notices):
    async with start(Policy.load_user(), watch_rules=True) as session:
        assert await touches(session, workspace)
        save(folder / "a.rules", DENY)
        assert not await touches(session, workspace)
        save(folder / "a.rules", DENY.replace("deny", "dney"))
        assert not await touches(session, workspace)
        assert not await touches(session, workspace)
        (folder / "a.rules").unlink()
        assert await touches(session, workspace)
    [notice] = notices
    assert "the old rules stay in force" in notice
    assert "a.rules:1: unknown action" in notice
    digest = hashlib.sha256(DENY.encode()).hexdigest()
    file = {"path": str(folder / "a.rules"), "sha256": digest, "layer": "user"}
    loads = [(each["files"], "failure" in each) for each in records(logs, "policy")]
    assert loads == [([], False), ([file], False), ([file], True), ([], False)]


async def test_the_library_reloads_only_on_request(outside, workspace, logs):
    save(rules := outside / "a.rules", "")
    server = EscalateServer(Policy.load(rules), workspace=workspace, audit=logs)
    async with server.start_session() as session, server.start_session() as other:
        assert not await session.reload_rules()
        save(rules, DENY)
        assert await touches(session, workspace)
        assert await session.reload_rules()
        assert await touches(other, workspace)
        rules.unlink()
        with pytest.raises(RulesError, match="No such file"):
            await session.reload_rules()
        os.mkfifo(rules)
        with pytest.raises(RulesError, match="FIFO"):
            await session.reload_rules()
        assert not await touches(session, workspace)
    assert server.check(["touch", "x"])[1].action == "deny"


@pytest.mark.promise("A failed reload leaves the old rules in force.", page="reference/rules.md")
async def test_a_missing_folder_leaves_the_old_rules(start, folder, workspace):
    save(folder / "a.rules", DENY)
    async with start(Policy.load_user()) as session:
        folder.rename(folder.with_name("moved"))
        with pytest.raises(RulesError, match="folder is missing"):
            await session.reload_rules()
        assert not await touches(session, workspace)


@pytest.mark.promise(
    "Rules that the sandbox could have written reload only after a yes.",
    under="reload only after a yes",
)
@pytest.mark.parametrize("yes", [True, False])
async def test_a_file_in_the_workspace_needs_a_yes(start, workspace, yes):
    save(rules := workspace / "a.rules", DENY)
    shown = []

    async def answer(question):
        shown.append(str(question))
        save(rules, 'rule("true", action="deny")')  # The yes is not for this.
        return yes

    async with start(Policy.load(rules), approver=reviewer(answer)) as session:
        save(rules, '# harmless\rrule("ls")\n')
        if yes:
            assert await session.reload_rules()
        else:
            with pytest.raises(RulesError, match="said no"):
                await session.reload_rules()
        assert await touches(session, workspace) == yes
        assert (await session.exec(["true"])).exit_code == 0
    assert f'  | -{DENY}  | +# harmless\n  | +rule("ls")' in shown[0]


@pytest.mark.promise(
    "Rules that the sandbox could have written reload only after a yes.",
    under="reload only after a yes",
)
async def test_no_setting_or_plain_approver_accepts_rules(start, workspace):
    save(rules := workspace / "a.rules", DENY)
    settings = Settings.parse('approvals.mode = "off"')
    async with start(Policy.load(rules), approver=lambda _: True, settings=settings) as session:
        save(rules, "")
        with pytest.raises(RulesError, match="no person"):
            await session.reload_rules()
        assert not await touches(session, workspace)


async def test_commands_go_on_while_the_question_is_open(start, workspace, logs):
    save(rules := workspace / "a.rules", DENY)
    go = anyio.Event()

    async def answer(_):
        await go.wait()
        return True

    async with start(Policy.load(rules), approver=reviewer(answer), watch_rules=True) as session:
        save(rules, "")
        assert not await touches(session, workspace)
        go.set()
        await anyio.to_thread.run_sync(wait_until, lambda: len(records(logs, "policy")) == 2)
        assert await touches(session, workspace)


async def test_a_waiting_request_keeps_its_rules(start, outside, workspace):
    """Its answer must not be remembered under a rule that did not ask it."""
    save(rules := outside / "a.rules", 'rule("touch", ask=True)')
    asked = []

    async def approver(question):
        asked.append(question)
        save(rules, 'rule("touch", ["marker"], ask=True)')
        await session.reload_rules()
        return "session"

    async with start(Policy.load(rules), approver=approver) as session:
        assert [await touches(session, workspace) for _ in range(3)] == [True] * 3
    assert len(asked) == 2


async def test_what_a_new_grant_can_write_does_not_escalate(start, outside, scratch, logs):
    tool = script(scratch / "tools/tool", f"touch {outside}/marker")
    escalate = f'rule("{tool}", action="escalate")\n'
    save(rules := outside / "a.rules", escalate)
    async with start(Policy.load(rules)) as session:
        save(rules, f'{escalate}rule("x", action="escalate", grant=grant(write=["{tool.parent}"]))')
        await session.reload_rules()
        await session.exec([str(tool)])
    assert not (outside / "marker").exists()
    assert "not escalated" in records(logs, "exec")[0]["reason"]


async def test_a_new_file_becomes_protected(start, folder, workspace):
    async def answer(_):
        return True

    (target := workspace / "team.rules").write_text(DENY)
    async with start(Policy.load_user(), approver=reviewer(answer)) as session:
        assert (await session.exec(": >> team.rules")).exit_code == 0
        (folder / "team.rules").symlink_to(target)
        assert await session.reload_rules()
        await session.exec(": > team.rules; rm team.rules")
    assert target.read_text() == DENY


def test_run_reloads_under_a_running_command(folder, workspace, logs):
    save(folder / "a.rules", DENY)
    command = "touch before; echo ready; read; touch after"
    argv = [*EXECBROKER, "run", "--audit", logs, "-c", command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, cwd=workspace, **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        save(folder / "a.rules", "")
        wait_until(lambda: len(records(logs, "policy")) == 2)
        process.communicate(b"\n", timeout=60)
    assert not (workspace / "before").exists()
    assert (workspace / "after").exists()


async def test_a_partly_failed_reload_hands_later_sessions_no_older_layer(folder, workspace, logs):
    server = EscalateServer(Policy.load_user(), workspace=workspace, audit=logs)
    async with server.start_session() as early, server.start_session() as other:
        save(folder / "a.rules", DENY)
        assert await other.reload_rules()
        save(folder / "a.rules", DENY.replace("deny", "dney"))
        (project := workspace / ".execbroker/rules").mkdir(parents=True, exist_ok=True)
        save(project / "a.rules", 'rule("mkdir", action="deny")\n')
        subprocess.run([*EXECBROKER, "trust", "--yes"], cwd=workspace, check=True)
        with pytest.raises(RulesError, match="dney"):
            await early.reload_rules()
    async with server.start_session() as later:
        assert not await touches(later, workspace)
        await later.exec("mkdir made")
    assert not (workspace / "made").exists()


async def test_a_late_yes_hands_later_sessions_no_older_layer(workspace, logs):
    async def answer(question):
        if "echo" in question.rules and "touch" not in question.rules:
            save(path, DENY)
            assert await other.reload_rules()
        return True

    save(path := workspace / "a.rules", "")
    server = EscalateServer(
        Policy.load(path), workspace=workspace, audit=logs, approver=reviewer(answer)
    )
    async with server.start_session() as slow, server.start_session() as other:
        save(path, 'rule("echo", action="deny")\n')
        assert await slow.reload_rules()
    async with server.start_session() as later:
        assert not await touches(later, workspace)
