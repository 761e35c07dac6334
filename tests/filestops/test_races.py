"""The keeper makes each change itself, so a program gains nothing by racing its check."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from support import ROOT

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


async def test_calls_come_to_the_same_as_without_a_keeper(run, workspace, outside):
    script = shutil.copy(ROOT / "tests/support/file_calls.py", workspace)
    (workspace / "calls").mkdir()
    plain = subprocess.run([sys.executable, script], cwd=outside, capture_output=True, check=True)
    kept = await run(f"cd calls; {os.path.realpath(sys.executable)} {script}")
    assert b"failures under signals 0" in plain.stdout
    assert kept.stdout.decode().splitlines() == plain.stdout.decode().splitlines()
