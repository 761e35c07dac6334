"""The container backend, on a real Podman."""

import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from execbroker import BrokerError, EscalateServer, ExpiredError, Policy, Settings, Verdict
from execbroker.sandbox import choose_backend
from support import EXECBROKER, execbroker, records, require, script, wait_until
from support.undoing import snapshot


@pytest.fixture
def config(image, scratch):
    def write(**settings):
        settings = {"sandbox": "container", "image": image, "engine": "podman"} | settings
        path = scratch / "config.toml"
        path.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        return path

    return write


@pytest.fixture
def server(config, workspace, logs):
    def make(policy="", workspace=workspace, gate="trace", **settings):
        policy = Policy.parse(policy) if isinstance(policy, str) else policy
        settings = Settings.load(config(**settings))
        return EscalateServer(policy, workspace=workspace, audit=logs, gate=gate, settings=settings)

    return make


@pytest.fixture
def tools(outside, monkeypatch):
    """A folder on the host's PATH."""
    monkeypatch.setenv("PATH", f"{outside}:{os.environ['PATH']}")
    return outside


@pytest.fixture
def sleeper(config, workspace):
    """Starts `execbroker run`, and returns once its command runs."""
    started = []

    def start(**settings):
        options = ["--config", config(**settings), "-c", "touch began; sleep 100"]
        started.append(
            subprocess.Popen(
                [*EXECBROKER, "run", *options],
                cwd=workspace,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
        )
        wait_until((workspace / "began").exists)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def containers(workspace):
    label = f"--filter=label=execbroker.workspace={workspace}"
    listing = ["podman", "ps", "--all", label, "--format={{.Names}}"]
    return subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.promise(
    "A command has the image's files and no privilege.", under="write only the workspace"
)
def test_a_command_has_the_images_files_and_no_privilege(server, workspace, outside):
    result = server().exec_blocking(
        f"echo $PATH $BASH; touch made $TMPDIR/a $XDG_CACHE_HOME/a /tmp/a; test -e {outside};"
        "echo $?; touch /usr/a; echo $?; grep -E 'CapBnd|NoNewPrivs' /proc/self/status;"
        "ls /sys/class/net /.execbroker | grep -v :"
    )
    assert result.stdout.decode().split() == [
        *("/usr/bin:/bin:/.execbroker/bin", "/usr/bin/bash", "1", "1"),
        *("CapBnd:", "0" * 16, "NoNewPrivs:", "1"),
        *("bin", "lo"),  # and no socket is left to call
    ]
    assert result.stderr.count(b"\n") == 1
    assert (workspace / "made").stat().st_uid == os.getuid()
    assert not containers(workspace)


def test_an_image_without_bash_gets_its_sh(server, scratch):
    require(busybox := shutil.which("busybox"), "needs busybox-static")
    with tarfile.open(scratch / "small.tar", "w", dereference=True) as tar:
        tar.add(busybox, "bin/sh")
    subprocess.run(["podman", "import", "-q", scratch / "small.tar", "localhost/small"], check=True)
    result = server(image="localhost/small").exec_blocking("echo ${BASH-no bash}")
    assert result.output == b"no bash\n"


@pytest.mark.promise("The engine's variables stay outside.", under="credential files are hidden")
def test_the_engines_variables_stay_outside(server, monkeypatch):
    monkeypatch.setenv("DOCKER_CONTEXT", "mine")
    monkeypatch.setenv("ORDINARY", "kept")
    seen = server().exec_blocking(["env"]).stdout
    assert b"ORDINARY=kept" in seen
    assert b"DOCKER_" not in seen
    assert b"CONTAINERS_" not in seen


@pytest.mark.promise("Git's hooks and config are read-only.", under="only through the broker")
def test_gits_hooks_and_config_are_read_only(server, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    result = server().exec_blocking(
        "touch .git/hooks/new; (echo '#new' >>.git/config); mv .git moved;"
        "git -c user.name=a -c user.email=a@example.org commit -q --allow-empty -m first"
    )
    assert result.exit_code == 0, result.output
    assert not (workspace / ".git/hooks/new").exists()
    assert "#new" not in (workspace / ".git/config").read_text()


@pytest.mark.promise("Git's hooks and config are read-only.", under="only through the broker")
def test_a_config_that_the_host_replaces_never_becomes_writable(server, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with server().start_blocking_session() as session:
        session.exec("true")
        subprocess.run(["git", "-C", workspace, "config", "a.b", "c"], check=True)
        said = session.exec("test -w .git/config; echo $?; echo '#new' >>.git/config").stdout
    assert said == b"1\n"
    assert "#new" not in (workspace / ".git/config").read_text()


@pytest.mark.parametrize("gate", ["trace", "shell"])
def test_all_three_verdicts_take_effect_and_are_logged(server, gate, tools, workspace, logs):
    script(tools / "deploy", f'echo "$1" >{tools}/marker; exit 7')
    rules = 'rule("deploy", action="escalate")\nrule("touch", action="deny")'
    result = server(rules, gate=gate).exec_blocking("cat /dev/null; touch no; deploy now")
    assert result.exit_code == 7, result.output
    assert (tools / "marker").read_text() == "now\n"
    assert not (workspace / "no").exists()
    assert [(r["program"], r["action"], r["where"]) for r in records(logs, "exec")[1:]] == [
        ("/usr/bin/cat", "run", "sandbox"),
        ("/usr/bin/touch", "deny", None),
        (str(tools / "deploy"), "escalate", "host"),
    ]


@pytest.mark.promise(
    "What escalates is the machine's program, never the workspace's of that name.",
    under="choose its environment",
)
def test_an_escalation_runs_the_hosts_program_and_check_agrees(server, tools, logs):
    script(tools / "uname", "echo from the host")
    made = server('rule("uname", ["-a"], action="escalate")')
    assert made.exec_blocking("uname -a; uname -s").stdout == b"from the host\nLinux\n"
    request, verdict = made.check(["uname", "-a"])
    record = records(logs, "exec")[1]
    assert (request.program, verdict.action) == (record["program"], record["action"])


def test_a_rule_may_name_the_hosts_program_by_path(server, outside):
    program = script(outside / "deploy", "echo deployed")
    rules = f'rule("{program}", action="escalate")\ndefault(action="deny")'
    assert server(rules).exec_blocking("deploy").output == b"deployed\n"


def test_a_stand_in_that_is_not_escalated_says_so(server, tools):
    script(tools / "deploy", f"touch {tools}/marker")
    result = server('rule("deploy", ["now"], action="escalate")').exec_blocking("deploy later")
    assert result.exit_code == 127
    assert b"deploy: not in the image" in result.stderr
    assert not (tools / "marker").exists()


def test_a_program_that_the_host_lacks_cannot_escalate(server):
    result = server('rule("absent-tool", action="escalate")').exec_blocking("absent-tool")
    assert result.exit_code == 126
    assert b"no program named absent-tool outside the container" in result.stderr


@pytest.mark.promise(
    "What escalates is the machine's program, never the workspace's of that name.",
    under="choose its environment",
)
def test_a_workspace_program_of_the_same_name_stays_inside(server, tools, workspace):
    script(tools / "deploy", "echo host")
    script(workspace / "deploy", f"echo own; touch {tools}/marker")
    assert server('rule("deploy", action="escalate")').exec_blocking("./deploy").stdout == b"own\n"
    assert not (tools / "marker").exists()


@pytest.mark.parametrize("agrees", [True, False])
def test_a_callable_policy_is_asked_about_the_hosts_program_too(server, tools, agrees):
    script(tools / "uname", "echo host")
    wanted = {"/usr/bin/uname", str(tools / "uname") if agrees else ""}
    result = server(
        lambda request: Verdict(action="escalate" if request.program in wanted else "run")
    ).exec_blocking("uname")
    assert (result.exit_code, result.stdout) == ((0, b"host\n") if agrees else (126, b""))


def test_a_shell_under_an_escalated_command_returns_to_the_container(server, tools, workspace):
    script(tools / "deploy", f"/bin/sh -c 'touch inside {tools}/marker'")
    server('rule("deploy", action="escalate")').exec_blocking("deploy")
    assert (workspace / "inside").exists()
    assert not (tools / "marker").exists()


def test_a_grant_widens_one_command(server, outside, workspace, logs):
    rules = f'rule("touch", action="escalate", grant=grant(write=["{outside}"]))'
    server(rules).exec_blocking(f"touch {outside}/granted; mkdir {outside}/not")
    assert os.listdir(outside) == ["granted"]
    assert records(logs, "exec")[1]["where"] == "grant"
    assert not containers(workspace)


def test_a_grant_to_read_leaves_credentials_hidden(server, home):
    for name in ("data/notes", ".config/gh/hosts.yml"):
        script(home / name, name, shebang="")
    rules = 'rule("cat", action="escalate", grant=grant(read=["~/data", "~/.config"]))'
    result = server(rules).exec_blocking("cat ~/data/notes ~/.config/gh/hosts.yml")
    assert result.stdout == b"data/notes\n", result.stderr


@pytest.mark.parametrize("name", ['a b:c,d"e', "a=b"])
def test_an_odd_workspace_name_works(server, scratch, name):
    (folder := scratch / name).mkdir()
    server(workspace=folder).exec_blocking("touch made")
    assert (folder / "made").exists()


def test_a_workspace_name_with_a_newline_is_refused(server, scratch):
    (folder := scratch / "a\nb").mkdir()
    with pytest.raises(BrokerError, match="cannot mount"):
        server(workspace=folder).exec_blocking("true")


def test_a_missing_image_is_named_with_its_fix(config, workspace):
    options = ["--config", config(image="localhost/absent"), "-c", "true"]
    done = execbroker("run", *options, cwd=workspace)
    assert done.returncode == 125
    assert b"podman pull localhost/absent" in done.stderr


def test_a_missing_engine_is_named_with_its_fix(server, outside, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(BrokerError, match="apt install podman"):
        patch.setenv("PATH", str(outside))
        server(engine="auto").exec_blocking("true")


def test_a_timeout_removes_the_container(server, workspace):
    assert server().exec_blocking("sleep 100", timeout=1).timed_out
    assert not containers(workspace)


@pytest.mark.promise(
    "The container ends with the broker, or at its lifetime.", page="guides/containers.md"
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_container_goes_with_the_broker(sleeper, workspace, number):
    process = sleeper()
    (name,) = containers(workspace)
    assert name.startswith(f"execbroker-{process.pid}-")
    process.send_signal(number)
    wait_until(lambda: not containers(workspace))


@pytest.mark.promise(
    "The container ends with the broker, or at its lifetime.", page="guides/containers.md"
)
def test_the_lifetime_ends_a_container_whose_broker_hangs(sleeper, workspace):
    process = sleeper(lifetime=4)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not containers(workspace))
    process.send_signal(signal.SIGCONT)
    assert process.wait(20) == 125
    assert b"lifetime of 4 s" in process.stderr.read()


def test_a_session_refuses_commands_after_its_lifetime(server):
    with server(lifetime=5).start_blocking_session() as session:
        with pytest.raises(ExpiredError, match="lifetime of 5 s") as during:
            session.exec("echo so far; sleep 100")
        assert during.value.result.stdout == b"so far\n"
        with pytest.raises(ExpiredError, match="lifetime of 5 s") as after:
            session.exec("true")
        assert after.value.result is None


def test_an_isolated_session_has_its_own_workspace_and_files(server, outside, workspace, home):
    with server().start_blocking_session(workspace=outside, isolate=True) as session:
        session.write_file("new/note", b"hello")
        assert session.exec("cat new/note").stdout == session.read_file("new/note") == b"hello"
        assert session.exec(f"[ -e {workspace} ] || [ -e {home}/.cache ]").exit_code == 1
        assert session.exec("[ -e /usr/bin/podman ]").exit_code == 1  # /usr is the image's.


def test_exec_code_uses_the_images_python(server):
    source = "import os, sys; print(sys.executable, os.path.isdir('/.execbroker'))"
    assert server().exec_code_blocking(source).output == b"/usr/bin/python3 True\n"


def test_a_host_socket_in_the_workspace_is_shut_unless_doctor_says_not(server, image, workspace):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(workspace / "s"))
        listener.listen()
        source = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('s') == 0)"
        connected = server().exec_code_blocking(source).stdout
    gaps = choose_backend("container", settings=Settings(image=image, engine="podman")).gaps()
    assert connected.decode() == f"{any('in the workspace accept' in gap for gap in gaps)}\n"


@pytest.mark.parametrize("rootless", [False, True])
def test_dockers_client_asks_for_a_confined_container(server, scratch, monkeypatch, rootless):
    """The real client and a mock daemon, which refuses to create: no Docker container is run."""
    require(shutil.which("docker"), "needs Docker's client")
    asked = {}

    class Daemon(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Api-Version", "1.44")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            security = ["name=rootless"] * rootless
            self.answer(200, {"Id": "sha256:" + "a" * 64, "SecurityOptions": security})

        def do_POST(self):
            asked.update(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(500, {"message": "only a mock"})

        def log_message(self, *_):
            pass

    (folder := scratch / 'a b:c,d"e').mkdir()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{scratch}/mock")
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    with socketserver.UnixStreamServer(f"{scratch}/mock", Daemon) as daemon:
        threading.Thread(target=daemon.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(BrokerError, match=r"docker cannot start .*only a mock"):
                server(workspace=folder, engine="docker").exec_blocking("true")
        finally:
            daemon.shutdown()
    host = asked["HostConfig"]
    assert asked["User"] == ("0:0" if rootless else f"{os.getuid()}:{os.getgid()}")
    assert not asked["Env"]
    assert (host["NetworkMode"], host["CapDrop"]) == ("none", ["ALL"])
    assert (host["ReadonlyRootfs"], host["AutoRemove"], host["Init"]) == (True, True, False)
    assert host["UsernsMode"] == ("" if rootless else "host")
    assert "no-new-privileges" in host["SecurityOpt"]
    assert {"Type": "bind", "Source": str(folder), "Target": str(folder)} in host["Mounts"]


def test_a_command_in_a_container_is_undone(config, workspace):
    (workspace / "src").mkdir()
    (workspace / "src/small").write_text("one\n")
    (workspace / "src/large").write_bytes(os.urandom(300_000))
    (workspace / "notes").write_text("one\n")
    before = snapshot(workspace)
    command = "rm -r src; sed -i s/one/1/ notes; echo >new"
    done = execbroker("run", "--config", config(), "-c", command, cwd=workspace)
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(workspace)) == ["new", "notes"]
    assert execbroker("undo", cwd=workspace).returncode == 0
    assert snapshot(workspace) == before
