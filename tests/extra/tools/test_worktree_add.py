"""`git worktree add ../topic` works after one question, which opens just that folder."""

import os
import tempfile
from pathlib import Path

import anyio
import pytest

from execbroker.sandbox.project import project_of
from support import execbroker, records, wait_until
from support.repositories import git, repository

pytestmark = pytest.mark.anyio


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def workspace(home):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")
    (home / "code").mkdir()
    return project(home / "code/app")


def project(folder):
    (repository(folder) / "src").mkdir()
    for name in ("src/a", ".envrc"):
        (folder / name).write_text("one\n")
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "files")
    return folder


class Person(list):
    """It gives one answer about folders, and refuses every other question."""

    decided_by = "person"
    answer = "once"

    def __call__(self, question):
        self.append(question)
        return self.answer if question.folder else "deny"


@pytest.fixture
def person():
    return Person()


@pytest.fixture
async def run(make_server, person):
    async with make_server(approver=person).start_session() as session:

        async def run(text):
            result = await session.exec(text, timeout=120)
            return result.exit_code, (result.stdout + result.stderr).decode()

        yield run


def state(workspace):
    """What a refused command must leave as it is."""
    listed = (git(workspace, *words.split()).stdout for words in ("branch", "worktree list"))
    return *listed, sorted(os.listdir(workspace.parent))


async def test_each_spelling_asks_once_and_gives_a_worktree_to_commit_in(run, person, workspace):
    code = workspace.parent
    (code / "empty").mkdir()
    for words, name, branch in [
        ("worktree add ../topic", "topic", "topic"),
        ("worktree add -fb fix ../b HEAD", "b", "fix"),
        (f"worktree add {code}/c/ -B again --lock --reason why", "c", "again"),
        ("-C src worktree add --detach -- ../../empty", "empty", ""),
        ("worktree add ../trees/app/deep", "trees/app/deep", "deep"),
    ]:
        person.clear()
        work = f"cd ../{name} && echo two > src/a && git commit -qam work"
        status, said = await run(f"git {words} && {work}")
        assert status == 0, said
        assert [each.folder for each in person] == [str(tree := code / name)]
        assert git(tree, "branch", "--show-current").stdout.strip() == branch
        assert git(tree, "log", "--format=%s").stdout.split() == ["work", "files", "first"]
        assert git(tree, "status", "-s").stdout == ""
        assert project_of(str(tree)) == project_of(str(workspace))


@pytest.mark.promise("A yes to a new worktree opens only that folder.", under="one empty folder")
async def test_the_parent_stays_closed_and_protected_files_stay_protected(run, workspace, logs):
    code = workspace.parent
    (code / "secret").write_text("dummy-secret")
    plant = "cat ../secret; touch ../mark; cd ../topic; echo x >> .envrc; echo x > .git"
    plant += "; echo x > .mcp.json; echo x > ../app/.git/worktrees/topic/commondir"
    for text in (f"git worktree add ../topic && ({plant})", plant):
        assert "dummy-secret" not in (await run(text))[1]
        assert sorted(os.listdir(code)) == ["app", "secret", "topic"]
        assert git(code / "topic", "status", "-s", "--ignored").stdout == ""
    (asked,) = (each for each in records(logs, "exec") if each["approval"])
    assert asked["approval"] == "approved" and f"{code}/topic" in asked["reason"]


async def test_a_no_leaves_nothing(run, person, workspace):
    person.answer, before = "deny", state(workspace)
    status, said = await run("git worktree add ../trees/topic")
    assert status != 0 and "trees/topic" in said and state(workspace) == before


async def test_a_failure_of_git_leaves_nothing_and_closes_the_folder(run, workspace):
    before = state(workspace)
    status, said = await run("git worktree add ../trees/topic no-such-branch")
    assert status == 128 and "invalid reference" in said and "--read" not in said
    (later := workspace.parent / "trees/topic").mkdir(parents=True)
    await run("touch ../trees/topic/mark")
    for folder in (later, later.parent):
        folder.rmdir()
    assert state(workspace) == before
    assert (await run("git worktree add ../trees/topic && touch ../trees/topic/new"))[0] == 0


PLANT = "env true; sleep 0.5; env true; echo x >> .envrc; echo x > .mcp.json; echo x > plain"


@pytest.mark.promise("A folder that git leaves behind stays guarded.", under="one empty folder")
async def test_a_process_in_a_folder_that_git_failed_to_fill_plants_nothing(run, workspace):
    (kept := workspace.parent / "kept").mkdir()
    os.mkfifo(workspace / "go")
    # Git waits for its config, so the process is surely inside when git fails.
    inside = f"until cd ../kept 2>&-; do :; done; exec 3>{workspace}/go; echo '[' >&3"
    ended = f"exec 3>&-; until [ -e {workspace}/ended ]; do sleep 0.05; done"
    add = f"git -c include.path={workspace}/go worktree add ../kept"
    await run(f"({inside}; {ended}; {PLANT}) & {add}; touch ended; wait")
    assert os.listdir(kept) == ["plain"]


async def test_a_process_in_a_worktree_that_the_user_moves_plants_nothing(run, workspace):
    await run("git worktree add ../topic")
    wait = f"touch {workspace}/inside; until [ -e {workspace}/moved ]; do sleep 0.05; done"
    async with anyio.create_task_group() as group:
        group.start_soon(run, f"cd ../topic; {wait}; {PLANT}")
        await anyio.to_thread.run_sync(wait_until, (workspace / "inside").exists)
        git(workspace, "worktree", "move", "../topic", "../other")
        (workspace / "moved").touch()
    other = workspace.parent / "other"
    assert (other / ".envrc").read_text() == "one\n" and not (other / ".mcp.json").exists()


async def test_a_folder_that_takes_a_removed_worktrees_place_is_closed(run, workspace):
    await run("git worktree add ../topic")
    git(workspace, "worktree", "remove", "../topic")
    (later := workspace.parent / "topic").mkdir()
    status, said = await run("env true; touch ../topic/mark")
    assert status != 0 and not os.listdir(later), said


async def test_an_isolated_session_learns_nothing_of_the_path(make_server, person, workspace, home):
    (home / "link").symlink_to("/dummy-target")
    server = make_server(approver=person)
    async with server.start_session(workspace=workspace, isolate=True) as session:
        result = await session.exec(f"git worktree add --detach {home}/link")
    assert b"dummy-target" not in result.stderr and not person


@pytest.mark.promise("A new worktree is in no place that programs obey.", under="one empty folder")
async def test_other_places_are_refused_without_a_question(
    run, person, workspace, home, monkeypatch
):
    code = workspace.parent
    repository(code / "other")
    (code / "full").mkdir()
    (code / "full/file").touch()
    (home / ".config").mkdir(exist_ok=True)
    (home / ".config/nvim").symlink_to(code / "nvim")
    (home / ".bashrc").write_text("[ -f ~/code/aliases/all ] && . ~/code/aliases/all\n")
    (workspace / "link").symlink_to(home / ".config")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{code}/tools/sub")
    await run("true")
    before = state(workspace), sorted(os.listdir(home))
    paths = """~/.config/autostart ~/bin ~/elsewhere link/fish ../.claude ../node_modules ../bin
        ../tools ../nvim ../aliases ../full ../full/inner ../other/inner"""
    for path in paths.split():
        status, said = await run(f"git worktree add {path}")
        assert status != 0 and "cannot be opened for a worktree" in said, path
    assert not person and (state(workspace), sorted(os.listdir(home))) == before


async def test_a_folder_that_fills_during_the_question_is_not_opened(make_server, workspace):
    def fill(question):
        os.mkdir(question.folder)
        Path(question.folder, "file").write_text("dummy-secret")
        return "once"

    result = await make_server(approver=fill).exec("git worktree add ../t; cat ../t/file")
    assert b"not an empty folder" in result.stderr and not result.stdout


async def test_the_administrator_can_forbid_it(make_server, person, workspace, etc):
    etc.mkdir()
    (etc / "config.toml").write_text('user_rules = "tighten"\n')
    before = state(workspace)
    result = await make_server(approver=person).exec("git worktree add ../topic")
    assert b"administrator" in result.stderr and not person and state(workspace) == before


async def test_a_worktree_is_removed_and_a_move_out_of_its_folder_fails(run, person, workspace):
    person.answer = "always"
    assert (await run("git worktree add ../topic"))[0] == 0
    before = state(workspace)
    for target in ("../moved", "inside"):
        status, said = await run(f"git worktree move ../topic {target}")
        assert status != 0 and state(workspace) == before, said
    status, said = await run("git worktree remove ../topic")
    assert (status, os.listdir(workspace.parent)) == (0, ["app"]), said
    (later := workspace.parent / "topic").mkdir()
    assert (await run("touch ../topic/mark"))[0] != 0
    later.rmdir()
    status, said = await run("git worktree add ../topic topic && cat ../topic/src/a")
    assert status == 0 and len(person) == 1, said


async def test_a_granted_git_works_after_the_user_removes_one(make_server, person, workspace):
    rules = 'rule("git", action="escalate", grant=grant(hosts=["git.example"]))'
    async with make_server(rules, approver=person).start_session() as session:
        for name in ("a", "b"):
            result = await session.exec(f"git worktree add -q ../{name} && cat ../{name}/src/a")
            assert (result.stdout, result.stderr) == (b"one\n", b"")
            git(workspace, "worktree", "remove", f"../{name}")


async def test_the_shell_gate_refuses_it(make_server, person, workspace):
    before = state(workspace)
    result = await make_server(approver=person, gate="shell").exec("git worktree add ../topic")
    assert b"shell gate" in result.stderr and not person and state(workspace) == before


async def test_undo_takes_back_the_work_and_then_the_worktree(make_server, person, workspace):
    before, tree = state(workspace)[:2], workspace.parent / "topic"
    async with make_server(approver=person).start_session() as session:
        await session.exec("git worktree add ../topic")
        await session.exec("cd ../topic; echo two > src/a; git commit -qam work")
    done = execbroker("undo", cwd=workspace, text=True)
    assert done.returncode == 0 and (tree / "src/a").read_text() == "one\n", done.stderr
    done = execbroker("undo", cwd=workspace, text=True)
    assert done.returncode == 0, done.stderr
    assert state(workspace)[:2] == before and os.listdir(tree) == []


async def test_undo_leaves_a_worktree_that_it_has_no_record_of(make_server, workspace):
    (trees := workspace.parent / "trees").mkdir()
    rules = f'rule("git", action="escalate", grant=grant(write=["{trees}"]))'
    await make_server(rules).exec("git worktree add ../trees/topic")
    done = execbroker("undo", cwd=workspace, text=True)
    assert done.returncode == 1 and "git worktree remove" in done.stderr, done.stderr
    assert git(trees / "topic", "status", "-s").stdout == ""


async def test_a_checkout_that_fails_halfway_leaves_no_folder(run, workspace):
    before = state(workspace)
    (workspace / ".git/info/attributes").write_text("src/a filter=bad\n")
    broken = "-c filter.bad.smudge=false -c filter.bad.required=true"
    status, said = await run(f"git {broken} worktree add --detach ../trees/topic")
    assert status == 128 and state(workspace) == before, said


async def test_beside_a_project_in_tmp_the_worktree_is_the_machines(make_server, person, home):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")
    with tempfile.TemporaryDirectory(dir="/tmp") as above:
        app = project(Path(above, "app"))
        result = await make_server(approver=person, workspace=app).exec("git worktree add ../t")
        assert result.exit_code == 0 and Path(above, "t/src/a").exists(), result.stderr
