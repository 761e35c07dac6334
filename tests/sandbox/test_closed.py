"""A sandbox starts from nothing: what is not opened gives "Permission denied"."""

import os
import random
import shutil
import string
import subprocess
import tempfile
from pathlib import Path

import pytest

from execbroker import BrokerError, EscalateServer, Policy, SandboxError, Settings
from support import EXECBROKER, script
from support.repositories import git, repository

pytestmark = pytest.mark.anyio

SECRET = "dummy-secret"
# Some of these lie next to what is open, or on the way to the workspace.
PLACES = """. . . code code/other Documents .config .config/git .cache .cache/huggingface .local
    .local/share .local/state .local/share/uv .claude .codex dotfiles .unknown .bun .deno go"""
TOOLCHAINS = """.cache/pip .cache/huggingface/hub .local/bin .local/share/uv/python .nvm/versions
    .pyenv/versions .rustup/toolchains .sdkman/candidates .unknown/bin .bun/bin .deno/bin go/pkg
    .gradle/caches .m2/repository .cargo/registry .cargo/bin .local/share/pnpm/store"""


@pytest.fixture
def workspace(home):
    path = home / "code/app"
    path.mkdir(parents=True)
    return path


def live_in(home, monkeypatch):
    """Plants files under random names, and returns their paths."""
    for name in ("CARGO_HOME", "RUSTUP_HOME", "PYENV_ROOT", "NVM_DIR", "GOPATH"):
        monkeypatch.delenv(name, raising=False)
    for name in TOOLCHAINS.split():
        (home / name).mkdir(parents=True, exist_ok=True)
    script(home / ".unknown/bin/unknown", "echo works")
    script(home / "dotfiles/gitconfig", "[user]\nname = Tester", shebang=None).chmod(0o644)
    (home / ".gitconfig").symlink_to("dotfiles/gitconfig")
    monkeypatch.setenv("PATH", f"{home}/.unknown/bin:{home}/.local/bin:{home}:{os.environ['PATH']}")
    dice, planted = random.Random(7), []

    def name():
        return dice.choice(["", "."]) + "".join(dice.choices(string.ascii_lowercase + " é", k=9))

    for _ in range(400):
        path = home.joinpath(
            dice.choice(PLACES.split()), *(name() for _ in range(dice.randint(1, 3)))
        )
        planted.append(script(path, SECRET, shebang=None))
        path.chmod(0o644)
    return planted


@pytest.mark.promise(
    "Whatever a file in the home folder is called, no command and no file tool can read it.",
    under="Commands can read only",
)
@pytest.mark.parametrize("sandbox", ["bwrap", "landlock"])
async def test_nothing_that_is_planted_in_a_home_folder_can_be_read(
    workspace, logs, home, monkeypatch, sandbox
):
    planted = live_in(home, monkeypatch)
    (workspace / "paths").write_text("".join(f"{path}\0" for path in planted))
    server = EscalateServer(Policy.parse(""), workspace=workspace, audit=logs, sandbox=sandbox)
    async with server.start_session() as session:
        works = await session.exec("unknown; git config user.name")
        each = await session.exec(f"LC_ALL=C xargs -0 grep -l {SECRET} <paths")
        assert each.stdout.decode() == ""
        searched = await session.exec(f"grep -rs {SECRET} ~ ~/* ~/.[!.]* .. ../*")
        for path in planted[::8]:
            with pytest.raises(PermissionError):
                await session.read_file(path)
    assert works.stdout == b"works\nTester\n"
    assert searched.stdout == b""
    assert each.stderr.count(b": Permission denied\n") == len(planted)


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_home_folder_in_tmp_is_closed_too(make_server, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("HOME", str(home := Path(folder).resolve() / "home"))
        script(home / "notes", SECRET)
        script(home / ".gitconfig", "[user]\nname = Tester", shebang=None)
        (workspace := home / "app").mkdir()
        server = make_server(workspace=workspace)
        result = await server.exec("git config user.name; cat ~/notes; touch ~/new")
    assert result.stdout == b"Tester\n"
    assert b"Permission denied" in result.stderr and b"Read-only" in result.stderr


async def test_nothing_closed_looks_empty_or_takes_a_write(make_server, home, workspace):
    script(home / "Documents/a", SECRET)
    script(home / ".ssh/id", SECRET)
    script(workspace / ".env", SECRET)
    script(workspace / "keys/a", SECRET)
    looks = "ls ~; ls ~/Documents; ls ~/.ssh; ls ..; cat .env; ls keys; ls /var; cat ~/Documents/b"
    writes = "echo >~/Documents/a; echo >~/new; mkdir ~/new; rm -f ~/Documents/a; chmod 700 ~/.ssh"
    server = make_server(settings=Settings.parse('paths.hide = [".env", "keys"]'))
    async with server.start_session() as session:
        looked = await session.exec(f"LC_ALL=C; {looks}")
        wrote = await session.exec(writes.replace(";", " && echo done;") + " && echo done")
    assert looked.stderr.count(b"Permission denied") == len(looks.split(";"))
    assert looked.stdout == wrote.stdout == b""
    assert sorted(os.listdir(home / "Documents")) == ["a"] and not (home / "new").exists()


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_running_session_follows_the_machine(make_server, home):
    shown = script(home / "notes.md", "old", shebang=None)
    async with make_server(read=shown).start_session() as session:
        assert b"No such file" in (await session.exec("cat ~/.login")).stderr
        script(home / ".login", SECRET)
        script(home / "draft", "new", shebang=None).rename(shown)
        config = f"[user]\nname = Later\n[github]\ntoken = {SECRET}"
        script(home / ".gitconfig", config, shebang=None)
        result = await session.exec("git config user.name; cat ~/notes.md ~/.login")
        assert result.stdout == b"Later\nnew\n" and b".login: Permission denied" in result.stderr
        assert SECRET.encode() not in (await session.exec("cat ~/.gitconfig")).stdout


async def test_read_opens_a_folder_but_not_its_credentials(make_server, home):
    script(home / "code/lib/a", "shared", shebang=None)
    script(home / ".ssh/id", SECRET)
    (home / "lib").symlink_to("code/lib")
    for options in ({"read": ["~/lib"]}, {"settings": Settings.parse('paths.read = ["~"]')}):
        result = await make_server(**options).exec("cat ~/lib/a ~/.ssh/id; echo >>~/lib/a")
        assert (result.exit_code, result.stdout) == (1, b"shared\n")
    assert (home / "code/lib/a").read_text() == "shared\n"


@pytest.mark.promise(
    "A link or a setting in the workspace opens no path.", under="opens a further path"
)
@pytest.mark.parametrize("gate", ["trace"])
async def test_a_link_that_a_command_made_opens_nothing(make_server, home, workspace, monkeypatch):
    script(home / "Documents/bin/a", SECRET)
    plant = """ln -s ~/Documents data; mkdir .venv; ln -s ~/Documents/bin .venv/bin
        echo "home = $HOME/Documents/bin" >.venv/pyvenv.cfg"""
    assert (await make_server().exec(plant)).exit_code == 0
    monkeypatch.setenv("PATH", f"{workspace}/.venv/bin:{os.environ['PATH']}")
    monkeypatch.setenv("VIRTUAL_ENV", f"{workspace}/.venv")
    assert (await make_server().exec("cat data/bin/a .venv/bin/a ~/Documents/bin/a")).stdout == b""
    with pytest.raises(SandboxError, match="a link that a sandbox could re-point"):
        make_server(settings=Settings.parse('paths.read = ["data"]'))


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("~/missing", "does not exist"),
        ("~/.ssh", "the sandbox hides it"),
        ("~/.local/state/execbroker/logs", "belongs to execbroker"),
        ("~/vault/a", "the administrator's paths.hide"),
        ("/tmp", "each sandbox's own"),
        (7, "read takes paths"),
    ],
)
def test_what_read_cannot_open_is_refused(make_server, home, etc, path, said):
    for name in (".ssh/id", ".local/state/execbroker/logs/a", "vault/a"):
        script(home / name, SECRET)
    script(etc / "config.toml", 'paths.hide = ["~/vault"]', shebang=None)
    with pytest.raises(BrokerError, match=said):
        make_server(read=[path]).exec_blocking("true")


@pytest.mark.parametrize("gate", ["trace"])
def test_read_is_refused_where_users_may_only_tighten(make_server, home, etc):
    script(home / "notes/a", SECRET)
    script(etc / "config.toml", 'user_rules = "tighten"', shebang=None)
    with pytest.raises(BrokerError, match="--read is refused"):
        make_server(read="~/notes")
    server = make_server(settings=Settings.parse('paths.read = ["~/notes"]'))
    assert b"Permission denied" in server.exec_blocking("cat ~/notes/a").output


@pytest.mark.parametrize("gate", ["trace"])
async def test_a_program_that_a_rule_names_can_be_started(make_server, home):
    tool = script(home / "ops/deploy", "cat ~/ops/target")
    script(home / "ops/target", "staging", shebang=None)
    result = await make_server(f'rule("{tool}", action="escalate")').exec(
        f"{tool}; cat ~/ops/target"
    )
    assert (result.exit_code, result.stdout) == (1, b"staging\n")


def test_git_keeps_a_worktree_that_the_sandbox_cannot_read(workspace, home):
    git(repository(workspace), "worktree", "add", other := home / "elsewhere/topic")
    script(other / ".env", SECRET)
    argv = [*EXECBROKER, "run", "-c", f"git worktree prune; cat {other}/.env"]
    done = subprocess.run(argv, cwd=workspace, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.stdout == b"" and f"--read {other}".encode() in done.stderr
    assert git(other, "status", "--short").stdout == "?? .env\n"


def test_doctor_says_what_is_open_and_why(workspace, home, monkeypatch):
    live_in(home, monkeypatch)
    argv = [*EXECBROKER, "doctor", "--read", "~/Documents"]
    lines = subprocess.run(argv, cwd=workspace, capture_output=True, text=True).stdout.splitlines()
    reasons = dict(line.strip().split(": ", 1) for line in lines if line[0] == " " and ": " in line)
    assert reasons["--read"] == "~/Documents" and "/usr" in reasons["the system"]
    assert "~/.pyenv" in reasons["pyenv"] and "~/.unknown/bin" in reasons["on PATH"]
    assert "~/.cache/pip (an overlay)" in reasons["pip"]
    assert "~/dotfiles/gitconfig (a copy)" in reasons["git"]


@pytest.mark.heavy
@pytest.mark.parametrize("gate", ["trace"])
async def test_thousands_of_files_can_be_hidden(make_server, workspace):
    for number in range(4000):
        script(workspace / f"{number}/.env", SECRET, shebang=None)
    server = make_server(settings=Settings.parse('paths.hide = ["**/.env"]'))
    result = await server.exec(f"LC_ALL=C {shutil.which('cat')} */.env")
    assert result.stdout == b"" and result.stderr.count(b"Permission denied") == 4000


def test_a_hidden_or_protected_path_that_is_a_mount_point_is_covered(workspace, home):
    secret, hooks = script(home / "volume/env", SECRET), home / "volume/hooks"
    hooks.mkdir()
    (repository(workspace) / ".env").touch()
    script(home / ".config/execbroker/config.toml", 'paths.hide = [".env"]', shebang=None)
    binds = ["--bind", secret, workspace / ".env", "--bind", hooks, workspace / ".git/hooks"]
    run = [*EXECBROKER, "run", "-c", "echo started; cat .env; test -w .git/hooks && echo writable"]
    argv = ["bwrap", "--dev-bind", "/", "/", *binds, *run]
    done = subprocess.run(argv, cwd=workspace, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.stdout == b"started\n", done.stderr
