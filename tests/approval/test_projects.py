"""A repository's worktrees share their approvals, and no other folder does."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from execbroker.approval.store import Remembered, Store
from execbroker.base import atomic, locations
from execbroker.policy.layers import trust
from execbroker.policy.layers.project import Project as Rules
from execbroker.sandbox import project
from execbroker.sandbox.project import project_of
from execbroker.secrets.masking import mask_arguments
from support import ROOT
from support.repositories import git, repository

V1 = (ROOT / "tests/fixtures/released/f1210e2/approvals.json").read_text()


@pytest.fixture
def app(scratch):
    return repository(scratch / "app")


@pytest.fixture
def topic(app):
    git(app, "worktree", "add", "../topic")
    return app.parent / "topic"


def entry(tree, *args, program="/usr/bin/tool"):
    return Remembered(rule=None, program=program, args=args, workspace=str(tree), where="host")


def approves(tree, *args, **more):
    return any(each.covers(entry(tree, *args, **more)) for each in Store(tree).entries())


def next_tick(folder):
    """Wait until a new file is younger than all that exist. Files' times are coarse."""
    (clock := folder / "clock").touch()
    start = clock.stat().st_ctime_ns
    while clock.stat().st_ctime_ns == start:
        clock.touch()


def released_file(tree, text=V1):
    path = Store(tree).path.with_name(f"{locations.path_key(tree, 32)}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.replace("/srv/app", str(tree)))
    return path


def test_worktrees_share_through_ordinary_work(app, topic):
    Store(topic).add(entry(topic, "x"))
    git(app, "gc")
    git(app, "worktree", "move", "../topic", "../moved")
    assert approves(app, "x") and approves(moved := app.parent / "moved", "x")
    assert Store(moved).revoke(Store(app).entries()[0].id) and not approves(app, "x")


def test_the_worktrees_of_a_bare_repository_share(app, scratch):
    git(scratch, "clone", "--bare", "app", "bare.git")
    for name in "ab":
        git(scratch / "bare.git", "worktree", "add", f"../{name}")
    Store(scratch / "a").add(entry(scratch / "a", "x"))
    assert approves(scratch / "b", "x") and approves(scratch / "bare.git", "x")
    assert not approves(app, "x")


def test_a_submodule_and_a_subfolder_are_projects_of_their_own(app, scratch):
    git(scratch, "clone", "app", "library")
    git(app, "submodule", "add", "../library", "lib")
    git(app / "lib", "worktree", "add", scratch / "fix")
    (app / "src").mkdir()
    assert project_of(str(scratch / "fix")).worktrees() == [str(app / "lib"), str(scratch / "fix")]
    assert len({project_of(str(app / name)).key for name in ("", "lib", "src")}) == 3


def test_writers_in_two_worktrees_lose_nothing(app, topic):
    released_file(topic)
    trees = [app, topic] * 6
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: Store(trees[n]).add(entry(trees[n], str(n))), range(12)))
    assert len(Store(app).entries()) == 12 + 2


def test_a_path_in_one_worktree_stands_for_the_same_path_in_each(app, topic):
    def words(tree):
        return f"--out={tree}/dist", "--token=hunter22", str(tree)

    Store(app, mask_arguments).add(entry(app, *words(app), program=f"{app}/deploy"))
    assert approves(topic, *words(topic), program=f"{topic}/deploy")
    assert not approves(topic, *words(app), program=f"{topic}/deploy")
    assert not approves(topic, *words(topic), program=f"{app}/deploy")
    assert not approves(app, *words(topic), program=f"{app}/deploy")
    for word in ("{}/../x", "{}-old/x", "server:{}"):
        Store(app).add(entry(app, word.format(app)))
        assert approves(app, word.format(app)) and not approves(topic, word.format(topic))


@pytest.mark.parametrize("has_births", [True, False])
def test_a_later_clone_at_the_same_path_gets_nothing(app, scratch, monkeypatch, has_births):
    if not has_births:
        monkeypatch.setattr(project, "identity_of", lambda _: "")
    git(scratch, "clone", "app", "copy")
    Store(copy := scratch / "copy").add(entry(copy, "x"))
    assert approves(copy, "x")
    released_file(copy)
    next_tick(scratch)
    shutil.rmtree(copy / ".git")
    git(copy, "clone", app, ".")
    assert Store(copy).entries() == []


def test_git_init_keeps_a_folders_approvals(scratch):
    (folder := scratch / "new").mkdir()
    (store := Store(folder)).add(entry(folder, "x"))
    git(folder, "init")
    assert approves(folder, "x")
    assert Store(folder).revoke(store.entries()[0].id) and store.entries() == []


@pytest.mark.promise("No folder borrows approvals by its own files.", under="shares a project")
@pytest.mark.parametrize("target", [".git", ".git/worktrees/topic"])
@pytest.mark.parametrize("how", ["file", "link", "commondir"])
def test_a_folder_cannot_join_by_its_own_files(app, topic, scratch, how, target):
    Store(app).add(entry(app, "x"))
    (other := scratch / "other").mkdir()
    if how == "file":
        (other / ".git").write_text(f"gitdir: {app / target}\n")
    elif how == "link":
        (other / ".git").symlink_to(app / target)
    else:
        git(other, "init")
        (other / ".git/commondir").write_text(f"{app / target}\n")
    assert not approves(other, "x")


def test_a_folder_cannot_join_a_repository_inside_it(app, scratch):
    (outer := scratch / "outer").mkdir()
    inner = app.rename(outer / "app")
    Store(inner).add(entry(inner, "x"))
    (outer / ".git").write_text("gitdir: app/.git\n")
    assert not approves(outer, "x")


def test_a_folder_cannot_take_the_place_of_a_deleted_worktree(app, topic, scratch):
    Store(app).add(entry(app, "x"))
    pointer = (topic / ".git").read_text()
    shutil.rmtree(topic)
    next_tick(scratch)
    topic.mkdir()
    (topic / ".git").write_text(pointer)
    assert not approves(topic, "x")


# ---- Files of version 1


def test_the_released_files_of_all_worktrees_merge(app, topic):
    files = [released_file(app), released_file(topic, V1.replace('"push"', '"pull"'))]
    entries = Store(app).entries()
    assert [each.args[0] for each in entries] == ["push", "--token=***", "pull"]
    assert len({each.id for each in entries}) == 3 and not any(map(os.path.exists, files))
    git(app, "worktree", "remove", topic)
    assert Store(app).entries() == entries
    assert json.loads(Store(app).path.read_text())["version"] == 2


def test_a_revoked_approval_does_not_come_back_from_a_released_file(app, topic):
    released_file(app)
    assert Store(topic).revoke("0a1b2c3d")
    for tree in (app, topic):
        released_file(tree)
    assert [each.args for each in Store(app).entries()] == [("--token=***",)]


def test_a_damaged_released_file_is_kept_and_the_others_count(app, topic):
    released_file(app)
    damaged, said = released_file(topic, cut := V1.replace("push", "pull")[:-20]), []
    (store := Store(topic, warn=said.append)).add(entry(topic, "x"))
    assert [each.args[0] for each in store.entries()] == ["push", "--token=***", "x"]
    assert damaged.read_text() == cut.replace("/srv/app", str(topic))
    assert len(said) == 1 and damaged.name in said[0]


@pytest.mark.parametrize("step", [(atomic, "write"), (os, "fsync"), (Path, "unlink")])
def test_an_interrupted_migration_loses_nothing(app, topic, monkeypatch, step):
    def interrupt(*_args, **_options):
        raise KeyboardInterrupt

    released_file(app)
    released_file(topic, V1.replace('"push"', '"pull"'))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*step, interrupt)
        Store(app).entries()
    assert [each.args[0] for each in Store(topic).entries()] == ["push", "--token=***", "pull"]


# ---- Trust


def test_a_new_worktree_trusts_the_same_rules_until_any_revokes(app, topic, scratch):
    git(scratch, "clone", "app", "copy")
    for tree in (app, topic, copy := scratch / "copy"):
        (tree / ".execbroker/rules").mkdir(parents=True)
        (tree / ".execbroker/rules/a.rules").write_text('rule("make", action="escalate")\n')
    trust.pin(str(app), Rules(str(app)).hashes)
    assert Rules(str(topic)).is_trusted and not Rules(str(copy)).is_trusted
    (topic / ".execbroker/rules/a.rules").write_text('rule("sh", action="escalate")\n')
    assert not Rules(str(topic)).is_trusted
    assert trust.revoke(str(topic)) and not Rules(str(app)).is_trusted
