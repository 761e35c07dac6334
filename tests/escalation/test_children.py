"""Which children of an escalated command stay with it, and what one that returns takes along."""

import http.server
import os
import socket
import subprocess
import sys
import threading
import uuid
import zipfile
from functools import partial
from pathlib import Path

import anyio
import pytest

from execbroker.wire.protocol import Kind, encode
from support import GATES, PYTHON, records, script, tagged, wait_until
from support.frames import connect, replies

LOADER = next(word for word in Path("/proc/self/maps").read_text().split() if "/ld-" in word)
both_gates = pytest.mark.parametrize("gate", GATES)


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture(autouse=True)
def tools(scratch, monkeypatch):
    """On PATH, and out of reach of both the sandbox and the grants."""
    monkeypatch.setenv("PATH", f"{scratch / 'tools'}:{os.environ['PATH']}")
    return scratch / "tools"


@pytest.fixture(params=["host", "grant"])
def where(request):
    return request.param


@pytest.fixture
def rule(where, outside):
    """A rule by which `tool` can write `outside`."""
    grant = f'grant=grant(write=["{outside}"], secrets=["DEPLOY_TOKEN"]),' * (where == "grant")
    return lambda more="": f'rule("tool", action="escalate", {grant} {more})\n'


@pytest.fixture
def run(make_server):
    def run(text, rules):
        result = make_server(rules).exec_blocking(text, timeout=60)
        assert not result.timed_out, result.output
        return result

    return run


def logged(logs, name):
    return [r for r in records(logs, "exec") if os.path.basename(r["argv"][0]) == name]


def files(folder, *but):
    found = (path for path in folder.rglob("*") if not any(map(path.is_relative_to, but)))
    return {path: path.is_file() and path.read_bytes() for path in found}


# Which stay


@pytest.mark.promise(
    "Writable, unlisted and unwatched children return to the sandbox; with no list, so do shells"
    " and interpreters.",
    under="that a rule names",
)
@pytest.mark.parametrize(
    ("child", "children", "stays"),
    [
        ("touch", None, True),
        ("touch", ["tou*"], True),
        ("touch", ["git"], False),
        ("touch", [], False),
        ("./touch", None, False),
        ("./touch", ["*"], False),
        ("./link", ["*"], False),
        ("sh -c ': >$0'", None, False),
        ("sh -c ': >$0'", ["sh"], True),
        (f"{PYTHON} -Sc 'import sys; open(sys.argv[1], \"w\")'", None, False),
        (f"{LOADER} /bin/touch", None, False),
    ],
)
def test_a_child_stays_or_returns(run, rule, tools, workspace, outside, child, children, stays):
    script(workspace / "touch", ': >"$1"')
    (workspace / "link").symlink_to("/bin/touch")
    script(tools / "tool", f": >{outside}/own; {child} inside; {child} {outside}/child")
    result = run("tool", rule("" if children is None else f"children={children}"))
    assert (outside / "own").exists() and (workspace / "inside").exists(), result.output
    assert (outside / "child").exists() == stays
    assert (result.exit_code == 0) == stays


@pytest.mark.heavy_after(6)
@pytest.mark.parametrize("shebang", ["#!/bin/sh", "#!/usr/bin/env sh", "#!/usr/bin/env -S sh -u"])
@pytest.mark.parametrize("children", ["", "children=[]"])
def test_a_scripts_own_interpreter_stays_and_no_other(run, rule, tools, outside, shebang, children):
    script(tools / "tool", f": >{outside}/own; exec sh -c ': >{outside}/child'", shebang)
    run("tool", rule(children))
    assert os.listdir(outside) == ["own"]


@pytest.mark.promise(
    "Writable, unlisted and unwatched children return to the sandbox; with no list, so do shells"
    " and interpreters.",
    under="that a rule names",
)
def test_an_unwatched_child_returns(run, rule, tools, outside, logs):
    script(tools / "tool", f"touch {outside}/child")
    run("tool", rule('children=["*"]') + 'rule("touch", watch=False)')
    assert [r["where"] for r in logged(logs, "touch")] == ["sandbox"]
    assert not os.listdir(outside)


@pytest.mark.promise(
    "Writable, unlisted and unwatched children return to the sandbox; with no list, so do shells"
    " and interpreters.",
    under="that a rule names",
)
def test_a_child_that_has_no_file_on_the_host_does_not_stay(run, rule, tools, outside):
    body = f"""import os
fd = os.memfd_create("touch")
os.write(fd, open("/bin/touch", "rb").read())
open("{outside}/own", "w")
os.execve(fd, ["touch", "{outside}/child"], os.environ)"""
    script(tools / "tool", body, f"#!{PYTHON} -S")
    run("tool", rule('children=["*"]'))
    assert os.listdir(outside) == ["own"]


@pytest.mark.promise("The trace gate logs every exec, and where it ran.", under="logs every exec")
def test_the_log_says_where_each_child_ran(run, rule, where, tools, outside, logs):
    script(tools / "tool", "uname; sh -c 'id; :'")
    assert run("tool", rule()).exit_code == 0
    (tool,), (stayed,), (returned,), (below,) = (
        logged(logs, name) for name in ("tool", "uname", "sh", "id")
    )
    assert (tool["action"], tool["where"]) == ("escalate", where)
    assert (str(outside) in str(tool["grant"])) == (where == "grant")
    assert (stayed["action"], stayed["where"], stayed["grant"]) == ("run", where, tool["grant"])
    for record in (returned, below):
        assert (record["action"], record["where"], record["grant"]) == ("run", "sandbox", None)
    assert (returned["parent"], below["parent"]) == (tool["seq"], returned["seq"])
    assert "shell or interpreter" in returned["reason"]


@pytest.mark.promise(
    "A limit on children that cannot be enforced denies.", under="that a rule names"
)
@pytest.mark.parametrize("gate", ["shell"])
def test_children_that_cannot_be_traced_deny(run, rule, tools, outside):
    script(tools / "tool", f": >{outside}/own")
    result = run("tool", rule('children=["git"]'))
    assert result.exit_code == 1 and b"cannot be traced" in result.stderr
    assert not os.listdir(outside)


# What a returned child has


@pytest.mark.promise(
    "A returned child inherits no secret variable, and no file, directory or socket of the"
    " machine's.",
    under="credential files are hidden",
)
def test_a_returned_child_has_no_secret(run, rule, tools, workspace, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "swordfish-1234")
    monkeypatch.setenv("PLAIN", "kept")
    script(workspace / "hook", "", "#!/usr/bin/env -S sh -c env")
    body = 'echo $DEPLOY_TOKEN >had; COPY="x$DEPLOY_TOKEN" NEW_TOKEN=made GIT_DIR=set ./hook'
    script(tools / "tool", body)
    output = run("LC_TIME=C tool", rule()).stdout.decode()
    assert (workspace / "had").read_text() == "swordfish-1234\n"
    assert {"PLAIN=kept", "GIT_DIR=set", "LC_TIME=C"} <= set(output.splitlines())
    assert "swordfish" not in output and "TOKEN" not in output


@pytest.mark.promise(
    "A returned child inherits no secret variable, and no file, directory or socket of the"
    " machine's.",
    under="credential files are hidden",
)
def test_a_returned_child_has_no_file_directory_or_socket(run, rule, tools, workspace, outside):
    (outside / "file").write_text("intact")
    os.mkfifo(outside / "fifo")
    script(workspace / "hook", "ls -l /proc/$$/fd/ | cat >held; echo changed >/proc/self/fd/0")
    body = f"""import os, socket
pair = socket.socketpair()
file = os.open("{outside}/file", os.O_RDONLY)
held = [file, os.open("{outside}", 0), pair[0].fileno(), os.open("{outside}/fifo", os.O_RDWR)]
for number, fd in [*enumerate(held, 20), (0, file), (1, held[2]), (2, held[3])]:
    os.dup2(fd, number)
os.execv("./hook", ["hook"])"""
    script(tools / "tool", body, f"#!{PYTHON} -S")
    run("tool", rule())
    held = (workspace / "held").read_text()
    assert held.count("pipe:") >= 3
    assert str(outside) not in held and "socket:" not in held
    assert (outside / "file").read_text() == "intact"


def test_streams_are_relayed_in_order_before_the_exit(run, rule, tools, workspace, outside):
    (outside / "in").write_text("x" * 200_000)
    script(workspace / "hook", "echo 1; echo 2 >&2; cat; echo 3 >&2; exit 7")
    script(tools / "tool", f"{{ ./hook; echo status $?; }} <{outside}/in >{outside}/out 2>&1")
    run("tool", rule())
    assert (outside / "out").read_text() == f"1\n2\n{'x' * 200_000}3\nstatus 7\n"


def test_a_returned_child_takes_only_what_it_reads_of_a_file(run, rule, tools, workspace):
    (workspace / "in").write_text("a\nb\nc\nd\n")
    loop = "while read x; do sh -c :; sh -c 'read y; echo $0$y' $x; done <in"
    script(tools / "tool", loop)
    assert run("tool", rule()).output == b"ab\ncd\n"


def test_a_socket_is_relayed_both_ways(run, rule, tools):
    body = """import socket, subprocess
ours, theirs = socket.socketpair()
ours.sendall(b"ping\\n")
subprocess.run(["sh", "-c", "read x; echo got $x"], stdin=theirs, stdout=theirs)
print(ours.recv(99, socket.MSG_DONTWAIT))"""
    script(tools / "tool", body, f"#!{PYTHON} -S")
    assert run("tool", rule()).output == b"b'got ping\\n'\n"


# Writable programs


@pytest.mark.promise(
    "A program that the sandbox or a grant can write does not leave, unless the rule says so.",
    under="choose its environment",
)
@both_gates
@pytest.mark.parametrize("shebang", ["#!/bin/sh", "#!/usr/bin/env sh"])
@pytest.mark.parametrize("writable", [True, False])
def test_a_writable_program_gets_a_grant_only_if_the_rule_says_so(
    run, workspace, outside, scratch, shebang, writable
):
    script(workspace / "tool", f"echo >inside; echo >{outside}/own; echo >{scratch}/no", shebang)
    grant = f'grant(write=["{outside}"])'
    run("./tool", f'rule("tool", action="escalate", writable={writable}, grant={grant})')
    assert (workspace / "inside").exists() and not (scratch / "no").exists()
    assert (outside / "own").exists() == writable


@pytest.mark.promise(
    "A program that the sandbox or a grant can write does not leave, unless the rule says so.",
    under="choose its environment",
)
@both_gates
@pytest.mark.parametrize("granted", [True, False])
def test_a_program_that_any_grant_can_write_does_not_escalate(run, tools, outside, granted):
    script(tools / "tool", f"echo ran; : >{outside}/own")
    other = f'rule("other", action="escalate", grant=grant(write=["{tools}"]))' * granted
    assert run("tool", f'rule("tool", action="escalate")\n{other}').stdout == b"ran\n"
    assert (outside / "own").exists() != granted


# Real programs


def git(*args):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.invalid"]
    return subprocess.run(["git", *who, *args], check=True, capture_output=True).stdout


@pytest.mark.promise(
    "A grant lets a command write what it names, and nothing else outside.",
    under="that a rule names",
)
@pytest.mark.parametrize("road", ["plain", "hook", "sshCommand"])
def test_a_push_writes_the_granted_repository_and_nothing_else(
    run, workspace, outside, scratch, home, logs, road
):
    bare = outside / "bare.git"
    git("init", "--bare", bare)
    spoil = f"echo >{workspace}/ran; " + "".join(
        f"echo >{folder}/spoilt; " for folder in (outside, scratch, home)
    )
    script(workspace / "pre-push", f"{spoil} echo >{bare}/spoilt; exit 0")
    prepare = {
        "plain": f"git remote add origin {bare}",
        "hook": f"git remote add origin {bare}; mkdir -p .git/hooks; cp ../pre-push .git/hooks/",
        # It stands in for ssh, and so reaches no host.
        "sshCommand": f"git remote add origin nowhere.invalid:x; git config ssh.variant simple;"
        f" git config core.sshCommand '{spoil} git-receive-pack {bare} #'",
    }[road]
    rules = f"""rule("git", ["push"], action="escalate", children=["git", "git-*", "sh"],
                     grant=grant(write=["{bare}"]))"""
    apart = (workspace, bare, logs, home / ".cache", home / ".local")
    # In the sandbox, the hook and the config would need a yes.
    setting_up = f"git init -q -b main app; cd app; {prepare}"
    subprocess.run(["sh", "-ec", setting_up], cwd=workspace, check=True)
    before = files(scratch, *apart)
    result = run(
        """set -e; cd app
        git -c user.name=A -c user.email=a@example.invalid commit -q --allow-empty -m one
        git push -q origin main; git rev-parse main""",
        rules,
    )
    assert result.exit_code == 0, result.output
    assert git("-C", bare, "rev-parse", "main") == result.stdout
    assert (workspace / "ran").exists() == (road != "plain")
    assert files(scratch, *apart) == before and not (bare / "spoilt").exists()
    assert [r["where"] for r in logged(logs, "git-receive-pack")] == ["grant"]


class Packages(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Cache-Control", "max-age=3600")
        super().end_headers()


@pytest.fixture
def index(scratch):
    """A package server on the loopback, with one wheel."""
    folder = scratch / "index" / "tiny"
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    handler = partial(Packages, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.promise(
    "A grant lets a command write what it names, and nothing else outside.",
    under="that a rule names",
)
@pytest.mark.heavy
def test_an_install_fills_the_granted_cache_and_nothing_else(
    run, index, workspace, outside, scratch, home, logs, monkeypatch
):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cache = outside / "cache"
    cache.mkdir()
    # As a virtual environment in the workspace has it.
    main = "from pip._internal.cli.main import main; raise SystemExit(main())"
    script(workspace / "pip", main, f"#!{sys.executable}")
    install = (
        f"./pip install tiny --isolated --disable-pip-version-check --retries 0 --target site"
        f" --index-url http://{index} --trusted-host {index} --cache-dir {cache}"
    )
    rules = f"""rule("pip", ["install"], action="escalate", writable=True,
                     grant=grant(network=True, write=["{cache}"]))"""
    apart = (workspace, cache, logs, home / ".cache", home / ".local")
    before = files(scratch, *apart)
    assert run(install, "").exit_code != 0 and not files(cache)
    result = run(install, rules)
    assert result.exit_code == 0, result.output
    assert (workspace / "site/tiny.py").exists()
    assert any(b"tiny-1.dist-info" in (data or b"") for data in files(cache).values())
    assert files(scratch, *apart) == before
    assert not (home / ".cache/pip").exists() and not (home / ".local/lib").exists()


# A wrapper's claims, and what outlives a command


@pytest.mark.promise(
    "A wrapper cannot lie about a script's interpreter.", under="choose its environment"
)
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("interpreter", "shebang"), [("", []), ("/bin/cat", ["/bin/cat"]), ("/bin/cat", ["/bin/sh"])]
)
async def test_the_hosts_reading_of_a_script_counts(
    make_server, tools, workspace, logs, interpreter, shebang
):
    tool = str(script(tools / "tool", ""))
    server = make_server('rule("tool", action="escalate")\nrule("sh", action="deny")')
    strings = [tool, tool, str(workspace), interpreter, *shebang, "tool"]
    async with server.start_session(writable=[workspace]) as session:
        with socket.socket(fileno=os.dup(session.pass_fds[0])) as gate, connect(gate) as line:
            line.sendall(encode(Kind.EXEC, (1, 0, len(shebang)), strings))
            assert await replies(line, 1) == [Kind.DENY]
    assert records(logs, "exec")[0]["interpreter"] == os.path.realpath("/bin/sh")


@pytest.mark.promise(
    "A wrapper cannot lie about a script's interpreter.", under="choose its environment"
)
@pytest.mark.anyio
async def test_a_binary_cannot_be_passed_off_as_a_script(make_server, workspace, logs):
    strings = ["/bin/true", os.path.realpath("/bin/true"), "/", "/usr/bin/env"]
    async with make_server().start_session(writable=[workspace]) as session:
        with socket.socket(fileno=os.dup(session.pass_fds[0])) as gate, connect(gate) as line:
            line.sendall(encode(Kind.EXEC, (1, 0, 2), [*strings, "/usr/bin/env", "sh", "true"]))
            assert await replies(line, 1) == [Kind.RUN]
    assert records(logs, "exec")[0].get("interpreter") is None


@pytest.mark.promise(
    "Escalated processes end with the session, the application, a timeout or `kill()`.",
    page="reference/library.md",
)
@both_gates
@pytest.mark.anyio
@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("end", ["kill", "timeout", "kill after exit"])
async def test_a_daemon_ends_with_the_command_that_asked(make_server, tools, returned, end):
    tag = f"600.{uuid.uuid4().int}"
    daemon = f"setsid sleep {tag} </dev/null >/dev/null 2>&1 &"
    script(tools / "tool", f"sh -c '{daemon}'" if returned else daemon)
    until = partial(anyio.to_thread.run_sync, wait_until)
    async with make_server('rule("tool", action="escalate")').start_session() as session:
        text = "tool; : >done" + ("" if end == "kill after exit" else "; sleep 600")
        process = await session.spawn(text, timeout=2 if end == "timeout" else None)
        await until(lambda: (tools.parent / "workspace/done").exists() and tagged(tag))
        if end == "kill after exit":
            assert await process.wait() == 0 and tagged(tag)
        if end != "timeout":
            process.kill()
        await process.wait()
        await until(lambda: not tagged(tag))
