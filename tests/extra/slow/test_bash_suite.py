"""Bash's own test suite gives the same output behind a gate as it does in an unpatched shell.

The trace gate is compared with the same sandbox, untraced. Each `run-*` part gets its own
terminal, copy of the tests and /tmp (some use fixed names there), so the parts can run side by side
and can write nowhere else.
"""

import difflib
import os
import pty
import re
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import pytest

from execbroker import EscalateServer, EscalationSession, Verdict
from support import ROOT, require

PATCHED = ROOT / "build" / "bash"
SOURCE = ROOT / "build" / "bash-source"
UNPATCHED = SOURCE / "unpatched" / "bash"
PARTS = sorted(
    {path.name for path in SOURCE.glob("tests/run-*")} - {"run-all", "run-minimal", "run-gprof"}
)
AT_ONCE = 6
PART_SECONDS = 600
OWN_TERMINAL = ["setsid", "--ctty", "--wait"]

# The first test of each gate waits for two whole runs of the suite.
pytestmark = pytest.mark.timeout(1800)


@dataclass
class Launch:
    """How to start a part."""

    shell: Path
    env: dict = field(default_factory=dict)
    pass_fds: tuple = ()
    judged: list = field(default_factory=list)
    session: EscalationSession | None = None
    """The session in whose sandbox it runs. Without one, it gets a jail of the test's own."""

    async def run(self, folder, argv, env, terminal, printed):
        if self.session:
            argv = ["env", "-i", *(f"{name}={value}" for name, value in env.items()), *argv]
            fds = {0: terminal, 1: printed.fileno(), 2: printed.fileno()}
            process = await self.session.spawn([*OWN_TERMINAL, *argv], cwd="tests", fds=fds)
            await process.wait()
            return
        jail = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        jail += ["--tmpfs", "/tmp", "--ro-bind", ROOT, ROOT, "--bind", folder, folder]
        jail += ["--unshare-pid", "--unshare-net", "--die-with-parent", "--cap-drop", "ALL"]
        await anyio.run_process(
            [*OWN_TERMINAL, *jail, *argv],
            cwd=folder / "tests",
            env=env | self.env,
            pass_fds=self.pass_fds,
            stdin=terminal,
            stdout=printed,
            stderr=subprocess.STDOUT,
            check=False,
        )


@asynccontextmanager
async def no_gate(folder):
    yield Launch(UNPATCHED)


@asynccontextmanager
async def session_on(gate, folder):
    judged = []

    async def policy(request):
        judged.append(request.program)
        return Verdict.run()

    with tempfile.TemporaryDirectory() as logs:
        server = EscalateServer(policy, workspace=folder, audit=Path(logs, "log"), gate=gate)
        async with server.start_session() as session:
            yield session, judged


@asynccontextmanager
async def shell_gate(folder):
    async with session_on("shell", folder) as (session, judged):
        yield Launch(PATCHED, dict(session.env), tuple(session.pass_fds), judged)


@asynccontextmanager
async def sandbox_alone(folder):
    """The shell gate traces nothing, and an unpatched shell asks it nothing."""
    async with session_on("shell", folder) as (session, judged):
        yield Launch(UNPATCHED, session=session)
        assert len(judged) <= 1


@asynccontextmanager
async def trace_gate(folder):
    async with session_on("trace", folder) as (session, judged):
        yield Launch(UNPATCHED, judged=judged, session=session)


BASELINE = {shell_gate: no_gate, trace_gate: sandbox_alone}


# For each gate and part, the lines that may differ. docs/internals/tested.md gives the reasons.
# A part prints a diff against what bash expects, so these are lines of a diff of diffs.
COPROCESS_RACE = {"run-nameref": r"[-+]([\d,]+[acd][\d,]+|---|[<>] .*\bRO_PID\b.*)"}
EXPLAINED = {shell_gate: COPROCESS_RACE, trace_gate: COPROCESS_RACE}
# These compare two readings of the clock, and fail in any shell if a second ends between them.
# `run-read` gives `read` a tenth of a millisecond, which any shell can miss.
READ_THE_CLOCK = {"run-printf", "run-dynvar", "run-read"}


async def run_part(gate, folder):
    """The output of the part that `folder` is named after, and how many execs were judged."""
    shutil.copytree(SOURCE / "tests", folder / "tests")
    for name in ("config.h", "version.h", "y.tab.c"):
        shutil.copy(SOURCE / name, folder)
    for name in ("home", "tmp"):
        (folder / name).mkdir()
    master, terminal = pty.openpty()

    async def drain():
        while True:
            await anyio.wait_readable(master)
            os.read(master, 65536)

    try:
        async with gate(folder) as launch, anyio.create_task_group() as tasks:
            tasks.start_soon(drain)
            shell = shutil.copy(launch.shell, folder / "bash")
            env = {
                "PATH": f".:{folder}/tests:/usr/bin:/bin",
                "HOME": f"{folder}/home",
                "TMPDIR": f"{folder}/tmp",
                "TERM": "dumb",
                "THIS_SH": str(shell),
                "BUILD_DIR": str(folder),
                "BASH_TSTOUT": f"{folder}/tmp/output",
            }
            with (folder / "printed").open("wb") as printed, anyio.fail_after(PART_SECONDS):
                await launch.run(folder, [str(shell), folder.name], env, terminal, printed)
            tasks.cancel_scope.cancel()
        return (folder / "printed").read_text("latin-1"), len(launch.judged)
    finally:
        os.close(master)
        os.close(terminal)
        subprocess.run(["chmod", "-R", "u+rwX", folder], check=True)
        shutil.rmtree(folder)


async def run_suite(gate, base):
    results = {}
    limit = anyio.Semaphore(AT_ONCE)

    async def run(part):
        async with limit:
            results[part] = await run_part(gate, base / part)

    async with anyio.create_task_group() as tasks:
        # The jobs part sleeps for a minute, so it starts first.
        for part in sorted(PARTS, key=lambda part: part != "run-jobs"):
            tasks.start_soon(run, part)
    return results


@pytest.fixture(scope="module")
def base():
    """Every run uses the same paths, since the tests print them."""
    require(PARTS, "run `make bash`")
    require(shutil.which("bwrap") and shutil.which("setsid"), "needs bubblewrap and setsid")
    with tempfile.TemporaryDirectory(prefix="execbroker-test-", dir="/var/tmp") as path:
        yield Path(path)


@pytest.fixture(scope="module")
def plain(gate, base):
    return anyio.run(run_suite, BASELINE[gate], base)


@pytest.fixture(scope="module", params=EXPLAINED, ids=lambda gate: gate.__name__)
def gate(request):
    return request.param


@pytest.fixture(scope="module")
def gated(gate, base):
    return anyio.run(run_suite, gate, base)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_differs_only_where_the_docs_say_why(plain, gated, gate, part, base):
    without, behind = plain[part][0], gated[part][0]
    for _ in range(2):
        if part in READ_THE_CLOCK and without != behind:
            without = anyio.run(run_part, BASELINE[gate], base / part)[0]
            behind = anyio.run(run_part, gate, base / part)[0]
    diff = difflib.unified_diff(without.split("\n"), behind.split("\n"), n=0)
    changed = [line for line in list(diff)[2:] if not line.startswith("@@")]
    allowed = EXPLAINED[gate].get(part)
    assert [line for line in changed if not (allowed and re.fullmatch(allowed, line))] == []


def test_every_part_really_ran_behind_the_gate(gated):
    counts = {part: judged for part, (_, judged) in gated.items()}
    print(f"{sum(counts.values())} execs judged in {len(counts)} parts")
    assert min(counts.values()) >= 2  # the shell under test, and diff
    assert sum(counts.values()) > 3000


def test_the_unpatched_shell_passes_most_parts(plain):
    """Two runs that were broken in the same way would be equal too."""
    failed = [part for part, (text, _) in plain.items() if re.search(r"(?m)^[<>] ", text)]
    print("parts that the unpatched shell fails:", *sorted(failed))
    assert len(failed) < len(plain) / 5


def test_the_docs_name_every_part_that_may_differ(gate):
    docs = (ROOT / "docs/internals/tested.md").read_text()
    assert [part for part in EXPLAINED[gate] if f"`{part}`" not in docs] == []
