"""`execbroker allow` from another process, and what it does to a session that is running."""

import argparse
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from execbroker import EscalateServer, Policy, Settings, Verdict
from execbroker.cli.allow import add_arguments
from execbroker.cli.person import announcing_inbox
from execbroker.live import entry, sessions
from support import EXECBROKER, SLOWDOWN, execbroker, records, script, wait_until
from support.hints import offered, paste
from support.network import http_server, isolated
from support.opened import site, trusted

RESOLVE = 'network.resolve = { "a.example" = "127.0.0.1" }'
FETCH = "curl -fsS http://a.example/"


@pytest.fixture
def start(workspace, logs):
    def start(rules="", settings=RESOLVE, **options):
        policy = Policy.parse(rules) if isinstance(rules, str) else rules
        options = {"workspace": workspace, "audit": logs} | options
        server = EscalateServer(policy, settings=Settings.parse(settings), **options)
        return server.start_blocking_session()

    return start


@pytest.fixture
def allow(workspace):
    def allow(*words, cwd=workspace, status=0):
        done = execbroker("allow", *words, cwd=cwd)
        assert done.returncode == status, done
        return (done.stderr if status else done.stdout).decode()

    return allow


@isolated
def test_a_host_is_logged_then_opened_and_survives_a_reload(start, allow, scratch, logs):
    rules = script(scratch / "a.rules", "", shebang=None)
    with http_server(port=80), start(Policy.load(rules)) as session:
        assert offered(session.exec(FETCH).hint).endswith(f"{session.id} --host a.example")
        said = allow("--host", "https://me:dummy-pa55@A.example/docs?q")
        assert "until the session ends" in said and 'host("a.example")' in said
        assert "send it anything" in said
        rules.write_text('rule("true")\n')
        assert session.reload_rules()
        assert session.exec(FETCH).exit_code == 0
    (record,), (_, connect) = records(logs, "allow"), records(logs, "connect")
    assert (record["kind"], record["target"]) == ("host", "a.example")
    assert record["seq"] < connect["seq"] and connect["rule"] == "execbroker allow"

    def read(*words):
        done = execbroker(*words, session.audit_path)
        assert done.returncode == 0, done
        return done.stdout.decode()

    for view in ("show", "tree"):
        assert "execbroker allow --host a.example" in read("audit", view)
    events = map(json.loads, read("audit", "export", "--format", "ocsf").splitlines())
    assert [e["message"] for e in events if e["activity_name"] == "Allow"] == [
        "execbroker allow --host a.example"
    ]
    read("audit", "report", "-o", scratch / "report.html")
    assert '"allow","kind' in (scratch / "report.html").read_text().replace(" ", "")
    assert 'host("a.example"' in read("learn")
    assert "a.example" not in read("replay", "--rules", rules)


@isolated
def test_a_policy_function_and_a_service_of_the_machine(allow, workspace):
    server = EscalateServer(lambda request: Verdict.run(), workspace=workspace)
    with http_server() as service:
        fetch = f"curl -fsS http://localhost:{service.port}/"
        with server.start_blocking_session() as session:
            assert session.exec(fetch).exit_code
            assert "needs a port" in allow("--host", "localhost", status=125)
            allow("--host", f"localhost:{service.port}")
            assert session.exec(fetch).exit_code == 0
        with server.start_blocking_session() as later:
            assert later.exec(fetch).exit_code
    assert len(service.requests) == 1


@pytest.mark.promise("`allow --host` lifts no deny rule and no guard", under="lifts no deny rule")
@isolated
def test_a_deny_rule_and_the_guard_stay(start, allow, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
    with http_server(port=80) as server, start('host("a.example", action="deny")') as session:
        assert "execbroker allow" not in session.exec(FETCH).hint
        assert re.search(
            r"stays closed: it is denied by .*:1", allow("--host=a.example", status=125)
        )
        allow("--host", "b.example")
        allow("--host", "0.0.0.0:80", status=125)
        assert "a loopback address" in session.exec(f"{FETCH} || curl -f b.example").hint
    assert not server.requests


@pytest.mark.promise(
    "`allow --host` sends no upload or login to an opened host", under="lifts no deny rule"
)
@isolated
def test_an_opened_host_gains_only_downloads(start, allow, scratch):
    os.environ["TOKEN"] = "dummy-t0ken-of-some-length"
    rules = 'host("a.example", methods=["GET"], paths=["/open"])\n'
    rules += 'credential("TOKEN", hosts=["a.example"])'
    get = "curl -fsS https://a.example/other"
    others = [f"{get} -d x", f'{get} -H "Authorization: Bearer $TOKEN"']
    with site(trusted(scratch)) as server, start(rules) as session:
        assert offered(session.exec(get).hint)
        assert not any("execbroker allow" in session.exec(each).hint for each in others)
        assert "uploads and logins are judged as before" in allow("--host", "a.example")
        assert [session.exec(each).exit_code for each in (get, *others)] == [0, 22, 22]
    assert [(got.method, "authorization" in got.headers) for got in server.got] == [("GET", False)]


@pytest.mark.parametrize("rules", ["default_host(ask=True)", 'host("a.example", ask=True)'])
@isolated
def test_a_waiting_question_is_settled(start, allow, rules):
    asked = threading.Event()

    async def never(question):
        asked.set()
        await anyio.sleep_forever()

    with (
        ThreadPoolExecutor() as pool,
        http_server(port=80),
        start(rules, approver=never) as session,
    ):
        fetching = pool.submit(session.exec, FETCH)
        wait_until(asked.is_set)
        allow("--host", "a.example")
        assert fetching.result(20 * SLOWDOWN).exit_code == 0


@pytest.mark.parametrize("limit", ["", 'host("a.example", methods=["GET"], paths=["/open"])'])
@isolated
def test_a_missed_question_is_cleared(start, workspace, limit):
    def missed():
        return json.loads(execbroker("approvals", "list", "--json", cwd=workspace).stdout)["missed"]

    options = {"approver": announcing_inbox(0.1), "approval_timeout": 0.1}
    with http_server(port=80), start(f"default_host(ask=True)\n{limit}", **options) as session:
        hint = session.exec(FETCH).hint
        session.exec("curl b.example")
        assert len(missed()) == 2
        paste(offered(hint), workspace)
        assert session.exec(FETCH).exit_code == 0
        (other,) = missed()
        assert "b.example" in str(other)


@isolated
def test_a_port_whose_server_already_listens(start, allow):
    def unexposed():
        return json.loads(execbroker("status", "--json").stdout)[0]["unexposed"]

    with start() as session, ThreadPoolExecutor() as pool:
        serve = "import socket; s = socket.create_server(('127.0.0.1', 4567)); open('up', 'w')"
        serving = pool.submit(session.exec, ["python3", "-c", f"{serve}; s.accept()"], timeout=60)
        wait_until(lambda: session.exec("test -e up").exit_code == 0)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", 4567))
        (closed,) = wait_until(unexposed)
        assert closed["expose_with"] in execbroker("status", "--wide", text=True).stdout
        said = allow(*closed["expose_with"].split()[2:])
        assert "http://localhost:4567/" in said and "expose = [4567] under [network]" in said
        assert "no command listens on it yet" in allow("--expose", "4568")
        assert sessions.find(session.id).ask("status")["unexposed"] == []
        with socket.create_connection(("127.0.0.1", 4567)):
            assert serving.result().exit_code == 0


@isolated
def test_a_missed_question_offers_allow_first_and_needs_no_list_of_sessions(start, workspace):
    options = {"approver": announcing_inbox(0.1), "approval_timeout": 0.1}
    with start('default_host(ask=True)\nrule("touch", ask=True)', **options) as session:
        now, later = re.findall("`(execbroker .*?)`", session.exec(FETCH).hint)
        session.exec(f"touch --token=ghp_{'a1B2' * 9} deploy")
        shown = execbroker("status", "--wide", text=True).stdout
    assert now.startswith("execbroker allow")
    assert re.search("the run of touch .*deploy", shown) and "a1B2a1B2" not in shown
    entry.folder().chmod(0o755)
    paste(f"execbroker approvals list && {later}", workspace)


MOVING = """
import socket
try:
    server = socket.create_server(("127.0.0.1", 4567))
except OSError:
    server = socket.create_server(("127.0.0.1", 4568))
server.accept()
"""


@isolated
def test_a_server_that_moves_to_a_port_that_is_not_exposed(workspace):
    argv = [*EXECBROKER, "run", "--timeout=60", "--expose=4567", "python3", "-c", MOVING]
    options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with http_server(port=4567), subprocess.Popen(argv, cwd=workspace, **options) as running:
        paste(offered(next(line for line in running.stderr if "4568" in line)), workspace)

        def connects():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", 4568)) == 0 and running.wait() == 0

        wait_until(connects)


def test_paths_count_from_the_callers_folder(start, allow, home, workspace, logs):
    script(home / "notes/a", "")
    (workspace / "sub").mkdir()
    (workspace.parent / "out").mkdir()
    with start() as session:
        said = allow("--read", "~/notes/", "--write", "../../out", cwd=workspace / "sub")
        assert 'read = ["~/notes"] under [paths]' in said
        assert session.exec("cp ~/notes/a ../out/ && ! touch ~/notes/b").exit_code == 0
        assert f"make {home}/missing " in allow("--read", f"/{home}/missing", status=125)
        assert "make / writable" in allow("--write", "/", status=125)
    assert (workspace.parent / "out/a").exists()
    assert [each["kind"] for each in records(logs, "allow")][:2] == ["read", "write"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a.example/docs", "a.example"),
        ("http://localhost/", "localhost:80"),
        ("postgres://me:dummy@[::1]:5432/app", "[::1]:5432"),
        ("192.0.2.0/24:22", "192.0.2.0/24:22"),
        ("[2001:db8::/32]:22", "[2001:db8::/32]:22"),
    ],
)
def test_a_url_stands_for_its_host(typed, meant):
    add_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--host", typed]).wanted == [("host", meant)]


def test_choosing_the_session(start, allow, workspace, outside):
    assert "no session is live" in allow("--host", "a.example", status=125)
    (workspace / "nested/.git").mkdir(parents=True)
    with start() as first:
        for elsewhere in (outside, workspace / "nested"):
            assert first.id in allow("--host", "a.example", cwd=elsewhere, status=125)
        with start() as second:
            said = allow("--host", "a.example", status=125)
            assert "several" in said and first.id in said and second.id in said
            assert second.id in allow("--session", second.id[:8], "--host=a.example", cwd=outside)
    assert not records(first.audit_path, "allow") and records(second.audit_path, "allow")


@pytest.mark.promise("the administrator binds `allow` as a flag", under="lifts no deny rule")
@pytest.mark.parametrize(
    "fixed",
    [
        'user_rules = "tighten"',
        "paths.read = []\npaths.write = []\nnetwork.expose = []",
    ],
)
@isolated
def test_the_administrator(start, allow, etc, home, logs, fixed):
    script(etc / "config.toml", fixed, shebang=None)
    if "tighten" not in fixed:
        script(etc / "rules/a.rules", 'host("a.example", action="deny")', shebang=None)
    notes = script(home / "notes/a", "").parent
    with start(settings="") as session:
        for words in (("--host", "a.example"), ("--expose", "4567"), ("--read", notes)):
            assert "administrator" in allow(*words, status=125)
        assert "administrator" in allow("--write", notes, status=125)
        failed = session.exec(f"{FETCH} || cat ~/notes/a || touch ~/notes/b")
        assert failed.exit_code and "execbroker allow" not in failed.hint
    assert not records(logs, "allow")


@isolated
def test_landlock_refuses_and_no_hint_offers_it(start, allow, outside):
    with start(sandbox="landlock", settings="") as session:
        hint = session.exec(f"touch {outside}/a").hint
        assert "--write" in hint and "execbroker allow" not in hint
        for words in (("--host", "a.example"), ("--expose", "4567"), ("--write", outside)):
            assert "Traceback" not in allow(*words, status=125)


def test_no_hint_offers_a_credentials_folder(start, home):
    script(home / ".aws/credentials", "dummy")
    with start() as session:
        hint = session.exec("cat ~/.aws/credentials").hint
        assert "grant(" in hint and "execbroker allow" not in hint


def test_nothing_opens_if_the_log_fails(start, allow, home):
    script(home / "notes/a", "")
    with pytest.raises(Exception, match="log"), start() as session:
        os.truncate(session.audit_path, 0)
        assert "log" in allow("--read", "~/notes", status=125)
        assert not session._session._owner.places.profile.workspace.read


PLACES = {
    "sandbox": "",
    "granted": 'rule("bash", ["-c"], action="escalate", children=["*"], grant=grant(write=["~"]))',
    "outside": 'rule(["env", "python3"], action="escalate", children=["*"])',
    "after a yes": 'rule("env", action="escalate", ask=True, children=["*"])',
    "unwatched": 'rule("env", action="escalate", watch=False)',
}


@pytest.mark.promise("no command can use the user's commands", under="`execbroker allow`")
@pytest.mark.parametrize("place", PLACES)
def test_commands_cannot_steer_their_session(start, home, logs, place):
    (home / "granted").mkdir()
    rules = PLACES[place].replace('"~"', '"~/granted"').replace('"bash", ["-c"]', '"env"')
    read = [sys.prefix, os.path.dirname(sys.modules["execbroker"].__path__[0])]
    with start(rules, approver=lambda question: True, read=read) as session:
        for words in (
            ["allow", "--session", session.id, "--host", "a.example"],
            ["stop", session.id],
            ["status"],
            ["approvals", "list"],
        ):
            done = session.exec(shlex.join(["env", *EXECBROKER, *words]))
            assert done.exit_code and b"ask the user" in done.stderr and not done.stdout
        assert session.exec("true").exit_code == 0
    assert not records(logs, "allow")


@pytest.mark.promise("a whole agent cannot use `allow`", under="`execbroker allow`")
@isolated
def test_a_whole_agent_cannot_follow_the_hint_that_its_command_gets(home, outside, workspace, logs):
    script(home / ".config/execbroker/agents/helper.toml", "", shebang=None)
    script(home / ".config/execbroker/rules/own.rules", "", shebang=None)
    script(outside / "helper", 'eval "$1"', "#!/usr/bin/env bash")
    itself = shlex.join([*EXECBROKER, "allow", "--host", "a.example"])
    commands = f"{FETCH}; {itself}; exec {itself}"
    done = execbroker("agent", "--audit", logs, "helper", commands, cwd=workspace, text=True)
    assert offered(done.stderr).endswith("--host a.example")
    assert done.stderr.count("is only for the user") == 2 and not records(logs, "allow")


def test_a_run_that_has_ended_offers_the_flag_and_a_shell_the_command(home, workspace, scratch):
    script(home / "notes/a", "found")
    ended = execbroker("run", "-c", "cat ~/notes/a", cwd=workspace).stderr.decode()
    assert "to allow it: --read" in ended and "execbroker allow" not in ended
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*EXECBROKER, "run", "bash"], cwd=workspace, text=True, **pipes) as shell:
        print("cat ~/notes/a", file=shell.stdin, flush=True)
        hint = next(line for line in shell.stderr if line.startswith("execbroker: cat"))
        assert execbroker(*shlex.split(offered(hint))[1:]).returncode == 0
        assert "found" in shell.communicate("cat ~/notes/a\n", timeout=60 * SLOWDOWN)[0]
