"""A command that fails on a closed path is told the flag that opens it, and that flag works."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from execbroker import Settings
from support import require, script
from support.repositories import git, repository

pytestmark = pytest.mark.anyio


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def workspace(home):
    path = home / "code/app"
    path.mkdir(parents=True)
    return path


@pytest.fixture
def lib(home):
    script(home / "code/lib/.env", "dummy-secret", shebang=None)
    return home / "code/lib"


async def follow(make_server, command):
    """Run a command that must fail, and again with what the hint names. Returns those paths."""
    failed = await make_server().exec(command)
    paths = re.findall(r"--read '?([^',]+)'?, or read = ", failed.hint or "")
    assert failed.exit_code and paths, failed
    again = await make_server(read=paths).exec(command)
    assert (again.exit_code, again.stdout) == (0, b"shared\n"), again
    return paths


@pytest.mark.heavy_after(4)
@pytest.mark.parametrize(
    "command",
    [
        "cat ../lib/data",
        "cat <~/code/lib/data",
        "cd ../lib && cat data",
        "cat ../lib/d*",
        "cat link/data",
        "../lib/tool",
        ". ../lib/tool",
        "python3 -c \"print(open('../lib/data').read(), end='')\"",
        "python3 main.py",
        "make -s",
    ],
)
async def test_the_hint_opens_what_a_command_named(make_server, workspace, lib, command):
    script(lib / "data", "shared", shebang=None)
    script(lib / "tool", "echo shared")
    (lib / "rules.mk").write_text("all:\n\t@echo shared\n")
    (workspace / "Makefile").write_text("include ../lib/rules.mk\n")
    (workspace / "main.py").write_text("print(open('..' + '/lib/data').read(), end='')")
    if "link" in command:
        (workspace / "link").symlink_to(lib)
    assert await follow(make_server, command) == [str(lib)]


@pytest.mark.parametrize(
    ("name", "text"),
    [("lib.pth", "{}"), ("__editable___lib_finder.py", "MAPPING = {{'shared': '{}/shared'}}")],
)
async def test_an_editable_install_names_only_its_source(make_server, workspace, lib, name, text):
    script(lib / "src/shared/__init__.py", "print('shared')", shebang=None)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    site = next(workspace.glob(".venv/lib/*/site-packages"))
    (site / name).write_text(text.format(lib / "src"))
    # This is what setuptools' finder comes to.
    load = "import runpy, __editable___lib_finder as f"
    load += "; runpy.run_path(f.MAPPING['shared'] + '/__init__.py')"
    script(workspace / "main.py", load if name.endswith(".py") else "import shared", shebang=None)
    [opened] = await follow(make_server, ".venv/bin/python main.py")
    assert opened.startswith(f"{lib}/src")


async def test_a_linked_package_is_named(make_server, workspace, lib):
    require(shutil.which("node"), "needs Node")
    script(lib / "index.js", "console.log('shared')", shebang=None)
    (workspace / "node_modules/@acme").mkdir(parents=True)
    (workspace / "node_modules/@acme/lib").symlink_to("../../../lib")
    assert await follow(make_server, "node -e 'require(\"@acme/lib\")'") == [str(lib)]


async def test_a_local_remote_and_borrowed_objects_are_named(make_server, workspace, lib):
    git(repository(lib).parent, "clone", "--shared", lib, workspace)
    assert await follow(make_server, "git fetch -q && echo shared") == [str(lib)]


async def test_an_unknown_tools_own_folder_is_named(make_server, home, outside):
    script(home / ".config/odd/settings", "shared", shebang=None)
    script(outside / "odd", "read -r line 2>/dev/null <~/.config/odd/settings && echo $line")
    assert await follow(make_server, "odd") == [str(home / ".config/odd")]


async def test_a_read_is_logged_where_it_is_known(make_server, home, logs):
    history = script(home / ".bash_history", "dummy-secret")
    result = await make_server().exec("cat ~/.bash_history; cat ~/missing; ls ~/code/app/none")
    assert [(each.kind, each.target) for each in result.denials] == [("read", str(history))]
    assert f"--read {history}," in result.hint
    records = [json.loads(line) for log in logs.iterdir() for line in log.read_text().splitlines()]
    files = [
        (each["change"], each["path"], each["refused"]) for each in records if "change" in each
    ]
    assert files == [("read", str(history), True)]


async def test_a_failure_that_has_another_cause_gets_no_hint(make_server, workspace, lib):
    repository(workspace)
    git(workspace, "remote", "add", "origin", lib)
    result = await make_server().exec("echo ../lib; git show nothing; cat none")
    assert result.exit_code and result.hint is None


async def test_the_hint_for_a_write_in_a_closed_folder_works(make_server, lib):
    command = "mkdir -p ../lib/a/b && echo new >../lib/a/b/c"
    hint = (await make_server().exec(command)).hint
    assert re.findall(r"--(\w+) (\S+),", hint) == [("write", str(lib))]
    assert (await make_server(write=lib).exec(command)).exit_code == 0


async def test_a_closed_current_folder_is_explained(make_server, lib):
    result = await make_server().exec("true", cwd=lib)
    assert result.exit_code == 126 and b"open it with --read" in result.stderr
    assert (await make_server(read=[lib]).exec("true", cwd=lib)).exit_code == 0


async def test_no_hint_sends_the_user_astray(make_server):
    server = make_server(settings=Settings.parse('paths.protect = ["a/b"]'))
    result = await server.exec("touch ~/_tmp_15_1a0b82b4; ln -s x a")
    assert "would change a protected path" in result.hint and "--write" not in result.hint
