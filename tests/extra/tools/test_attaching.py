"""strace, gdb and py-spy attach to a process of the same session, under the starter policy."""

import shutil

import anyio
import pytest

from support import PYTHON, require, script
from support.hints import User
from support.tracing import build, gate  # noqa: F401

# It lets any process attach, since Yama would refuse a sibling in plain bash too.
SERVICE = """
import ctypes, os, subprocess, threading, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
def beside():
    while True:
        time.sleep(0.02)
def serve_requests():
    open("pid.new", "w").write(str(os.getpid()))
    os.rename("pid.new", "pid")
    for _ in range(6000):
        if os.path.exists("done"):
            return print("served")
        if os.path.exists("request"):
            os.remove("request")
            subprocess.run(["shred", "-u", "kept"])
            open("answered", "w")
        time.sleep(0.01)
threading.Thread(target=beside, daemon=True).start()
serve_requests()
"""
COUNTER = """
#include <stdio.h>
int total;
int add(int number) { return total += number; }
int main(void) { add(1); add(2); printf("total %d\\n", total); }
"""


def until(condition):
    return f"for _ in {{1..3000}}; do {condition} && break; sleep 0.02; done"


STRACE = f"strace -f -o trace -p $(<pid) & {until('grep -qs done trace')}"
TOOLS = {
    "strace": (f"{STRACE}; kill $!; wait $!; cat trace", '"done"'),
    "gdb": ("gdb -nx -batch -p $(<pid) -ex 'info threads' -ex 'p 6 * 7'", "2    Thread"),
    "py-spy": (".venv/bin/py-spy dump -p $(<pid)", "serve_requests (service.py:"),
    "py-spy record": (
        ".venv/bin/py-spy record -i -d 1 -r 20 -f raw -o stacks -p $(<pid); cat stacks",
        "serve_requests (service.py:",
    ),
}
START = f"{PYTHON} -S service.py"
STARTED = until("[ -e pid ]")


@pytest.fixture
def user(scratch, home, workspace, fetched):
    require(shutil.which("strace") and shutil.which("gdb"), "needs strace and gdb")
    (workspace / "service.py").write_text(SERVICE)
    (workspace / ".venv/bin").mkdir(parents=True)
    shutil.copy(fetched / "bin/py-spy", workspace / ".venv/bin")
    user = User(scratch, home, workspace)
    user.approves = True
    return user


@pytest.mark.parametrize("tool", TOOLS)
def test_it_attaches_and_the_process_goes_on(user, tool):
    command, proof = TOOLS[tool]
    done = user.run(f"{START} & service=$!; {STARTED}; {command}; touch done; wait $service")
    assert proof in done.stdout and done.stdout.endswith("served\n"), done
    assert "execbroker:" not in done.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("tool", ["strace", "gdb", "py-spy"])
async def test_it_attaches_to_an_earlier_command(user, make_server, tool):
    command, proof = TOOLS[tool]
    async with make_server().start_session() as session, anyio.create_task_group() as group:

        async def serve():
            assert (await session.exec(START, timeout=120)).output == b"served\n"

        group.start_soon(serve)
        result = await session.exec(f"{STARTED}; {command}; touch done", timeout=120)
    assert proof.encode() in result.stdout, result


def test_what_an_attached_process_starts_is_still_judged(user, workspace):
    (workspace / "kept").touch()
    user.add_rule('rule("shred", action="deny")')
    request = f"touch request; {until('[ -e answered ]')}"
    done = user.run(f"{START} & {STARTED}; {STRACE}; {request}; touch done; wait; cat trace")
    assert '["shred", "-u", "kept"]' in done.stdout and "+++ exited with 1 +++" in done.stdout
    assert (workspace / "kept").exists()


def test_gdb_breaks_steps_watches_and_calls(user, workspace):
    build(workspace / "counter", COUNTER, "-g")
    steps = ["break add", "run", "finish", "delete", "watch total", "continue", "delete", "next"]
    steps += ["set var total = 40", "print add(2)", "continue"]
    done = user.run("gdb -nx -batch ./counter" + "".join(f" -ex '{step}'" for step in steps))
    for proof in ("Value returned is $1 = 1", "New value = 3", "total 42", "exited normally"):
        assert proof in done.stdout, done


def test_a_process_outlives_a_debugger_that_is_killed(user):
    gdb = "gdb -nx -batch -p $! -ex 'shell kill -9 $PPID'"
    done = user.run(f"{START} & {STARTED}; SHELL=/bin/sh {gdb}; echo $?; touch done; wait $!")
    assert done.stdout.endswith("137\nserved\n"), done


def test_profiling_a_program_to_its_end_gives_no_hint(user, workspace):
    (workspace / "brief.py").write_text("import time\ntime.sleep(2)")
    done = user.run(f".venv/bin/py-spy record -i -f raw -o stacks -- {PYTHON} -S brief.py; :")
    assert "brief.py" in (workspace / "stacks").read_text() and "execbroker:" not in done.stderr


def test_the_hint_for_a_process_with_a_grant_works(user, outside):
    script(outside / "granted", "echo $$ >new; mv new pid; " + until("[ -e done ]"), "#!/bin/bash")
    user.add_rule('rule("granted", action="escalate", grant=grant(network=True), children=["*"])')
    attach = f"& {STARTED}; gdb -nx -batch -p $(<pid) -ex bt; touch done; wait; rm pid done"
    refused = user.run(f"granted {attach}")
    assert "start the program in this session with no grant" in refused.stderr, refused
    assert "#0 " in user.run(f"{START} {attach}").stdout
