"""A refusal leaves no work half done, and no tool reports a success that it did not have."""

import shutil
import subprocess
import sys

import anyio
import pytest

from execbroker.settings import Settings, UndoSettings
from support.repositories import git, repository

pytestmark = pytest.mark.anyio

COMMAND = ".claude/commands/x.md"


@pytest.fixture
def gate():
    return "trace"


class Person:
    decided_by = "person"

    def __init__(self, says):
        self.says, self.asked = says, []

    async def __call__(self, question):
        self.asked.append(question)
        return self.says(question) if callable(self.says) else self.says


@pytest.fixture
def run(make_server, home):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")

    async def run(text, approver=None, **options):
        return await make_server(approver=approver, **options).exec(text, timeout=120)

    return run


def commit(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if text is None else path.write_text(text)
    git(folder, "add", "-A")
    git(folder, "commit", "-m", " ".join(files))


@pytest.fixture
def team(workspace):
    """`topic` is checked out. A teammate has changed, added and deleted files on `main`."""
    git(repository(workspace), "branch", "-M", "main")
    base = (COMMAND, ".vscode/tasks.json", ".claude/rules/a.md", "changed", "old/deleted", "mine")
    commit(workspace, dict.fromkeys(base, "base\n"))
    git(workspace, "branch", "topic")
    theirs = dict.fromkeys((COMMAND, "mise.toml", "changed", "new/added"), "theirs\n")
    commit(workspace, theirs | {".vscode/tasks.json": None, "old/deleted": None})
    git(workspace, "switch", "topic")
    commit(workspace, {"mine": "one\n"})
    commit(workspace, {"mine": "two\n", "also": "mine\n"})
    return workspace


def files(folder, with_git=False):
    return {
        name: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and (name := str(path.relative_to(folder)))
        if with_git or not name.startswith(".git/")
    }


def state(folder):
    asked = ("status", "log --format=%T", "stash list --format=%T")
    return files(folder), [git(folder, *words.split()).stdout for words in asked]


STASHED = "git restore -s main -SW . && git stash -q"
CHECKOUTS = [
    ("", "git rebase main"),
    ("", "git rebase --apply main"),
    ("", "git rebase -x true main"),
    ("echo dirty >mine", "git rebase --autostash main"),
    ("", "git pull --no-rebase --no-edit . main"),
    ("git reset --hard @~2", "git merge --ff-only main"),
    ("echo dirty >untracked", "git switch main"),
    ("echo dirty >mine", "git merge --autostash --no-edit main"),
    ("git switch -c both main~", "git cherry-pick topic~ main topic"),
    ("git switch main", "git revert --no-edit @"),
    ("echo dirty >mine", "git reset --hard main"),
    ("", "git restore -s main ."),
    (STASHED, "git stash pop"),
    (f"echo dirty | tee mine untracked {COMMAND}", "git stash -u"),
    ("git diff main~ main >p", "git apply p"),
    ("git format-patch -1 --stdout main >p", "git am p"),
    ("", "git rm -r .claude changed"),
]


@pytest.mark.parametrize(("before", "text"), CHECKOUTS)
async def test_git_does_all_or_nothing(run, team, scratch, before, text):
    subprocess.run(["bash", "-c", before], cwd=team, check=True, capture_output=True)
    plain, start = shutil.copytree(team, scratch / "plain"), state(team)
    result = await run(text, no := Person(False))
    said = (result.stdout + result.stderr).decode()
    assert (result.exit_code != 0, len(no.asked), state(team)) == (True, 1, start), said
    assert "Successfully" not in said or "-x" in text
    subprocess.run(["bash", "-c", text], cwd=plain, check=True, capture_output=True)
    result = await run(text, yes := Person(True))
    assert (result.exit_code, len(yes.asked), state(team)) == (0, 1, state(plain)), result.stderr


@pytest.mark.parametrize("sessions", [1, 2])
async def test_no_commit_reverts_a_teammates_change(run, team, sessions):
    steps = ["git rebase main; echo status $?", "echo three >mine; git commit -qam three"]
    results = [await run(text) for text in (steps if sessions == 2 else ["; ".join(steps)])]
    assert b"status 1" in results[0].stdout
    assert git(team, "show", "--format=", "--name-only", "topic").stdout == "mine\n"
    git(team, "rebase", "main")
    assert (team / COMMAND).read_text() == "theirs\n"


async def test_a_rebase_that_stops_at_a_conflict_is_put_back(run, team):
    commit(team, {COMMAND: "mine\n"})
    commit(team, {"mine": "three\n"})
    start = state(team)
    assert (await run("git rebase main")).exit_code != 0
    assert (state(team), (team / ".git/rebase-merge").exists()) == (start, False)


async def test_a_rebase_of_ones_own_change_needs_no_question(run, team):
    git(team, "switch", "-c", "base", "main~")
    commit(team, {"changed": "base again\n"})
    git(team, "switch", "topic")
    commit(team, {".envrc": "mine\n", COMMAND: "mine\n"})
    result = await run("git rebase base && git status --short")
    assert (result.exit_code, result.stdout) == (0, b""), result.stderr


async def test_git_goes_on_with_a_file_that_was_approved(run, team):
    git(team, "switch", "main")
    commit(team, {COMMAND: "later\n", ".vscode/tasks.json": "again\n"})
    git(team, "switch", "topic")
    result = await run("git format-patch --stdout ..main >p && git am p", Person(True))
    assert (result.exit_code, (team / COMMAND).read_text()) == (0, "later\n"), result.stderr


async def test_a_rebase_in_a_linked_worktree_is_put_back(run, team, scratch):
    git(team, "worktree", "add", "-b", "linked", linked := scratch / "linked", "topic")
    start = state(linked)
    assert (await run("git rebase main", workspace=linked)).exit_code != 0
    assert state(linked) == start


async def test_a_file_that_git_has_moved_is_not_lost(run, team):
    (team / "mine").write_text("not committed\n")
    assert (await run("git mv mine .vscode/tasks.json old")).exit_code != 0
    assert b"not committed\n" in files(team).values()


@pytest.mark.parametrize("undo", [True, False])
async def test_an_autostash_stays_if_undo_has_no_copy(run, team, undo):
    git(team, "switch", "main")
    commit(team, {"node_modules/patched": "base\n"})
    git(team, "switch", "topic")
    git(team, "cherry-pick", "main")
    (team / "node_modules/patched").write_text("not committed\n")
    settings = Settings(undo=UndoSettings(enabled=undo))
    result = await run("git rebase --autostash main", settings=settings)
    assert (result.exit_code != 0, b"could not be put back" in result.stderr) == (True, True)
    assert (team / "node_modules/patched").read_text() == "not committed\n"


async def test_an_edit_that_is_made_while_git_runs_stays(run, team):
    text = "git rebase -x 'sleep 0.3; echo edited >changed' main"
    head = git(team, "rev-parse", "HEAD").stdout
    assert (await run(text)).exit_code != 0
    assert (team / "changed").read_text() == "edited\n"
    assert git(team, "rev-parse", "HEAD").stdout == head


async def test_an_edit_that_is_made_during_the_question_stays(run, team):
    def edit(_):
        subprocess.run(["sh", "-c", "sleep 0.05; echo edited >changed"], cwd=team, check=True)
        return False

    result = await run("git switch main", Person(edit))
    assert (team / "changed").read_text() == "edited\n"
    assert b"git's change to changed could not be put back" in result.stderr


@pytest.mark.parametrize("text", ["git rebase main", "git switch main", "rm -rf .claude"])
async def test_a_command_that_is_ended_at_the_question_is_put_back(make_server, run, team, text):
    start = state(team)

    class Away(Person):
        async def __call__(self, question):
            scope.cancel()
            await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await run(text, Away(None))
    assert state(team) == start


@pytest.mark.parametrize("is_ended", [False, True])
async def test_the_application_runs_while_files_are_put_back(run, team, is_ended):
    git(team, "switch", "main")
    commit(team, {f"many/{number}": "theirs\n" for number in range(100)})
    git(team, "switch", "topic")
    start, counts = state(team), set()

    async def count():
        while True:
            await anyio.lowlevel.checkpoint()
            if no.asked and 0 < (left := len(list(team.glob("many/*")))) < 100:
                counts.add(left)
                if is_ended:
                    group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        no = Person(lambda _: group.start_soon(count) or False)
        await run("git switch main", no)
        group.cancel_scope.cancel()
    assert (len(counts) > (0 if is_ended else 10), state(team)) == (True, start)


REMOVALS = [
    "rm -rf .git",
    "find .git -delete",
    f"{sys.executable} -Ic 'import shutil; shutil.rmtree(\".git\")'",
    "find .git -type f -print0 | xargs -0 rm",
    "rm -rf .git/*",
    "node -e 'fs.rmSync(\".git\", {recursive: true})'",
    "rm -rf .claude",
    "mv .git elsewhere",
]


@pytest.mark.parametrize("text", REMOVALS)
async def test_a_no_keeps_the_whole_folder(run, team, text):
    start = files(team, with_git=True)
    result = await run(text, Person(False))
    assert (result.exit_code != 0, files(team, with_git=True)) == (True, start)


async def test_a_no_to_an_rm_for_each_file_keeps_the_history(run, team):
    start = state(team)
    result = await run("find .git -type f -exec rm {} ';'", Person(False))
    assert (result.exit_code != 0, state(team)) == (True, start)


@pytest.mark.parametrize("order", ["sort", "sort -r"])
async def test_a_no_to_a_removal_in_batches_keeps_the_history(run, team, order):
    start = state(team)
    result = await run(f"find .git -type f | {order} | xargs -n 5 rm", Person(False))
    assert (result.exit_code != 0, state(team)) == (True, start)


@pytest.mark.parametrize(
    "text",
    [
        "rm -rf .git/objects .git",
        "echo .git/refs .git/ | xargs rm -rf",
        "rm -r .git/objects; rm -r .git",
    ],
)
async def test_history_that_goes_first_is_kept_without_undo(run, team, text):
    start = git(team, "log", "--all", "-p").stdout
    result = await run(text, Person(False), settings=Settings(undo=UndoSettings(enabled=False)))
    assert (result.exit_code != 0, git(team, "log", "--all", "-p").stdout) == (True, start)


async def test_a_yes_lets_a_removal_in_batches_finish(run, team):
    result = await run("find .git -type f | sort -r | xargs -n 20 rm", Person(True))
    assert (result.exit_code, files(team / ".git")) == (0, {}), result.stderr


async def test_a_slow_removal_of_a_whole_project_needs_no_question(run, workspace):
    (workspace / "project").mkdir()
    (workspace / "project/.envrc").touch()
    code = 'import os, time; os.unlink("project/.envrc"); time.sleep(3.5); os.rmdir("project")'
    result = await run(f"{sys.executable} -Ic '{code}'")
    assert (result.exit_code, (workspace / "project").exists()) == (0, False), result.stderr


@pytest.mark.parametrize("says", [False, True])
async def test_the_question_comes_before_any_history_goes(run, team, says):
    def history():
        return {name for name in files(team, True) if name.startswith((".git/obj", ".git/refs"))}

    start, seen = history(), []
    person = Person(lambda _: seen.append(history()) or says)
    result = await run("rm -rf .git", person)
    assert (seen, result.exit_code == 0, (team / ".git").exists()) == ([start], says, not says)


async def test_tidying_a_git_folder_needs_no_question(run, team):
    text = "touch .git/index.lock; find . -name '*.lock' -delete; rm .git/index; git reset -q"
    text += "; mkdir -p .git/objects/00; touch .git/objects/00/00; git branch old"
    text += "; find .git/objects/00 .git/refs/heads/old -type f | xargs rm"
    assert (await run(f"set -e; {text}; git gc -q")).exit_code == 0


@pytest.mark.parametrize("says", [False, True])
async def test_vim_saves_a_protected_file_after_a_yes(run, team, says):
    result = await run(f"vim -Nu NONE -i NONE -es -c s/base/new/ -c wq! {COMMAND}", Person(says))
    saved = (team / COMMAND).read_text() == "new\n"
    assert (result.exit_code == 0, saved) == (says, says), result.stderr


async def test_the_parent_of_a_writer_sees_it_fail(run, workspace):
    result = await run("sh -c 'echo x >.envrc; /bin/true; :' && touch went-on")
    assert (result.exit_code, (workspace / "went-on").exists()) == (1, False)


async def test_a_writer_that_lives_on_is_asked_about(run, workspace):
    code = """if True:
        import os, time
        with open(".envrc", "w") as file:
            file.write("x")
        for _ in range(600):
            if os.path.exists("asked"):
                exit(0)
            time.sleep(0.1)
        exit(1)
    """
    person = Person(lambda _: (workspace / "asked").touch() or True)
    result = await run(f"{sys.executable} -Ic '{code}'", person)
    assert (result.exit_code, (workspace / ".envrc").read_text()) == (0, "x")
