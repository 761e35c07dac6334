"""A grant widens one command's sandbox by what it names, and by nothing else."""

import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from execbroker import Grant, Verdict
from execbroker.base import locations
from execbroker.errors import SandboxError
from execbroker.sandbox import Workspace, Writable, default_profile, widen
from execbroker.sandbox.grants import granted_writable
from support import PYTHON, require, script

CONNECT = """import socket
family, address = TARGET
socket.socket(family).connect(address)
print("connected")
"""


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def server(make_server, outside, monkeypatch):
    """A server under which `granted COMMAND` runs a shell command with the grant."""
    stub = script(outside / "bin/granted", 'eval "$1"')
    monkeypatch.setenv("PATH", f"{stub.parent}:{os.environ['PATH']}")

    def server(grant, **options):
        def policy(request):
            if request.path == str(stub):
                return Verdict.escalate(grant=grant, children=["*"])
            return Verdict.run()

        return make_server(policy, **options)

    return server


@pytest.fixture
def run(server):
    return lambda text, **grant: server(Grant(**grant)).exec_blocking(text, timeout=30)


@pytest.fixture
def repository(workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    return workspace / ".git"


@pytest.fixture
def host_tmp():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def listen(outside):
    """Start a listener, and return a command that connects to it."""
    listeners = []

    def listen(family, address):
        listeners.append(listener := socket.socket(family))
        listener.bind(address)
        listener.listen()
        target = repr((int(family), listener.getsockname()))
        client = outside / f"connect{len(listeners)}.py"
        client.write_text(CONNECT.replace("TARGET", target))
        return f"{PYTHON} -IS {client}"

    yield listen
    for listener in listeners:
        listener.close()


def require_landlock(version):
    abi = subprocess.check_output([locations.native("execbroker-confine"), "--abi"])
    require(int(abi) >= version, f"needs Landlock ABI {version}")


def test_only_the_granted_command_writes_the_cache_and_nothing_else(run, home, outside):
    text = f"granted 'touch ~/.npm/a/one ~/x {outside}/x'; touch ~/.npm/a/two ~/x {outside}/x"
    result = run(text, write="~/.npm/a")
    assert os.listdir(home / ".npm/a") == ["one"], result.output
    assert not (home / "x").exists()
    assert not (outside / "x").exists()


def test_a_single_file_can_be_granted(run, outside):
    (outside / "file").touch()
    run(f"granted 'echo hi >{outside}/file; touch {outside}/x'", write="../outside/file")
    assert (outside / "file").read_text() == "hi\n"
    assert not (outside / "x").exists()


def test_a_variable_names_a_path_under_tmp(run, host_tmp, monkeypatch):
    monkeypatch.setenv("PLACE", str(host_tmp))
    (host_tmp / "other").touch()
    result = run(f"granted 'touch {host_tmp}/a/x; ls {host_tmp}'", write="$PLACE/a")
    assert (result.stdout, os.listdir(host_tmp / "a")) == (b"a\n", ["x"])


def test_an_unset_variable_grants_nothing(run, outside):
    result = run(f"granted 'touch {outside}/x; echo ran'", write=f"$NOT_SET{outside}")
    assert result.stdout == b"ran\n"
    assert not (outside / "x").exists()


@pytest.mark.promise(
    "A granted credential file or socket reaches only the granted command.",
    under="credential files are hidden",
)
@pytest.mark.parametrize("write", [[], ["~"]])
@pytest.mark.parametrize("read", ["~/.ssh", "~/.ssh/key"])
def test_read_uncovers_a_credential_read_only(run, home, read, write):
    script(home / ".ssh/key", "key", shebang="")
    script(home / ".netrc", "other", shebang="")
    text = "granted 'cat ~/.ssh/key ~/.netrc; echo x >~/.ssh/key'; cat ~/.ssh/key"
    assert run(text, read=read, write=write).stdout == b"key\n"
    assert (home / ".ssh/key").read_text() == "key\n"


def test_a_link_in_a_hidden_folder_still_leads_to_what_is_granted(run, home, host_tmp):
    (home / ".ssh").mkdir()
    (home / ".ssh/link").symlink_to(script(host_tmp / "key", "key", shebang=""))
    assert run("granted 'cat ~/.ssh/link'", read="~/.ssh/link").stdout == b"key\n"


def test_a_grant_of_home_spares_credentials_and_execbroker(run, home):
    script(home / ".ssh/key", "key", shebang="")
    script(locations.state_dir() / "key", "key", shebang="")
    folders = [locations.config_dir(), locations.data_dir(), locations.state_dir()]
    markers = [folder / "marker" for folder in (*folders, locations.cache_dir())]
    text = "; ".join(f"mkdir -p {marker}" for marker in markers)
    text += f"; cat ~/.ssh/key {locations.state_dir()}/key; mkdir -p ~/.config/tool"
    assert run(f"granted '{text}'", write="~").stdout == b""
    assert (home / ".config/tool").exists()
    assert not any(marker.exists() for marker in markers)


def test_a_grant_of_the_logs_folder_spares_the_log(run, logs):
    result = run(f"granted 'for f in {logs}/*; do test -w $f || echo shut; done'", write=logs)
    assert result.stdout == b"shut\n"


@pytest.mark.parametrize(
    ("field", "path", "why"),
    [
        ("write", "~/.config/execbroker/rules", "belongs to execbroker"),
        ("write", str(locations.PACKAGE), "belongs to execbroker"),
        ("read", "~/.local/state/execbroker", "belongs to execbroker"),
        ("read", f"/tmp/execbroker-{os.getuid()}", "belongs to execbroker"),
        ("read", "/tmp", "too wide"),
        ("read", "/proc/version", "of its own"),
        ("write", "link/new", "could re-point"),
        ("read", "link", "could re-point"),
        ("sockets", "link", "could re-point"),
        ("write", "$", "$NAME"),
        ("write", "../outside/bin/granted/x", "cannot be made"),
    ],
)
def test_a_bad_grant_starts_nothing(run, workspace, outside, field, path, why):
    (workspace / "link").symlink_to(outside)
    profile = default_profile(Workspace(str(workspace)), tmpdir=str(workspace))
    with pytest.raises(SandboxError, match=re.escape(why)):
        widen(profile, Grant(**{field: path}), Writable(profile).can_write)
    result = run("granted 'touch marker'", **{field: path})
    assert result.exit_code == 126
    assert why in result.stderr.decode()
    assert not (workspace / "marker").exists()
    assert not (outside / "new").exists()


@pytest.mark.parametrize(
    ("path", "config", "hooks"),
    [(".git", True, True), (".git/config", True, False), (".", False, False)],
)
def test_naming_a_protected_git_path_lifts_it(run, repository, path, config, hooks):
    run("granted 'git config a.b granted; touch .git/hooks/x'; touch .git/hooks/y", write=path)
    assert ("granted" in (repository / "config").read_text()) == config
    assert (repository / "hooks/x").exists() == hooks
    assert not (repository / "hooks/y").exists()


@pytest.mark.promise(
    "A granted credential file or socket reaches only the granted command.",
    under="credential files are hidden",
)
def test_only_the_granted_command_reaches_the_agent(run, listen, host_tmp, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(host_tmp / "agent"))
    agent = listen(socket.AF_UNIX, str(host_tmp / "agent"))
    other = listen(socket.AF_UNIX, str(host_tmp / "other"))
    result = run(f"granted '{agent}; {other}'; {agent}", sockets="$SSH_AUTH_SOCK")
    assert result.stdout == b"connected\n", result.output


@pytest.mark.promise(
    "A granted credential file or socket reaches only the granted command.",
    under="credential files are hidden",
)
@pytest.mark.parametrize("spelling", ["$SSH_AUTH_SOCK", "${SSH_AUTH_SOCK}"])
def test_a_granted_socket_brings_its_variable(run, listen, host_tmp, monkeypatch, spelling):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(host_tmp / "agent"))
    listen(socket.AF_UNIX, str(host_tmp / "agent"))
    text = "granted 'echo $SSH_AUTH_SOCK'; echo ${SSH_AUTH_SOCK-unset}"
    assert run(text, sockets=spelling).stdout.decode() == f"{host_tmp}/agent\nunset\n"
    assert run(text, network=True).stdout == b"\nunset\n"
    assert run(f"SSH_AUTH_SOCK=/other {text}", sockets=spelling).stdout == b"unset\n"


def test_the_caller_always_sees_why_a_grant_is_refused(run):
    result = run("for i in {1..30}; do granted true; echo $?; done", read="/tmp")
    assert result.stdout == b"126\n" * 30
    assert ["too wide" in line for line in result.stderr.decode().splitlines()] == [True] * 30


def test_only_the_granted_command_reaches_a_loopback_server(run, listen):
    connect = listen(socket.AF_INET, ("127.0.0.1", 0))
    assert run(f"granted '{connect}'; {connect}", network=True).stdout == b"connected\n"
    assert run(f"granted '{connect}'", write="~/x").stdout == b""


def test_the_network_brings_no_unix_sockets(run, listen, outside):
    require_landlock(9)
    abstract = listen(socket.AF_UNIX, f"\0{outside}")
    named = listen(socket.AF_UNIX, str(outside / "socket"))
    assert run(f"granted '{abstract}; {named}; echo ran'", network=True).stdout == b"ran\n"


def test_the_network_comes_with_the_resolver_and_tls_roots(run):
    text = "cat /etc/resolv.conf /etc/hosts /etc/ssl/certs/ca-certificates.crt | cksum"
    expected = subprocess.run(text, shell=True, capture_output=True, check=True).stdout
    assert run(f"granted '{text}'", network=True).stdout == expected


def test_the_reach_of_grants_is_what_they_write(workspace, home):
    grants = [Grant(write=["~/.npm", "$NOT_SET", "$"], read="~/.ssh")]
    reach = granted_writable(grants, Workspace(str(workspace)))
    assert (reach.can_write(home / ".npm/x"), reach.can_write(home / ".ssh")) == (True, False)
    assert not (home / ".npm").exists()
