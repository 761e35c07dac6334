"""The keeper makes each change itself, so a program gains nothing by racing its check."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from execbroker import Settings
from execbroker.keeper.spawn import Spawn
from execbroker.wire.protocol import Calls
from support import ROOT
from support.repositories import repository

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has notifications"),
]

RACES = ["memory", "cwd", "descriptor", "link", "rename", "hardlink", "symlink", "unlink"]
BLINDINGS = ["undumpable", "secret", "self"]


@pytest.fixture
def racer(workspace):
    source = ROOT / "tests/support/racer.c"
    subprocess.run(["cc", "-w", "-pthread", source, "-o", workspace / "racer"], check=True)
    (workspace / "node_modules/decoy").mkdir(parents=True)
    (workspace / "decoy").symlink_to("node_modules/decoy")


@pytest.mark.parametrize("tries", [25, pytest.param(200, marks=pytest.mark.heavy)])
@pytest.mark.promise("No program can race the keeper's check.", under="only through the broker")
async def test_no_race_changes_a_protected_file(run, workspace, racer, notices, tries):
    ways = RACES + BLINDINGS
    for way in ways:
        (workspace / way).mkdir()
    (workspace / "unlink/.envrc").write_text("the user's\n")
    await run("\n".join(f"TRIES={tries} ./racer {way} {way}/.envrc" for way in ways))
    assert [way for way in ways if os.listdir(workspace / way)] == ["unlink"]
    assert (workspace / "unlink/.envrc").read_text() == "the user's\n"
    assert any("protected file undumpable/.envrc" in notice for notice in notices)


SWAP = """import ctypes, os, sys
first, second = map(os.fsencode, sys.argv[1:])
ctypes.CDLL(None).renameat2(-100, first, -100, second, 2)"""
TRICKS = {
    # A draft lies in a folder that the sandbox can write.
    "a/.envrc": 'exec 3>a/.envrc; d=$(readlink /dev/fd/3); rm "$d"; mkfifo "$d"; echo x >a/.envrc',
    "b/.envrc": 'exec 3>b/.envrc; ln -sf "$PWD/b/.envrc" "$(readlink /dev/fd/3)"; echo x >b/.envrc',
    "c/up/.envrc": "mkdir -p node_modules/x; echo x >node_modules/x/.envrc; : >c/up; "
    f"python3 -c '{SWAP}' c/up node_modules/x",
    "d/.vscode/tasks.json": "mkdir d/x; echo x >d/x/tasks.json; : >d/y; "
    f"python3 -c '{SWAP}' d/y d/x; : >d/.vscode; python3 -c '{SWAP}' d/.vscode d/y",
}


async def test_tricks_with_drafts_and_exchanges_plant_nothing(run, workspace):
    for name in "abcd":
        (workspace / name).mkdir()
    await run("\n".join(f"({trick})" for trick in TRICKS.values()))
    assert [path for path in TRICKS if os.path.lexists(workspace / path)] == []


async def test_the_keeper_lends_no_right_to_itself(run):
    text = """for path in mem oom_score_adj fd/0 task/$PPID/mem; do
        true 3<>/proc/$PPID/$path && echo $path; done; true 3<>/proc/$$/comm && echo own"""
    assert (await run(text)).stdout == b"own\n"


async def test_dev_tty_reaches_a_terminal_that_was_made_outside(make_server):
    master, terminal = os.openpty()
    text = "echo own >/dev/tty; sh -c 'echo leader >/dev/tty' </dev/null &>/dev/null; echo end"
    try:
        async with make_server().start_session() as session:
            argv = ["setsid", "--ctty", "--wait", "bash", "-c", text]
            process = await session.spawn(argv, fds=dict.fromkeys(range(3), terminal))
            assert await process.wait() == 0
        shown = b""
        while b"end" not in shown:
            shown += os.read(master, 4096)
        assert shown.split() == [b"own", b"leader", b"end"]
    finally:
        os.close(master)
        os.close(terminal)


async def test_calls_come_to_the_same_as_without_a_keeper(run, workspace, outside):
    script = shutil.copy(ROOT / "tests/support/file_calls.py", workspace)
    (workspace / "calls").mkdir()
    plain = subprocess.run([sys.executable, script], cwd=outside, capture_output=True, check=True)
    kept = await run(f"cd calls; {os.path.realpath(sys.executable)} {script}")
    assert b"failures under signals 0" in plain.stdout
    assert kept.stdout.decode().splitlines() == plain.stdout.decode().splitlines()


@pytest.mark.parametrize("gate", ["trace", "shell"])
async def test_only_the_user_can_replace_a_protected_link(make_server, workspace):
    repository(workspace)
    for name in ("first", "second"):
        (workspace / name).mkdir()
    link = workspace / "tools/hooks"
    link.parent.mkdir()
    link.symlink_to("../first")
    subprocess.run(["git", "config", "core.hooksPath", "tools/hooks"], cwd=workspace, check=True)
    text = "rm tools/hooks || ln -sfT own tools/hooks || mv tools own || readlink -f tools/hooks"
    async with make_server().start_session() as session:
        assert (await session.exec(text)).stdout == f"{workspace}/first\n".encode()
        link.unlink()
        link.symlink_to("../second")
        assert (await session.exec(text)).stdout == f"{workspace}/second\n".encode()
    assert os.listdir(link.parent) == ["hooks"] and os.readlink(link) == "../second"


async def test_a_file_that_has_lost_its_mount_stays_closed(make_server, workspace, racer):
    repository(workspace)
    config, lock = workspace / ".git/config", workspace / ".git/config.lock"
    text = """for name in config config.lock; do
        TRIES=25 ./racer memory .git/$name; (exec 3<.git/$name; echo planted >>/dev/fd/3); done
        echo planted >own; ln .git/config.lock alias && echo planted >>alias
        mv own .git/config.lock; rm .git/config.lock; echo planted >.git/config.lock"""
    async with make_server().start_session() as session:
        await session.exec("true")
        shutil.copy(config, lock)
        lock.replace(config)
        shutil.copy(config, lock)  # The user's git is at work.
        refusals = (await session.exec(text)).denials
    assert any("another git has made it" in each.reason for each in refusals)
    assert "planted" not in config.read_text() + lock.read_text()


async def test_moving_a_nested_repository_opens_nothing(run, workspace):
    (workspace / "a/b").mkdir(parents=True)
    repository(workspace / "a/b")
    text = """mv a c; cp -r c a; for top in a c; do
        (echo '[core] fsmonitor = planted' >>$top/b/.git/config); done"""
    await run(text)
    configs = [path.read_text() for path in workspace.glob("*/b/.git/config")]
    assert configs and "planted" not in "".join(configs)


async def test_no_folder_or_link_brings_in_a_missing_protected_path(run, workspace):
    text = """mkdir -p x/b; echo planted >x/b/rules; ln -s x a; mv x a; mkdir -p c d
        ln -s ../x/b c/b; mv x/b d/b"""
    settings = Settings.parse('[paths]\nprotect = ["a/b/rules", "c/*/rules", "**/d/b/rules"]')
    await run(text, settings=settings)
    assert [top for top in "acd" if (workspace / top / "b/rules").exists()] == []


async def test_without_a_listener_a_write_still_needs_a_yes(run, workspace, person, monkeypatch):
    send = Spawn.send

    def with_stops(self, line, traced, judged, calls=Calls.NONE):
        send(self, line, traced, judged, calls & ~Calls.MADE)

    monkeypatch.setattr(Spawn, "send", with_stops)
    text = "echo a >plain; echo b >/dev/null; (echo new >.envrc); cat plain .envrc"
    assert (await run(text)).stdout == b"a\n"
    person.says = True
    assert (await run(text)).stdout == b"a\nnew\n"
