"""Finding the workspace, and a session's scratch folder."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from execbroker.errors import SandboxError
from execbroker.sandbox import Scratch, find_workspace
from support.repositories import git, repository


def folders(start):
    return [Path(folder) for folder in find_workspace(None, start=start).folders]


def test_a_plain_folder_is_its_own_workspace(workspace, scratch):
    (scratch / "link").symlink_to(workspace)
    assert folders(scratch / "link") == [workspace]


def test_the_enclosing_repository_is_the_workspace_unless_one_is_named(workspace):
    (repository(workspace) / "src").mkdir()
    assert folders(workspace / "src") == [workspace]
    assert find_workspace("src", start=workspace).folders == (str(workspace / "src"),)


def test_a_worktree_brings_its_common_folder(workspace, scratch):
    git(repository(workspace), "worktree", "add", "../tree")
    assert folders(scratch / "tree") == [scratch / "tree", workspace / ".git"]


def test_a_submodule_brings_only_its_own_git_folder(workspace, outside):
    git(repository(workspace), "submodule", "add", repository(outside), "lib")
    assert folders(workspace / "lib") == [workspace / "lib", workspace / ".git/modules/lib"]


@pytest.mark.promise(
    "Files in the workspace cannot widen the sandbox.", under="write only the workspace"
)
@pytest.mark.parametrize("target", ["outside", "outside/.git", "outside/.git/worktrees/tree"])
@pytest.mark.parametrize("link", [False, True])
def test_a_pointer_with_no_link_back_widens_nothing(workspace, outside, scratch, target, link):
    git(repository(outside), "worktree", "add", "../tree")
    if link:
        (workspace / ".git").symlink_to(scratch / target)
    else:
        (workspace / ".git").write_text(f"gitdir: {scratch / target}\n")
    assert folders(workspace) == [workspace]


@pytest.mark.promise(
    "Files in the workspace cannot widen the sandbox.", under="write only the workspace"
)
def test_a_forged_commondir_widens_nothing(workspace, outside):
    forged = workspace / "worktrees/x"
    forged.mkdir(parents=True)
    (forged / "gitdir").write_text(f"{workspace}/.git\n")
    (forged / "commondir").write_text(f"{repository(outside)}/.git\n")
    (workspace / ".git").write_text(f"gitdir: {forged}\n")
    assert folders(workspace) == [workspace]


def test_a_fifo_named_git_does_not_hang_the_start(workspace):
    os.mkfifo(workspace / ".git")
    assert folders(workspace) == [workspace]


def test_folders_that_are_too_wide_are_refused_with_the_fix(home):
    for folder in (home, home.parent, "/", "/tmp", "/proc"):
        with pytest.raises(SandboxError, match="--workspace"):
            find_workspace(None, start=folder)
        with pytest.raises(SandboxError, match="cannot be the workspace"):
            find_workspace(folder)


def test_a_home_kept_in_git_is_not_the_enclosing_repository(home):
    (repository(home) / "notes").mkdir()
    assert folders(home / "notes") == [home / "notes"]


@pytest.mark.parametrize("name", ["missing", "", "a\0b"])
def test_a_workspace_that_is_no_folder_is_refused(workspace, name):
    with pytest.raises(SandboxError, match="workspace"):
        find_workspace(name, start=workspace)


def test_scratch_is_private_and_is_removed_whatever_it_holds(outside):
    session = Scratch()
    tmp = Path(session.tmpdir)
    assert stat.S_IMODE(tmp.stat().st_mode) == 0o700
    (outside / "kept").touch()
    (tmp / "closed/inner").mkdir(parents=True)
    (tmp / "closed/inner/link").symlink_to(outside)
    subprocess.run(["mkdir", "-p", "d/" * 1200], cwd=tmp, check=True)
    for folder in (tmp / "closed/inner", tmp / "closed", tmp):
        folder.chmod(0)
    session.remove()
    session.remove()
    assert not os.path.lexists(session.path)
    assert (outside / "kept").exists()


def test_a_killed_hosts_scratch_is_swept_and_a_live_one_is_not():
    live = Scratch()
    code = "from execbroker.sandbox import *; import os; s = Scratch(); print(s.tmpdir, flush=True)"
    died = subprocess.run(
        [sys.executable, "-c", f"{code}; os.kill(os.getpid(), 9)"], capture_output=True, text=True
    )
    assert died.returncode == -9
    Scratch().remove()
    assert not os.path.exists(died.stdout.strip())
    assert os.path.isdir(live.tmpdir)
    live.remove()
