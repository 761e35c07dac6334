"""Everyday git with no rules, and the changes to its files that need a yes."""

import shutil
import subprocess

import pytest

from execbroker import Grant, Verdict
from support.repositories import git, repository

pytestmark = pytest.mark.anyio


@pytest.fixture
def clone(workspace, home):
    origin = repository(home / "origin")
    git(origin, "switch", "-c", "topic")
    (origin / ".vscode").mkdir()
    for name in (".envrc", ".vscode/tasks.json", "plain"):
        (origin / name).write_text("topic\n")
    git(origin, "add", ".")
    git(origin, "commit", "-m", "topic")
    git(origin, "switch", "-")
    git(origin, "branch", "other")
    git(home, "clone", origin, workspace)
    return workspace


EVERYDAY = """set -e
git switch -q other; git config user.name x; git config user.name; git config user.name x
git branch -m renamed; git branch -q -u origin/topic; git branch -q --unset-upstream
git branch -q --track spare origin/other; git branch -q -d spare; git config pull.rebase true
git worktree add -q tree topic; cat tree/.envrc; git worktree remove tree
git clone -q -b topic ~/origin inner; git -C inner config user.name y; cat inner/.envrc
git init -q fresh; cp -r fresh copy; mv copy moved; rm -rf inner fresh moved
git init -q; git clean -fdq; git gc -q; git branch config; git branch hooks/x
git status --short --ignored; ls -A; cat .git/config
"""


async def test_everyday_git_is_as_in_plain_bash(run, clone, home, scratch, person, notices):
    plain = shutil.copytree(clone, scratch / "plain")
    expected = subprocess.run(["bash", "-c", EVERYDAY], cwd=plain, capture_output=True, check=True)
    result = await run(EVERYDAY, read=[home / "origin"])
    assert (result.stderr, person.asked, notices) == (expected.stderr, [], [])
    assert (result.exit_code, result.stdout) == (0, expected.stdout)
    assert (clone / ".git/config").read_text() == (plain / ".git/config").read_text()


async def test_what_is_mounted_from_the_start_can_be_removed(run, clone, person):
    git(clone, "worktree", "add", "tree", "topic")
    repository(clone / "inner"), repository(clone / "second")
    text = "git worktree remove tree && rm -rf inner && mv second third && git worktree add -q tree"
    result = await run(text)
    assert (result.exit_code, result.stderr, person.asked) == (0, b"", [])
    assert {path.parent.name for path in clone.glob("*/.git")} == {"tree", "third"}


@pytest.mark.promise(
    "A git key that runs a program or redirects a push needs a yes.",
    under="only through the broker",
)
@pytest.mark.parametrize("says", [False, True])
@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("git config core.fsmonitor X", "+\\tfsmonitor = X"),
        ("printf '[core]\\nfsmonitor = X\\n' >>.git/config", "+fsmonitor = X"),
        ("sed -i 's/bare = false/fsmonitor = X/' .git/config", "-\\tbare = false"),
        ("git remote add fork ../fork", "url = ../fork"),
    ],
)
async def test_other_changes_are_one_question(run, clone, person, notices, says, text, shown):
    before, person.says = (clone / ".git/config").read_text(), says
    result = await run(text)
    (question,) = person.asked
    assert shown in str(question)
    assert ((clone / ".git/config").read_text() != before, result.exit_code == 0) == (says, says)
    program = text.split()[0].replace("printf", "bash")
    refusal = f"{program} could not change the protected file .git/config: a person said no"
    assert notices == ([] if says else [refusal])
    assert not (clone / ".git/config.lock").exists()


@pytest.mark.promise(
    "A git key that runs a program or redirects a push needs a yes.",
    under="only through the broker",
)
async def test_keys_that_redirect_or_run_are_not_on_the_list(run, clone, person):
    before = (clone / ".git/config").read_text()
    settings = [
        "remote.origin.pushurl ../x",
        "remote.origin.url ../x",
        "url.x.insteadOf y",
        "branch.b.remote ../x",
        "branch.b.mergeOptions -sx",
        "remote.origin.fetch +refs/heads/*:refs/heads/*",
        "include.path x",
        "core.bare true",
    ]
    await run("set -f\n" + "\n".join(f"git config {setting}" for setting in settings))
    assert len(person.asked) == len(settings)
    assert (clone / ".git/config").read_text() == before


@pytest.mark.parametrize("says", [False, True])
async def test_a_checkout_is_one_question(run, clone, person, says):
    person.says = says
    result = await run("git switch -q topic")
    assert [question.files for question in person.asked] == [
        (f"{clone}/.envrc", f"{clone}/.vscode/tasks.json")
    ]
    assert (result.exit_code == 0, (clone / ".envrc").exists()) == (says, says)
    if says:
        assert git(clone, "status", "--short").stdout == ""
        assert (await run("git switch -q other")).exit_code == 0
        assert len(person.asked) == 2
        assert git(clone, "status", "--short").stdout == ""
        assert not (clone / ".vscode").exists()


async def test_a_granted_push_records_its_upstream(run, clone, home, person):
    def policy(request):
        pushes = request.argv[:2] == ("git", "push")
        grant = Grant(write=str(home / "origin"))
        return (
            Verdict.escalate(grant=grant, children=["git", "git-*", "sh"])
            if pushes
            else Verdict.run()
        )

    result = await run("git switch -qc new && git push -qu origin new", policy)
    assert (result.exit_code, person.asked) == (0, []), result.stderr
    assert git(clone, "config", "branch.new.remote").stdout == "origin\n"


@pytest.mark.parametrize("inner", ["inner", "a/b/c/d/e"])
async def test_a_nested_repository_has_protected_hooks(run, clone, person, inner):
    (clone / inner).mkdir(parents=True)
    hook = repository(clone / inner) / ".git/hooks/pre-commit"
    text = f"echo 'exit 7' >{hook} && chmod +x {hook}"
    assert (await run(text)).exit_code != 0
    assert not hook.exists()
    person.says = True
    assert (await run(text)).exit_code == 0
    assert (subprocess.run(["sh", "-c", hook]).returncode, len(person.asked)) == (7, 2)


async def test_only_the_session_that_made_a_repository_names_its_remotes(run, workspace, person):
    result = await run("git init -q && git remote add origin ../x")
    assert (result.exit_code, person.asked) == (0, [])
    assert (await run("git remote add fork ../y")).exit_code != 0


async def test_a_submodule_cannot_make_way_for_another_repository(run, clone, home, person):
    git(clone, "submodule", "add", home / "origin", "lib")
    assert (await run("rm -rf lib")).exit_code == 1
    assert ((clone / "lib/.git").is_file(), len(person.asked)) == (True, 1)


async def test_nothing_of_ours_shows_in_git_status(run, clone):
    git(clone, "config", "include.path", "../.gitconfig.local")
    git(clone, "config", "core.hooksPath", "tools/hooks")
    exclude = (clone / ".git/info/exclude").read_text()
    result = await run("git clean -fdq && git add -A && git status --short -uall")
    assert (result.exit_code, result.stdout) == (0, b"")
    assert (clone / ".git/info/exclude").read_text() == exclude
