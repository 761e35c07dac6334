"""What a command installs in the home folder is its workspace's alone, and never escalates."""

import os
import re
import shutil
import sys
from functools import partial

import pytest

from execbroker import Settings, Verdict
from execbroker.bash import find_bash
from support import script

pytestmark = pytest.mark.anyio

PLANT = "printf '#!/bin/sh\\necho planted\\n' >new; chmod +x new; mv new"


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture(autouse=True)
def tool(home, monkeypatch):
    for name in (
        "CARGO_HOME",
        "GOPATH",
        "PYTHONUSERBASE",
        "npm_config_prefix",
        "NPM_CONFIG_PREFIX",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{os.environ['PATH']}")
    return script(home / ".local/bin/tool", 'echo real; test -z "$1" || touch "$1"')


def real_files(home):
    own = (home / ".cache", home / ".local/state")
    paths = [path for path in home.rglob("*") if not any(map(path.is_relative_to, own))]
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.promise(
    "What a command installs in the home folder stays with its workspace, and nothing that"
    " escalates runs it.",
    under="write only the workspace",
)
@pytest.mark.parametrize("read", [(), "~"])
async def test_only_the_workspace_finds_what_it_installs(
    make_server, home, outside, monkeypatch, read
):
    make_server = partial(make_server, read=read)
    for folder in (".cargo/bin", "go/src", "go/pkg", "nvm/lib/node_modules", ".local/notes"):
        (home / folder).mkdir(parents=True)
    script(home / "nvm/bin/node", "")
    # The last folder is missing, and so is go/bin.
    monkeypatch.setenv("PATH", f"{home}/nvm/bin:{os.environ['PATH']}:{home}/gobin")
    monkeypatch.setenv("GOBIN", f"{home}/gobin")
    before, folders = real_files(home), ".local/lib .cargo/bin go/bin nvm/lib gobin"
    install = f"cd; for f in {folders} go/src .local/notes; do mkdir -p $f; echo $f >$f/x; done"
    said = (await make_server().exec(install)).stderr
    assert re.findall(rb"(\S+)/x: (?:Read-only|Permission)", said) == [b"go/src", b".local/notes"]
    look = f"cd; for f in {folders}; do cat $f/x; done"
    assert (await make_server().exec(look)).stdout.decode().split() == folders.split()
    assert (await make_server(workspace=outside).exec(look)).stdout == b""
    assert real_files(home) == before


async def test_the_users_program_escalates_until_it_is_replaced(make_server, outside):
    async with make_server('rule(["tool", "other"], action="escalate")').start_session() as session:
        assert (await session.exec(f"touch ~/.local/bin/x; tool {outside}/a")).stdout == b"real\n"
        for name in ("tool", "other"):
            result = await session.exec(f"{PLANT} ~/.local/bin/{name}; {name} {outside}/b")
            assert result.stdout == b"planted\n"
        await session.exec(f"ln -sf {shutil.which('touch')} ~/.local/bin/tool; tool {outside}/c")
    assert os.listdir(outside) == ["a"]


@pytest.mark.promise(
    "What a command installs in the home folder stays with its workspace, and nothing that"
    " escalates runs it.",
    under="write only the workspace",
)
@pytest.mark.parametrize("grant", ["None", "grant(network=True)", 'grant(secrets=["A_TOKEN"])'])
async def test_nothing_that_escalates_takes_code_from_there(make_server, outside, grant):
    outer = script(outside / "outer", ". ~/.local/bin/tool; . ~/.local/bin/other")
    rules = f'rule(["outer", "tool"], action="escalate", ask=True, grant={grant})'
    result = await make_server(rules, approver=lambda question: "once").exec(
        f"{PLANT} ~/.local/bin/tool; {PLANT} ~/.local/bin/other; other; {outer}; tool"
    )
    assert result.stdout == b"planted\nreal\nreal\n"


@pytest.mark.promise(
    "What a command installs in the home folder stays with its workspace, and nothing that"
    " escalates runs it.",
    under="write only the workspace",
)
async def test_secrets_and_our_own_files_stay_out_of_reach(make_server, home):
    make_server, ours = partial(make_server, read="~"), home / ".local/share/execbroker/bash"
    # An earlier session leaves a link, and a folder of its own, where mounts will be needed.
    (home / ".local/share/uv").mkdir(parents=True)
    earlier = "cd ~/.local/share; rmdir uv; mkdir uv; ln -s /tmp execbroker; ln -s /tmp gem"
    assert (await make_server().exec(earlier)).exit_code == 0
    script(ours, "real", shebang=None)
    for name in ("uv/credentials/a", "gem/credentials", "keyrings/a"):
        script(home / ".local/share" / name, "dummy-secret", shebang=None)
    result = await make_server().exec(
        """cd ~/.local; touch share/new || exit
        for path in share share/uv share/gem share/execbroker state state/execbroker; do
            perl -e 'rename $ARGV[0], "moved" and print "moved $ARGV[0]\n"' $path; done
        echo planted >share/execbroker/bash; touch state/execbroker/x && echo touched
        grep -r dummy-secret .; ls -A state/execbroker; cat share/execbroker/bash"""
    )
    assert result.stdout == b"real\n"


async def test_paths_settings_hold_in_such_a_folder(make_server, home):
    make_server, share = partial(make_server, read="~"), home / ".local/share"
    for name in ("open", "kept"):
        (share / name).mkdir(parents=True)
    paths = 'paths = {write = ["~/.local/share/open"], protect = ["~/.local/share/kept"]}'
    server = make_server(settings=Settings.parse(paths))
    result = await server.exec("cd ~/.local/share; touch x open/x kept/x; ls x */x")
    assert result.stdout == b"open/x\nx\n" and list(share.rglob("x")) == [share / "open/x"]

    server = make_server(settings=Settings.parse('paths.hide = ["~/.local/share/*/later"]'))
    async with server.start_session() as session:
        await session.exec("true")
        script(share / "kept/later", "dummy-secret", shebang=None)
        result = await session.exec("cat ~/.local/share/kept/later")
    assert (result.exit_code, result.stdout) == (1, b"")


@pytest.mark.parametrize("pattern", ["~/.local/bin/later", "~/.local/*/lat*"])
async def test_a_protected_path_that_is_missing_cannot_be_created(make_server, home, pattern):
    (home / ".cargo/bin").mkdir(parents=True)
    server = make_server(settings=Settings.parse(f'paths.protect = ["{pattern}"]'))
    result = await server.exec("cd; touch {.local,.cargo}/bin/later; ls {.local,.cargo}/bin/later")
    assert result.stdout == b".cargo/bin/later\n"


async def test_a_workspaces_own_protected_paths_cost_no_layer(make_server, home):
    (project := home / "go/src/project").mkdir(parents=True)
    settings = Settings.parse('paths = {protect = ["deploy"], read = ["~"]}')
    server = make_server(workspace=project, settings=settings)
    result = await server.exec("mkdir deploy ~/go/bin; ls -d deploy; cd ~/go; ls -d bin")
    assert result.stdout == b"bin\n"


async def test_the_sessions_own_shell_cannot_be_replaced(make_server, home):
    (home / ".local/bin/bash").symlink_to(shutil.which("bash"))
    await make_server().exec(f"{PLANT} ~/.local/bin/bash")
    assert (await make_server().exec("echo real")).stdout == b"real\n"


async def test_a_bash_that_the_user_installs_later_cannot_be_replaced_either(make_server, home):
    async with make_server().start_session() as session:
        await session.exec("true")
        shutil.copy(shutil.which("bash"), home / ".local/bin")
        assert (await session.exec(f"{PLANT} ~/.local/bin/bash")).exit_code == 0
        assert (await session.exec("echo real")).stdout == b"real\n"


async def test_a_link_on_the_way_to_the_own_shell_is_safe(make_server, home, tool):
    tool.parent.rename(home / "dotfiles")
    (home / "dotfiles/bash").symlink_to(shutil.which("bash"))
    (home / ".local/bin").symlink_to(home / "dotfiles")
    async with make_server(read="~").start_session() as session:
        await session.exec(
            f"set -e; rm ~/.local/bin; mkdir ~/.local/bin; {PLANT} ~/.local/bin/bash"
        )
        assert (await session.exec("echo real; ~/.local/bin/bash")).stdout == b"real\nplanted\n"


@pytest.mark.parametrize("gate", ["shell"])
async def test_a_link_to_the_patched_shell_is_safe(make_server, home, workspace, monkeypatch):
    (link := home / ".local/bin/patched").symlink_to(find_bash())
    monkeypatch.setenv("EXECBROKER_BASH", str(link))
    assert (await make_server().exec(f"ln -sf {shutil.which('bash')} {link}")).exit_code == 0
    await make_server('rule("touch", action="deny")').exec("touch marker")
    assert not (workspace / "marker").exists()


async def test_a_running_session_finds_what_the_user_installs_outside(make_server, home, tool):
    async with make_server().start_session() as session:
        assert (await session.exec("later; tool")).stdout == b"real\n"
        script(home / ".local/bin/later", "echo later")
        tool.unlink()
        script(tool, "echo upgraded")
        assert (await session.exec("later; tool")).stdout == b"later\nupgraded\n"


async def test_a_command_finds_what_an_escalated_one_wrote_there(make_server, home, outside):
    (data := home / ".local/lib/app").mkdir(parents=True)
    (data / "replaced").write_text("old\n")
    save = script(outside / "save", f"cd {data}; echo new >x; mv x replaced; echo made >added")
    look = f"cat {data}/replaced {data}/added"
    result = await make_server('rule("save", action="escalate")').exec(f"{look}; {save}; {look}")
    assert result.stdout == b"old\nnew\nmade\n"


async def test_the_users_python_runs_scripts_unjudged_until_it_is_replaced(make_server, home):
    (python := home / ".local/bin/own-python").symlink_to(os.path.realpath(sys.executable))
    strict = make_server(lambda _: Verdict.deny("judged"))
    assert (await strict.exec_code("print(1)", python=python.name)).stdout == b"1\n"
    await make_server().exec(f"{PLANT} {python}")
    result = await strict.exec_code("print(1)", python=python)
    assert result.stdout == b"" and b"judged" in result.stderr


async def test_what_the_user_changes_outside_replaces_a_commands_copy(make_server, home, tool):
    async with make_server().start_session() as session:
        await session.exec(f"{PLANT} ~/.local/bin/tool; {PLANT} ~/.local/bin/other")
        assert (await session.exec("tool")).stdout == b"planted\n"
        tool.unlink()
        script(tool, "echo upgraded")
        assert (await session.exec("tool; other")).stdout == b"upgraded\nplanted\n"
        assert (await session.exec("rm ~/.local/bin/tool; tool")).exit_code == 127
    assert (await make_server().exec("tool")).exit_code == 127
    script(tool, "echo edited")
    assert (await make_server().exec("tool; other")).stdout == b"edited\nplanted\n"


@pytest.mark.parametrize("read", [(), "~"])
async def test_a_write_to_an_applications_data_is_refused(make_server, home, read):
    names = "share/app/notes share/app.db state/app/history"
    for name in names.split():
        script(home / ".local" / name, "real", shebang=None)
    text = f"for f in {names} share/app/new; do echo x >~/.local/$f && echo $f; done"
    result = await make_server(read=read).exec(text)
    assert result.stdout == b"" and "may not write" in result.hint
    install = "mkdir ~/.local/share/new && echo x >~/.local/share/new/x"
    assert (await make_server(read=read).exec(install)).exit_code == 0


async def test_a_session_is_told_once_that_an_install_is_only_its_workspaces(make_server, home):
    (home / ".local/lib/site-packages").mkdir(parents=True)
    async with make_server().start_session() as session:
        running = "cd ~/.local/lib/site-packages; mkdir __pycache__; touch __pycache__/a .lock"
        assert (await session.exec(running)).stderr == b""
        result = await session.exec(f"{PLANT} ~/.local/bin/a; {PLANT} ~/.local/bin/b")
    assert result.stderr.count(b"sandboxed commands will see the changes in '~/.local/bin'") == 1
