"""`execbroker status` and `execbroker stop`, on real sessions."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from execbroker import BrokerError, EscalateServer, Policy
from execbroker.base.text import cells
from execbroker.live import sessions
from support import EXECBROKER, PYTHON, execbroker, records, script, sleeping, wait_until
from support.network import isolated
from support.terminals import shell, start  # noqa: F401

STOPPED = "execbroker: the session was ended with `execbroker stop`"
TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


@pytest.fixture
def tag():
    """An argument for `sleep` that no other test has."""
    return f"90.{int.from_bytes(os.urandom(4))}"


@pytest.fixture
def begin(workspace):
    """Start execbroker in the background."""
    started = []

    def begin(*args, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": workspace, "text": True, "start_new_session": True} | streams | options
        started.append(subprocess.Popen([*EXECBROKER, *args], **options))
        return started[-1]

    yield begin
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def agent(home, outside):
    """The profile of an agent that evaluates its argument."""
    config = home / ".config/execbroker"
    profile = '[[folder]]\npath = "~/.helper"\nfiles."settings.json".save = ["theme"]'
    script(config / "agents/helper.toml", profile, None)
    script(config / "rules/own.rules", "", None)
    script(outside / "helper", 'eval "$1"', "#!/bin/bash")
    return script(home / ".helper/settings.json", '{"theme": "dark"}', None)


def status():
    done = execbroker("status", "--json")
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)


def answering():
    """The status of the one session, once it has answered, however busy the machine is."""
    (found,) = wait_until(lambda: [each for each in status() if each["state"] != "silent"])
    return found


def stop():
    """Stop the one live session, and check its log."""
    (live,) = sessions.live()
    done = execbroker("stop", live.session[:5], text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert sessions.live() == []
    events = [each["event"] for each in records(Path(live.log))]
    assert events.count("stop") == 1
    assert events[-1] == "seal"


def has_exited(process):
    """Its lock goes a moment before its parent can wait for it."""
    with open(f"/proc/{process.pid}/stat") as stat:
        return int(stat.read().rpartition(") ")[2].split()[6]) & 4  # PF_EXITING


def test_a_run_is_shown_and_then_stopped_with_all_that_it_started(begin, workspace, gate, tag):
    command = f"trap 'echo saved >state; exit 0' TERM; setsid sleep {tag} & sleep {tag} # {TOKEN}"
    run = begin("run", "--gate", gate, "-c", command)
    wait_until(lambda: len(sleeping(tag)) == 2)
    found = answering()
    assert found["command"] == command.replace(TOKEN, "ghp_***")
    assert (found["workspace"], found["pid"]) == (str(workspace), run.pid)
    assert (found["program"], found["ports"], found["questions"]) == ("run", [], [])
    stop()
    assert has_exited(run)
    assert not sleeping(tag)
    assert (workspace / "state").read_text() == "saved\n"
    assert run.communicate()[1].splitlines()[-1] == STOPPED
    assert run.returncode == 143  # although the command itself gave 0
    assert execbroker("audit", "verify", found["log"]).returncode == 0
    assert execbroker("status").stdout == b"No session is live.\n"


def test_an_agent_shows_the_models_command_and_its_state_is_saved_by_the_end(begin, agent, tag):
    wrapped = f"eval 'sleep {tag}' < /dev/null && pwd -P >| /tmp/claude-12ab-cwd"
    save = """echo '{"theme": "light"}' >~/.helper/settings.json; exit"""
    commands = f"trap {shlex.quote(save)} TERM; bash -c {shlex.quote(wrapped)} & sleep 0{tag}"
    run = begin("agent", "helper", commands)
    wait_until(lambda: sleeping(tag) and sleeping(f"0{tag}"))
    found = answering()
    assert (found["agent"], found["command"]) == ("helper", f"sleep {tag}")
    stop()
    assert json.loads(agent.read_text()) == {"theme": "light"}
    assert STOPPED in run.communicate()[1]
    assert not sleeping(tag)


def test_a_stopped_command_that_will_not_end_is_killed_and_the_terminal_restored(start, tag):  # noqa: F811
    command = rf"trap '' TERM; stty raw; printf '\e[?1049h\e[?25l\e[?1000hready'; sleep {tag}"
    screen = start("env", "TERM=xterm", *EXECBROKER, "run", "-c", command)
    screen.expect("ready")
    stop()
    # The reason comes last, or it would vanish with the alternate screen.
    undone = screen.expect(STOPPED)
    assert all(each in undone for each in (b"[?1049l", b"[?25h", b"[?1000l"))
    assert screen.restored()
    assert not sleeping(tag)


def test_a_session_that_ctrl_z_suspended_is_shown_and_can_be_stopped(shell, tag):  # noqa: F811
    shell.type(shlex.join([*EXECBROKER, "run", "--", "sleep", tag]) + "\n")
    wait_until(lambda: sleeping(tag))
    shell.type("\x1a")
    shell.expect("Stopped")
    assert [each["state"] for each in status()] == ["suspended"]
    with pytest.raises(BrokerError, match="is suspended"):
        sessions.live()[0].ask("stop")
    stop()
    shell.expect(STOPPED)
    assert shell.restored()
    assert not sleeping(tag)


def test_a_shell_at_a_prompt_shows_what_was_typed(start, tag):  # noqa: F811
    screen = start(*EXECBROKER, "run", "--", "bash", "--norc")
    screen.expect("outer> ")
    screen.type(f"timeout 99 sleep {tag}\n")
    wait_until(lambda: sleeping(tag))
    assert answering()["command"] == f"timeout 99 sleep {tag}"
    stop()
    assert not sleeping(tag)


@pytest.mark.parametrize("with_agent", [False, True])
def test_serve_ends_and_so_does_its_agent(begin, workspace, tag, with_agent):
    # While it ends, the agent must not come to find the real bash on its PATH.
    last_words = "sleep 1; bash -c 'touch escaped'; touch ended; exit"
    code = f'trap "{last_words}" TERM; bash -c "sleep {tag}" & wait'
    serve = begin("serve", *(["--", "/bin/sh", "-c", code] if with_agent else []))
    wait_until(lambda: sleeping(tag) if with_agent else "serving" in serve.stderr.readline())
    found = answering()
    expected = ("sh", f"sleep {tag}") if with_agent else (None, None)
    assert (found["program"], found["agent"], found["command"]) == ("serve", *expected)
    stop()
    assert has_exited(serve)
    assert STOPPED in serve.communicate()[1]
    assert serve.returncode == (143 if with_agent else 0)
    assert os.listdir(workspace) == (["ended"] if with_agent else [])


def test_an_application_lives_on_and_its_calls_say_why_they_fail(workspace, tag):
    server = EscalateServer(Policy.parse(""), workspace=workspace)
    with server.start_blocking_session() as session, ThreadPoolExecutor() as pool:
        running = pool.submit(session.exec, f"echo so far; sleep {tag}")
        wait_until(lambda: sleeping(tag))
        stop()
        assert running.result().exit_code == 143
        assert running.result().output == f"so far\n{STOPPED}\n".encode()
        with pytest.raises(BrokerError, match="execbroker stop"):
            session.exec("true")
    assert not session.tmpdir.exists()


APPLICATION = """
import asyncio, ctypes, os, sys
from execbroker import EscalateServer, Policy

async def main():
    async with EscalateServer(Policy.parse(""), workspace=".").start_session():
        if ctypes.PyDLL(None).fork() == 0:  # No hook of Python's hears of this fork.
            os.read(0, 1)
            os._exit(0)
        print("forked", flush=True)
        os.read(0, 1)  # The loop is frozen from here on.

asyncio.run(main())
"""


def test_a_frozen_application_is_listed_and_a_killed_one_is_not_though_its_fork_lives(workspace):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", APPLICATION], cwd=workspace, **pipes) as app:
        assert app.stdout.readline() == b"forked\n"
        (live,) = sessions.live()
        assert [each["state"] for each in status()] == ["silent"]
        app.kill()
        app.wait()
        assert status() == []
        assert not live.place.exists()


@isolated
def test_a_port_is_listed_with_its_url_while_a_command_listens(workspace):
    server = EscalateServer(Policy.parse(""), workspace=workspace, expose=[5173, 5174])
    with server.start_blocking_session() as session:
        session.exec(f"{PYTHON} -m http.server -b 127.0.0.1 5173 &>/dev/null &")
        ports = wait_until(lambda: answering()["ports"])
        assert ports == [{"port": 5173, "url": "http://localhost:5173/"}]
        found = answering()
        assert found["state"] == "background"
        assert found["command"].endswith("http.server -b 127.0.0.1 5173")


def test_questions_are_listed_and_one_that_waits_does_not_hold_up_a_stop(begin, scratch, outside):
    rules = script(scratch / "a.rules", 'rule("touch", action="escalate", ask=True)', None)
    run = begin("run", "--rules", rules, "--", "touch", outside / "marker")
    (question,) = wait_until(lambda: status() and answering()["questions"])
    assert (question["state"], question["answer_with"]) == ("waiting", "execbroker approvals")
    assert "touch" in question["topic"]
    stop()
    assert STOPPED in run.communicate()[1]
    assert not (outside / "marker").exists()


def test_an_agent_that_still_waits_for_leave_to_start_is_stopped(begin, agent, home, workspace):
    script(home / ".config/execbroker/rules/own.rules", 'rule("helper", ask=True)', None)
    run = begin("agent", "helper", ": >started")
    wait_until(lambda: status() and answering()["questions"])
    stop()
    assert STOPPED in run.communicate()[1]
    assert not (workspace / "started").exists()


def test_the_list_fits_the_terminal_and_the_sandboxs_text_stays_text(start, scratch, tag):  # noqa: F811
    project, tree = scratch / "項目", scratch / ("作業" * 12 + "-topic")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", "-C", project]
    project.mkdir()
    for words in (["init"], ["commit", "--allow-empty", "-m", "a"], ["worktree", "add", tree]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    command = f"sleep {tag} # \x1b]0;title\x07\n# \u202e{'漢字' * 90}"
    server = EscalateServer(Policy.parse(""), workspace=tree)
    with ThreadPoolExecutor() as pool, server.start_blocking_session() as session:
        pool.submit(session.exec, command)
        wait_until(lambda: sleeping(tag))
        found = answering()
        assert (found["project"], found["branch"]) == (str(project), tree.name)
        for columns in (40, 80, 200):
            show = f"{shlex.join(EXECBROKER)} status; echo END; read x"
            screen = start("env", f"COLUMNS={columns}", "sh", "-c", show)
            lines = screen.expect("END").decode().splitlines()
            assert all(line.isprintable() for line in lines)
            assert max(map(cells, lines)) <= columns
            assert lines[0].startswith(session.id)
            assert lines[2].endswith("作業-topic")
        session.kill_commands()


@pytest.mark.promise(
    "No sandbox can read a session's entry in the list, or leave a request there.",
    page="reference/cli.md",
)
@pytest.mark.parametrize("where", ["own", "granted", "agent", "landlock"])
def test_no_sandbox_can_list_or_stop_a_session(agent, home, scratch, workspace, where):
    """The script does by hand what the commands do, since the floor denies those by name."""
    server = EscalateServer(Policy.parse(""), workspace=workspace)
    with server.start_blocking_session() as session:
        (live,) = sessions.live()
        request = json.dumps({"kind": "stop", "arguments": {}, "until": 1e12})
        attempt = f"""echo tried; cd {live.place}; read -r seen <{live.place}/about; echo "$seen"
            echo '{request}' >{live.place}/request-1 && echo >{live.place}/bell"""
        grant = 'grant(read=["~"], write=["~/.local/state"])'
        rules = script(scratch / "a.rules", f'rule("dash", action="escalate", grant={grant})', None)
        if where == "own":
            output = session.exec(attempt).stdout
        else:
            words = {
                "granted": ["run", "--rules", rules, "--", "dash", "-c"],
                "agent": ["agent", "--read", home, "helper"],
                "landlock": ["run", "--sandbox", "landlock", "--read", home, "-c"],
            }
            done = execbroker(*words[where], attempt, cwd=workspace)
            output = done.stdout or done.stderr
        assert output == b"tried\n\n"
        assert live.ask("status")["state"] == "idle"  # It has now taken every request.
        assert session.exec("true").exit_code == 0
        subprocess.run(["bash", "-c", attempt], check=True, capture_output=True)  # the control
        wait_until(lambda: not sessions.live())


def test_a_stop_takes_a_question_off_the_terminal(start, scratch, outside):  # noqa: F811
    rules = script(scratch / "a.rules", 'rule("touch", action="escalate", ask=True)', None)
    screen = start(*EXECBROKER, "run", "--rules", rules, "--", "touch", outside / "marker")
    screen.expect("Answer, then Enter:")
    stop()
    screen.expect(STOPPED)
    assert screen.restored()
    assert not (outside / "marker").exists()


def test_a_missed_question_comes_with_its_command_and_outlasts_its_session(begin, scratch, outside):
    rules = script(scratch / "a.rules", 'rule("touch", action="escalate", ask=True)', None)
    command = f"touch {outside}/marker; read -r line; touch {outside}/marker; touch {outside}/b"
    run = begin("run", "--rules", rules, "-c", command, env=os.environ | {"CI": "true"})
    (question,) = wait_until(lambda: status() and answering()["questions"])
    assert question["state"] == "missed"
    assert question["answer_with"] in execbroker("status", text=True).stdout
    assert execbroker(*question["answer_with"].split()[1:]).returncode == 0
    run.communicate("\n")
    assert os.listdir(outside) == ["marker"]
    assert execbroker("status", text=True).stdout == (
        "No session is live.\n\nEnded sessions left 1 missed question:\n"
        "  execbroker approvals list\n"
    )
