"""The table of paths says what a real sandbox finds, and why."""

import os
import threading

import pytest

from execbroker import Grant, SandboxError, Settings
from execbroker.sandbox import Scratch, widen
from execbroker.sandbox.entries import Origin
from execbroker.sandbox.table import Access, PathTable
from execbroker.setup import make_setup
from support import script
from support.repositories import repository

SETTINGS = Settings.parse(
    """[paths]
    read = ["../shared", "~/notes"]
    hide = [".env", "~/notes/*.txt"]
    protect = ["keep", "*.lock"]"""
)
# Each file, what the mounts allow, and the reason why it cannot be written.
FILES = {
    "workspace/main.py": (Access.WRITE, None),
    "workspace/.env": (Access.HIDDEN, Origin.SETTINGS),
    "workspace/keep/a": (Access.READ, Origin.SETTINGS),
    "workspace/vault/a": (Access.HIDDEN, Origin.ADMINISTRATOR),
    "workspace/.git/hooks/pre-commit": (Access.READ, Origin.GIT),
    "workspace/.git/description": (Access.WRITE, None),
    "workspace/.vscode/tasks.json": (Access.READ, Origin.PROJECT),
    "workspace/app/.envrc": (Access.WRITE, Origin.PROJECT),
    "workspace/.execbroker/rules/a.rules": (Access.READ, Origin.PROJECT_RULES),
    "elsewhere/a": (Access.HIDDEN, None),
    "shared/a": (Access.READ, None),
    "home/notes/a.txt": (Access.HIDDEN, Origin.SETTINGS),
    "home/.ssh/id": (Access.HIDDEN, Origin.CREDENTIAL),
    "home/.config/execbroker/a": (Access.HIDDEN, Origin.EXECBROKER),
    "home/.local/state/execbroker/a": (Access.HIDDEN, Origin.EXECBROKER),
}


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def profile(scratch, workspace, etc):
    repository(workspace)
    for name in FILES:
        script(scratch / name, "# real", shebang=None)
    script(etc / "config.toml", '[paths]\nhide = ["vault", "*.key", "**/*.pem"]', shebang=None)
    session = Scratch()
    yield make_setup(workspace=workspace, settings=SETTINGS).profile(session.tmpdir)
    session.remove()


def test_the_table_gives_each_paths_access_and_reason(profile, scratch):
    statuses = {name: profile.paths.lookup(f"{scratch}/{name}") for name in FILES}
    found = {name: (s.access, s.closed_by and s.closed_by.origin) for name, s in statuses.items()}
    assert found == FILES


def test_a_real_sandbox_agrees_with_the_table(profile, scratch, make_server):
    tries = "; ".join(f"grep -q real {name} && echo {name}; echo new >>{name}" for name in FILES)
    result = make_server(settings=SETTINGS).exec_blocking(f"cd {scratch}; {tries}")
    readable = [name for name in FILES if FILES[name][0] is not Access.HIDDEN]
    assert result.stdout.decode().split() == readable
    written = [name for name in FILES if "new" in (scratch / name).read_text()]
    assert written == [name for name in FILES if FILES[name] == (Access.WRITE, None)]


@pytest.mark.parametrize("name", [name for name in FILES if FILES[name][1]])
def test_the_origin_decides_whether_a_grant_opens_a_path(profile, scratch, name):
    path = f"{scratch}/{name}"
    closed = profile.paths.lookup(path).closed_by
    grant = Grant(write=closed.path)
    if closed.origin in (Origin.EXECBROKER, Origin.PROJECT_RULES, Origin.ADMINISTRATOR):
        with pytest.raises(SandboxError, match="cannot grant"):
            widen(profile, grant, lambda _: False)
    else:
        assert widen(profile, grant, lambda _: False).paths.lookup(path).access is Access.WRITE


def test_what_appears_later_is_closed_for_the_same_reason(profile, workspace):
    key, lock = str(script(workspace / "new.key", "")), str(workspace / "new.lock")
    assert profile.paths.lookup(lock).closed_by.origin is Origin.SETTINGS
    assert profile.paths.lookup(key).access is Access.WRITE
    assert profile.paths.current().lookup(key).access is Access.HIDDEN
    with pytest.raises(SandboxError, match="the administrator hides it"):
        widen(profile, Grant(read=key), lambda _: False)


def test_a_table_is_replaced_only_when_it_gains_an_entry(workspace, scratch):
    table = make_setup(workspace=repository(workspace)).profile(str(scratch / "home")).paths
    assert table.current() is table and table.is_current()
    os.utime(workspace / ".git/config")
    script(workspace / ".envrc", "")
    assert not table.is_current()
    newer = table.current()
    assert newer.lookup(f"{workspace}/.envrc").access is Access.READ
    assert table.is_current() and table.current() is table.latest is newer


def test_no_grant_opens_what_fits_a_pattern_that_the_administrator_hides(profile, workspace):
    deep = str(script(workspace / "app/new.pem", ""))
    for grant in (Grant(write="missing.key"), Grant(write=deep), Grant(read=deep)):
        with pytest.raises(SandboxError, match="the administrator hides it"):
            widen(profile, grant, lambda _: False)
    assert not (workspace / "missing.key").exists()
    assert not widen(profile, Grant(read="missing.key"), lambda _: False).network


def test_a_slow_search_does_not_undo_a_later_one(profile, workspace, monkeypatch):
    table, search = profile.paths, PathTable._newly_hidden
    later = threading.Thread(target=table.current)

    def overtaken(*args):
        found = search(*args)
        if threading.current_thread() is not later:
            script(workspace / "new.key", "")
            later.start()
            later.join(0.2)  # It may be waiting for this search.
        return found

    monkeypatch.setattr(PathTable, "_newly_hidden", overtaken)
    table.current()
    later.join()
    assert table.latest.lookup(f"{workspace}/new.key").access is Access.HIDDEN
