"""Sessions in several worktrees share one git folder, and leave each other's work alone."""

import anyio
import pytest

from execbroker.filestops import worktrees
from support import execbroker, script
from support.repositories import git, repository

pytestmark = pytest.mark.anyio


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def trees(workspace, home):
    (home / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.org\n")
    git(repository(workspace), "clone", "--bare", ".", ".git/origin.git")
    git(workspace, "remote", "add", "origin", workspace / ".git/origin.git")
    for name in "abc":
        git(workspace, "worktree", "add", f"../{name}")
    return [workspace.parent / name for name in "abc"]


async def run(server, text):
    result = await server.exec(text, timeout=120)
    assert result.exit_code == 0, result.stderr.decode()
    return result


def subjects(tree):
    return git(tree, "log", "--format=%s").stdout.split()


async def test_three_commit_push_fetch_and_collect_at_once(make_server, trees, workspace):
    """Git's locks make one of two such commands fail in bash too, so each is tried again."""
    text = """set -e; again() { for _ in {1..200}; do "$@" && return; sleep 0.05; done; false; }
        name=${PWD##*/}
        track() { git push -qu origin $name && git config branch.$name.merge; }
        for n in 1 2 3; do echo $n > $name; git add $name; again git commit -qm $name$n
            again track; again git fetch -q; done
        again git gc -q"""
    before = sorted(path.name for path in (workspace / ".git").iterdir())
    async with anyio.create_task_group() as group:
        for tree in trees:
            group.start_soon(run, make_server(workspace=tree), text)
    git(workspace, "fsck")
    for tree in trees:
        name = tree.name
        assert subjects(tree) == [f"{name}3", f"{name}2", f"{name}1", "first"]
        assert git(tree, "status", "-sb").stdout == f"## {name}...origin/{name}\n"
    after = sorted(path.name for path in (workspace / ".git").iterdir())
    assert after == sorted([*before, "packed-refs"])


async def test_a_session_that_ends_leaves_the_others_stubs(make_server, trees, workspace):
    for hook in (hooks := workspace / ".git/hooks").iterdir():
        hook.unlink()
    hooks.rmdir()
    async with make_server(workspace=trees[0]).start_session() as session:
        await run(session, "true")
        await run(make_server(workspace=trees[1]), "git commit -q --allow-empty -m b")
        await session.exec(f"mkdir -p {hooks}; echo : > {hooks}/pre-commit")
        assert list(hooks.iterdir()) == []
    assert not hooks.exists()


COMMIT = "echo same > file; git add file; git commit -qm ${PWD##*/}"


@pytest.mark.parametrize("theirs", [COMMIT, "echo same > file; git add file", "git gc -q"])
async def test_undo_in_one_takes_nothing_from_another(make_server, trees, theirs):
    a, b, _ = trees
    await run(make_server(workspace=a), COMMIT)
    await run(make_server(workspace=b), theirs)
    before = subjects(b), git(b, "status", "-s").stdout
    done = execbroker("undo", cwd=a, text=True)
    git(b, "fsck")
    assert (subjects(b), git(b, "status", "-s").stdout) == before
    assert git(a, "status", "-s").stdout == ""
    is_refused = "gc" in theirs  # That has packed the very ref that the undo would rewind.
    assert (done.returncode, subjects(a)) == (is_refused, ["a"] * is_refused + ["first"])


async def test_undo_keeps_a_branch_that_another_has_switched_to(make_server, trees):
    a, b, _ = trees
    await run(make_server(workspace=a), "git branch shared")
    await run(make_server(workspace=b), "git switch -q shared")
    assert execbroker("undo", cwd=a).returncode == 1 and subjects(b) == ["first"]


async def test_git_waits_while_another_has_the_config_locked(make_server, trees, monkeypatch):
    lock, wait = trees[0].parent / "workspace/.git/config.lock", worktrees.wait_for_config

    async def release_meanwhile(change):
        async with anyio.create_task_group() as group:
            group.start_soon(wait, change)
            if change.path == str(lock) and change.futile:
                await anyio.lowlevel.checkpoint()
                lock.unlink()

    monkeypatch.setattr(worktrees, "wait_for_config", release_meanwhile)
    await run(make_server(workspace=trees[0]), f": > {lock}; git branch -u b")
    assert git(trees[0], "status", "-sb").stdout == "## a...b\n"


async def test_undo_works_if_the_others_commit_came_first(make_server, trees):
    a, b, _ = trees
    await run(make_server(workspace=b), COMMIT)
    await run(make_server(workspace=a), COMMIT)
    assert execbroker("undo", cwd=a).returncode == 0
    git(b, "fsck")
    assert (subjects(a), subjects(b)) == (["first"], ["b", "first"])


async def test_an_always_counts_at_once_in_anothers_live_session(make_server, trees):
    a, b, c = trees
    for tree in (a, b):
        script(tree / "deploy", "touch deployed")
    rules, text = 'rule("deploy", ask=True)', "./deploy $PWD/dist"
    async with make_server(rules, workspace=b).start_session() as session:
        assert (await session.exec(text)).exit_code == 1
        await run(make_server(rules, workspace=a, approver=lambda _: "always"), text)
        await run(session, text)
        (b / "deployed").unlink()
        assert "deploy" in execbroker("approvals", "list", cwd=c, text=True).stdout
        execbroker("approvals", "revoke", "--all", cwd=c, check=True)
        await session.exec(text)
    assert not (b / "deployed").exists()
