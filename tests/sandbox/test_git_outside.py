"""What a repository needs outside the workspace is shown, and nothing that a sandbox names."""

import shutil

import pytest

from execbroker.sandbox.entries import Effect, Origin
from execbroker.sandbox.protect.git import GitProtection
from execbroker.sandbox.protect.protection import Protection
from execbroker.sandbox.workspace import find_workspace
from support.repositories import git, repository


def finder(workspace, *writable):
    folders = tuple(map(str, (workspace, *writable)))
    return GitProtection(find_workspace(workspace), Protection(folders, Origin.GIT))


def shown(found):
    return {entry.path for entry in found.current() if entry.effect is Effect.SHOW}


def test_a_worktree_is_shown_only_if_it_points_back(workspace, outside, scratch):
    git(repository(workspace), "worktree", "add", scratch / "first")
    git(repository(outside), "worktree", "add", scratch / "others")
    (scratch / "long").mkdir()
    (scratch / "long/.git").write_text(f"gitdir: {workspace}/.git/worktrees/2\0secret")
    (scratch / "named").write_text(f"gitdir: {workspace}/.git/worktrees/3\n")
    found = finder(workspace)
    for number, path in enumerate(["others/.git", "outside/.git", "long/.git", "named"]):
        claim = shutil.copytree(
            workspace / ".git/worktrees/first", workspace / f".git/worktrees/{number}"
        )
        (claim / "gitdir").write_text(f"{scratch}/{path}\n")
    git(workspace, "worktree", "add", "--detach", scratch / "later")
    assert shown(found) == {f"{scratch}/first/.git", f"{scratch}/later/.git"}


def test_what_the_users_config_and_alternates_name_is_shown(workspace, outside, scratch):
    git(scratch, "clone", "--shared", repository(outside), "middle")
    git(scratch, "clone", "--shared", "middle", workspace)
    (scratch / "hooks").mkdir()
    (scratch / "settings").write_text(f"[core]\nhooksPath = {scratch}/hooks\n")
    git(workspace, "config", "include.path", scratch / "settings")
    names = ("outside/.git/objects", "middle/.git/objects", "hooks", "settings")
    assert shown(finder(workspace)) == {f"{scratch}/{name}" for name in names}


def test_nothing_is_shown_by_way_of_what_a_sandbox_writes(workspace, outside, scratch):
    repository(workspace), repository(outside)
    (workspace / "link").symlink_to(outside)
    git(workspace, "config", "core.hooksPath", "link")
    (workspace / ".git/objects/info/alternates").write_text(f"{workspace}/link/.git/objects\n")
    planted, unfinished = repository(scratch / "tmp"), workspace / ".git/modules/a"
    unfinished.mkdir(parents=True)
    for folder in (planted / ".git", unfinished):
        (folder / "config").write_text(f"[include]\npath = {outside}/.git/config\n")
    (workspace / ".gitmodules").write_text(f'[submodule "a"]\npath = {planted}\n')
    assert shown(finder(workspace, planted)) == set()


@pytest.mark.parametrize("gate", ["trace"])
def test_gc_keeps_a_worktree_outside_and_borrowed_objects(make_server, workspace, outside, scratch):
    git(scratch, "clone", "--shared", repository(outside), workspace)
    git(workspace, "worktree", "add", scratch / "tree")
    text = "git worktree prune && git gc -q && git log --format=%s"
    assert make_server().exec_blocking(text).stdout == b"first\n"
    assert git(scratch / "tree", "status", "--short").stdout == ""
