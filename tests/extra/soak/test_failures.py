"""Killed parts, and a full disk."""

import errno
import os
import random
import signal
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import anyio
import pytest
from rig import (
    FORK,
    LIBC,
    RULES,
    bystander,
    check_markers,
    descendants,
    in_a_host,
    markers,
    round_of,
    until,
)

from support import EXECBROKER, execbroker, records, require

ROUNDS = 5
PROGRAMS = {"wrapper": "execve-wrapper", "keeper": "execbroker-keeper"}
CLONE_NEWNS, CLONE_NEWUSER, MS_REC, MS_PRIVATE = 0x20000, 0x10000000, 0x4000, 0x40000


def running(program, root):
    found = []
    for pid in descendants(root):
        with suppress(OSError):
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")) == program:
                found.append(pid)
    return found


@pytest.mark.parametrize("victim", ["wrapper", "keeper", "broker"])
def test_random_kills_release_nothing_unrecorded(
    make_server, gate, scratch, workspace, outside, logs, victim
):
    chance = random.Random(f"{gate} {victim}")
    rules = scratch / "soak.rules"
    rules.write_text(RULES)
    options = ["--rules", rules, "--gate", gate, "--workspace", workspace, "--audit", logs]

    async def strike(broker):
        while True:
            await anyio.sleep(chance.uniform(0, 0.05))
            pids = [broker] if victim == "broker" else running(PROGRAMS[victim], broker)
            with suppress(ProcessLookupError, IndexError):  # it ended by itself
                return os.kill(chance.choice(pids), signal.SIGKILL)

    async def one_round(number):
        stop = workspace / f"stop-{number}"
        work = round_of(f"{number}-$lane-$((++i))", workspace, outside)
        # A tee that waits keeps its wrapper alive for long enough to be found.
        work = work.replace("</dev/null", "< <(sleep 0.05)")
        script = f"for lane in a b c; do until [ -e {stop} ]; do {work}; done & done; wait"
        argv = [*EXECBROKER, "run", *options, "-c", script]
        started = anyio.open_process(argv, cwd=workspace, stdin=DEVNULL, stdout=DEVNULL)
        async with await started as broker:
            await until(lambda: list(outside.glob(f"mark-{number}-*")))
            for _ in range(5 if victim == "wrapper" else 1):
                await strike(broker.pid)
            await anyio.sleep(0.05)  # in which whatever escaped would leave its markers
            if victim != "broker":  # whose tree must end untold
                stop.touch()
            status = await broker.wait()
        assert victim != "wrapper" or status == 0

    async def scenario():
        async with bystander(make_server(RULES), workspace, outside) as works:
            for number in range(ROUNDS):
                await one_round(number)
                await works()

    in_a_host(scenario)
    assert len(check_markers(logs, workspace, outside)) > 4 * ROUNDS
    assert len(records(logs, "seal")) == (1 if victim == "broker" else 1 + ROUNDS)


def mount_small_disk(folder):
    """In a mount namespace of this process's own."""
    uid, gid = os.getuid(), os.getgid()
    if LIBC.unshare(CLONE_NEWNS) != 0:
        assert LIBC.unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    assert LIBC.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0
    assert LIBC.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=256k,mode=700") == 0


def test_a_full_disk_denies_until_there_is_room(make_server, scratch, workspace, outside, logs):
    disk = scratch / "disk"
    disk.mkdir()
    probe = FORK.Process(target=mount_small_disk, args=(disk,))
    probe.start()
    probe.join()
    require(probe.exitcode == 0, "this user cannot mount a tmpfs in a namespace")
    work = round_of("full-$lane-$i", workspace, outside)
    script = f"for lane in a b c d; do for i in {{1..40}}; do {work}; done & done; wait"

    async def scenario():
        (disk / "ballast").write_bytes(bytes(200 * 1024))
        async with (
            bystander(make_server(RULES), workspace, outside) as works,
            make_server(RULES, audit=disk).start_session() as session,
        ):
            result = await session.exec(script)
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                (disk / "more").write_bytes(bytes(8192))
            ran = sum("mark-full" in path for path in markers(workspace, outside))
            assert 0 < ran < 320
            assert result.stderr.count(b"Execution denied: ") == 480 - ran
            assert b"cannot write the audit log" in result.stderr
            await works()
            (disk / "ballast").unlink()
            await session.exec(round_of("after", workspace, outside))
        assert execbroker("audit", "verify", session.audit_path).returncode == 0
        (logs / "full.jsonl").write_bytes(session.audit_path.read_bytes())

    in_a_host(scenario, before=lambda: mount_small_disk(disk))
    assert str(outside / "mark-after") in check_markers(logs, workspace, outside)
