"""What a repository needs outside the workspace is shown, and nothing that a sandbox names."""

import re
import shutil
import tempfile
from pathlib import Path

import pytest

from execbroker.errors import SandboxError
from execbroker.sandbox.entries import Effect, Origin
from execbroker.sandbox.protect.git import GitProtection
from execbroker.sandbox.protect.protection import Protection
from execbroker.sandbox.workspace import find_workspace
from support import script
from support.repositories import GIT, git, repository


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


def test_a_config_and_alternates_show_only_hooks(workspace, outside, scratch):
    git(scratch, "clone", "--shared", repository(outside), workspace)
    script(scratch / "hooks/pre-commit", "true"), script(scratch / "hooks/deploy", "true")
    (scratch / "hooks/commit-msg").write_text("not executable")
    (scratch / "hooks/pre-push").symlink_to("deploy")
    (scratch / "hooks/update").mkdir()
    (scratch / "settings").write_text(f"[core]\nhooksPath = {scratch}/hooks\n")
    git(workspace, "config", "include.path", scratch / "settings")
    assert shown(finder(workspace)) == {f"{scratch}/hooks/pre-commit"}


COMMIT = f"{' '.join(GIT)} commit --allow-empty -m more"


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize("way", ["config", "links", "linked hook"])
def test_a_hook_outside_runs_and_its_folder_stays_closed(make_server, workspace, home, way):
    hook = script(home / "private/pre-commit", "echo refused; exit 1")
    (home / "private/s").write_text("dummy-secret")
    repository(workspace)
    if way == "linked hook":
        (workspace / ".git/hooks/pre-commit").symlink_to(hook)
    else:
        (home / "other").mkdir()
        (home / "other/link").symlink_to("../private")
        (workspace / "link").symlink_to(home / "other/link")
        git(workspace, "config", "core.hooksPath", "~/private" if way == "config" else "link")
    result = make_server().exec_blocking(f"cat {home}/private/s; {COMMIT}")
    assert (result.exit_code, result.stdout) == (1, b"") and b"refused" in result.stderr


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize("kind", ["link", "parts"])
def test_a_hook_that_stays_closed_is_not_skipped(make_server, workspace, home, kind):
    check = script(home / "hooks/pre-commit.d/check", "echo refused; exit 1")
    if kind == "link":
        (repository(workspace) / ".git/hooks/pre-commit").symlink_to(check)
    else:
        script(home / "hooks/pre-commit", 'for f in "$0".d/*; do ! [ -x $f ] || $f || exit; done')
        git(repository(workspace), "config", "core.hooksPath", home / "hooks")
    with pytest.raises(SandboxError, match="git would skip the hook") as error:
        make_server().exec_blocking(COMMIT)
    result = make_server(read=str(error.value).rpartition("--read ")[2]).exec_blocking(COMMIT)
    assert result.exit_code == 1 and b"refused" in result.stderr


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize("kind", ["include", "alternates"])
def test_what_stays_closed_fails_with_a_hint(make_server, workspace, home, kind):
    private = repository(home / "private")
    if kind == "include":
        (private / "s").write_text("[a]\nb = first\n")
        git(repository(workspace), "config", "include.path", "~/private/s")
    else:
        git(home, "clone", "--shared", private, "middle")
        git(home, "clone", "--shared", "middle", workspace)
    text = "git config a.b" if kind == "include" else "git log --format=%s"
    failed = make_server().exec_blocking(text)
    assert failed.exit_code == 128 and not failed.stdout
    paths = re.findall(r"--read '?([^',]+)'?, or read = ", failed.hint)
    assert make_server(read=paths).exec_blocking(text).stdout == b"first\n"


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize("way", ["config", "link", "include in /tmp"])
def test_a_closed_list_of_ignored_files_is_not_skipped(make_server, workspace, home, way, request):
    ignored = script(home / "private/ignored", "*.log", shebang=None)
    repository(workspace)
    if way == "config":
        git(workspace, "config", "core.excludesFile", "~/private/ignored")
    elif way == "link":
        (workspace / ".git/info/exclude").unlink()
        (workspace / ".git/info/exclude").symlink_to(ignored)
    else:
        folder = Path(tempfile.mkdtemp(dir="/tmp"))
        request.addfinalizer(lambda: shutil.rmtree(folder))
        (folder / "more").write_text(f"[core]\nexcludesFile = {ignored}\n")
        (home / ".gitconfig").write_text(f"[include]\npath = {folder}/more\n")
    text, opened = "touch a.log b && git add -A && git ls-files", []
    for _ in range(3):
        try:
            result = make_server(read=opened).exec_blocking(text)
            break
        except SandboxError as error:
            opened.append(str(error).rpartition("--read ")[2])
    assert opened and (result.stdout, result.stderr) == (b"b\n", b"")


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
    assert make_server(read=outside).exec_blocking(text).stdout == b"first\n"
    assert git(scratch / "tree", "status", "--short").stdout == ""


@pytest.mark.parametrize("gate", ["trace"])
def test_a_hook_may_link_to_any_open_program(make_server, workspace):
    (repository(workspace) / ".git/hooks/pre-commit").symlink_to(shutil.which("false"))
    assert make_server().exec_blocking(COMMIT).exit_code == 1
