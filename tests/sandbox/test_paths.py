"""`[paths]`, `--write`, the session's temporary folders, and what else a working day must see."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from execbroker import BrokerError, Settings
from execbroker.sandbox import system_files
from support import PYTHON, execbroker, require, script

GRANTED = 'rule("tee", action="escalate", grant=grant(network=True))'


@pytest.fixture
def gate():
    return "trace"


def paths(text):
    return Settings.parse(f"[paths]\n{text}")


@pytest.mark.promise(
    "`[paths]` protects and hides what it names, and a program in an added folder does not"
    " escalate.",
    under="write only the workspace",
)
def test_write_opens_a_folder_and_its_programs_stop_escalating(make_server, workspace, outside):
    tool = script(outside / "tool", "")
    execbroker("run", "--write", "../outside", "--", "touch", outside / "a", cwd=workspace)
    for name, options in {
        "b": {"write": outside},
        "c": {"settings": paths('write=["../outside"]')},
    }.items():
        server = make_server('rule("tool", action="escalate")', **options)
        server.exec_blocking(f"touch {outside}/{name} {outside}/../beside")
        assert server.check([str(tool)])[1].action == "run"
    assert sorted(os.listdir(outside)) == ["a", "b", "c", "tool"]
    assert not (outside.parent / "beside").exists()


@pytest.mark.promise(
    "`[paths]` protects and hides what it names, and a program in an added folder does not"
    " escalate.",
    under="write only the workspace",
)
@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("~", "your home folder"),
        ("/tmp", "other sessions"),
        ("missing", "does not exist"),
        ("link", "could re-point"),
        ("~/.config/execbroker", "belongs to execbroker"),
        ("~/.ssh", "hides it"),
    ],
)
def test_write_refuses(make_server, workspace, outside, home, monkeypatch, path, why):
    (workspace / "link").symlink_to(outside)
    (home / ".config/execbroker").mkdir(parents=True)
    (home / ".ssh").mkdir()
    monkeypatch.chdir(workspace)
    with pytest.raises(BrokerError, match=why):
        make_server(write=[path]).exec_blocking("true")


@pytest.mark.promise(
    "`[paths]` protects and hides what it names, and a program in an added folder does not"
    " escalate.",
    under="write only the workspace",
)
def test_protect_and_hide(make_server, workspace, home):
    kept = [workspace / name for name in ("deploy/a/run", "src/k.pem", "app/[id]")]
    for path in (*kept, workspace / ".env", home / "Documents/letter"):
        script(path, "text", shebang=None)
    settings = paths('protect=["deploy/**", "**/*.pem", "app/[id]"]\nhide=[".env", "~/Documents"]')
    result = make_server(settings=settings).exec_blocking(
        "cat .env ~/Documents/*; tee deploy/a/run deploy/new src/k.pem app/* src/free; mv src gone"
    )
    assert result.stdout == b"" and (workspace / "src/free").exists()
    assert {path.read_text() for path in kept} == {"text\n"}
    assert not (workspace / "deploy/new").exists()
    with pytest.raises(BrokerError, match=r"paths\.protect"):
        make_server(settings=paths('protect=["src"]'), sandbox="landlock").exec_blocking("true")


def test_protect_covers_paths_that_appear_later(make_server, workspace):
    settings = paths('protect=["deploy/**", "**/*.pem", "app/[id]", "conf/a"]')
    with make_server(settings=settings).start_blocking_session() as session:
        session.exec("mkdir src app conf node_modules $TMPDIR/d; touch $TMPDIR/d/a.pem")
        (workspace / "yours.pem").write_text("text")
        result = session.exec(
            """touch a.pem src/b.pem 'app/[id]' conf/a conf/b node_modules/c.pem src/pem
            mkdir deploy; ln -s src deploy; mv src/pem c.pem; mv $TMPDIR/d d
            echo x >yours.pem; rm -f yours.pem"""
        )
    files = {str(path.relative_to(workspace)) for path in workspace.rglob("*") if path.is_file()}
    assert files == {"yours.pem", "conf/b", "node_modules/c.pem", "src/pem"}
    assert not (workspace / "deploy").exists() and (workspace / "yours.pem").read_text() == "text"
    assert "protect under [paths]" in result.hint


def test_hide_covers_paths_that_appear_later(make_server, workspace, home):
    rules = 'rule("head", action="escalate", grant=grant(read=[".env"]))'
    server = make_server(rules, settings=paths('hide=[".env*", "~/Documents"]'))
    with server.start_blocking_session() as session:
        session.exec("echo plain >a; ln -s a .env.link")
        for path in (workspace / ".env", workspace / ".env.local", home / "Documents/letter"):
            script(path, "text", shebang=None)
        assert session.exec("cat a .env .env.local ~/Documents/*").stdout == b"plain\n"
        assert session.exec("head -q .env .env.local").stdout == b"text\n"


def test_a_command_with_a_tmp_of_its_own_is_reported_once(make_server):
    notices = []
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        rules = f'rule("cat", action="escalate", grant=grant(read=["{file.name}"]))'
        server = make_server(rules, on_notice=notices.append)
        assert server.exec_blocking(f"cat {file.name}; cat {file.name}").exit_code == 0
    assert len(notices) == 1 and file.name in notices[0] and "a /tmp of its own" in notices[0]


def test_nobody_is_told_to_create_a_lock_file(make_server):
    result = make_server().exec_blocking("git config --global a.b c")
    assert result.hint.endswith("run that command yourself, outside the sandbox")


def test_a_program_finds_its_own_cgroup(make_server):
    result = make_server().exec_blocking("cat /proc/self/cgroup")
    assert result.stdout == Path("/proc/self/cgroup").read_bytes()


def test_a_named_device_appears(make_server):
    others = [path for path in Path("/dev").glob("[a-e]*") if path.is_char_device()]
    others = [path for path in others if path.name != "console"]
    require(others, "this machine has only the usual devices")
    assert make_server().exec_blocking(f"test -c {others[0]}").exit_code == 1
    server = make_server(settings=paths(f'devices=["{others[0]}*"]'))
    assert server.exec_blocking(f"test -c {others[0]}").exit_code == 0


@pytest.mark.parametrize("folder", ["/tmp", "/var/tmp"])
def test_a_session_and_its_granted_commands_share_a_temporary_folder(make_server, scratch, folder):
    name, server = f"{scratch.name}-note", make_server(GRANTED)
    result = server.exec_blocking(
        f"cd $(mktemp -d -p {folder}) && echo a | tee here {folder}/{name} && cat here ../{name}"
    )
    assert (result.stdout, result.stderr) == (b"a\na\na\n", b"")
    assert not Path(folder, name).exists()
    assert server.exec_blocking(f"test -e {folder}/{name}").exit_code == 1


@pytest.mark.promise(
    "One sandbox cannot redirect another's mounts through the shared `/tmp`.",
    under="write only the workspace",
)
def test_the_way_to_a_mount_in_a_shared_folder_cannot_be_moved(make_server, scratch):
    with tempfile.TemporaryDirectory(dir="/tmp") as granted:
        script(Path(granted, "file"), "real", shebang=None)
        rules = f'rule("cat", action="escalate", grant=grant(read=["{granted}/file"]))'
        result = make_server(rules).exec_blocking(
            f'for top in {granted} {scratch} "${{TMPDIR%/*}}"; do mv $top $top.old && echo moved;'
            f" done; cat {granted}/file"
        )
    assert result.stdout == b"real\n"


def test_a_program_in_the_sessions_var_tmp_does_not_escalate(make_server, scratch):
    server = make_server('rule("tool", action="escalate")')
    assert server.check([f"{scratch}-other/tool"])[1].action == "run"


def test_a_socket_fits_under_pytests_tmp_path(make_server, workspace):
    (workspace / "test_it.py").write_text(
        "import socket\ndef test_with_a_name_as_long_as_pytest_keeps(tmp_path):\n"
        "    socket.socket(socket.AF_UNIX).bind(str(tmp_path / 'the-application.socket'))\n"
    )
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    result = make_server().exec_blocking([sys.executable, "-m", "pytest", "-q"], env=env)
    assert result.exit_code == 0, result.stdout


def test_path_entries_in_the_runtime_folder_stay(make_server, scratch, outside, monkeypatch):
    runtime = scratch / "runtime"
    script(outside / "bin/node", "echo chosen")
    script(runtime / "shims/other", "echo shim")
    script(runtime / "secret", "hidden", shebang=None)
    (runtime / "fnm").mkdir()
    (runtime / "fnm/1").symlink_to(outside)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
    monkeypatch.setenv("PATH", f"{runtime}/fnm/1/bin:{runtime}/shims:{os.environ['PATH']}")
    result = make_server().exec_blocking(f"node; other; cat {runtime}/secret")
    assert result.stdout == b"chosen\nshim\n"


def test_ssh_includes_a_file_of_roots(make_server, outside, monkeypatch):
    require(
        shutil.which("ssh") and os.path.exists(system_files.SYSTEM_CONFIG), "ssh is not installed"
    )
    config = script(outside / "ssh_config", f"Include {system_files.SYSTEM_CONFIG}", shebang=None)
    monkeypatch.setattr(system_files, "SYSTEM_CONFIG", str(config))
    result = make_server().exec_blocking(f"ssh -F {config} -G name.example")  # It only prints.
    assert result.exit_code == 0, result.stderr


def test_a_granted_venv_python_keeps_its_venv_and_says_nothing(make_server, workspace):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    rules = 'rule("python", action="escalate", writable=True, grant=grant(network=True))'
    ask = "python -c 'import sys; print(sys.prefix)'"
    result = make_server(rules).exec_blocking(f".venv/bin/{ask}; . .venv/bin/activate; {ask}")
    assert (result.stdout.decode(), result.stderr) == (f"{workspace}/.venv\n" * 2, b"")


def test_what_is_withheld_is_named_once_at_the_start(workspace, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:dummy@db.example/app")
    monkeypatch.setenv("SOME_TOKEN", "dummy")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:dummy@localhost:1")
    first, second = (execbroker("run", "-c", "echo ran >&2", cwd=workspace).stderr for _ in "12")
    notice, rest = first.split(b"\n", 1)
    assert b"get DATABASE_URL without the secret part, and do not get SOME_TOKEN." in notice
    assert b"dummy" not in notice and b"PROXY" not in notice
    assert rest == second == b"ran\n"
