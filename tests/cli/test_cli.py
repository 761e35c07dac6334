"""The command line, through its real entry point."""

import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE

import pytest

from execbroker.base import locations
from execbroker.cli.main import COMMANDS
from support import EXECBROKER, execbroker, records, tagged, wait_until


@pytest.fixture(autouse=True)
def in_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace)


@pytest.fixture
def rules(scratch):
    path = scratch / "agent.rules"
    path.write_text(
        'rule("mkdir", action="deny", reason="No.")\nrule("touch", action="escalate")\n'
    )
    return path


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def shell(line):
    """Run a line of plain bash in which `execbroker` is the one under test."""
    function = f'execbroker() {{ {shlex.join(EXECBROKER)} "$@"; }}; '
    return subprocess.run(["bash", "-c", function + line], capture_output=True, stdin=DEVNULL)


def started(script):
    """`run`, once its script has written a line."""
    process = subprocess.Popen([*EXECBROKER, "run", "-c", script], stdin=DEVNULL, stdout=PIPE)
    assert process.stdout.readline()
    return process


def test_streams_pass_through_and_nothing_is_added():
    data = bytes(range(256)) * 4096
    done = execbroker("run", "-c", "cat >kept; cat kept; cat kept >&2", input=data)
    assert outcome(done) == (0, data, data)


def test_stdout_and_stderr_on_one_pipe_keep_their_order():
    done = shell("execbroker run -c 'for n in {1..99}; do echo o$n; echo e$n >&2; done' 2>&1")
    assert done.stdout.decode().split() == [f"{s}{n}" for n in range(1, 100) for s in "oe"]


def test_a_program_gets_its_arguments_as_they_are():
    done = execbroker("run", "--", "printf", "[%s]", "", "$HOME *", "--", "-c", b"\xff")
    assert outcome(done) == (0, b"[][$HOME *][--][-c][\xff]", b"")


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("ctype", [None, "C", "C.UTF-8"])
def test_the_command_gets_the_callers_locale_and_not_pythons(ctype):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("LC_", "LANG"))}
    env |= {"LC_CTYPE": ctype} if ctype else {}
    assert execbroker("run", "-c", "printf ${LC_CTYPE-None}", env=env).stdout.decode() == str(ctype)


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("closed", ["0", "1", "2", "012"])
def test_a_closed_stream_stays_closed(workspace, closed):
    script = "for n in 0 1 2; do [ -e /dev/fd/$n ] || all+=$n; done; echo $all >closed"
    done = shell(f"execbroker run -c '{script}' " + " ".join(f"{n}>&-" for n in closed))
    assert outcome(done) == (0, b"", b"")
    assert (workspace / "closed").read_text() == closed + "\n"


@pytest.mark.parametrize("merge", ["", "2>&1"])
def test_a_closed_pipe_ends_the_command_quietly(merge):
    done = shell(f"execbroker run -- yes {merge} | head -1; exit $PIPESTATUS")
    assert outcome(done) == (141, b"y\n", b"")


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize(
    ("script", "status"), [("", 0), ("exit 42", 42), ("kill $$", 143), ("kill -9 $$", 137)]
)
def test_it_exits_as_the_command_did(script, status):
    assert outcome(execbroker("run", "-c", script)) == (status, b"", b"")


def test_a_missing_program_gives_127():
    done = execbroker("run", "--", "no-such-program")
    assert done.returncode == 127 and b"no-such-program" in done.stderr


def test_a_timeout_gives_124_and_leaves_nothing(workspace):
    script = f"setsid sh -c 'sleep 100; : {workspace}' & sleep 100"
    done = execbroker("run", "--timeout", "0.5", "-c", script)
    assert outcome(done) == (124, b"", b"execbroker: timed out after 0.5 s\n")
    assert not tagged(str(workspace))


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2"])
def test_a_signal_reaches_the_command(name):
    number = signal.Signals[f"SIG{name}"]
    before = signal.signal(number, signal.SIG_DFL)  # the tests may run under `nohup` or `&`
    try:
        process = started(f"trap 'exit 7' {name}; echo; while :; do sleep 0.05; done")
    finally:
        signal.signal(number, before)
    with process:
        process.send_signal(number)
        assert process.wait(20) == 7


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_fatal_signal_ends_the_command_too(workspace, number, status):
    with started(f"echo; sleep 100; : {workspace}") as process:
        process.send_signal(number)
        assert process.wait(20) == status
    wait_until(lambda: not tagged(str(workspace)))


def test_an_ignored_signal_stays_ignored():
    done = shell("trap '' HUP; execbroker run -c 'kill -HUP $$; echo alive'")
    assert outcome(done) == (0, b"alive\n", b"")


@pytest.mark.parametrize("to_file", ["", "2>log; status=$?; cat log >&2; exit $status"])
def test_a_stopped_write_gets_one_hint(outside, to_file):
    done = shell(f"LC_ALL=C execbroker run -- touch {outside}/marker {to_file}")
    own, hint = done.stderr.decode().splitlines()
    assert done.returncode == 1 and "Read-only" in own and not (outside / "marker").exists()
    assert hint.startswith("execbroker: touch may not write") and f"--write {outside}," in hint


@pytest.mark.parametrize(
    ("options", "status", "hinted"), [([], 6, True), ([], 0, False), (["--sandbox=none"], 6, False)]
)
def test_the_shell_gate_guesses_only_at_a_failure_in_a_sandbox(options, status, hinted):
    options = ["--gate=shell", *options]
    done = execbroker("run", *options, "-c", f"echo Could not resolve host >&2; exit {status}")
    assert (done.returncode, b"only the hosts that rules name" in done.stderr) == (status, hinted)


def test_what_a_file_held_before_gets_no_hint(workspace):
    shell("echo Read-only file system >log; execbroker run --gate shell -c 'exit 1' 2>>log")
    assert (workspace / "log").read_text() == "Read-only file system\n"


def test_check_run_and_audit_tell_one_story(rules, workspace, outside, logs):
    script = f"ls; touch {outside}/escalated; mkdir denied"
    done = execbroker("run", "--rules", rules, "--audit", logs, "-c", script)
    assert outcome(done) == (1, b"", b"Execution denied: No.\n")
    assert (outside / "escalated").exists() and not (workspace / "denied").exists()
    execs = records(logs, "exec")[1:]
    assert [record["action"] for record in execs] == ["run", "escalate", "deny"]
    for record in execs:
        checked = execbroker("check", "--rules", rules, "--json", "--", *record["argv"])
        assert json.loads(checked.stdout)["action"] == record["action"]
    assert b"mkdir denied" in execbroker("audit", "show").stdout
    assert execbroker("audit", "verify").returncode == 0
    [log] = logs.iterdir()
    log.write_bytes(log.read_bytes().replace(b'"deny"', b'"run"'))
    assert execbroker("audit", "verify").returncode == 1


def test_a_log_that_is_taken_is_kept_and_the_new_one_named(logs):
    (logs / "a.jsonl").write_text("mine")
    done = execbroker("run", "--audit", logs / "a.jsonl", "-c", ":")
    assert done.returncode == 0 and b"a.2.jsonl" in done.stderr
    assert (logs / "a.jsonl").read_text() == "mine"


def test_without_a_patched_shell_it_names_build_bash(scratch, workspace, monkeypatch):
    shutil.copytree(locations.PACKAGE, scratch / "site" / "execbroker")  # outside any checkout
    monkeypatch.setenv("PYTHONPATH", str(scratch / "site"))
    for named in ("", shutil.which("bash")):
        monkeypatch.setenv("EXECBROKER_BASH", named)
        done = execbroker("run", "--gate", "shell", "-c", ": >marker")
        assert done.returncode == 125 and b"execbroker build-bash" in done.stderr
        assert not (workspace / "marker").exists()


@pytest.mark.heavy_after(6)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--nonsense", "--nonsense"),
        ("--time 5", "--time"),
        ("--timeout nan", "seconds above 0"),
        ("--timeout 0", "seconds above 0"),
        ("--sandbox sand", "invalid choice"),
        ("--rules missing.rules", "missing.rules"),
        (f"--rules {sys.executable}", os.path.basename(sys.executable)),
        ("--workspace missing", "missing"),
        ("--workspace ~", "home"),
        ("--workspace ''", "empty"),
        ("--audit ''", "empty"),
        ("--audit /dev/null/log", "/dev/null"),
        ("program", "either"),
    ],
)
def test_a_bad_option_names_its_cause_and_runs_nothing(workspace, options, cause):
    status, stdout, stderr = outcome(shell(f"execbroker run -c ': >marker' {options}"))
    assert (status, stdout) == (125, b"")
    assert stderr.startswith(b"execbroker") and cause.encode() in stderr
    assert not (workspace / "marker").exists()


@pytest.mark.heavy_after(5)
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("execbroker run", "either"),
        ("execbroker rnu", "invalid choice"),
        ("execbroker audit", "required"),
        ("execbroker audit show", "no session"),
        ("execbroker check -- ls >/dev/full", "No space left"),
        ("execbroker check -- ls >&-", "Bad file descriptor"),
        ("mkdir x; cd x; rmdir ../x; execbroker run -c :", "current folder"),
        ("mkdir x; cd x; rmdir ../x; execbroker run --workspace $OLDPWD --audit a -c :", "deleted"),
        ("mkdir x; cd x; rmdir ../x; execbroker check --workspace $OLDPWD -- ls", "deleted"),
        ("ulimit -n 50; execbroker run --gate shell -c :", "ulimit -n"),
    ],
)
def test_other_trouble_gives_125_and_no_traceback(line, cause):
    done = shell("export LC_ALL=C; " + line)
    assert done.returncode == 125
    assert done.stderr.startswith(b"execbroker") and cause.encode() in done.stderr
    assert b"Traceback" not in done.stderr and b"Exception" not in done.stderr


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_prints_even_in_an_ascii_locale(command):
    done = shell(f"LC_ALL=C PYTHONUTF8=0 execbroker {command} --help")
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.startswith(f"usage: execbroker {command}".encode())


def test_python_m_takes_no_later_module_from_the_current_folder(workspace, outside, rules):
    (workspace / "starlark.py").write_text(f"open({str(outside / 'marker')!r}, 'w')")
    assert execbroker("run", "--rules", rules, "--", "true").returncode == 0
    assert not (outside / "marker").exists()


@contextmanager
def never_read(*args):
    """`run`, with stdout and stderr on one pipe, once that pipe is full."""
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb"):
        command = [*EXECBROKER, "run", *args]
        streams = {"stdin": DEVNULL, "stdout": writing, "stderr": writing}
        # With no controlling terminal, a question goes to the inbox.
        with subprocess.Popen(command, start_new_session=True, **streams) as process:
            try:
                wait_until(lambda: not select.select([], [writing], [], 0)[1])
                yield process
            finally:
                process.kill()


@pytest.mark.parametrize("script", ["yes", "head -c 100000 /dev/zero"], ids=["killed", "done"])
@pytest.mark.heavy
def test_a_timeout_ends_a_run_whose_output_nobody_reads(logs, script):
    with never_read(f"--audit={logs}", "--timeout=2", "-c", script) as process:
        assert process.wait(30) == 124
    assert records(logs, "seal")


def test_a_signal_ends_a_run_whose_output_nobody_reads(logs):
    with never_read(f"--audit={logs}", "--", "yes") as process:
        process.terminate()
        assert process.wait(30) == 143
    assert records(logs, "seal")


@pytest.mark.parametrize("timeout", [["--timeout=2"], []], ids=["timeout", "signal"])
@pytest.mark.heavy
def test_a_sessions_error_does_not_hang_a_run_whose_output_nobody_reads(logs, timeout):
    with never_read(f"--audit={logs}", *timeout, "--", "yes") as process:
        for log in logs.iterdir():
            log.unlink()
        if not timeout:
            process.terminate()
        assert process.wait(15) == 125


def test_a_notice_does_not_hang_a_run_whose_output_nobody_reads(scratch, workspace, logs):
    (rules := scratch / "ask.rules").write_text('rule("touch", ask=True)')
    script = "yes & until [ -e go ]; do sleep 0.05; done; touch marker"
    with never_read(f"--audit={logs}", f"--rules={rules}", "-c", script) as process:
        (workspace / "go").touch()
        wait_until(lambda: records(logs, "question"))
        process.terminate()
        assert process.wait(30) == 143


def test_a_slow_reader_gets_all_the_output_of_a_command_that_ended_by_itself():
    done = shell("execbroker run -- head -c 100000 /dev/zero 2>&1 | { sleep 2; wc -c; }")
    assert done.stdout.strip() == b"100000"
