"""The keeper holds a change to every path that the table counts as protected."""

import os
import shlex

import pytest

from execbroker import Settings
from execbroker.sandbox.protected_names import HARMLESS, SETTINGS
from execbroker.setup import make_setup
from support.repositories import git, repository

pytestmark = pytest.mark.anyio

OPTIONS = {"settings": Settings.parse('[paths]\nprotect = ["**/*.lock", "deploy/[ab]*"]')}
IN_GIT = ("config.worktree", "commondir", "gitdir", "hooks/pre-push", "hooks/lib/a", "info/a")
IN_GIT += ("remotes/x", "x.lock/a", "remotes/x.lock", "objects/info/alternates", "info/grafts")
IN_GIT += ("objects/ab/c", "rebase-merge/strategy", "rebase-merge/done", "hooks/HEAD", "NEW_HEAD")
SOME = (".envrc", ".ENVRC", ".envrc~", ".github/hooks", ".github/hook", ".code-workspace")
SOME += ("a.code-workspace.b", "mise..toml", "mise.a.b.toml", "misetoml", "lefthook.yml")


def candidates():
    names = [name.replace("*", "x") for name in SETTINGS]
    yield from (name for name in names if not any(x.startswith(f"{name}/") for x in names))
    for folder in ("", "app/", "a/b/c/d/e/", "node_modules/x/"):
        yield from (f"{folder}{name}" for name in (*SOME, "new.lock", "plain.txt"))
    yield from (f"folders/{name}/inner/file" for name in SOME)
    for name in (name.replace("*", "x") for name in HARMLESS):
        yield from (f"harmless/{name}", f"harmless/{name}~", f"below/{name}/.envrc")
    yield "entries/.git"
    for folder in (".git", "nested/.git", ".git/modules/lib", ".git/worktrees/tree", "vendor/bare"):
        yield from (f"{folder}/{name}" for name in IN_GIT)
    yield from ("HEAD", ".githooks/pre-commit", "deploy/a.sh", "deploy/c.sh", "linked/target")


async def test_a_new_file_appears_only_where_the_table_protects_nothing(run, workspace, scratch):
    repository(workspace)
    repository(workspace / "nested")
    git(workspace, "init", "--bare", "vendor/bare")
    git(workspace, "submodule", "add", repository(scratch / "lib"), "lib")
    git(workspace, "worktree", "add", scratch / "tree")
    git(workspace, "config", "core.hooksPath", ".githooks")
    (workspace / ".envrc").symlink_to("linked/target")
    names = [name for name in candidates() if not os.path.lexists(workspace / name)]
    for name in names:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
    table = make_setup(workspace=workspace, **OPTIONS).profile(str(scratch / "home")).paths
    free = [name for name in names if not table.lookup(f"{workspace}/{name}").protected_by]
    assert {"plain.txt", "deploy/c.sh", "node_modules/x/.envrc", ".git/info/grafts"} <= set(free)
    assert len(names) - len(free) > 100

    await run(f"for name in {shlex.join(names)}; do echo planted >$name; done", **OPTIONS)
    paths = [workspace / name for name in names]
    written = [path for path in paths if path.is_file() and path.read_text()]
    assert written == [workspace / name for name in free]
