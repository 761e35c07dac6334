"""`execbroker run` as a user meets it: typed at an interactive bash, in a real pty."""

# ruff: noqa: F811 (pytest finds an imported fixture by its name)

import os
import re
import shlex
import signal
import sys
import termios

import pytest

from support import EXECBROKER, script, wait_until
from support.terminals import CONTROLLING, Screen, shell, start  # noqa: F401


@pytest.fixture
def run(gate, scratch, logs):
    rules = scratch / "rules.star"
    rules.write_text('rule("escalated", action="escalate")\n')
    return shlex.join([*EXECBROKER, "run", "--gate", gate, "--rules", str(rules)])


@pytest.fixture(params=["plain", "escalated"])
def program(request, outside):
    """Makes a stub, which first proves by a write on which side of the sandbox it is."""

    def make(body):
        proof = f"{{ : >{outside}/proof; }} 2>/dev/null"
        return script(outside / request.param, f"{proof}\n{body}", "#!/bin/bash")

    yield make
    assert (outside / "proof").exists() == (request.param == "escalated")


ASK = 'echo ready >/dev/tty; read -r line </dev/tty; echo "got $line" >/dev/tty'


@pytest.mark.heavy_after(3)
@pytest.mark.parametrize(
    "form",
    ["-- {}", "-c '{} </dev/null &>/dev/null; :'", "-c ': | {} | cat'", "-c '{}; :' | cat"],
)
def test_a_program_reads_dev_tty(shell, run, program, form):
    shell.type(f"{run} {form.format(program(ASK))}\n")
    shell.expect("ready\r\n")
    shell.type("secret\n")
    shell.expect("got secret\r\n")
    shell.expect("outer> ")
    assert shell.restored()


def test_the_size_is_copied_and_follows_a_resize(shell, run, program):
    stub = program("trap 'stty size; exit' WINCH; stty size; while :; do read -t 0.05; done")
    shell.type(f"{run} -- {stub}\n")
    shell.expect("30 100\r\n")
    termios.tcsetwinsize(shell.master, (41, 133))
    shell.expect("41 133\r\n")


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize("redirect", ["", "</dev/null"])
def test_ctrl_c_ends_the_command_and_the_calling_script(shell, run, program, scratch, redirect):
    stub = program("echo ready; while :; do read -t 0.05 <> <(:); done")
    caller = script(scratch / "caller", f"{run} -- {stub} {redirect}\necho went on", "#!/bin/bash")
    shell.type(f"{caller}\n")
    shell.expect("ready\r\n")
    shell.type("\x03")
    assert b"went on" not in shell.expect("outer> ")
    shell.type("echo status $?\n")
    shell.expect("status 130")


def test_ctrl_z_bg_and_fg(shell, run, program, workspace):
    stub = program(f"echo ready; until [[ -e go ]]; do read -t 0.05 <> <(:); done; {ASK}")
    shell.type(f"{run} -c '{stub}; :'\n")
    shell.expect("ready\r\n")
    shell.type("\x1a")
    shell.expect("Stopped")
    (workspace / "go").touch()
    shell.type("bg\n")
    shell.expect("ready\r\n")
    shell.type("echo $((6 * 7))th\n")
    shell.expect("42th")
    shell.type("fg\n")
    wait_until(lambda: not shell.restored())
    shell.type("later\n")
    shell.expect("got later")


def test_a_background_run_stops_when_it_wants_keys(shell, run, program):
    shell.type(f"{run} -c '{program(ASK)}; :' &\n")
    shell.expect("Stopped")
    shell.type("fg\n")
    wait_until(lambda: not shell.restored())
    shell.type("mine\n")
    shell.expect("got mine")


def test_a_raw_program_gets_and_gives_exact_bytes(shell, run, program):
    stub = program(r"stty raw -echo; printf 'a\nb\r\nc.'; head -c 4 | od -An -tx1; stty sane")
    shell.type(f"{run} -- {stub}\n")
    shell.expect("a\nb\r\nc.")
    shell.type("\x03\r\x1a\x13")
    assert shell.expect("outer> ") == b" 03 0d 1a 13\n"


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize("redirect", ["", "</dev/null"])
def test_long_output_is_exact(shell, run, program, redirect):
    stub = program(r"printf 'begin\r\n'; seq 40000")
    shell.type(f"{run} -- {stub} {redirect}\n")
    shell.expect("begin\r\r\n")
    assert shell.expect("outer> ") == b"".join(b"%d\r\n" % n for n in range(1, 40001))


@pytest.mark.heavy_after(1)
def test_pipes_and_files_never_become_a_pty(shell, run, program, workspace):
    stub = program(r"[[ -p /dev/stdin && -f /dev/stdout && -t 2 ]] && printf 'a\nb\n'")
    shell.type(f": | {run} -- {stub} >out\n")
    shell.expect("outer> ")
    assert (workspace / "out").read_bytes() == b"a\nb\n"


def test_a_pipeline_keeps_its_keys(shell, run, workspace):
    waits = "echo go; until [[ -e done ]]; do sleep 0.05; done"
    shell.type(f"{run} -c '{waits}' | {{ read; bash -c {shlex.quote(ASK)}; : >done; }}\n")
    shell.expect("ready\r\n")
    shell.type("q\n")
    shell.expect("got q")


def test_bash_is_interactive_with_job_control(shell, run, outside):
    stub = script(outside / "escalated", ASK)
    shell.type(f"{run} -- bash --norc\n")
    wait_until(lambda: not shell.restored())
    shell.type(f"PS1=in$((1))'> '; {stub}\n")
    assert b"no job control" not in shell.expect("ready\r\n")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.expect("in1> ")
    shell.type("fg\n")
    shell.expect(f"{stub}\r\n")
    shell.type("x\n")
    shell.expect("got x")
    shell.expect("in1> ")
    shell.type("exit 7\n")
    shell.expect("outer> ")
    shell.type("echo status $?\n")
    shell.expect("status 7")


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize("ending", ["exit", "timeout", "SIGTERM", "SIGKILL"])
def test_the_terminal_is_restored_however_the_run_ends(start, run, ending):
    """Under a caller that, unlike an interactive shell, restores nothing itself."""
    limit = "--timeout 1" if ending == "timeout" else ""
    command = f"{run} {limit} -c 'stty -echo; echo ready; read'"
    screen = start("sh", "-c", f"""sh -c 'echo "$$:"; exec "$@"' - {command}; echo over; read x""")
    pid = int(re.sub(rb"\D", b"", screen.expect(":")))
    screen.expect("ready")
    assert not screen.restored()
    if ending == "exit":
        screen.type("\n")
    elif ending != "timeout":
        os.kill(pid, signal.Signals[ending])
    screen.expect("over")
    wait_until(screen.restored)


def test_a_command_cannot_stop_its_own_timeout(shell, run):
    shell.type(f"{run} --timeout 1 -c 'kill -STOP $$; sleep 60'\n")
    shell.expect("timed out after 1 s")


def test_the_hint_sees_a_terminals_output(shell, run, outside):
    shell.type(f"{run} -- touch {outside}/file\n")
    shell.expect("--write")


PAUSING = """
import anyio, os
from execbroker.cli.stdio.relay import Relay
from execbroker.base.tasks import race

async def prompt(slave):
    async with relay.paused():
        os.write(slave, b"held back")
        print("question", flush=True)
        print("answer", await anyio.to_thread.run_sync(input), flush=True)
    await anyio.wait_readable(slave)
    print("command", os.read(slave, 99), flush=True)

async def main():
    master, slave = os.openpty()
    os.set_blocking(master, False)
    relay.pty().begin(open(master, "r+b", buffering=0))
    await race(relay.run, lambda: prompt(slave))

relay = Relay([0, 1, 2])
anyio.run(main)
relay.close()
"""


def test_a_paused_relay_shows_nothing_and_takes_no_keys(start):
    screen = start(sys.executable, "-c", PAUSING)
    screen.expect("question")
    assert screen.restored()
    screen.type("yes\n")
    assert b"held" not in screen.expect("answer yes")
    screen.expect("held back")
    screen.type("next\n")
    screen.expect(r"command b'next\n'")


def test_the_terminal_is_restored_after_a_failed_start(start, run):
    screen = start("sh", "-c", f"{run} -- /no/such/program; echo status $?; read x")
    screen.expect("status 127")
    assert screen.restored()
