"""One server, many workspaces: what `isolate=True` keeps apart."""

import os
import socket
import subprocess
import sys

import anyio
import pytest

from execbroker import BrokerError, CommandExecutor, EscalateServer, Policy, SandboxError, Settings
from execbroker.sandbox.build import default_profile
from execbroker.sandbox.workspace import Workspace
from execbroker.sandbox.writable import Writable
from support import ROOT, execbroker, records, script

pytestmark = pytest.mark.anyio

CHATS = 50
ASKS = 'rule("nproc", action="escalate", ask=True)'
# perl starts in a few milliseconds, and git depends on it.
LISTEN = (
    "perl -MSocket -e 'socket S, AF_INET, SOCK_STREAM, 0;"
    " bind S, sockaddr_in(shift, INADDR_LOOPBACK) or die; listen S, 99; fork and exit;"
    " close STDOUT; close STDERR; sleep 300'"
)


def folders(parent, *names):
    for name in names:
        (parent / name).mkdir(parents=True)
    return [parent / name for name in names]


def free_ports(count):
    held = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in held]
    for each in held:
        each.close()
    return ports


async def each_at_once(work, count):
    async with anyio.create_task_group() as group:
        for number in range(count):
            group.start_soon(work, number)


@pytest.mark.promise(
    "Isolated sessions reach nothing of each other's or the user's, even with a grant that names"
    " something else.",
    under="isolated session",
)
@pytest.mark.heavy
async def test_fifty_chats_at_once_reach_nothing_of_each_other(scratch, workspace, logs, home):
    chats, ports = folders(scratch / "chats", *map(str, range(CHATS))), free_ports(CHATS)
    sessions, files, asked = {}, {}, []
    turns = [anyio.Event() for _ in range(2)]
    arrived = [0, 0]

    async def all_have(turn):
        arrived[turn] += 1
        if arrived[turn] == CHATS:
            turns[turn].set()
        await turns[turn].wait()

    async def approve(question):
        asked.append((int(question.labels["chat"]), question.session))
        return "session" if question.labels["chat"] == "0" else "deny"

    # Without isolation, these would open every chat's port to every other.
    local = [f"localhost:{port}" for port in ports]
    options = {"workspace": workspace, "audit": logs, "expose": ports, "allow_hosts": local}
    server = EscalateServer(Policy.parse(ASKS), approver=approve, **options)

    async def chat(me):
        labels = {"chat": str(me)}
        async with server.start_session(workspace=chats[me], isolate=True, labels=labels) as mine:
            sessions[me] = mine
            began = await mine.exec(
                'for f in "$PWD" /tmp /var/tmp /dev/shm "$TMPDIR" "$XDG_CACHE_HOME"; do'
                f' echo {me} >"$f/of-{me}" && echo "$f/of-{me}"; done; {LISTEN} {ports[me]}'
                + (" && nproc >/dev/null" if me == 0 else "")
            )
            assert began.exit_code == 0, began
            files[me] = began.stdout.decode().split()
            assert len(files[me]) == 6
            await all_have(0)
            paths = [path for each in files.values() for path in each]
            paths += [str(each.audit_path) for each in sessions.values()]
            paths += [f"{home}/.local/state/execbroker/{name}" for name in ("logs", "undo")]
            tried = await mine.exec(
                f'for f in {" ".join(paths)}; do [ -e "$f" ] && echo "$f"; done;'
                f" echo x >{chats[me - 1]}/marker; for p in {' '.join(map(str, ports))}; do"
                " : </dev/tcp/127.0.0.1/$p && echo $p; done; nproc >/dev/null && echo approved"
            )
            own = {*files[me], str(ports[me]), *(["approved"] if me == 0 else [])}
            assert set(tried.stdout.decode().split()) == own
            with pytest.raises(FileNotFoundError):
                await mine.read_file(files[(me + 1) % CHATS][0])
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", ports[me]))
            await all_have(1)

    await each_at_once(chat, CHATS)
    assert sorted(asked) == [(number, sessions[number].id) for number in range(CHATS)]
    assert not list(scratch.glob("chats/*/marker"))
    assert (home / ".local/state/execbroker/undo").is_dir()
    starts = {each["session"]: each["labels"]["chat"] for each in records(logs, "start")}
    assert starts == {session.id: str(number) for number, session in sessions.items()}


@pytest.mark.promise(
    "Isolated sessions reach nothing of each other's or the user's, even with a grant that names"
    " something else.",
    under="isolated session",
)
@pytest.mark.parametrize("isolate", [False, True])
def test_the_users_things_are_out_of_reach(make_server, isolate, home, outside, monkeypatch):
    """Each probe succeeds without isolation, which shows that it is a real one."""
    monkeypatch.setenv("PLAIN", "1")
    for path in ("notes", ".cache/pip/wheel", ".cargo/bin/tool"):
        script(home / path, "")
    with socket.create_server(("127.0.0.1", 0)) as service:
        port = service.getsockname()[1]
        probes = {
            "home": "[ -e ~/notes ]",
            "cache": "[ -e ~/.cache/pip/wheel ]",
            "cargo": "[ -e ~/.cargo/bin/tool -o -L $CARGO_HOME/bin ]",
            "project": f"[ -e {ROOT}/pyproject.toml -o -e /var/lib ]",
            "shared": f"echo >{outside}/made",
            "variable": '[ "$PLAIN" ]',
            "localhost": f": </dev/tcp/localhost/{port}",
            "address": f": </dev/tcp/127.0.0.1/{port}",
        }
        server = make_server(write=[outside], allow_hosts=[f"localhost:{port}"])
        with server.start_blocking_session(isolate=isolate) as session:
            result = session.exec("".join(f"{v} && echo {k}\n" for k, v in probes.items()))
            assert result.stdout.decode().split() == ([] if isolate else list(probes))
            assert session.exec("git init -q && whoami && ls /usr/bin/env").exit_code == 0


@pytest.mark.promise(
    "Isolated sessions neither use nor leave a stored approval.", under="isolated session"
)
def test_no_stored_approval_counts_and_none_is_stored(make_server):
    asked = []
    server = make_server(ASKS, approver=lambda question: asked.append(question) or "always")
    for isolate in (True, False, False, True):
        with server.start_blocking_session(isolate=isolate, labels={"chat": "a\nb"}) as session:
            assert session.exec("nproc").exit_code == 0
    assert ["always" in question.choices for question in asked] == [False, True, False]
    assert asked[0].to_json()["labels"] == {"chat": "a\nb"}
    assert str(asked[0]).splitlines()[0] == "Labels:     $'chat=a\\nb'"


@pytest.mark.promise(
    "Isolated sessions reach nothing of each other's or the user's, even with a grant that names"
    " something else.",
    under="isolated session",
)
def test_a_granted_command_is_isolated_too(make_server, home, outside):
    (outside / "given").write_text("given\n")
    (home / "notes").write_text("private\n")
    server = make_server(f'rule("cat", action="escalate", grant=grant(read=["{outside}"]))')
    with server.start_blocking_session(isolate=True) as session:
        assert session.exec(f"cat {outside}/given ~/notes").stdout == b"given\n"


def test_a_program_out_of_view_counts_as_writable(workspace, outside, home):
    """It may be in another chat's workspace, so no rule may escalate it by its name."""
    profile = default_profile(Workspace(str(workspace)), tmpdir=str(home / "tmp"), isolated=True)
    (outside / "git").symlink_to("/usr/bin/env")
    paths = (script(outside / "tool", ""), outside / "git", "/bin/sh", "/usr/bin/env")
    assert list(map(Writable(profile).can_write, paths)) == [True, True, False, False]


@pytest.mark.promise("A session that cannot be isolated does not start.", under="isolated session")
def test_overlapping_workspaces_are_refused_while_both_live(make_server, scratch):
    outer, inner = folders(scratch, "chat", "chat/inner")
    (scratch / "alias").symlink_to(outer)
    start = make_server().start_blocking_session
    for first, second in ((outer, inner), (inner, outer), (outer, scratch / "alias")):
        with (
            start(workspace=first, isolate=True),
            pytest.raises(SandboxError, match="another isolated session"),
        ):
            start(workspace=second, isolate=True).__enter__()


@pytest.mark.promise("A session that cannot be isolated does not start.", under="isolated session")
def test_what_cannot_be_isolated_is_refused(workspace):
    class Own(CommandExecutor):
        def sandbox_argv(self, argv, writable):
            return argv

    for options, cause in (
        ({"sandbox": "none"}, '"none" cannot isolate'),
        ({"sandbox": "landlock"}, '"landlock" cannot isolate'),
        ({"executor": Own()}, "executor's own sandbox"),
        ({"audit": workspace / "logs"}, "could read the logs"),
        ({"workspace": "/usr/share"}, "every session can read"),
    ):
        server = EscalateServer(**{"workspace": workspace} | options)
        with pytest.raises(SandboxError, match=cause):
            server.start_blocking_session(isolate=True).__enter__()


def test_a_session_has_its_own_workspaces_rules(workspace, outside, scratch):
    (rules := scratch / "user.rules").write_text("")
    own = script(outside / ".execbroker/rules/a.rules", 'rule("id", action="deny")', shebang="")
    server = EscalateServer(Policy.load(rules), workspace=workspace, settings=Settings())
    with server.start_blocking_session(workspace=outside) as session:
        result = session.exec(f"pwd; id; : >{workspace}/marker")
        assert result.stdout == os.fsencode(f"{outside}\n") and own.exists()
        rules.write_text('rule("nproc", action="deny")')
        assert session.reload_rules()
    assert not (workspace / "marker").exists()
    denied = server.exec_blocking("id; nproc").denials
    assert [denial.request.argv for denial in denied] == [("nproc",)]


def test_the_example_gateway_serves_two_chats(scratch, workspace):
    argv = [sys.executable, ROOT / "examples/gateway.py", scratch / "chats"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=workspace, text=True, **pipes) as gateway:

        def say(line, until):
            print(line, file=gateway.stdin, flush=True)
            heard = ""
            while until not in heard:
                heard += (more := gateway.stdout.readline())
                assert more, gateway.stderr.read()
            return heard

        try:
            say("ann /put dir/note a secret", "[saved]")
            say("ann cd dir; name=note", "[exit 0]")
            assert "a secret" in say("ann cat $name", "[exit 0]")
            assert "secret" not in say("bob cat ../*/dir/note", "[exit 1]")
            say("bob /get dir/note", "No such file")
            assert "[refused: exec" in say("bob shred x", "[exit")
            say("ann rm note", "Answer /yes")
            say("bob /yes\nann /no", "[exit 1]")
            say("ann /get dir/note", "a secret")
            say("bob echo began; sleep 100", "began")
            say("bob /stop", "[exit 137]")
            assert "bob deny ('shred', 'x')" in gateway.communicate(timeout=60)[1]
            assert gateway.returncode == 0
        finally:
            gateway.kill()


class TestTheGatewaySurface:
    @pytest.fixture
    def gate(self):
        return "trace"

    def test_two_chats_cannot_read_each_other(self, make_server, scratch, logs):
        ann, bob = folders(scratch, "ann", "bob")
        start = make_server(surface="gateway").start_blocking_session
        with start(workspace=ann) as first, start(workspace=bob) as second:
            assert first.exec("echo private >note; cat note").stdout == b"private\n"
            assert second.exec(f"cat {ann}/note || echo refused").stdout == b"refused\n"
        assert [record["isolated"] for record in records(logs, "start")] == [True, True]

    def test_the_servers_workspace_is_for_one_chat(self, make_server):
        server = make_server(surface="gateway")
        start, advice = server.start_blocking_session, "a workspace of its own.*isolate=False"
        with start(labels={"chat": "ann"}) as session:
            session.write_file("note", b"private")
        for other in (lambda: start(labels={"chat": "bob"}), lambda: server.exec_blocking("ls")):
            with pytest.raises(SandboxError, match=f"other labels.*{advice}"):
                other()
        with start(labels={"chat": "ann"}) as session:
            assert session.read_file("note") == b"private"
        server = make_server(surface="gateway")
        with server.start_blocking_session():
            for other in (
                server.start_blocking_session().__enter__,
                lambda: server.exec_blocking(":"),
            ):
                with pytest.raises(SandboxError, match=f"another isolated session.*{advice}"):
                    other()

    async def test_single_calls_still_run_side_by_side(self, make_server, logs):
        server = make_server(surface="gateway")

        async def meet(me):
            script = f": >{me}; until [ -e {1 - me} ]; do sleep 0.02; done"
            assert (await server.exec(script, timeout=60)).exit_code == 0

        await each_at_once(meet, 2)
        assert [record["isolated"] for record in records(logs, "start")] == [True, True]

    @pytest.mark.parametrize(
        ("for_server", "for_session"),
        [
            ({}, {"isolate": False}),
            ({"isolate": False}, {}),
            ({"settings": Settings.parse("[surface.gateway]\nisolate = false")}, {}),
        ],
    )
    def test_chats_share_the_workspace_if_told_to(self, make_server, for_server, for_session):
        start = make_server(surface="gateway", **for_server).start_blocking_session
        with start(labels={"chat": "a"}, **for_session) as first, start(**for_session) as second:
            first.write_file("note", b"ours")
            assert second.read_file("note") == b"ours"

    def test_the_administrator_can_insist(self, make_server, etc):
        script(etc / "config.toml", "[surface.gateway]\nisolate = true", shebang="")
        server = make_server(surface="gateway", settings=Settings(isolate=False))
        with pytest.raises(BrokerError, match="administrator"):
            server.start_session(isolate=False)
        with pytest.raises(BrokerError, match="administrator"):
            make_server(surface="gateway", isolate=False)

    def test_what_isolation_ignores_or_lacks_is_said(self, make_server, outside):
        for options, words in (
            ({"write": [outside]}, "no further writable folder"),
            ({"expose": [8000]}, "no exposed port"),
            ({"sandbox": "landlock"}, "cannot keep chats apart"),
        ):
            said = []
            for isolate in (None, False):
                make_server(surface="gateway", isolate=isolate, on_notice=said.append, **options)
            assert len(said) == 1 and words in said[0]

    def test_the_command_line_is_isolated_too(self, workspace, logs):
        done = execbroker("run", "--surface", "gateway", "--audit", logs, "-c", ":", cwd=workspace)
        assert (done.returncode, done.stderr) == (0, b"")
        assert [record["isolated"] for record in records(logs, "start")] == [True]
