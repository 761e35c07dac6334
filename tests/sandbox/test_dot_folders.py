"""A tool can make a folder of its own in the home folder, which only its workspace has."""

import os
import shutil
from pathlib import Path

import pytest

from execbroker import Settings
from support import script

pytestmark = pytest.mark.anyio

FOLDERS = "~/.tool/a ~/.config/tool ~/.cache/tool/b ~/.local/share/tool ~/.local/state/tool"


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def tool(home, monkeypatch):
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    body = f"for f in {FOLDERS}; do mkdir -p $f && echo run >>$f/runs || exit; done; cat $f/runs"
    return script(home / "bin/tool", body)


@pytest.mark.promise(
    "A tool's new dot folder stays with its workspace, and nothing that escalates sees it.",
    under="write only the workspace",
)
async def test_an_unknown_tool_keeps_its_files_for_one_workspace(make_server, home, scratch, tool):
    first, second = await make_server().exec("tool"), await make_server().exec("tool")
    assert (first.stdout, second.stdout) == (b"run\n", b"run\nrun\n")
    assert first.stderr.count(b"only this workspace") == 5 and second.stderr == b""
    (other := scratch / "other").mkdir()
    assert (await make_server(workspace=other).exec("tool")).stdout == b"run\n"
    script(home / "bin/look", "cat ~/.tool/a/runs")
    for grant in ("None", "grant(network=True)"):
        result = await make_server(f'rule("look", action="escalate", grant={grant})').exec("look")
        assert (result.exit_code, result.stdout) == (1, b"")
    assert not any(os.path.lexists(os.path.expanduser(path)) for path in FOLDERS.split())


async def test_such_a_folder_is_made_moved_and_removed_as_in_bash(make_server):
    steps = """cd; mkdir -m 750 .draft; stat -c %a .draft; mkdir .draft || echo exists
        echo a >.draft/a; mv .draft .tool; cat .tool/a; test -e .draft || echo moved
        rmdir .tool || echo full; rm -r .tool; test -e .tool || echo gone; mkdir .tool; ls -A .tool
        for n in 1 2 3 4; do (mkdir -p .both/$n && echo made) & done; wait; ls .both"""
    said = (await make_server().exec(steps)).stdout.decode().split()
    assert said == ["750", "exists", "a", "moved", "full", "gone", *["made"] * 4, *"1234"]


async def test_a_second_session_of_the_workspace_gets_it_too(make_server, tool):
    async with make_server().start_session() as one, make_server().start_session() as two:
        await two.exec("true")
        await one.exec("tool")
        assert (await two.exec("cat ~/.tool/a/runs")).stdout == b"run\n"


async def test_the_users_own_folder_stays_closed_unless_it_is_a_cache(make_server, home):
    for name in (".tool/a", ".config/tool/a", ".local/share/tool/a", ".cache/tool/a"):
        script(home / name, "dummy-secret", shebang=None)
    tries = "cd; for f in .tool .config/tool .local/share/tool .cache/tool; do"
    tries += " rm -f $f/a && echo removed; mkdir -p $f/new && echo $f; cat $f/a; done"
    assert (await make_server().exec(tries)).stdout == b".cache/tool\n"
    assert [path.name for path in home.rglob("tool/*")] == ["a"] * 3


async def test_nothing_else_can_be_made_there(make_server, home):
    server = make_server(
        settings=Settings.parse('paths = {hide = ["~/.vault"], protect = ["~/.k*"]}')
    )
    names = "plain .config/execbroker .vault .kept"
    result = await server.exec(f"cd; for f in {names}; do mkdir $f && echo $f; done; : >.file")
    assert (result.exit_code, result.stdout) == (1, b"")


async def test_a_program_in_such_a_folder_never_escalates(make_server, home, outside):
    script(home / ".cache/tool/touch", f"touch {outside}/marker")
    plant = "mkdir -p ~/.cache/tool && printf '#!/bin/sh\\necho own' >~/.cache/tool/touch"
    server = make_server('rule("touch", action="escalate")')
    result = await server.exec(f"{plant}; chmod +x ~/.cache/tool/touch; ~/.cache/tool/touch")
    assert result.stdout == b"own\n" and not (outside / "marker").exists()


async def test_a_known_cache_can_be_cleaned(make_server, home):
    script(home / ".cache/uv/a/b", "", shebang=None)
    result = await make_server().exec("rm -r ~/.cache/uv && mkdir -p ~/.cache/uv/c; ls ~/.cache/uv")
    assert (result.stdout, result.stderr) == (b"c\n", b"") and (home / ".cache/uv/a/b").exists()


@pytest.mark.parametrize("gate", ["shell"])
async def test_behind_the_shell_gate_the_home_folder_stays_read_only(make_server):
    result = await make_server().exec('mkdir ~/.tool || mkdir "$XDG_CACHE_HOME/tool" && echo cache')
    assert result.stdout == b"cache\n" and b"Read-only" in result.stderr


async def test_an_untraced_command_has_a_cache_too(make_server, home, outside):
    script(home / ".cache/uv/a", "users", shebang=None)
    body = """cache=${XDG_CACHE_HOME:-~/.cache}; mkdir -p $cache/new && echo run >>$cache/new/runs
        cat $cache/new/runs ${UV_CACHE_DIR:-$cache/uv}/a"""
    script(outside / "debugger", body)
    server = make_server('rule("debugger", watch=False)')
    result = await server.exec("debugger; debugger; XDG_CACHE_HOME=$PWD/own debugger; ls own")
    assert result.stdout.split() == b"run users run run users run new".split()
    assert not (home / ".cache/new").exists()


async def test_the_limit_is_explained(make_server, monkeypatch):
    monkeypatch.setattr("execbroker.filestops.dot_folders.MOST", 2)
    result = await make_server().exec("mkdir ~/.a ~/.b ~/.c")
    shutil.rmtree(next(Path(result.hint.rpartition("delete some from ")[2].strip()).iterdir()))
    assert (await make_server().exec("mkdir ~/.c")).exit_code == 0


async def test_a_folder_that_the_user_makes_later_is_not_shadowed(make_server, home):
    await make_server().exec("mkdir ~/.tool; echo inside >~/.tool/a")
    script(home / ".tool/a", "outside", shebang=None)
    result = await make_server().exec("cat ~/.tool/a || echo again >~/.tool/a")
    assert result.exit_code and result.stdout == b""


async def test_a_folder_that_several_processes_make_at_once_is_named_once(make_server):
    result = await make_server().exec("for n in {1..16}; do mkdir -p ~/.tool/$n & done; wait")
    assert result.stderr.count(b"only this workspace") == 1
