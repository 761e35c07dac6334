"""Every exec is judged, whoever makes it and however."""

# ruff: noqa: F811 (pytest finds an imported fixture by its name)

import os
import platform
import shutil
import subprocess

import anyio
import pytest

from execbroker import Verdict
from support import PYTHON, records, require, script
from support.tracing import MARK, build, built, gate, mark, stub  # noqa: F401

pytestmark = pytest.mark.anyio

ACTIONS = ["run", "escalate", "deny"]

# Makes the folder argv[1], and exits 7.
MARK_32 = """
.globl _start
_start: mov $39, %eax; mov 8(%esp), %ebx; mov $0755, %ecx; int $0x80
        mov $1, %eax; mov $7, %ebx; int $0x80
"""
# Execs argv[1:].
START_32 = """
.globl _start
_start: mov $11, %eax; mov 8(%esp), %ebx; lea 8(%esp), %ecx; xor %edx, %edx; int $0x80; ud2
"""
LEAK = """
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
void *volatile kept;
void *idle(void *_) { for (;;) pause(); }
void *leak(void *_) { for (int i = 0; i < 9; i++) kept = malloc(77); exit(0); }
int main(int argc, char **argv) {
    pthread_t thread;
    for (int i = 0; i < 4 && argc > 1; i++) pthread_create(&thread, 0, idle, 0);
    if (argc > 2) pthread_create(&thread, 0, leak, 0), idle(0);
    leak(0);
}
"""
CHECKED = """
#include <arpa/inet.h>
#include <sanitizer/lsan_interface.h>
#include <stdio.h>
#include <stdlib.h>
void *volatile kept;
int main(void) {
    struct sockaddr_in own = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int closed = socket(AF_INET, SOCK_STREAM, 0);
    bind(closed, (void *)&own, sizeof own);
    getsockname(closed, (void *)&own, &(socklen_t){sizeof own});
    __lsan_do_recoverable_leak_check();
    fopen("after", "w");
    connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&own, sizeof own);
    dprintf(1, "%m\\n");
    for (int i = 0; i < 9; i++) kept = malloc(77);
    return system("touch denied; /bin/echo ran");
}
"""


def named(logs, name):
    return [r for r in records(logs, "exec") if os.path.basename(r["program"]) == name]


@pytest.fixture
def expect(make_server, workspace, outside, logs):
    """Run what ends in `mark`, which can make its folder outside only if it is escalated."""

    async def expect(action, *command):
        async with make_server(f'rule("mark", action="{action}")').start_session() as session:
            for folder in (workspace, outside):
                argv = ["sh", "-c", '"$@"; exit $?', "sh", *map(str, command), f"{folder}/made"]
                result = await session.exec(argv, timeout=30)
                assert result.exit_code == (1 if action == "deny" else 7), result
        assert (workspace / "made").exists() == (action != "deny")
        assert (outside / "made").exists() == (action == "escalate")
        assert [record["action"] for record in named(logs, "mark")] == [action] * 2

    return expect


@pytest.mark.heavy_after(9)
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("way", ["plain", "closed", "fexecve", "thread", "vfork", "spawn"])
async def test_a_static_program_with_no_descriptors_or_environment(expect, stub, mark, way, action):
    await expect(action, stub, way, mark)


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("way", ["plain", "fexecve"])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_script_is_judged_as_itself(expect, built, stub, outside, nested, way, action):
    interpreter = shutil.copy(built / "mark", outside / "interpreter")
    if nested:
        interpreter = script(outside / "inner", "", f"#!{interpreter} -x")
    await expect(action, stub, way, script(outside / "mark", "", f"#!{interpreter}"))


@pytest.mark.parametrize("action", ACTIONS)
async def test_a_32_bit_program_that_another_starts(expect, outside, action):
    require(platform.machine() == "x86_64", "the stubs are i386 code")
    flags = ("-m32", "-nostdlib", "-static")
    start = build(outside / "start", START_32, *flags, language="assembler")
    mark = build(outside / "mark", MARK_32, *flags, language="assembler")
    try:
        subprocess.run([mark], check=False)
    except OSError:
        require(False, "this kernel runs no 32-bit programs")
    await expect(action, start, mark)


@pytest.mark.parametrize(
    "line",
    [
        "env -i {mark} made",
        "echo made | xargs mark",
        r"find . -maxdepth 0 -exec mark made \;",
        "make -f /dev/null --eval 'all:; mark made'",
        "timeout 60 mark made",
        "nohup mark made",
        "sh -c 'mark made'",
        "printf '#!/bin/sh\\nmark made' >s; chmod +x s; ./s",
        """{python} -Sc 'import subprocess; subprocess.run(["mark", "made"])'""",
        """node -e 'child_process.spawnSync("mark", ["made"], {{stdio: "inherit"}})'""",
        "{mark} made",
        "ln -s {mark} other; ./other made",
        "unset EXEC_WRAPPER; mark made",
        "exec -c mark made",
        "X=1 bash -lc '{mark} made >o'",
    ],
)
async def test_a_denied_program_is_denied_by_every_road(make_server, mark, workspace, logs, line):
    require(not line.startswith("node") or shutil.which("node"), "Node is not installed")
    line = line.format(mark=mark, python=PYTHON)
    server = make_server('rule("mark", action="deny")')
    result = await server.exec(f"PATH={os.path.dirname(mark)}:$PATH; {line}", cwd=workspace)
    assert b"Execution denied" in result.stderr
    assert not (workspace / "made").exists()
    assert [record["action"] for record in named(logs, "mark")] == ["deny"]


@pytest.mark.parametrize("data", range(3))
async def test_a_filter_of_the_callers_own_does_not_free_an_exec(expect, stub, mark, data):
    await expect("deny", stub, f"filter{data}", mark)


async def test_a_program_that_is_given_its_own_path_is_no_script(make_server, stub, logs):
    # Through this link the keeper finds its own file, and the caller finds the caller's.
    await make_server().exec(f"ln -s /proc/self/exe me; {stub} plain ./me ./me /bin/true")
    assert named(logs, "true")
    assert len(named(logs, "stub")) == 2


async def test_a_deleted_directory_has_no_name(make_server, logs):
    await make_server().exec("mkdir d; cd d; rmdir ../d; /bin/true")
    assert named(logs, "true")[0]["cwd"] == ""


async def test_a_process_that_slipped_the_tracer_cannot_exec_or_answer_for_a_child(
    make_server, stub, mark, workspace, logs
):
    result = await make_server().exec([stub, "slip", mark, f"{workspace}/made"], timeout=30)
    assert result.stdout.decode().splitlines() == [
        "traceme: Function not implemented",
        "exec: Function not implemented",
        "seize: Operation not permitted",
        "options: Operation not permitted",
        "listener: Operation not permitted",
        "exec: Function not implemented",
    ]
    assert not (workspace / "made").exists()


@pytest.mark.parametrize("args", ["", "threads", "threads exit-from-one"])
async def test_address_sanitizer_reports_leaks_with_no_rule(make_server, outside, logs, args):
    leak = build(outside / "leak", LEAK, "-fsanitize=address", "-pthread")
    result = await make_server().exec(f"{leak} {args}; echo $?; /bin/echo on", timeout=60)
    assert b"LeakSanitizer: detected memory leaks" in result.stderr
    assert result.stdout == b"1\non\n"
    (record,) = named(logs, "leak")
    assert [r["status"] for r in records(logs, "exit") if r["exec"] == record["seq"]] == [1]


async def test_a_process_works_as_before_after_a_leak_check(make_server, workspace, outside, logs):
    flags = "-fsanitize=address", "--coverage", "-dumpdir", f"{workspace}/"
    checked = build(outside / "checked", CHECKED, *flags)
    server = make_server('rule("touch", action="deny")')
    result = await server.exec(f"ASAN_OPTIONS=log_path=report {checked}", timeout=60)
    assert (result.exit_code, result.stdout) == (1, b"Connection refused\nran\n")
    (report,) = workspace.glob("report.*")
    assert "LeakSanitizer: detected memory leaks" in report.read_text()
    assert [path.stat().st_size > 0 for path in workspace.glob("*.gcda")] == [True]
    assert not (workspace / "denied").exists()
    (record,) = named(logs, "checked")
    assert (record["seq"], f"{workspace}/after") in [
        (each["exec"], each["path"]) for each in records(logs, "file")
    ]


async def test_a_program_that_cannot_be_read_is_killed(make_server, mark, workspace, logs):
    os.chmod(mark, 0o111)
    result = await make_server().exec(f"{mark} {workspace}/made; exit $?")
    assert result.exit_code == 137
    assert b"not readable" in result.stderr
    assert not (workspace / "made").exists()
    assert len(records(logs, "fault")) == 1


async def test_a_process_that_waits_holds_up_no_other_and_dies_of_term(
    make_server, mark, workspace, logs
):
    withdrawn = anyio.Event()

    async def policy(request):
        if request.program == mark:
            (workspace / "asked").touch()
            try:
                await anyio.sleep_forever()
            finally:
                withdrawn.set()
        return Verdict.run()

    line = f"{mark} made & until [ -e asked ]; do sleep 0.01; done; /bin/echo on; kill $!; wait $!"
    async with make_server(policy).start_session() as session:
        result = await session.exec(line, cwd=workspace, timeout=30)
        with anyio.fail_after(20):
            await withdrawn.wait()
    assert (result.exit_code, result.stdout) == (143, b"on\n")
    assert not (workspace / "made").exists()
    assert [record["action"] for record in named(logs, "mark")] == ["deny"]


async def test_the_log_has_parentage_status_and_duration(make_server, stub, mark, logs):
    await make_server().exec(f"({stub} spawn {mark} x); timeout -s USR1 0.3 sleep 60; :")
    seq = {
        name: named(logs, name)[0]["seq"] for name in ("bash", "stub", "mark", "timeout", "sleep")
    }
    parents = [named(logs, name)[0]["parent"] for name in seq]
    assert parents == [None, seq["bash"], seq["stub"], seq["bash"], seq["timeout"]]
    exits = {record["exec"]: record for record in records(logs, "exit")}
    assert len(records(logs, "exit")) == len(seq)
    assert [exits[number]["status"] for number in seq.values()] == [0, 7, 7, 124, 138]
    assert exits[seq["sleep"]]["signal"] == 10
    assert exits[seq["bash"]]["duration"] >= exits[seq["timeout"]]["duration"] >= 0.3


@pytest.mark.parametrize("action", ["run", "deny"])
async def test_children_of_an_escalated_command_are_judged_and_logged(
    make_server, stub, mark, outside, logs, action
):
    rules = f'rule("stub", action="escalate")\nrule("mark", action="{action}")'
    await make_server(rules).exec(f"{stub} spawn {mark} {outside}/made; :")
    (parent,), (child,) = named(logs, "stub"), named(logs, "mark")
    assert (child["parent"], child["action"]) == (parent["seq"], action)
    assert (outside / "made").exists() == (action == "run")
    assert [r["exec"] for r in records(logs, "exit")].count(parent["seq"]) == 1
