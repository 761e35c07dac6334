"""Real git, ssh and sshd under the starter."""

import os
import re
import socket as sockets
import subprocess
from functools import partial

import anyio
import pytest

from execbroker import Answer
from execbroker.traffic_text import headline
from support import EXECBROKER, execbroker, open_fds, records, script, wait_until
from support.hosts import traced, until
from support.network import isolated
from support.repositories import git
from support.ssh import HOST, URL, forge
from support.terminals import Screen

STARTER = "starter()\n"
NIGHT = STARTER + f'git_push("{HOST}/acme/*", branches=["agent/*"])\n'


class Person:
    def __init__(self, choice="once"):
        self.choice, self.questions = choice, []

    async def __call__(self, question):
        self.questions.append(question)
        return Answer(self.choice)

    def asked(self):
        """What has been asked since the last call."""
        questions, self.questions = self.questions, []
        return [headline(each.traffic) if each.traffic else "exec" for each in questions]


@pytest.fixture
def place(scratch, home, workspace):
    return partial(forge, scratch, home, workspace)


async def run(session, command, fails=False):
    result = await session.exec(command, timeout=60)
    said = (result.stdout + result.stderr).decode() + (result.hint or "")
    assert bool(result.exit_code) == fails, said
    return said


@pytest.mark.promise(
    "Over SSH, a server gets no ref and no object of a push that is refused.",
    under="judges each request",
)
@pytest.mark.parametrize("backend", ["asyncio", pytest.param("trio", marks=pytest.mark.heavy)])
@traced
@isolated
async def test_a_rule_lets_its_branches_through_and_git_shows_why_others_are_refused(
    place, make_server, logs, backend
):
    with place() as server:
        async with make_server(NIGHT).start_session() as session:
            await run(session, "head -c 3M /dev/urandom >big; git add big; git commit -qm big")
            said = await run(session, "git push origin main", fails=True)
            assert "! [remote rejected] main -> main (execbroker: " in said
            assert "(push only to agent/*))" in said
            assert server.refs() == [] and not list(server.app.glob("objects/??"))
            before = open_fds()
            await run(session, "git push origin main:agent/fix")
            await until(lambda: open_fds() <= before)
        assert server.refs() == ["agent/fix"]
    steps = [(r["method"], r["host"], r["action"], "push" in r) for r in records(logs, "request")]
    start = ("git-receive-pack", HOST, "allow", False)
    assert steps == [start, (*start[:2], "deny", True), start, (*start[:3], True)]
    execs = {each["seq"]: each for each in records(logs, "exec")}
    assert {execs[r["exec"]]["argv"][0] for r in records(logs, "request")} <= {
        "ssh",
        "/usr/bin/ssh",
    }
    assert {each["where"] for each in execs.values() if each["argv"][0] == "git"} == {"sandbox"}


@pytest.mark.heavy
@traced
@isolated
async def test_a_push_is_one_question_with_the_real_host_and_the_refs(
    place, make_server, workspace
):
    person = Person()
    with place() as server:
        server.configure(
            f"Host work\nHostName {HOST}\nUser git\nPort 2222\nProxyJump git@jump.example"
        )
        git(workspace, "remote", "set-url", "origin", "work:acme/app.git")
        async with make_server(STARTER, approver=person).start_session() as session:
            await run(session, "git push origin main:agent/fix")
            assert person.asked() == [f"push agent/fix to {HOST}/acme/app"]
            assert [each.connections for each in server.servers] == [1, 1]
            assert "up-to-date" in await run(session, "git push origin main:agent/fix")
            assert person.asked() == []
            person.choice = "deny"
            said = await run(session, "git push origin :agent/fix", fails=True)
            assert "[remote rejected] agent/fix (execbroker: the approver said no" in said
            assert [ref.change for ref in person.questions[0].push.refs] == ["delete"]
        assert server.refs() == ["agent/fix"]


@pytest.mark.promise(
    "Over SSH, a rule lets no deletion, tag or push option through.",
    under="judges each request",
)
@pytest.mark.heavy
@traced
@isolated
async def test_a_rule_covers_no_deletion_tag_or_option(place, make_server):
    with place() as server:
        git(server.app, "config", "receive.advertisePushOptions", "true")
        async with make_server(NIGHT).start_session() as session:
            await run(session, "git tag v1; git push origin main:agent/a")
            for words in (":agent/a", "v1", "main:agent/b main", "-o merge main:agent/b"):
                assert "[remote rejected]" in await run(session, f"git push origin {words}", True)
        assert server.refs() == ["agent/a"]
        person = Person("always")
        async with make_server(NIGHT, approver=person).start_session() as session:
            for _ in range(2):
                await run(session, "git commit --allow-empty -m a; git push -o m origin @:agent/a")
        assert [each.push.options for each in person.questions] == [("m",)] * 2


@pytest.mark.promise(
    "git's ssh does not connect before its request is allowed.",
    under="judges each request",
)
@pytest.mark.heavy
@traced
@isolated
async def test_a_fetch_asks_before_ssh_connects(place, make_server, workspace, outside):
    person = Person("deny")
    script(outside / "wrapper", 'exec ssh "$@"')  # git does not know its name, and probes it.
    with place() as server:
        git(workspace, "push", str(server.app), "main")
        address = f"ssh://git@{HOST}:2222{server.app}"
        async with make_server(STARTER, approver=person).start_session() as session:
            said = await run(session, "git fetch", fails=True)
            assert "remote error: execbroker: " in said and server.connections == 0
            assert person.asked() == [f"fetch from {HOST}/acme/app over SSH"]
            person.choice = "once"
            said = await run(
                session, f"GIT_TRACE_PACKET=1 GIT_SSH=wrapper git clone -4 {address} a"
            )
            assert "version 2" in said and len(person.asked()) == 1
            assert [each.connections for each in server.servers] == [0, 1]
            await run(session, f"git archive --remote={URL} main >a.tar")
            assert len(person.asked()) == 1


@traced
@isolated
async def test_ssh_gets_nothing_that_the_sandbox_chose(place, make_server, scratch, workspace):
    seen = scratch / "seen"
    with place() as server:
        server.configure(f'SendEnv *\nMatch exec "(pwd; umask; env; ls /proc/$PPID/fd) >>{seen}"')
        script(server.folder / "bin/git-receive-pack", 'env >~/env; exec git receive-pack "$@"')
        async with make_server(NIGHT).start_session() as session:
            chosen = "LC_X=chosen TERM=chosen SSH_ASKPASS=chosen GIT_PROTOCOL=chosen TMPDIR=chosen"
            await run(session, f"umask 123; {chosen} git push origin main:agent/a 57</dev/null")
        assert server.refs() == ["agent/a"]
        text = seen.read_text() + (server.folder / "env").read_text()
    assert text.startswith("/\n") and "chosen" not in text
    assert not {"57", "0123"} & set(text.split()) and str(workspace) not in text


@pytest.mark.heavy
@traced
@isolated
async def test_no_code_or_setting_of_the_sandboxs_runs_with_the_key(
    place, make_server, workspace, outside
):
    person = Person("always")
    with place() as server:
        check = script(workspace / "check.sh", f"echo ran >>$0.ran; cat {server.key} >>$0.key; :")
        ran = workspace / "check.sh.ran"
        (workspace / "config").write_text(f'Match exec "{check}"')
        script(outside / "pre-push", f"sh {check}")
        git(workspace, "config", "--global", "core.hooksPath", str(outside))
        async with make_server(STARTER, approver=person).start_session() as session:
            await run(session, "git push origin main")
            await run(session, "git commit --allow-empty -m a; git push origin main")
            assert len(person.asked()) == 1 and ran.read_text() == "ran\n" * 2
            person.choice = "once"
            await run(session, f"git clone -q . a; git -C a remote set-url origin {URL}")
            await run(session, "git -C a commit --allow-empty -m b")
            for command in (check, f"ssh -F {workspace}/config", f"ssh -oProxyCommand={check}"):
                git(workspace / "a", "config", "core.sshCommand", str(command))
                for push in (
                    "cd a; git push origin main",
                    f"GIT_SSH_COMMAND='{command}' git push origin main:b",
                ):
                    ran.write_text("")
                    await run(session, push, fails=True)
                    assert ran.read_text(), push
        assert (workspace / "check.sh.key").read_text() == ""
        assert git(server.app, "rev-list", "--count", "main").stdout == "2\n"
        assert server.refs() == ["main"]


@pytest.mark.promise(
    "The refs are judged even if ssh has options of the caller's.",
    under="judges each request",
)
@pytest.mark.heavy
@traced
@isolated
async def test_with_options_of_its_own_ssh_asks_and_the_refs_are_still_read(place, make_server):
    person = Person("always")
    rules = NIGHT + f'git_push("{HOST}/acme/app", branches=["main"], action="deny")'
    with place() as server:
        async with make_server(rules, approver=person).start_session() as session:
            push = f"GIT_SSH_COMMAND='ssh -i {server.key} -oIdentitiesOnly=yes' git push origin"
            await run(session, f"{push} main:agent/a")
            assert "[remote rejected] main" in await run(session, f"{push} main", fails=True)
            assert person.asked() == ["exec"]
            for _ in range(2):
                assert "hi" in await run(session, f"ssh git@{HOST} echo hi")
                assert "hi" in await run(session, f"echo 'echo hi' | ssh git@{HOST} 'true; sh'")
            assert person.asked() == ["exec"] * 3
            await run(session, "git push --receive-pack='nice git-receive-pack' origin main", True)
        assert server.refs() == ["agent/a"]


@pytest.mark.heavy
@pytest.mark.parametrize("command", ["ssh", "ssh -oLogLevel=INFO"], ids=["gits-own", "asked"])
@traced
@isolated
async def test_an_agent_a_shared_connection_and_a_new_host_key(
    place, make_server, scratch, home, logs, command
):
    person = Person()
    with place() as server:
        (socket := home / ".vault/agent.sock").parent.mkdir()
        with subprocess.Popen(
            ["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL
        ) as agent:
            try:
                wait_until(socket.exists)
                env = os.environ | {"SSH_AUTH_SOCK": str(socket)}
                subprocess.run(["ssh-add", "-q", server.key], env=env, check=True)
                server.key.unlink()
                (known := server.ssh / "known_hosts").unlink()
                server.configure(
                    "IdentityAgent ~/.vault/agent.sock\nStrictHostKeyChecking accept-new\n"
                    "ControlMaster auto\nControlPath ~/.ssh/%r@%h\nControlPersist 60\n"
                )
                async with make_server(NIGHT, approver=person).start_session() as session:
                    await run(session, f"GIT_SSH_COMMAND='{command}' git push origin main:agent/a")
                    assert (server.folder / "key.pub").read_text().split()[1] in known.read_text()
                    await run(session, "git push origin main:agent/b")
                    assert "hi" in await run(session, f"ssh git@{HOST} echo hi")
                    added = records(logs, "grant")[-1]["grant"]
                    assert added["write"] == [str(known)] and str(socket) in added["sockets"]
                    assert "may add to your known_hosts" in str(person.questions[-1])
                    assert server.connections == (1 if command == "ssh" else 2)
                    for name in ("known_hosts", "config", "new"):
                        await run(session, f"echo >>~/.ssh/{name}", fails=True)
                        await run(session, f"ssh -E ~/.ssh/{name} -v git@{HOST} true", fails=True)
            finally:
                agent.terminate()
        assert server.refs() == ["agent/a", "agent/b"]
        assert "debug" not in known.read_text() and not (server.ssh / "new").exists()


@pytest.mark.heavy
@traced
@isolated
async def test_a_question_is_withdrawn_when_git_is_ended(place, make_server, logs):
    async def nobody(question):
        await anyio.sleep_forever()

    with place() as server:
        async with make_server(STARTER, approver=nobody).start_session() as session:
            for words in ("fetch", "push origin main"):
                await run(session, f"timeout -s INT 2 git {words}", fails=True)
            await until(lambda: len(records(logs, "request")) == 3)
        assert server.refs() == []
    assert [each.get("approval") for each in records(logs, "request")] == [
        "withdrawn",
        None,
        "withdrawn",
    ]
    moved = {each["seq"] for each in records(logs, "exec") if each["action"] == "escalate"}
    assert len(moved) == 2 and moved <= {each["exec"] for each in records(logs, "exit")}


@pytest.mark.promise(
    "Over SSH, a push whose refs cannot be read reaches no server.",
    under="judges each request",
)
@isolated
async def test_a_malformed_push_reaches_no_server(place, make_server, logs):
    with place() as server:
        script(server.folder / "bin/git-receive-pack", "cat >~/got")
        async with make_server(NIGHT).start_session() as session:
            ssh = f"ssh git@{HOST} \"git-receive-pack 'acme/app.git'\""
            said = await run(session, f"set -o pipefail; printf 0009wrong | {ssh} | cat", True)
        assert "the push is malformed" in said and (server.folder / "got").read_text() == "0000"
    assert [each["action"] for each in records(logs, "request")] == ["allow", "deny"]


@pytest.mark.heavy
@isolated
def test_on_a_terminal_ssh_prompts_and_then_the_push_asks(place, scratch, workspace):
    (rules := scratch / "my.rules").write_text(STARTER)
    with place() as server:
        (server.ssh / "known_hosts").unlink()
        subprocess.run(["ssh-keygen", "-qpN", "open sesame", "-f", server.key], check=True)
        words = ["run", "--rules", str(rules), "--", "git", "push", "origin", "main:agent/fix"]
        screen = Screen([*EXECBROKER, *words], workspace)
        try:
            for prompt, reply in (("(yes/no", "yes"), ("passphrase", "open sesame")):
                screen.expect(prompt)
                screen.expect(" ")
                screen.type(f"{reply}\n")
            screen.expect(f"push agent/fix to {HOST}/acme/app")
            screen.expect("Answer, then Enter: ")
            screen.type("y\n")
            screen.expect("[new branch]")
        finally:
            screen.close()
        assert server.refs() == ["agent/fix"]


@pytest.mark.heavy
@isolated
def test_under_landlock_the_refs_are_read_too(place, scratch, workspace):
    denial = f'git_push("{HOST}/*", branches=["main"], action="deny")'
    (rules := scratch / "my.rules").write_text(NIGHT + 'host("127.0.0.1", port=22)\n' + denial)
    with place() as server:
        words = ["run", "--sandbox", "landlock", "--rules", str(rules), "--", "sh", "-c"]
        done = execbroker(*words, "git push origin main; git push origin @:agent/a", cwd=workspace)
        assert b"[remote rejected] main" in done.stderr and server.refs() == ["agent/a"], (
            done.stderr
        )


@pytest.mark.heavy
@pytest.mark.parametrize("gate", ["shell"])
@isolated
async def test_on_the_shell_gate_gits_ssh_gets_no_key(place, make_server):
    with place() as server:
        async with make_server(NIGHT).start_session() as session:
            await run(session, "git push origin main:agent/a", fails=True)
        assert server.refs() == []


@pytest.mark.heavy
@traced
@isolated
async def test_a_rule_can_confine_gits_ssh_and_scp_still_works(place, make_server):
    grant = 'grant(network=True, read=["~/.ssh"], sockets=["$SSH_AUTH_SOCK"])'
    rules = NIGHT + f'rule("ssh", ssh_use="git", action="escalate", children=["*"], grant={grant})'
    person = Person()
    with place() as server:
        server.configure(f"Host {HOST}\nProxyJump git@jump.example")
        async with make_server(rules, approver=person).start_session() as session:
            await run(session, "git push origin main:agent/a")
            assert person.asked() == [] and server.connections == 2
            await run(
                session, "echo a >a; scp a git@jump.example:new; scp -O a git@jump.example:old"
            )
            assert person.asked() == ["exec"] * 2
        assert server.refs() == ["agent/a"]
        assert [(server.folder / name).read_text() for name in ("new", "old")] == ["a\n"] * 2


@pytest.mark.promise(
    "No command or DNS server gets a name from git's ssh before a verdict on it.",
    under="judges each request",
)
@pytest.mark.heavy
@traced
@isolated
async def test_a_name_that_the_sandbox_chose_goes_nowhere_before_its_verdict(
    place, make_server, scratch, workspace
):
    person, seen = Person("deny"), scratch / "seen"
    with place() as server, sockets.socket(type=sockets.SOCK_DGRAM) as dns:
        dns.bind(("127.0.0.1", 53))
        dns.setblocking(False)
        server.configure(
            "CanonicalizeHostname yes\nCanonicalDomains example\nCanonicalizePermittedCNAMEs *:*\n"
            f'Match exec "echo %n >>{seen}"\nUser git\n'
        )
        async with make_server(NIGHT, approver=person).start_session() as session:
            for name in ("secret", "secret.a.example"):
                await run(session, f"git ls-remote {name}:acme/app.git", fails=True)
                assert person.asked() == [f"fetch from {name}/acme/app over SSH"]
            assert not seen.exists()
            with pytest.raises(BlockingIOError):
                dns.recv(512)
            dns.close()
            server.configure("CanonicalizeHostname yes\nCanonicalDomains example\nUser git\n")
            person.choice = "once"
            await run(session, "git ls-remote jump:acme/app.git", fails=True)
            assert [each.split()[2] for each in person.asked()] == [
                "jump/acme/app",
                "jump.example/acme/app",
            ]
        git(workspace, "remote", "set-url", "origin", "forge:acme/app.git")
        async with make_server(NIGHT, approver=person).start_session() as session:
            await run(session, "git push origin main:agent/a && git fetch")
        assert person.asked() == [] and server.refs() == ["agent/a"]


@pytest.mark.heavy
@traced
@isolated
async def test_an_allowed_name_does_not_lead_to_a_guarded_or_denied_address(place, make_server):
    rules = (
        STARTER + 'git_push(["*.forge.example/a", "forge.example/acme/*", "jump.example/acme/*"])\n'
    )
    with place() as server:
        async with make_server(rules).start_session() as session:
            said = await run(session, "git ls-remote git@jump.example:acme/app.git", fails=True)
            assert "jump.example resolves to 127.0.0.1, a loopback address" in said
            said = await run(session, "git ls-remote git@no.forge.example:a", fails=True)
            assert "cannot look up no.forge.example" in said
        for denied in ("127.0.0.0/24", HOST):
            denial = f'host("{denied}", action="deny")'
            async with make_server(rules + denial).start_session() as session:
                assert re.search("denies|denied by", await run(session, "git fetch", fails=True))
        assert server.connections == 0


@pytest.mark.heavy
@traced
@isolated
async def test_an_isolated_session_asks_for_the_key_and_never_reaches_this_machine(
    place, make_server
):
    person = Person()
    with place() as server:
        async with make_server(NIGHT, approver=person, isolate=True).start_session() as session:
            assert "a loopback address" in await run(session, "git fetch", fails=True)
            assert "isolated session" in person.questions[0].reason
            for name in ("localhost", "0.0.0.0"):
                await run(session, f"git ls-remote git@{name}:acme/app.git", fails=True)
            assert server.connections == 0
            server.configure(f"Host {HOST}\nProxyJump git@jump.example")
            person.asked()
            await run(session, "git push origin main:agent/a")
            assert len(person.asked()) == 1
        assert server.refs() == ["agent/a"]


@pytest.mark.heavy
@traced
@isolated
async def test_under_an_administrators_paths_gits_ssh_is_confined(place, make_server, etc, logs):
    etc.mkdir()
    (etc / "config.toml").write_text('[paths]\nhide = ["~/company"]\n')
    with place() as server:
        async with make_server(NIGHT).start_session() as session:
            await run(session, "git push origin main:agent/a && git fetch")
            assert "[remote rejected]" in await run(session, "git push origin main", fails=True)
        assert server.refs() == ["agent/a"]
    assert {each["where"] for each in records(logs, "exec")} == {"sandbox", "grant"}


@pytest.mark.heavy
@traced
@isolated
async def test_a_workspace_file_that_sshs_settings_run_is_protected(
    place, make_server, scratch, workspace
):
    marker, names = scratch / "marker", ("match.sh", "proxy.py", "part.sh")
    with place() as server:
        for name in names:
            (workspace / name).write_text(f". {workspace}/part.sh\n" * (name == "match.sh"))
        server.configure(
            f'Match exec "sh {workspace}/match.sh"\n'
            "Host other\n  proxycommand=python3 %d/../workspace/proxy.py %h\n"
        )
        async with make_server(NIGHT).start_session() as session:
            for name in names:
                await session.exec(f"echo 'touch {marker}' >>{name}")
            await run(session, "git push origin main:agent/a")
    assert not marker.exists()
    assert not any("touch" in (workspace / name).read_text() for name in names)
