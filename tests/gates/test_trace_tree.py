"""Whole trees under the trace gate: the log is complete, and nothing is left behind."""

import gc
import json
import os
import re
import select
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from execbroker.runtime.trace_gate import TraceGate
from support import EXECBROKER, PYTHON, ROOT, open_fds, records, tagged, wait_until
from support.tracing import built, gate, mark, stub  # noqa: F401

pytestmark = pytest.mark.anyio

HOOK = ".git/hooks/pre-commit"
WORK = {
    "c": r"""
        echo 'int f(void) { return 0; }' >f.c; echo 'int f(void); int main() { return f(); }' >m.c
        printf 'm: m.o libf.a\n\tcc -o $@ $^ && ./m\nlibf.a: f.o\n\tar rcs $@ $^\n' >Makefile
        make -j2""",
    "git": r"""
        git init -q -b main a; cd a; git config user.name N; git config user.email n@example.org
        printf '#!/bin/sh\nls | wc -l\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
        echo 1 >f; git add f; git commit -qm one; git clone -q --bare . ../b
        git switch -qc topic; echo 2 >f; git commit -qam two; git push -q ../b topic""",
    "python": rf"""
        cat >test_it.py <<END
import os, subprocess, threading, unittest
class Test(unittest.TestCase):
    def test_it(self):
        self.assertEqual(subprocess.getoutput("echo a | tr a b"), "b")
        threading.Thread(target=os.system, args=["uname"]).start()
        os.waitpid(os.posix_spawnp("true", ["true"], {{}}), 0)
END
        {PYTHON} -m unittest""",
}


def tally(execs):
    """Without the names of the compiler's temporary files, which are random."""
    return Counter(re.sub(r"/[^\s=']*/cc\w{6}\b", "TEMP", f"{exe} {argv}") for exe, argv in execs)


@pytest.mark.promise("The trace gate logs every exec, and where it ran.", under="logs every exec")
@pytest.mark.parametrize("work", WORK)
async def test_the_log_lists_what_an_independent_tracer_sees(
    make_server, workspace, scratch, logs, work
):
    command = ["/bin/sh", "-ec", f"mkdir w; cd w; {WORK[work]}\ncd {workspace}; rm -rf w"]
    witness = [sys.executable, ROOT / "tests/support/trace_witness.py", scratch / "seen", *command]
    await anyio.run_process(witness, cwd=workspace)

    async def allow_the_hook(question):
        return question.files == (f"{workspace}/w/a/{HOOK}",)

    allow_the_hook.review_files = True
    result = await make_server(approver=allow_the_hook).exec(command, cwd=workspace)
    assert result.exit_code == 0, result
    seen = json.loads((scratch / "seen").read_text())
    # The log has a script where the kernel has its interpreter.
    seen = [
        (str(workspace / "w/a" / argv[1]), argv[1:]) if argv[1:] == [HOOK] else (exe, argv)
        for exe, argv in seen
    ]
    assert len(seen) > 8
    assert tally((r["program"], r["argv"]) for r in records(logs, "exec")) == tally(seen)


def descendants(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, path.read_text().split()):
                found += [child, *descendants(child)]
    return found


def keepers(pid):
    return [p for p in descendants(pid) if "execbroker-keep" in Path(f"/proc/{p}/comm").read_text()]


def census():
    """Each process below this one, zombies included, and every descriptor."""
    held = {}
    for pid in descendants(os.getpid()):
        held[pid] = None
        with suppress(OSError):  # only root can look into a keeper
            held[pid] = len(os.listdir(f"/proc/{pid}/fd"))
    kept = [g for g in gc.get_objects() if type(g) is TraceGate and g._processes]
    return held, open_fds(), [(len(g._processes), len(g._rulings)) for g in kept]


@pytest.mark.heavy
async def test_5000_children_killed_around_their_exec_leave_nothing(
    make_server,
    stub,  # noqa: F811
    workspace,
    logs,
):
    rules = 'rule("false", action="deny")\nrule("tty", action="escalate")'
    line = f"""
        step() {{ : >$1; until [ -e $1.seen ]; do read -t 0.02; done <>fifo; }}
        mkfifo fifo; tty; step before
        {stub} storm 5000 /bin/true /bin/false /usr/bin/tty >/dev/null 2>&1; status=$?
        step after; exit $status"""

    async def until(condition, seconds=20):
        with anyio.move_on_after(seconds):
            while not condition():
                await anyio.sleep(0.1)

    async def observe():
        await until((workspace / "before").exists)
        await anyio.sleep(0.3)  # for the keeper of the first escalation to go
        before = census()
        (workspace / "before.seen").touch()
        await until((workspace / "after").exists, 90)
        await until(lambda: census() == before)
        assert census() == before
        assert before[2] == [(1, 1)]  # the shell
        (workspace / "after.seen").touch()

    async with make_server(rules).start_session() as session, anyio.create_task_group() as group:
        group.start_soon(observe)
        result = await session.exec(line, cwd=workspace, timeout=100)
    assert result.exit_code == 0, result
    execs = records(logs, "exec")
    verdicts = Counter(record["action"] for record in execs)
    assert min(verdicts[verdict] for verdict in ("run", "escalate", "deny")) > 20
    assert records(logs, "fault") == []
    ran = sorted(record["seq"] for record in execs if record["action"] != "deny")
    assert sorted(record["exec"] for record in records(logs, "exit")) == ran


@pytest.mark.promise("With the broker or a keeper gone, nothing more runs.", under="the log fails")
@pytest.mark.parametrize("sandbox", ["bwrap", "none"])
@pytest.mark.parametrize("victim", ["broker", "root keeper", "job keeper"])
def test_when_the_broker_or_a_keeper_is_killed_it_all_ends(workspace, sandbox, victim):
    tag = f"tag{os.urandom(6).hex()}"
    loop = "trap '' TERM HUP; : >$1; until [ -e go ]; do read -t 0.02 <>fifo; done; mkdir made"
    line = f'mkfifo fifo; setsid bash -c "$1" {tag} a & bash -c "$1" {tag} b; mkdir made'
    command = ["run", "--gate", "trace", "--sandbox", sandbox, "--", "sh", "-c", line, tag, loop]
    with subprocess.Popen([*EXECBROKER, *command], cwd=workspace, stdin=subprocess.DEVNULL) as run:
        try:
            wait_until(lambda: (workspace / "a").exists() and (workspace / "b").exists())
            root, job = keepers(run.pid)
            pid = {"broker": run.pid, "root keeper": root, "job keeper": job}[victim]
            death = os.pidfd_open(pid)
            os.kill(pid, signal.SIGKILL)
            select.select([death], [], [], 20)
            os.close(death)
            (workspace / "go").touch()
            wait_until(lambda: not tagged(tag))
            assert run.wait(20) != 0
        finally:
            run.kill()
    assert not (workspace / "made").exists()


async def test_a_keeper_goes_to_sleep_after_a_run_of_execs(make_server, workspace):
    def looks():
        """Each time that it slept or gave way, and its processor time."""
        files = [Path(f"/proc/{pid}/{name}") for pid in found for name in ("status", "stat")]
        return [file.read_text().split("\nvoluntary")[-1] for file in files]

    line = "mkfifo fifo; for i in {1..50}; do /bin/true; done; : >done; read <>fifo"
    async with make_server().start_session() as session:
        await session.spawn(line, cwd=workspace)
        with anyio.fail_after(20):
            while not (workspace / "done").exists():
                await anyio.sleep(0.02)
            found, before = keepers(os.getpid()), None
            assert len(found) == 2
            while before != (before := looks()):
                await anyio.sleep(0.2)
