"""`execbroker clean`, after real sessions."""

import os
import shutil
import time

import anyio
import pytest

from execbroker.base import locations
from execbroker.cli.main import main
from execbroker.sandbox import cache_owners
from execbroker.undo.store.layout import store_dir
from support.undoing import undo

FILL = "mkdir -p $XDG_CACHE_HOME/a; head -c 2000000 /dev/urandom >$XDG_CACHE_HOME/a/b; echo >file"


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def clean(capsys):
    def clean(*words):
        capsys.readouterr()
        assert main(["clean", *words]) == 0
        return capsys.readouterr().out

    return clean


@pytest.fixture
def project(make_server, scratch):
    def project(name, script=FILL):
        (path := scratch / name).mkdir(parents=True, exist_ok=True)
        assert anyio.run(make_server(workspace=path).exec, script).exit_code == 0
        return path

    return project


def held(path):
    key = cache_owners.key_of(str(path))
    return list(locations.cache_dir().glob(f"*/{key}"))


def test_nothing_is_held_at_first(clean):
    assert clean().endswith(".\n")
    assert not locations.state_dir().exists()


def test_only_the_caches_of_deleted_workspaces_are_freed(project, clean, outside, logs):
    (outside / "mine").write_text("mine")
    links = f"ln -s {outside} $XDG_CACHE_HOME/link; chmod 0 $XDG_CACHE_HOME/a"
    kept, gone = project("kept"), project("deep/gone\x1b", f"{FILL}; {links}")
    talk = locations.state_dir() / "agents/helper" / cache_owners.key_of(str(gone)) / "talk"
    talk.parent.mkdir(parents=True)
    talk.write_text("a conversation")
    shutil.rmtree(gone.parent)
    state = set(locations.state_dir().rglob("*"))
    shown = clean("--dry-run")
    assert f"to free  {gone.parent}/gone\\e  (it is gone)" in shown and f"  {kept}\n" in shown
    assert "\x1b" not in shown and held(gone)
    assert shown.count("may have been renamed: --undo frees it") == 1
    clean()
    assert held(kept) and not held(gone)
    assert set(locations.state_dir().rglob("*")) == state
    assert (outside / "mine").exists()


def test_a_cache_that_is_a_link_is_not_followed(project, clean, outside):
    gone = project("gone")
    (outside / "mine").write_text("mine")
    for folder in held(gone):
        shutil.rmtree(folder)
        folder.symlink_to(outside)
    shutil.rmtree(gone)
    clean("--missing")
    assert (outside / "mine").exists()


def test_a_workspace_on_another_file_system_may_only_be_unmounted(project, clean):
    away = project("drive/away")
    cache_owners.record_path(cache_owners.key_of(str(away))).write_text(f"1234 {away}")
    shutil.rmtree(away)
    assert "may not be mounted" in clean() and held(away)
    clean("--missing")
    assert not held(away)


def test_the_logs_name_a_cache_that_has_no_record(project, clean):
    gone, unknown = project("gone"), locations.cache_dir() / "workspaces" / ("0" * 24)
    shutil.rmtree(locations.state_dir() / "workspaces")
    shutil.rmtree(gone)
    unknown.mkdir()
    shown = clean()
    assert f"freed    {gone}" in shown and "not on record" in shown
    assert unknown.exists() and not held(gone)
    clean("--missing")
    assert not unknown.exists()


@pytest.mark.anyio
async def test_what_a_live_session_uses_stays(make_server, workspace, scratch, clean):
    async with make_server().start_session() as session:
        await session.exec(f"{FILL}; rm file")
        workspace.rename(scratch / "moved")
        shutil.rmtree(locations.state_dir() / "logs")
        assert clean("--undo", "--missing").count("(in use)") == 2
        assert held(workspace) and list(store_dir().glob("*.data"))


def test_old_contents_go_by_age_or_on_request(project, clean):
    old = project("old", "echo dummy-old >secret; /bin/rm secret")
    for path in store_dir().iterdir():
        os.utime(path, (then := time.time() - 15 * 86400, then))
    (store_dir() / "swept").touch()
    new = project("new", "echo dummy-new >secret; /bin/rm secret")

    def kept():
        return b"".join(path.read_bytes() for path in store_dir().glob("*.data"))

    assert f"to free  {old}  (expired)" in clean("--dry-run", "--undo")
    assert b"dummy-old" in kept()
    clean()
    assert kept() == b"dummy-new\n"
    clean("--undo")
    assert kept() == b"" and undo(new) == 125
