"""An escalated command is faithful to its caller, and takes nothing from it on trust."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import anyio
import pytest

from execbroker import Verdict, find_bash
from support import records, require, script
from support.like_bash import (
    PLAIN_BASH,
    STARTED,
    STILL,
    Outcome,
    Row,
    install_prog,
    install_stubs,
    plain,
)

RULES = 'rule("prog", action="escalate")'
BASH = "@BASH@"
# A stop reaches the command a moment after the wrapper.
SETTLED = f'until [ "$({STILL})" ]; do :; done'
MOVING = 'a=$(<ticks); while [ "$a" = "$(<ticks)" ]; do sleep 0.01; done'


@pytest.fixture(autouse=True)
def stubs(outside, monkeypatch):
    monkeypatch.setenv("PATH", f"{install_stubs(outside)}:{os.environ['PATH']}")


@pytest.fixture
def run(make_server, gate, logs):
    """Run a script, and check by the log whether anything left the sandbox."""

    def run(text, policy=RULES, escalates=True):
        text = text.replace(BASH, shlex.quote(find_bash() if gate == "shell" else PLAIN_BASH))
        result = make_server(policy).exec_blocking(text, timeout=15)
        assert not result.timed_out, result.output
        assert any(r["where"] == "host" for r in records(logs, "exec")) == escalates, result.output
        return result

    return run


@pytest.fixture
def as_plain(run, scratch):
    """The output of a script, which must be what plain bash gives."""

    def as_plain(text):
        (scratch / "plain").mkdir()
        expected = plain(Row("", text, b""), scratch / "plain")
        result = run(text)
        assert Outcome.of(result.exit_code, result.stdout, result.stderr) == expected
        return result.stdout.decode()

    return as_plain


def opening(numbers):
    return " ".join(f"{number}</dev/null" for number in numbers)


# Descriptors


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prog fds 9>a 101>b 1000>c", "0 1 2 9 101 1000 \n"),
        ("prog write 3 4 200 3 3>f 4>&3 200>&3; cat f", "3\n4\n200\n3\n"),
        ("prog write 1 2 3>&1 1>f 2>&3; cat f", "2\n1\n"),
        ("prog fds 3 3>&1 >&-", "0 2 3 \n"),
        ("prog fds 2>&-", "0 1 \n"),
        ("prog fds 7 7>&1 <&- >&- 2>&-", "7 \n"),
        ("prog exit 3 <&- >&- 2>&-; echo $?", "3\n"),
        ("{ echo a; prog write 1; echo b; } >f; cat f", "a\n1\nb\n"),
        ("exec 90>&1; ulimit -n 20; prog write 90", "90\n"),
    ],
)
def test_descriptors_keep_their_numbers_and_closed_ones_stay_closed(as_plain, text, expected):
    assert as_plain(text) == expected


def test_each_of_many_descriptors_keeps_its_own_file(run, workspace):
    numbers = [*range(3, 100), *range(101, 250)]  # with 0, 1 and 2, as many as can be passed
    files = " ".join(f"{number}>{number}" for number in numbers)
    assert run(f"prog write {' '.join(map(str, numbers))} {files}").exit_code == 0
    assert [int((workspace / str(number)).read_text()) for number in numbers] == numbers


def test_too_many_descriptors_start_nothing(run, outside):
    result = run(f"prog touch {outside}/marker {opening(range(300, 547))}")
    assert result.exit_code == 126
    assert b"too many descriptors" in result.stderr
    assert not (outside / "marker").exists()


def test_the_lost_variables_line_does_not_go_to_a_file_when_stderr_is_closed(run):
    assert run("LOST=1 prog write 3 3>f 2>&-; cat f").output == b"3\n"


def test_a_reader_sees_the_end_when_the_command_closes_its_pipe(run, outside):
    script(outside / "closer", "exec >&-; until [ -e seen ]; do sleep 0.01; done")
    result = run("closer | { cat; : >seen; }", 'rule("closer", action="escalate")')
    assert result.exit_code == 0


@pytest.mark.parametrize("escalates", [False, True])
def test_a_burst_under_a_low_file_limit_loses_no_command(run, escalates):
    # Linux refuses to pass a descriptor while the user has more in flight than this limit.
    text = "ulimit -n 12; for n in {1..60}; do prog write 1 & done; wait"
    assert run(text, RULES if escalates else "", escalates).output == b"1\n" * 60


# Directory and attributes


def test_the_command_runs_in_the_callers_directory(run, workspace):
    result = run("mkdir real; ln -s real link; cd link; prog touch marker; prog env PWD")
    assert result.output == f"PWD={workspace}/real\n".encode()
    assert (workspace / "real/marker").exists()


def test_the_directory_does_not_bring_the_sandboxs_mounts_along(run, outside):
    run(f"cd {outside}; prog touch marker")
    assert (outside / "marker").exists()


@pytest.mark.parametrize("enter", ["cd /tmp", "mkdir d; cd d; rmdir ../d"])
def test_a_directory_that_the_host_lacks_starts_nothing(run, outside, enter):
    result = run(f"{enter}; prog touch {outside}/marker")
    assert result.exit_code == 126
    assert b"working directory" in result.stderr
    assert not (outside / "marker").exists()


@pytest.mark.promise(
    "The command runs in the directory that was judged.", under="choose its environment"
)
@pytest.mark.parametrize("link", [False, True])
def test_a_directory_replaced_after_the_verdict_starts_nothing(run, workspace, outside, link):
    def policy(request):
        if request.argv[0] != "prog":
            return Verdict.run()
        folder = (workspace / "d").rename(workspace / "moved").with_name("d")
        folder.symlink_to(outside) if link else folder.mkdir()
        return Verdict.escalate()

    assert run("mkdir d; cd d; prog touch marker", policy).exit_code == 126
    assert not list(workspace.parent.glob("**/marker"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("umask 027; prog state", "umask 27"),
        ("ulimit -Sn 50; ulimit -Hn 60; ulimit -t 99 -f 1000 -c 0; prog state", "files 50 60"),
        (f"nice -n 19 {BASH} -c 'prog state'", "nice 19"),
        ("trap '' INT PIPE USR2 RTMAX; prog state", f"ignored {signal.SIGPIPE:d}"),
        ("prog state & wait", f"ignored {signal.SIGQUIT:d}"),
        (f"env --block-signal=USR1 {BASH} -c 'exec prog state'", f"blocked {signal.SIGUSR1:d}"),
    ],
)
def test_attributes_carry_over(as_plain, text, line):
    assert line in as_plain(text).splitlines()


# Signals and endings


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize(
    "name",
    ["HUP", "INT", "QUIT", "USR1", "SEGV", "PIPE", "ALRM", "TERM", "WINCH", "RTMIN", "RTMAX"],
)
def test_a_signal_to_the_wrapper_reaches_the_commands_handler(run, name):
    number = int(getattr(signal, f"SIG{name}"))
    result = run(f"prog catch ticks {number} & {STARTED}; kill -{number} $!; wait $!")
    assert (result.exit_code, result.output) == (number, b"")


def test_a_hangup_that_the_command_handles_spares_its_children(run, outside):
    script(outside / "daemon", "trap ': >reloaded' HUP; prog tick ticks & wait; wait")
    result = run(
        f"daemon & {STARTED}; kill -HUP $!; until [ -e reloaded ]; do sleep 0.01; done;"
        f"sleep 0.1; {MOVING}; kill $!",
        'rule("daemon", action="escalate")',
    )
    assert result.exit_code == 0


@pytest.mark.parametrize("name", ["TSTP", "STOP"])
def test_the_command_stops_and_continues_with_the_wrapper(run, name):
    cycle = f"kill -{name} $p; {SETTLED}; echo stopped; kill -CONT $p; {MOVING}; echo moving"
    result = run(f"prog tick ticks & p=$!; {STARTED}; {cycle}; {cycle}; kill $p; wait $p")
    assert (result.exit_code, result.stdout) == (143, b"stopped\nmoving\n" * 2)


@pytest.mark.parametrize("number", [int(signal.SIGTSTP), int(signal.SIGSTOP)])
def test_the_wrapper_stops_when_the_command_stops_itself(run, number):
    result = run(f"set -m; prog raise {number}; echo $?; fg >/dev/null; echo $?")
    assert result.stdout == b"%d\n0\n" % (128 + number)


@pytest.mark.parametrize("first", [":", f"kill -STOP $!; {SETTLED}"], ids=["running", "stopped"])
def test_killing_the_wrapper_kills_the_commands_tree(run, outside, first):
    script(outside / "tree", "setsid prog tick ticks & wait" if first == ":" else "prog tick ticks")
    result = run(
        # `cat` ends once no process of the tree holds the pipe.
        f"mkfifo held; cat held & c=$!; tree 5>held & {STARTED}; {first};"
        "kill -9 $!; wait $!; echo $?; wait $c",
        'rule("tree", action="escalate")',
    )
    assert result.stdout == b"137\n"


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize("name", ["INT", "ABRT", "KILL", "SEGV", "PIPE", "TERM", "RTMIN", "RTMAX"])
def test_death_by_a_signal_is_death_by_that_signal(run, logs, name):
    number = int(getattr(signal, f"SIG{name}"))
    run(f"ulimit -c 0; exec prog raise {number}")
    # One record is the command's, and one is the wrapper's, which took the shell's place.
    assert [record["signal"] for record in records(logs, "exit")] == [number, number]


def test_an_exit_status_over_128_is_no_signal(run, logs):
    assert run("exec prog exit 143").exit_code == 143
    assert [record["signal"] for record in records(logs, "exit")] == [None, None]


@pytest.mark.parametrize(
    ("spoil", "status", "cause"),
    [
        (Path.unlink, 127, "No such file"),
        (lambda path: path.chmod(0o644), 126, "Permission denied"),
    ],
)
def test_a_failed_launch_gives_a_status_and_a_message(run, outside, spoil, status, cause):
    def policy(request):
        spoil(outside / "prog")
        return Verdict.escalate()

    result = run("prog", policy)
    assert result.exit_code == status
    assert f"execbroker: {outside}/prog: {cause}".encode() in result.stderr


# Environment


@pytest.mark.promise(
    "The caller does not choose the environment, `PATH` or `argv[0]`.",
    under="choose its environment",
)
@pytest.mark.parametrize(
    "name", ["LD_PRELOAD", "BASH_ENV", "FLAVOUR", "LANG", "LC_ALL", "TERM", "TMPDIR"]
)
def test_a_callers_variable_does_not_arrive_and_is_named(run, name):
    result = run(f"{name}=./x prog env {name}")
    assert b"./x" not in result.stdout
    [line] = [line for line in result.stderr.splitlines() if line.startswith(b"execbroker: ")]
    assert f"changes to {name} (".encode() in line
    assert b"./x" not in line


def test_the_locale_and_the_rules_variables_arrive_in_silence(run):
    given = ["LANG=C", "LC_TIME=C", "TERM=vt52", "COLORTERM=yes", "MINE=a/b"]
    names = " ".join(entry.partition("=")[0] for entry in given)
    result = run(
        f"{' '.join(given)} prog env {names}", 'rule("prog", action="escalate", env=["MINE"])'
    )
    assert result.output.decode().split() == given


def test_the_caller_may_unset_what_it_may_set(run, monkeypatch):
    monkeypatch.setenv("MINE", "brokers")
    monkeypatch.setenv("LC_TIME", "C")
    rules = 'rule("prog", action="escalate", env=["MINE"])'
    assert run("unset MINE LC_TIME; prog env MINE LC_TIME", rules).output == b""


@pytest.mark.parametrize("change", ["export KEPT=callers", "unset KEPT"])
def test_the_brokers_value_outlasts_the_callers_change(run, monkeypatch, change):
    monkeypatch.setenv("KEPT", "brokers")
    result = run(f"{change}; prog env KEPT")
    assert result.stdout == b"KEPT=brokers\n"
    assert b"changes to KEPT (" in result.stderr


def test_what_shells_and_build_tools_set_is_not_named(run):
    assert run("mkdir d; cd d; MAKELEVEL=1 npm_package_name=x prog exit 0").output == b""


def test_a_loss_that_cannot_change_the_result_is_named_only_after_a_failure(run):
    assert run("NO_COLOR=7 GIT_PAGER=x prog exit 0").output == b""
    assert "changes to NO_COLOR (" in run("NO_COLOR=7 prog exit 1").hint
    venv, rules = (
        "export VIRTUAL_ENV=$PWD/v PATH=$PWD/v/bin:$PATH",
        'rule("git", action="escalate")',
    )
    assert run(f"{venv}; git version", rules).stderr == b""
    assert b"changes to FLAVOUR (" in run("FLAVOUR=x git version", rules).stderr
    assert b"VIRTUAL_ENV (" in run(f"{venv}; prog exit 0").stderr


def test_many_lost_variables_make_one_short_line(run):
    [line] = run("export V{10..39}=1; prog exit 0").stderr.splitlines()
    assert b"V10, V11" in line
    assert b"V19 and 20 more" in line


def test_the_overlay_never_arrives(run):
    def policy(request):
        return Verdict.escalate(env=["EXEC_WRAPPER", "ESCALATE_SOCKET"])

    result = run("prog env EXEC_WRAPPER ESCALATE_SOCKET; prog fds", policy)
    assert result.output == b"0 1 2 \n"


@pytest.mark.promise(
    "The caller does not choose the environment, `PATH` or `argv[0]`.",
    under="choose its environment",
)
@pytest.mark.parametrize("allowed", [[], ["PATH"]])
def test_path_loses_what_the_sandbox_can_write(run, workspace, outside, monkeypatch, allowed):
    (outside / "link").symlink_to(workspace)
    unsafe = f"{workspace}/not-yet:.::bin:{outside}/link:/tmp/bin"
    monkeypatch.setenv("PATH", f"{outside}:{unsafe}:/usr/bin:/bin")
    result = run("prog env PATH", f'rule("prog", action="escalate", env={allowed})')
    assert result.output == f"PATH={outside}:/usr/bin:/bin\n".encode()


@pytest.mark.promise(
    "The caller does not choose the environment, `PATH` or `argv[0]`.",
    under="choose its environment",
)
@pytest.mark.parametrize(
    "call", ["exec -a other prog", "exec -l prog", "../outside/prog", "alias1"]
)
def test_argv0_is_the_name_that_the_rule_matched(run, outside, call):
    (outside / "alias1").symlink_to("prog")
    assert run(call).output == b"prog\n"


# Which programs leave


def escalate_tool(request):
    return Verdict.escalate() if os.path.basename(request.path) == "tool" else Verdict.run()


POLICIES = pytest.mark.parametrize(
    "policy", ['rule("tool", action="escalate")', escalate_tool], ids=["rules", "callable"]
)


def lay_out(layout, workspace, outside):
    """A `tool` that runs `prog`'s subcommands."""
    forward = f'exec {outside}/prog "$@"'
    shell = workspace / "bin/inner-sh"
    script(shell, 'exec /bin/sh "$@"')
    match layout:
        case "safe":
            install_prog(outside / "tool")
        case "safe script":
            script(outside / "tool", forward, "#!/usr/bin/env sh")
        case "first on PATH":
            install_prog(outside / "tool")
            install_prog(workspace / "bin/tool")
        case "link out of the workspace":
            (workspace / "bin/tool").symlink_to(install_prog(outside / "tool"))
        case "link into the workspace":
            (outside / "tool").symlink_to(install_prog(workspace / "tool"))
        case "link through the workspace":
            (workspace / "hop").symlink_to(outside / "prog")
            (outside / "tool").symlink_to(workspace / "hop")
        case "interpreter":
            script(outside / "tool", forward, f"#!{shell}")
        case "relative interpreter":
            script(outside / "tool", forward, "#!bin/inner-sh")
        case "interpreter's interpreter":
            middle = script(outside / "middle", 'exec /bin/sh "$@"', f"#!{shell}")
            script(outside / "tool", forward, f"#!{middle}")
        case "interpreter behind env":
            script(outside / "tool", forward, f"#!/usr/bin/env -S A=b {shell} -e")
        case "linked interpreter behind env":
            (outside / "linked-sh").symlink_to(shell)
            script(outside / "tool", forward, "#!/usr/bin/env linked-sh")


@pytest.mark.promise(
    "A program that the sandbox or a grant can write does not leave, unless the rule says so.",
    under="choose its environment",
)
@POLICIES
@pytest.mark.parametrize(
    "layout",
    [
        "safe",
        "safe script",
        "first on PATH",
        "link out of the workspace",
        "link into the workspace",
        "link through the workspace",
        "interpreter",
        "relative interpreter",
        "interpreter's interpreter",
        "interpreter behind env",
        "linked interpreter behind env",
    ],
)
def test_only_a_program_that_the_sandbox_cannot_write_leaves_and_check_agrees(
    run, make_server, workspace, outside, monkeypatch, policy, layout
):
    lay_out(layout, workspace, outside)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    leaves = layout.startswith("safe")
    result = run(f"tool args ran; tool touch {outside}/marker", policy, leaves)
    assert result.output == b"[ran]\n"
    assert (outside / "marker").exists() == leaves
    _, verdict = make_server(policy).check(["tool"])
    assert verdict.action == ("escalate" if leaves else "run")


def test_env_finds_no_interpreter_in_the_workspace(run, workspace, outside, monkeypatch):
    script(workspace / "bin/python3", "echo planted")
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    assert run("by-env a", 'rule("by-env", action="escalate")').output == b"['a']\n"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("program", "writable", "action"),
    [
        ("prog", ["workspace"], "escalate"),
        ("prog", ["workspace", "outside"], "run"),
        ("prog", None, "run"),  # anyone can write a folder above it
        ("/usr/bin/env", None, "escalate"),
    ],
)
async def test_a_caller_that_spawns_for_itself_says_what_it_can_write(
    make_server, scratch, workspace, logs, program, writable, action
):
    require(os.stat("/usr/bin/env").st_uid == 0, "root does not own the system's programs")
    server = make_server(lambda request: Verdict.escalate())
    folders = writable and [scratch / name for name in writable]
    async with (
        server.start_session(writable=folders) as session,
        await anyio.open_process(
            [find_bash(), "-c", program],
            cwd=workspace,
            env=os.environ | session.env,
            pass_fds=session.pass_fds,
            stdout=subprocess.DEVNULL,
        ) as shell,
    ):
        session.close_client_socket()
        assert await shell.wait() == 0
    assert [record["action"] for record in records(logs, "exec")] == [action]


@pytest.mark.parametrize(
    "before", ["unset EXEC_WRAPPER ESCALATE_SOCKET;", "EXEC_WRAPPER=/usr/bin/env", "exec -c"]
)
@pytest.mark.parametrize("action", ["deny", "escalate"])
def test_a_script_cannot_shed_the_gate(run, workspace, before, action):
    leaves = action == "escalate"
    result = run(f"{before} prog touch marker", f'rule("prog", action="{action}")', leaves)
    assert (workspace / "marker").exists() == leaves
    denied = (1, b"Execution denied: prog is denied by <rules>:1\n")
    assert (result.exit_code, result.output) == ((0, b"") if leaves else denied)


@pytest.mark.promise(
    "Only the command that a rule names leaves the sandbox.", under="that a rule names"
)
def test_only_the_escalated_command_leaves_the_sandbox(run, outside):
    run(
        f"cd {outside}; touch before; prog touch marker $(touch substituted) | touch piped;"
        "prog exit 0 >redirected; touch after"
    )
    names = ["before", "marker", "substituted", "piped", "redirected", "after"]
    assert [name for name in names if (outside / name).exists()] == ["marker"]


@pytest.mark.parametrize(
    "command",
    [
        "prog args",
        "prog exit 0",
        "prog env",
        "./link args",
        "./link exit 0",
        "../outside/prog args",
        "by-env",
        "dotted",
    ],
)
def test_check_and_run_agree(make_server, workspace, outside, logs, monkeypatch, command):
    (workspace / "link").symlink_to(outside / "prog")
    script(workspace / "dotted", "")
    monkeypatch.setenv("PATH", f".:{os.environ['PATH']}")
    server = make_server(
        'rule("prog", ["args"], action="escalate")\n'
        'rule("prog", ["exit"], action="deny")\n'
        'rule("python3", action="deny")'
    )
    request, verdict = server.check(command.split())
    server.exec_blocking(command)
    record = records(logs, "exec")[1]
    assert (record["program"], record["argv"]) == (request.program, list(request.argv))
    assert (record["action"], record["rule"]) == (verdict.action, verdict.rule)
