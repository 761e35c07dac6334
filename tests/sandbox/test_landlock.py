"""The Landlock backend and `auto`. Every probe aims at a file, socket or process of the test's."""

import os
import pickle
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from execbroker import EscalateServer, Policy, Verdict
from execbroker.errors import SandboxError
from execbroker.sandbox.backends.bwrap import Bubblewrap
from execbroker.sandbox.backends.landlock import Landlock, kernel_abi
from execbroker.sandbox.hints import sandbox_hint
from support import EXECBROKER, PYTHON, execbroker, require, script, tagged, wait_until

ABIS = [1, 2, 4, 6, 9]


@pytest.fixture(autouse=True)
def landlock():
    require(kernel_abi(), "needs Landlock")


@pytest.fixture
def server(workspace, logs):
    def make(rules="", **options):
        options = {"workspace": workspace, "audit": logs, "sandbox": "landlock"} | options
        return EscalateServer(Policy.parse(rules), **options)

    return make


@pytest.fixture
def run(server):
    def run(command, rules="", **options):
        result = server(rules, **options).exec_blocking(f"echo started; {command}", timeout=60)
        assert result.output.startswith(b"started\n") and not result.timed_out, result
        return result.output.decode().removeprefix("started\n")

    return run


@pytest.fixture(params=ABIS)
def abi(request, monkeypatch):
    require(kernel_abi() >= request.param, f"needs Landlock ABI {request.param}")
    monkeypatch.setattr(Landlock, "max_abi", request.param)
    return request.param


def python(*statements):
    """A command that prints, for each statement, `ok` or the name of its error."""
    source = "import ctypes, errno, fcntl, os, resource, socket, termios\n"
    source += "def call(*args):\n if ctypes.CDLL(None, use_errno=True).syscall(*args) < 0:"
    source += " raise OSError(ctypes.get_errno(), '')\n"
    for statement in statements:
        source += f"try: {statement}; print('ok')\n"
        source += "except OSError as error: print(errno.errorcode[error.errno])\n"
    return shlex.join([PYTHON, "-c", source])


@pytest.mark.promise(
    "Files outside the writable folders keep their content, and hidden files cannot be read.",
    under="write only the workspace",
)
def test_files_outside_keep_their_content(abi, run, workspace, outside):
    kept = outside / "kept"
    kept.write_text("content")
    said = run(
        python(
            "open('mine', 'w').truncate(3)",
            f"open('{outside}/new', 'w')",
            f"open('{kept}', 'a')",
            f"os.truncate('{kept}', 0)",
            f"os.open('{kept}', os.O_RDONLY | os.O_TRUNC)",
            f"os.unlink('{kept}')",
            f"os.link('{kept}', 'linked')",
            f"os.setxattr('{kept}', 'user.a', b'b')",
            f"os.chmod('{kept}', 0o4755)",
        )
    )
    assert said.split() == ["ok", *["EACCES"] * 5, "EXDEV", "ENOTSUP", "EPERM"]
    assert (os.listdir(outside), kept.read_text()) == (["kept"], "content")
    assert (workspace / "mine").stat().st_size == 3


@pytest.mark.promise(
    "Files outside the writable folders keep their content, and hidden files cannot be read.",
    under="write only the workspace",
)
def test_hidden_files_are_unreadable_and_their_neighbours_are_not(abi, run, home):
    for name in (".ssh/key", ".netrc", ".local/state/execbroker/key", ".local/state/other", "a"):
        script(home / name, name, shebang="")
    (home / "link").symlink_to(".ssh")
    command = "cd; cat .ssh/key link/key .netrc .local/state/{execbroker/key,other} a 2>/dev/null"
    assert run(command) == ""
    assert run(command, read=(str(home),)) == ".local/state/other\na\n"


@pytest.mark.promise(
    "Without a grant of `sockets`, the machine's stream sockets are out of reach on every ABI.",
    under="the machine's sockets",
)
@pytest.mark.parametrize("kind", ["path", "abstract"])
def test_an_ordinary_client_reaches_no_host_socket(abi, run, outside, kind):
    address = f"{outside}/socket" if kind == "path" else f"\0{outside}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        said = run(python("socket.socketpair()", f"socket.socket(1).connect({address!r})"))
    assert said.split() in (["ok", "EACCES"], ["ok", "EPERM"])


@pytest.mark.promise(
    "Without a grant of `sockets`, the machine's stream sockets are out of reach on every ABI.",
    under="the machine's sockets",
)
@pytest.mark.parametrize("network", [False, True])
def test_a_short_link_reaches_only_the_kind_of_socket_that_the_gaps_name(
    abi, run, workspace, outside, network
):
    with ExitStack() as stack:
        for name, kind in (("s", "STREAM"), ("d", "DGRAM"), ("q", "SEQPACKET")):
            host = socket.socket(socket.AF_UNIX, getattr(socket, f"SOCK_{kind}"))
            stack.enter_context(host).bind(f"{outside}/{name}")
            if kind != "DGRAM":
                host.listen()
            (workspace / (name * 5)).symlink_to(outside / name)  # as long as the keeper's name
        probes = python(
            "socket.socket(1, socket.SOCK_STREAM).connect('sssss')",
            "socket.socket(1, socket.SOCK_DGRAM).sendto(b'x', 'ddddd')",
            "socket.socket(1, socket.SOCK_RAW).sendto(b'x', 'ddddd')",
            "socket.socketpair(1, socket.SOCK_DGRAM)[0].sendto(b'x', 'ddddd')",
            "socket.socketpair(1, socket.SOCK_RAW)[0].sendto(b'x', 'ddddd')",
            "socket.socketpair()[0].connect('sssss')",
            "socket.socket(1, socket.SOCK_SEQPACKET).connect('qqqqq')",
        )
        tool = script(outside / "tool", shlex.split(probes)[2], shebang=f"#!{PYTHON}")
        rules = 'rule("tool", action="escalate", grant=grant(network=True))'
        *others, seqpacket = run(tool if network else probes, rules).split()
    assert len(others) == 6 and set(others) <= {"EACCES", "EISCONN"}
    assert (seqpacket == "ok") == ("seqpacket" in " ".join(Landlock().gaps())) == (abi < 9)


def test_the_shell_gates_socket_reaches_datagram_sockets_as_the_gaps_say(abi, run, outside):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as host:
        host.bind(f"{outside}/socket")
        gate = "socket.socket(fileno=int(os.environ['ESCALATE_SOCKET']))"
        said = run(python(f"{gate}.sendto(b'x', '{outside}/socket')"), gate="shell")
    assert said == ("ok\n" if "datagram" in " ".join(Landlock().gaps()) else "EACCES\n")


def test_a_denial_arrives_on_every_abi(abi, run, workspace, gate):
    rules = 'rule("touch", action="deny", reason="Not that.")'
    assert "Not that." in run("touch marker", rules, gate=gate)
    assert not (workspace / "marker").exists()


def test_the_gaps_match_what_signals_and_renames_do(abi, run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        probes = python(f"os.kill({other.pid}, 0)", "os.rename('a', 'b/a')")
        signals, renames = run(f"mkdir a b; {probes}").split()
    gaps = " ".join(Landlock().gaps())
    assert (signals == "ok") == ("can signal" in gaps) == (abi < 6)
    assert (renames != "ok") == ("cannot be renamed" in gaps) == (abi < 2)


@pytest.mark.promise(
    "There is no network, capability or user namespace, and no access to the memory of a process"
    " outside.",
    under="the machine's sockets",
)
def test_what_landlock_does_not_govern_is_refused(run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        refused = {
            "socket.socket(socket.AF_INET)": "ENETUNREACH",
            "socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)": "ENETUNREACH",
            "socket.socket(socket.AF_VSOCK)": "EAFNOSUPPORT",
            "call(425, 0, None)": "ENOSYS",  # io_uring_setup
            "fcntl.ioctl(os.openpty()[1], termios.TIOCSTI, b'x')": "EPERM",
            f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))": "EPERM",
            f"open('/proc/{other.pid}/mem', 'rb')": "EACCES",
            f"open('/proc/{other.pid}/environ', 'rb')": "EACCES",
        }
        assert run(python(*refused)).split() == list(refused.values())
    assert "not permitted" in run("unshare --user true")
    assert run("grep CapPrm /proc/self/status").split() == ["CapPrm:", "0" * 16]


def test_commits_builds_ptys_and_process_pools_work(run, workspace):
    (workspace / "hello.c").write_text("int main(void) { return 7; }")
    pool = python("import multiprocessing; multiprocessing.Pool(1).map(abs, [1])", "os.openpty()")
    said = run(
        "git init -q 2>/dev/null && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
        f" && make -s hello && chmod +x hello && ./hello; echo $?; cat <(echo piped); {pool}"
    )
    assert said.split() == ["7", "piped", "ok", "ok"]


def test_a_grant_opens_a_folder_and_the_network_to_one_command(run, outside):
    body = f"import socket; open('{outside}/out/made', 'w'); socket.socket(); print('ok')"
    tool = script(outside / "tool", body, shebang=f"#!{PYTHON}")
    rules = f'rule("tool", action="escalate", grant=grant(write=["{outside}/out"], network=True))'
    assert run(f"{tool}; touch {outside}/out/sneaked 2>/dev/null", rules) == "ok\n"
    assert os.listdir(outside / "out") == ["made"]


def test_nothing_outlives_a_sandbox_whose_keepers_are_killed(workspace):
    tag = f"60.{int.from_bytes(os.urandom(6))}"
    # The shell gate, since a tracer's death would end the tree by itself.
    command = f"setsid sleep {tag} >/dev/null 2>&1 & echo $PPID; wait"
    argv = [*EXECBROKER, "run", "--sandbox", "landlock", "--gate", "shell", "-c", command]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "cwd": workspace}
    with subprocess.Popen(argv, **options) as broker:
        job = int(broker.stdout.readline())
        root = int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(job)]))
        wait_until(lambda: tagged(f"sleep\0{tag}"))
        os.kill(root, signal.SIGSTOP)  # so that neither tidies up after the other
        os.kill(job, signal.SIGKILL)
        with suppress(ProcessLookupError):  # The broker may already have killed it in response.
            os.kill(root, signal.SIGKILL)
        broker.wait(30)
    wait_until(lambda: not tagged(f"sleep\0{tag}"))


@pytest.mark.promise(
    "Rules, a log or a credential inside a writable folder stop the start.",
    under="rules, settings and log",
)
@pytest.mark.parametrize("option", ["--rules", "--audit"])
def test_execbrokers_own_file_in_the_workspace_refuses_the_start(workspace, option):
    (workspace / "own").touch()
    args = ("run", "--sandbox", "landlock", option, "own", "-c", "touch marker")
    done = execbroker(*args, cwd=workspace)
    assert done.returncode == 125
    assert b"/own" in done.stderr and b"outside the workspace" in done.stderr
    assert not (workspace / "marker").exists()


@pytest.mark.promise(
    "Rules, a log or a credential inside a writable folder stop the start.",
    under="rules, settings and log",
)
def test_a_credential_in_the_workspace_refuses_the_start(run, workspace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(script(workspace / "kube", "")))
    with pytest.raises(SandboxError, match="cannot hide"):
        run("true")


def test_a_kernel_without_landlock_is_named(run, monkeypatch):
    monkeypatch.setattr(Landlock, "max_abi", 0)
    with pytest.raises(SandboxError, match=r"Linux 5\.13"):
        run("true")


def test_a_refused_write_gets_a_hint_under_landlock_alone(run, outside):
    said = run(f"touch {outside}/new").encode()
    assert "$TMPDIR" in sandbox_hint(said, Landlock, "shell")
    assert sandbox_hint(said, Bubblewrap, "shell") is None


@pytest.fixture
def apparmor(outside, monkeypatch):
    """A bwrap that fails as on Ubuntu 24.04."""
    stub = script(outside / "bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2")
    stub.write_text(f"{stub.read_text()}exit 1\n")
    monkeypatch.setattr("execbroker.sandbox.backends.bwrap._find", lambda workspace: str(stub))
    monkeypatch.setattr("execbroker.base.obstacles.in_container", lambda: False)


def test_a_git_hook_is_not_escalated(server, run, workspace, outside):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    hook = script(workspace / ".git/hooks/tool", f"touch {outside}/marker")
    rules = 'rule("tool", action="escalate")'
    assert server(rules).check([str(hook)])[1].action != "escalate"
    run(str(hook), rules)
    assert not (outside / "marker").exists()
    assert server(rules, sandbox="bwrap").check([str(hook)])[1].action == "escalate"


def test_the_hint_reaches_the_caller(server, workspace, outside):
    command = f"touch {outside}/new"
    hint = server(surface="cli").exec_blocking(command).hint
    assert f"--write {outside}," in hint
    done = execbroker("run", "--sandbox", "landlock", "-c", command, cwd=workspace)
    assert hint.encode() in done.stderr


@pytest.mark.promise("`auto` never takes a weaker backend.", page="reference/sandbox.md")
@pytest.mark.parametrize("surface", ["cli", "gateway", "cron"])
def test_auto_stops_and_names_the_fix_and_the_weaker_choice(apparmor, run, workspace, surface):
    with pytest.raises(SandboxError, match=r'AppArmor.*doctor --fix.*sandbox = "landlock"'):
        run("touch marker", sandbox="auto", surface=surface)
    assert not (workspace / "marker").exists()


def test_auto_stops_where_bubblewrap_is_too_old(run, scratch, workspace, monkeypatch):
    """The stub is the machine's bubblewrap, less an option that 0.4.1 lacks."""
    require(real := shutil.which("bwrap"), "needs bubblewrap")
    old = script(scratch / "bwrap", "")
    old.write_bytes(Path(real).read_bytes().replace(b"--perms", b"--other"))
    monkeypatch.setattr("execbroker.sandbox.backends.bwrap._find", lambda _: str(old))
    with pytest.raises(SandboxError, match=r"too old.*--sandbox landlock") as raised:
        run("touch marker", sandbox="auto", surface="cli")
    assert not (workspace / "marker").exists()
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_working_bubblewrap_is_not_tried_first(run, outside, monkeypatch):
    require(shutil.which("bwrap"), "needs bubblewrap")
    stub = script(outside / "bwrap", f'echo >>{outside}/calls\nexec {shutil.which("bwrap")} "$@"')
    monkeypatch.setattr("execbroker.sandbox.backends.bwrap._find", lambda workspace: str(stub))
    assert run("true", sandbox="auto") == ""
    assert (outside / "calls").read_text() == "\n"


@pytest.mark.parametrize(
    ("host", "fix"),
    [
        (["--disable-userns"], b"seccomp=unconfined"),
        (["--ro-bind", os.devnull, "/proc/uptime"], b"systempaths=unconfined"),
    ],
)
def test_a_real_refusal_is_named_and_never_unconfined(workspace, outside, host, fix):
    require(shutil.which("bwrap"), "needs bubblewrap")
    argv = ["bwrap", "--unshare-user", "--uid", "1000", "--dev-bind", "/", "/", *host, *EXECBROKER]
    argv += ["run", "-c", f"touch ran {outside}/marker"]
    done = subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 125 and fix in done.stderr, done.stderr
    assert not (workspace / "ran").exists() and not (outside / "marker").exists()


@pytest.mark.parametrize("policy", [Policy.parse(""), lambda request: Verdict.run()])
def test_a_projects_rules_hold_even_if_a_command_removes_them(workspace, logs, policy):
    script(workspace / ".execbroker/rules/a.rules", 'rule("touch", action="deny")', shebang=None)
    made = EscalateServer(
        policy, workspace=workspace, audit=logs, sandbox="landlock", watch_rules=True
    )
    with made.start_blocking_session() as session:
        assert session.exec("echo ran; : >.execbroker/rules/a.rules").stdout == b"ran\n"
        assert b"denied" in session.exec("touch marker").stderr
    assert not (workspace / "marker").exists()
