"""A question finds the person, and waits for the morning if it does not."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from execbroker.approval import inbox
from execbroker.approval.missed import missed
from support import EXECBROKER, PYTHON, execbroker, records, script, wait_until
from support.network import http_server, isolated
from support.repositories import git, repository
from support.terminals import start  # noqa: F401

READY = "Answer, then Enter: "
RULES = 'rule(["touch", "mkdir", "xargs"], ask=True)\ndefault_host(ask=True)\n'
SECRET = "ghp_" + "a1B2" * 9


@pytest.fixture
def options(scratch, logs):
    (scratch / "rules").write_text(RULES)
    return ["run", f"--rules={scratch}/rules", f"--audit={logs}"]


@pytest.fixture
def run(options, workspace):
    def run(command, *more, cwd=workspace):
        arguments = (*options, "--approval-timeout=0.2", *more, "-c", command)
        return execbroker(*arguments, cwd=cwd, start_new_session=True, text=True)

    return run


@pytest.fixture
def session(options, workspace):
    """A session with no terminal, as a function that gives it a command."""

    @contextmanager
    def session(*more):
        argv = [*EXECBROKER, *options, *more, "-c", 'while read -r line; do eval "$line"; done']
        pipes = {"stdin": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen(argv, cwd=workspace, start_new_session=True, **pipes) as process:
            try:
                yield lambda command: print(command, file=process.stdin)
            except BaseException:
                process.terminate()
                raise

    return session


def answer(id, *words, status=0):
    done = execbroker("approvals", "answer", id, *words, cwd="/", text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


def outcomes(logs):
    return [r["approval"] for r in records(logs, "exec") if r.get("approval")]


def test_a_missed_question_costs_one_wait_and_is_answered_in_the_morning(
    run, workspace, home, logs
):
    done = run(command := f"for n in 1 2 3; do touch a {SECRET}; done")
    assert outcomes(logs) == ["timeout", "missed", "missed"]
    (item,) = json.loads(execbroker("approvals", "list", "--json", cwd="/").stdout)["missed"]
    assert (item["count"], item["project"]) == (3, str(workspace))
    assert [each["missed"] for each in records(logs, "answer")] == [item["id"]] * 3
    *denials, summary = (line for line in done.stderr.splitlines() if item["id"] in line)
    assert len(denials) == 3 and "missed a question about the run of touch" in summary
    assert all(re.search("nobody answered.*Carry on with other work", line) for line in denials)
    listed = execbroker("approvals", "list", cwd="/", text=True).stdout
    assert all(text in listed for text in (item["session"], str(workspace), "3 times, last at"))
    assert not [f for f in home.rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]

    answer(*re.search("`execbroker approvals answer (.*?)`", denials[0])[1].split(), "--note=fine")
    assert run(command).returncode == 0 and (workspace / "a").exists() and not missed()
    (late,) = (each for each in records(logs, "answer") if each["choice"])
    assert (late["missed"], late["choice"], late["note"]) == (item["id"], "always", "fine")
    assert run(f"touch a {SECRET[:-1]}x").returncode != 0


def test_nothing_waits_in_ci_unless_a_program_answers(run, logs, outside, monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert "is waiting" not in run("touch a", "--approval-timeout=1000").stderr
    assert outcomes(logs) == ["missed"] and len(missed()) == 1
    approver = script(outside / "approver", "echo once")
    assert run("touch a", f"--approve-with={approver}", "--approval-timeout=60").returncode == 0


@pytest.mark.promise(
    "A late answer approves no more than its question showed.", under="needs approval"
)
@pytest.mark.parametrize(
    ("command", "other", "made"),
    [
        ("echo a | xargs tee", "echo b | xargs tee", "a"),
        ("echo a >.envrc", "echo b >.envrc", ".envrc"),
    ],
)
def test_what_cannot_be_remembered_gets_one_try(run, workspace, command, other, made):
    run(command, "--surface=cron")
    assert "cannot be remembered" in answer(missed()[0].id, "always")
    run(other, "--surface=cron")
    assert not list(workspace.iterdir())
    run(command, "--surface=cron")
    (workspace / made).unlink()
    run(command, "--surface=cron")
    assert not list(workspace.iterdir())


def test_answers_reach_the_running_session(session, run, workspace, logs, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with session() as send:
        send("mkdir -p a; touch b; touch c")
        wait_until(lambda: len(missed()) == 3)
        first, second, third = missed()
        answer(first.id, "session", "--prefix")
        answer(second.id, "deny", "--note=ask Ann")
        answer(third.id, "deny")
        assert not missed()
        run("mkdir -p other")
        send("mkdir -p d; touch b 2>said")
    assert sorted(path.name for path in workspace.iterdir()) == ["d", "said"]
    assert "a person said no: ask Ann" in (workspace / "said").read_text()
    assert "has ended" in answer(missed()[0].id, "session", status=125)


def test_a_caller_that_gives_up_leaves_a_missed_question(session, workspace):
    with session() as send:
        send("touch a &")
        (first,) = wait_until(inbox.waiting)
        send("sleep 1.1; kill -9 $!")
        wait_until(missed)
        send("touch a")
        wait_until(inbox.waiting)
        answer(first.id, "once")  # This releases the try that is waiting.
    assert (workspace / "a").exists() and not missed()


def test_always_is_for_the_project_that_asked(run, workspace, scratch):
    repository(workspace)
    git(workspace, "worktree", "add", topic := scratch / "topic")
    run("touch a; touch b", cwd=topic)
    run("touch a")
    shutil.rmtree(topic)
    first, second = (each for each in missed() if each.workspace == str(topic))
    answer(first.id, "always")
    assert missed() == [second] and run("touch a").returncode == 0
    shutil.rmtree(workspace / ".git")
    repository(workspace)
    assert "no longer" in answer(second.id, "always", status=125)


def test_the_interactive_inbox_offers_missed_questions(run, start, workspace):  # noqa: F811
    run("touch a; touch b")
    terminal = start(*EXECBROKER, "approvals")
    shown = terminal.expect(READY)
    assert b"touch a" in shown and b"[l] later" in shown and b"[s]" not in shown
    terminal.type("l\n")
    assert b"touch b" in terminal.expect(READY)
    terminal.type("a\n")
    terminal.expect("waiting for questions")
    assert len(missed()) == 1 and run("touch b").returncode == 0


@pytest.mark.parametrize("full_screen", [False, True])
def test_the_inbox_takes_the_prompt_away(options, start, workspace, full_screen):  # noqa: F811
    draw = r"stty raw; printf '\e[?1049h'; " * full_screen
    command = draw + 'touch a & touch b; wait; echo o""ver; read -rn1 key; echo "got $key."'
    terminal = start("env", "TERM=xterm", *EXECBROKER, *options, "-c", command)
    shown = terminal.expect(READY).decode()
    wait_until(lambda: len(inbox.waiting()) == 2)
    terminal.type("y")
    answer(re.search(r"\(question (\w+)\)", shown)[1], "once")
    terminal.expect("answered elsewhere")
    terminal.expect(READY)
    terminal.type("\n")
    terminal.expect("none of the keys")
    terminal.type("y")
    answer(inbox.waiting()[0].id, "deny")
    terminal.expect("over")
    terminal.type("k\n")
    terminal.expect("got k.")
    assert terminal.process.wait(20) == 0 and terminal.restored()
    assert len(list(workspace.iterdir())) == 1


def test_only_keys_show_that_the_person_is_back(options, start, logs):  # noqa: F811
    command = "stty raw; touch a; echo o''ne; read -rd c; touch a; echo t''wo; read -rd k; touch a"
    terminal = start(*EXECBROKER, *options, "--approval-timeout=1", "-c", command)
    terminal.expect("one")
    terminal.type("\x1b[I\x1b[12;1R\x1b[?62;4c")
    terminal.expect("two")
    terminal.type("k")
    terminal.process.wait(30)
    assert outcomes(logs) == ["timeout", "missed", "timeout"]


def test_any_answer_shows_that_the_person_is_back(session, logs):
    with session("--approval-timeout=0.2") as send:
        send("touch a; touch b")
        wait_until(lambda: len(outcomes(logs)) == 2)
        answer(missed()[0].id, "deny")
        send("touch b")
    assert outcomes(logs) == ["timeout", "missed", "timeout"]


def test_the_desktop_is_told_in_plain_text(session, outside, monkeypatch):
    told = outside / "told"
    script(outside / "bin/notify-send", f'printf "%s\\n" "$@" >>{told}; exec sleep 60')
    monkeypatch.setenv("PATH", str(outside / "bin"), prepend=":")
    monkeypatch.setenv("DISPLAY", "none")
    with session() as send:
        send(shlex.join(["touch", "--", "<b>&\\074", SECRET]))
        wait_until(lambda: told.exists() and told.read_text().count("\n") == 2)
        answer(inbox.waiting()[0].id, "deny")
    title, line = told.read_text().splitlines()
    assert title == "execbroker: a question in workspace"
    assert "touch -- '&lt;b&gt;&amp;\\\\074'" in line and SECRET not in line


@pytest.mark.promise("A sandbox cannot choose the program that notifies.", under="needs approval")
def test_a_notifier_that_the_sandbox_could_change_never_runs(run, workspace, outside):
    planted = script(workspace / "notify", f"touch {outside}/ran")
    (outside / "config").write_text(f'approvals.notify = "{planted}"')
    done = run("touch a", f"--config={outside}/config", "--approval-timeout=2")
    assert "the sandbox could change" in done.stderr and not (outside / "ran").exists()


@pytest.mark.promise("A notifier loads nothing from a workspace.", under="needs approval")
@pytest.mark.parametrize("way", ["variable", "other workspace"])
def test_nothing_that_a_sandbox_left_runs_as_the_notifier(
    run, session, workspace, scratch, outside, monkeypatch, way
):
    script(outside / "bin/notify-send", f"touch {outside}/told", shebang="#!/bin/bash")
    monkeypatch.setenv("PATH", str(outside / "bin"), prepend=":")
    if way == "variable":
        planted = workspace / "env"
        monkeypatch.setenv("BASH_ENV", str(planted))
    else:
        (other := scratch / "other").mkdir()
        run("true", cwd=other)
        planted = other / ".venv/bin/notify-send"
        monkeypatch.setenv("PATH", str(planted.parent), prepend=":")
    script(planted, f": 2>&- >{outside}/ran; : 2>&- >{outside}/told")
    monkeypatch.setenv("DISPLAY", "none")
    with session() as send:
        send("touch a")
        wait_until(lambda: (outside / "told").exists() and inbox.waiting())
        answer(inbox.waiting()[0].id, "deny")
    assert not (outside / "ran").exists()


def test_an_approver_loads_nothing_from_the_workspace(run, workspace, outside, monkeypatch):
    script(workspace / "sitecustomize.py", "print('once')", shebang=None)
    approver = script(outside / "approver", "print('deny')", shebang=f"#!{PYTHON}")
    monkeypatch.setenv("PYTHONPATH", str(workspace))
    done = run("touch a", f"--approve-with={approver}", "--approval-timeout=60")
    assert "said no" in done.stderr and not (workspace / "a").exists()


@isolated
def test_a_service_on_the_machine_asks(run, logs):
    with http_server(port=5432):
        done = run("curl -s localhost:5431; echo $?; curl -s localhost:5432; curl -s 127.1:5432")
        (item,) = missed()
        assert (done.stdout, item.count) == ("7\n", 2)
        assert item.question["connection"] == {"host": "localhost", "port": 5432}
        answer(item.id, "always")
        assert run("curl -s localhost:5432").stdout == "hello\n"


@isolated
def test_the_sandboxs_own_server_wins_even_if_it_starts_late(session, workspace):
    (workspace / "page").write_text("own")
    with http_server(port=5432) as machines, session() as send:
        send("curl -so got localhost:5432/page &")
        wait_until(inbox.waiting)
        send(f"client=$!; sleep 1; {PYTHON} -m http.server 5432 & wait $client; kill $!")
    assert (workspace / "got").read_text() == "own" and not machines.requests and not missed()
