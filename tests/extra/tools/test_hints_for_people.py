"""Hints that ask for more than a flag or a rule. Each is followed, and the command then works."""

import base64
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import anyio
import pytest

from execbroker import BrokerError, Policy
from support import EXECBROKER, execbroker, hosts, require, script, wait_until
from support.hints import User, string
from support.network import isolated
from support.opened import response, site, trusted
from support.repositories import git, repository
from support.ssh import forge
from support.tracing import build
from support.undoing import killed_undo

notices, serve = hosts.notices, hosts.serve

TOKEN = "dummy0t0ken0Zq8Xw7Vu6Ts5"
RESOLVE = 'resolve = { "a.example" = "127.0.0.1", "forge.example" = "127.0.0.1" }'


@pytest.fixture
def user(scratch, home, workspace):
    return User(scratch, home, workspace)


def advised(done, pattern):
    """What the pattern's group takes from the hint of a command that has failed."""
    said = done.stderr if isinstance(done.stderr, str) else done.stderr.decode()
    found = re.search(pattern, said)
    assert done.returncode and found, said
    return found[1]


def typed(line, workspace):
    """Run an `execbroker` command line as a hint prints it."""
    name, *words = shlex.split(line)
    assert name == "execbroker"
    return execbroker(*words, cwd=workspace)


def json_response(value, kind="application/json"):
    body = json.dumps(value).encode()
    head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
    return f"{head}X-Oauth-Scopes: repo, read:org\r\n\r\n".encode() + body


@isolated
def test_gh_without_a_token(user, scratch, home):
    def answer(got, sock):
        if got.headers.get("authorization") != f"token {TOKEN}":
            return response(status=401)
        return json_response({"data": {"viewer": {"login": "me"}}})

    script(home / ".config/gh/hosts.yml", "a.example:\n    user: me", shebang=None)
    user.set("[network]", RESOLVE)
    user.approves = True
    with forge(scratch, home, user.workspace), site(trusted(scratch), answer):
        failed = user.run(command := "gh api --hostname a.example user")
        login = advised(failed, "run `(.*)` outside")
        assert "grant(" not in failed.stderr, failed.stderr
        argv = [*shlex.split(login), "--with-token"]  # In place of the dialogue.
        names = scratch / "hosts"  # The forge has made this /etc/hosts.
        names.write_text("127.0.0.1 a.example\n")
        subprocess.run(argv, input=TOKEN.encode(), check=True)
        names.write_text("")
        done = user.run(command)
        assert done.returncode == 0, done.stderr


@isolated
def test_a_credential_helper_without_a_login(user, scratch, home):
    def answer(got, sock):
        if got.headers.get("authorization") == f"Basic {login}":
            return response(b"")
        return response(b"", 401, WWW_Authenticate="Basic")

    login = base64.b64encode(f"me:{TOKEN}".encode()).decode()
    helper = f"!git credential-store --file={home}/.kept"
    git(home, "config", "--global", "credential.helper", helper)
    git(home, "config", "--global", "credential.https://a.example.username", "me")
    user.set("[network]", RESOLVE)
    user.approves = True
    with site(made := trusted(scratch), answer):
        failed = user.run(command := "git ls-remote https://a.example/app.git")
        origin = advised(failed, r"no login for (\S+): fetch from it once outside")
        reach = ["-c", "http.curloptResolve=a.example:443:127.0.0.1"]
        reach += ["-c", f"http.sslCAInfo={made.path}"]
        reach += ["-c", f"core.askPass={script(scratch / 'types', f'echo {TOKEN}')}"]
        git(home, *reach, "ls-remote", f"{origin}/app.git")
        done = user.run(command)
        assert done.returncode == 0, done.stderr


@isolated
def test_an_lfs_server_that_gives_no_address(user, scratch, home, workspace):
    def answer(got, sock):
        if not got.target.endswith("/batch"):
            return response() if got.method == "PUT" else response(status=404)
        objects = json.loads(got.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": "https://a.example/lfs/file"}}
        return json_response({"objects": objects}, "application/vnd.git-lfs+json")

    user.set("[network]", RESOLVE)
    user.approves = True
    with forge(scratch, home, workspace) as remote, site(trusted(scratch), answer) as server:
        (workspace / "large").write_text("content")
        for words in ("lfs install", "lfs track large", "add .", "commit -m large"):
            git(workspace, *words.split())
        git(workspace, "config", "lfs.ssh.retries", "0")
        key = advised(user.run(command := "git push origin main"), r": set (lfs\.\w+)")
        git(workspace, "config", key, "https://a.example/lfs")
        done = user.run(command)
        assert done.returncode == 0 and remote.refs() == ["main"], done.stderr
    assert [got.body for got in server.got if got.method == "PUT"] == [b"content"]


@pytest.mark.parametrize(
    ("option", "command"),
    [
        ("ProxyCommand=ssh -W 127.0.0.1:22 git@jump.example", "ssh {} git@forge.example true"),
        ("SetEnv=A=1", 'GIT_SSH_COMMAND="ssh {}" git push origin main'),
    ],
)
@isolated
def test_options_of_ssh(user, scratch, home, workspace, option, command):
    user.set("[network]", RESOLVE)
    user.approves = True
    with forge(scratch, home, workspace) as remote:
        failed = user.run(command.format(f"-o {shlex.quote(option)}"))
        file = advised(failed, r"(?:use|put them in) (~/\S+)")
        assert "grant(" not in failed.stderr
        Path(file).expanduser().write_text(f"Host forge.example\n{option}\n")
        done = user.run(command.format(""))
        assert done.returncode == 0 and remote.connections, done.stderr


def test_a_device(user):
    others = [path for path in Path("/dev").glob("[a-e]*") if path.is_char_device()]
    others = [path for path in others if path.name != "console"]
    require(others, "this machine has only the usual devices")
    user.flags = ["--write", others[0]]
    failed = user.run(command := f"test -c {others[0]}")
    table, key = advised(failed, r"name a device in (\w+\.\w+)").split(".")
    user.flags = []
    assert user.run(command).returncode == 1
    user.set(f"[{table}]", f"{key} = [{string(others[0])}]")
    assert user.run(command).returncode == 0


def test_too_few_descriptors(user):
    user.flags += ["--gate", "shell"]
    user.launcher = ["bash", "-c", 'ulimit -n 90; exec "$@"', "-"]
    user.launcher[2] = advised(user.run("ls"), "raise `(.*)`") + ' 1024; exec "$@"'
    assert user.run("ls").returncode == 0


def test_a_git_folder_that_cannot_be_searched(user, workspace):
    (repository(workspace) / ".git").chmod(0)
    if os.geteuid() == 0:  # Modes mean nothing to root.
        user.launcher = ["unshare", "--map-user=1", "--map-group=1"]
    failed = user.run("git status")
    command = advised(failed, "run `(.*)` on it"), advised(failed, "cannot protect (.*): run")
    subprocess.run(["bash", "-c", " ".join(command)], check=True)
    done = user.run("git status")
    assert done.returncode == 0, done.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("cause", ["the first opened host", "a token's file"])
@isolated
async def test_a_new_session(serve, notices, scratch, home, cause):
    (rules := scratch / "live.rules").write_text('host("a.example")\n')
    file = script(home / "token", TOKEN, shebang=None)
    settings = f"[paths]\nread = [{string(file)}]"
    if cause == "the first opened host":
        added, command = 'host("a.example", methods=["GET"])', "env -i curl -f https://a.example"
    else:
        added = f'credential("T", hosts=["a.example"], file={string(file)})\nhost("a.example")'
        command = 'curl -f -H "Authorization: Bearer $T" https://a.example'
    with site(trusted(scratch)):
        async with serve(Policy.load(rules), settings).start_session() as session:
            await session.exec("true")
            rules.write_text(added)
            assert await session.reload_rules()
            failed = await session.exec(command)
        said = f"{failed.stderr} {failed.hint} {notices}"
        assert failed.exit_code and "start a new session" in said.lower(), said
        settings = "" if "take it out of paths.read" in said else settings
        done = await serve(Policy.load(rules), settings).exec(command)
        assert done.exit_code == 0, done


@pytest.mark.anyio
@pytest.mark.parametrize("variable", ["TMPDIR", "XDG_CACHE_HOME"])
async def test_a_new_session_for_a_folder_that_is_gone(make_server, variable):
    server = make_server('rule("date", action="escalate", grant=grant(network=True))')
    async with server.start_session() as session:
        await anyio.run_process(["rm", "-r", (await session.exec(f"printf ${variable}")).stdout])
        assert b"start a new session" in (await session.exec("date")).stderr
    assert (await server.exec("date")).exit_code == 0


@pytest.mark.anyio
async def test_a_new_session_for_a_log_that_is_gone(make_server, logs):
    server = make_server()
    with pytest.raises(BrokerError, match="start a new session"):
        async with server.start_session() as session:
            await session.exec("true")
            for log in logs.glob("*.jsonl"):
                log.unlink()
            failed = await session.exec("date")
    assert failed.exit_code and b"start a new session" in failed.stderr, failed
    assert (await server.exec("date")).exit_code == 0


def test_undo_in_part_and_back(user, workspace):
    user.run("echo 1 >a; echo 1 >b")
    (workspace / "a").write_text("mine")
    refused = typed("execbroker undo", workspace)
    done = typed(advised(refused, "`(.*)` does what it safely can"), workspace)
    assert not (workspace / "b").exists() and (workspace / "a").read_text() == "mine"
    back = re.search("To reverse this: (.*)", done.stdout.decode())[1]
    assert typed(back, workspace).returncode == 0 and (workspace / "b").exists()


def test_an_interrupted_undo(user, workspace):
    user.run("touch a b c")
    assert killed_undo(workspace, 3, "--all")
    refused = typed("execbroker undo a", workspace)
    again = advised(refused, "`(.*)` was interrupted. Run it again")
    assert typed(again, workspace).returncode == 0 and not list(workspace.glob("[abc]"))


def test_a_redo_over_a_changed_file(user, workspace):
    (workspace / "a").write_text("old")
    user.run("printf new >a")
    assert typed("execbroker undo", workspace).returncode == 0
    (workspace / "a").write_text("mine")
    advised(typed("execbroker undo --redo", workspace), "(move a changed file away)")
    (workspace / "a").rename(workspace / "mine")
    done = typed("execbroker undo --redo", workspace)
    assert done.returncode == 0 and (workspace / "a").read_text() == "new", done.stderr


def test_undo_of_a_file_that_a_process_writes(user, workspace):
    user.run("echo 1 >log")
    with (workspace / "log").open("a") as log:
        writer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
    with writer:
        advised(typed("execbroker undo", workspace), rf"(?s){writer.pid}.*(stop the process)")
    assert typed("execbroker undo", workspace).returncode == 0
    assert not (workspace / "log").exists()


def test_undo_without_turns(user, workspace):
    user.run("touch a")
    flag = advised(typed("execbroker undo --turn", workspace), r"(--\w+) covers the whole session")
    assert typed(f"execbroker undo {flag}", workspace).returncode == 0
    assert not (workspace / "a").exists()


def test_a_question_that_waits(user, workspace):
    user.add_rule('rule("touch", ask=True)')
    argv = [*EXECBROKER, "run", "-c", "touch marker"]
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(argv, cwd=workspace, text=True, **streams) as waiting:
        try:
            line = next(line for line in waiting.stderr if "a question is waiting" in line)
            command = shlex.split(re.search("answer it with `execbroker (.*)`", line)[1])
            refused = execbroker(*command, cwd=workspace, start_new_session=True)
            show = "execbroker " + advised(refused, "use `(.*?)`")
            listed = wait_until(
                lambda: re.search(rb"questions:\n(\S+)", typed(show, workspace).stdout)
            )
            answer = f"execbroker {advised(refused, 'and `(.*)`')} {listed[1].decode()} once"
            assert typed(answer, workspace).returncode == 0
            assert waiting.wait() == 0 and (workspace / "marker").exists()
        finally:
            waiting.terminate()


def test_a_debugger_in_a_pid_namespace_of_its_own(user):
    user.add_rule('rule("unshare", action="escalate")')
    user.approves = True
    command = "unshare -Urpf --mount-proc strace -e trace=exit_group true"
    assert "exit_group(0)" in user.succeeds_by_following(command, "watch=False").stderr


# It starts a child that asks to be traced and stops, and reads a word of the child's stack.
DEBUGGER_32 = """
.globl _start
_start: mov $2, %eax; int $0x80; test %eax, %eax; jnz parent
        mov $26, %eax; xor %ebx, %ebx; int $0x80; int3
parent: mov %eax, %edi; mov %eax, %ebx; mov $7, %eax; xor %ecx, %ecx; xor %edx, %edx; int $0x80
        mov $26, %eax; mov $2, %ebx; mov %edi, %ecx; mov %esp, %edx; mov %esp, %esi; int $0x80
        mov %eax, %esi; mov $37, %eax; mov %edi, %ebx; mov $9, %ecx; int $0x80
        mov $1, %eax; mov %esi, %ebx; int $0x80
"""


def test_a_32_bit_debugger(user, workspace, outside, monkeypatch):
    require(platform.machine() == "x86_64", "the debugger is i386 code")
    flags = ("-m32", "-nostdlib", "-static")
    debugger = build(workspace / "debugger", DEBUGGER_32, *flags, language="assembler")
    try:
        assert subprocess.run([debugger]).returncode == 0
    except OSError:
        require(False, "this kernel runs no i386 programs")
    assert user.follow(advised(user.run("./debugger"), "(.*) install it on PATH where the sandbox"))
    shutil.copy(debugger, outside)
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    done = user.run("debugger")
    assert done.returncode == 0, done.stderr
