"""The terminal, program and inbox approvers, through the command line."""

import json
import shlex
import subprocess

import pytest

from execbroker.approval import inbox
from execbroker.approval.prompt import Prompt
from execbroker.base import locations
from support import EXECBROKER, execbroker, records, script, tagged, wait_until
from support.greeter import greeter  # noqa: F401
from support.terminals import shell, start  # noqa: F401

READY = "Answer, then Enter: "


@pytest.fixture
def run(scratch, workspace, logs):
    rules = scratch / "agent.rules"
    rules.write_text('rule("touch", ask=True)\nrule("mkdir", ["-p"], ask=True)\n')
    return ["run", "--rules", str(rules), "--workspace", str(workspace), "--audit", str(logs)]


def outcomes(logs):
    return [r["approval"] for r in records(logs, "exec") if r.get("approval")]


@pytest.fixture
def screen(shell, run):  # noqa: F811
    def ask(command, rest="", options=()):
        shell.type(f"{shlex.join([*EXECBROKER, *run, *options, '-c', command])} {rest}\n")
        return shell

    return ask


@pytest.mark.heavy_after(3)
@pytest.mark.parametrize("keys", ["y\n", "n\n", "\x03", "\x04", "y\x03"])
def test_only_a_yes_on_the_terminal_runs_it(screen, workspace, logs, keys):
    terminal = screen("touch marker")
    assert b"touch marker" in terminal.expect(READY).partition(b"\n")[2]
    terminal.type(keys)
    terminal.expect("outer> ")
    assert (workspace / "marker").exists() == (keys == "y\n")
    assert outcomes(logs) == ["approved" if keys == "y\n" else "denied"]
    assert [each["via"] for each in records(logs, "answer")] == ["terminal"]
    assert terminal.restored()


@pytest.mark.promise(
    "The sandbox cannot answer a question, paint over it or forge its lines.",
    under="needs approval",
)
def test_typeahead_and_a_terminals_replies_answer_nothing(screen, workspace):
    terminal = screen("touch marker", "</dev/null\ny")
    terminal.expect(READY)
    terminal.type("\x1b]ly\x1b\\\n")
    terminal.expect("none of the keys")
    terminal.type("n not today\n")
    assert b"not today" in terminal.expect("outer> ").partition(b"Execution denied")[2]
    assert not (workspace / "marker").exists()


@pytest.mark.promise(
    "The sandbox cannot answer a question, paint over it or forge its lines.",
    under="needs approval",
)
@pytest.mark.parametrize("rest", ["", "| cat", "2>&1 </dev/null | cat"])
def test_the_sandbox_shows_nothing_during_a_question(screen, workspace, rest):
    paint = "until [ -e go ]; do sleep .02; done; echo PA''INT; echo PA''INT >&2; : >painted"
    terminal = screen(f"({paint}) & touch marker; wait", rest)
    terminal.expect(READY)
    (workspace / "go").touch()
    wait_until((workspace / "painted").exists)
    terminal.type("v\n")
    assert b"PAINT" not in terminal.expect(READY)
    terminal.type("y\n")
    assert terminal.expect("outer> ").count(b"PAINT") == 2


def test_always_lasts_until_it_is_revoked_even_in_a_running_session(screen, workspace, logs):
    wait = "echo un''til; until [ -e go ]; do sleep .02; done"
    terminal = screen(f"mkdir -p a; mkdir -p b; {wait}; mkdir -p c")
    terminal.expect(READY)
    terminal.type("ap\n")
    terminal.expect("until\r\n")
    assert execbroker("approvals", "revoke", "--all", cwd=workspace).returncode == 0
    (workspace / "go").touch()
    terminal.expect(READY)
    terminal.type("n\n")
    terminal.expect("outer> ")
    assert outcomes(logs) == ["approved", "remembered", "denied"]


def test_a_question_that_times_out_says_so(screen, logs):
    terminal = screen("touch marker", options=["--approval-timeout", "1"])
    terminal.expect("withdrawn, or its time ran out")
    terminal.expect("outer> ")
    assert outcomes(logs) == ["timeout"]
    assert terminal.restored()


def test_a_background_job_uses_the_inbox_until_fg(screen, workspace):
    terminal = screen("touch marker", "&")
    terminal.expect("a question is waiting")
    terminal.type("fg\n")
    terminal.expect(READY)
    assert len(inbox.waiting()) == 1
    terminal.type("y\n")
    wait_until((workspace / "marker").exists)


@pytest.mark.parametrize("filler", ["x", "語"])
def test_a_long_command_leaves_the_rest_on_the_screen(filler):
    text = f"run: rm {filler * 9000} /end\nwhere: host\nwhy: {filler * 900}"
    lines = Prompt("1", text, ("once", "deny"), None).screen(80, 24).splitlines()
    assert sum(-(-(len(line) + line.count("語")) // 80) or 1 for line in lines) < 24
    assert lines[1].startswith("run: rm") and lines[1].endswith("/end")
    assert "where: host" in lines and lines[-1].startswith("[v]")


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("grep -q marker && echo once", "approved"),
        ("sleep 100 & echo session", "approved"),
        ("echo deny ask Ann", "denied"),
        ("echo yes", "error"),
        ("true", "error"),
        ("echo once; exit 1", "error"),
        ("yes once", "error"),
    ],
)
def test_a_program_answers(run, workspace, outside, logs, body, outcome):
    approver = script(outside / "approver", body)
    done = execbroker(*run, "--approve-with", approver, "-c", "touch marker", cwd=workspace)
    assert outcomes(logs) == [outcome]
    assert (workspace / "marker").exists() == (outcome == "approved")
    assert (b"ask Ann" in done.stderr) == (outcome == "denied")


def test_a_silent_program_is_killed_with_its_group(run, workspace, outside, logs):
    child = script(outside / "child", f": >{outside}/started; sleep 100; :")
    options = ["--approve-with", script(outside / "approver", f"{child} & wait")]
    execbroker(*run, *options, "--approval-timeout", "1", "-c", "touch marker", cwd=workspace)
    assert outcomes(logs) == ["timeout"] and (outside / "started").exists()
    wait_until(lambda: not tagged(str(child)))


def test_a_program_does_not_outlive_a_killed_broker(run, workspace, outside):
    child = script(outside / "child", f": >{outside}/started; sleep 60; :")
    options = ["--approve-with", script(outside / "approver", f"{child} & wait")]
    command = [*EXECBROKER, *run, *options, "-c", "touch marker"]
    with subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL) as broker:
        try:
            wait_until((outside / "started").exists)
            assert tagged(str(child))
        finally:
            broker.kill()
    wait_until(lambda: not tagged(str(child)) and not tagged(str(options[1])))
    assert not (workspace / "marker").exists()


def test_the_log_of_a_question_is_shown_escaped(run, workspace, outside, logs):
    approver = script(outside / "approver", r"printf 'deny no\033[2J\nforged'")
    execbroker(*run, "--approve-with", approver, "--", "touch", "\x1b[2J\nforged", cwd=workspace)
    lines = execbroker("audit", "show").stdout.decode().split("\n")
    assert outcomes(logs) == ["denied"] and all(map(str.isprintable, lines))
    assert not any(line.startswith("forged") for line in lines)
    for event in ("question", "answer", "deny"):
        assert any(event in line and "[2J\\nforged" in line for line in lines), event


@pytest.mark.promise(
    "The sandbox cannot answer a question, paint over it or forge its lines.",
    under="needs approval",
)
def test_a_program_that_the_sandbox_could_change_is_refused(run, workspace, outside):
    inside = script(workspace / "approver", "echo once")
    (outside / "link").symlink_to(inside)
    for approver in (inside, outside / "link", script(outside / "script", "", f"#!{inside}")):
        done = execbroker(*run, "--approve-with", approver, "-c", "touch marker", cwd=workspace)
        assert done.returncode == 125 and b"could change" in done.stderr


def test_always_keeps_no_secret(run, workspace, outside, logs):
    options = ["--approve-with", script(outside / "approver", "echo always")]
    for _ in range(2):
        execbroker(*run, *options, "-c", "touch token=hunter22", cwd=workspace)
    assert sorted(outcomes(logs)) == ["approved", "remembered"]
    (file,) = (locations.state_dir() / "approvals").iterdir()
    assert "hunter22" not in file.read_text()


@pytest.fixture
def headless(run, workspace):
    command = f"touch marker; ls {locations.state_dir()}/inbox"
    with subprocess.Popen(
        [*EXECBROKER, *run, "-c", command],
        cwd=workspace,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            wait_until(inbox.waiting)
            yield process
        finally:
            process.kill()


@pytest.mark.promise(
    "The sandbox cannot answer a question, paint over it or forge its lines.",
    under="needs approval",
)
def test_the_inbox_answers_a_headless_run_and_is_hidden_from_it(headless, workspace):
    (question,) = json.loads(execbroker("approvals", "list", "--json").stdout)["questions"]
    assert execbroker("approvals", "answer", question["id"], "once", "--prefix").returncode == 125
    assert execbroker("approvals", "answer", question["id"], "once").returncode == 0
    errors = headless.communicate(timeout=30)[1]
    assert errors.count(b"execbroker approvals") == 1 and b"ls: cannot access" in errors
    assert (workspace / "marker").exists()
    assert execbroker("approvals", "answer", question["id"], "once").returncode == 125


def test_a_headless_run_says_what_a_waiting_question_is_about(workspace):
    options = {"cwd": workspace, "start_new_session": True}
    command = "touch .mcp.json opencode.json; touch .envrc"
    done = execbroker("run", "--approval-timeout=0.2", "-c", command, **options)
    assert [line for line in done.stderr.decode().splitlines() if "waiting" in line] == [
        "execbroker: a question is waiting about the change to .mcp.json and 1 more: answer it"
        " with `execbroker approvals` in another terminal, or it is denied in 0.2 s"
    ]


def test_the_inbox_is_answered_from_another_terminal(headless, start, workspace):  # noqa: F811
    terminal = start(*EXECBROKER, "approvals")
    assert b"touch marker" in terminal.expect(READY)
    terminal.type("y\n")
    terminal.expect("waiting for questions")
    wait_until((workspace / "marker").exists)
    terminal.type("\x03")
    assert terminal.process.wait(10) == 0


def test_a_dead_brokers_question_vanishes(headless, start):  # noqa: F811
    terminal = start(*EXECBROKER, "approvals")
    terminal.expect(READY)
    headless.kill()
    terminal.expect("withdrawn")
    assert list((locations.state_dir() / "inbox").iterdir()) == []


def test_an_inbox_that_others_could_enter_is_refused():
    (locations.state_dir() / "inbox").mkdir(parents=True)
    (locations.state_dir() / "inbox").chmod(0o755)
    assert b"mode 700" in execbroker("approvals", "list").stderr


@pytest.mark.parametrize("keys", ["y\n", "n\n"])
def test_only_a_yes_on_the_terminal_opens_a_connection(screen, scratch, greeter, keys):  # noqa: F811
    (scratch / "agent.rules").write_text(greeter.rule)
    terminal = screen(greeter.command)
    shown = terminal.expect(READY)
    assert b"may this connect?" in shown and greeter.target.encode() in shown
    assert not greeter.visits
    terminal.type(keys)
    assert terminal.expect("outer> ").count(b"hello") == greeter.visits == (keys == "y\n")


def test_a_question_rings_the_bell(screen, shell, run):  # noqa: F811
    assert b"\a" in screen("touch marker").expect(READY)
    shell.type("n\n")
    shell.expect("outer> ")
    serve = [*EXECBROKER, "serve", *run[1:], "--approval-timeout", "0.2"]
    shell.type(f"{shlex.join(serve)} -- bash -c 'touch marker 2>/dev/null' 2>told\n")
    shown = shell.expect("outer> ")
    assert b"\a" in shown and b"execbroker: " not in shown
