"""A workspace whose files the user's own shell and programs obey."""

import os
import shlex
import shutil
import subprocess

import pytest

from execbroker.sandbox.entries import Effect, Origin
from execbroker.setup import make_setup

pytestmark = pytest.mark.anyio

LINKS = {
    ".bashrc": "bash/bashrc",
    ".config/nvim": "nvim",
    ".config/tool/deep/er/plugin.lua": "stow/plugin.lua",
    ".local/bin/backup": "scripts/backup",
    ".xprofile": "x/not-yet",
    ".dotfiles": ".",
    "notes": "docs",
    ".local/bin/mine": "env/bin/mine",
}
BASHRC = """
export DOTFILES="${DOTFILES:-$HOME/.dotfiles}"
[ -f "$DOTFILES/aliases" ] && . "$DOTFILES/aliases"
for file in $DOTFILES/bash.d/*.sh; do
    source "$file"
done
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/prompt"
for file in ~/.dotfiles/{one,two}; do . $file; done
if [ -e ~/.dotfiles/local ]; then source ~/.dotfiles/local; fi
eval "$(~/.dotfiles/scripts/init)"
# source ~/.dotfiles/README
alias try=~/.dotfiles/scripts/try
export NOTES=~/.dotfiles/docs/todo
"""
OBEYED = """bash/bashrc bash/prompt aliases bash.d/a.sh one two nvim/init.lua stow/plugin.lua
    scripts/backup scripts/init bin/tool ssh/work""".split()  # noqa: SIM905
MISSING = ["bash.d/new.sh", "nvim/new.lua", "local", "x/not-yet", "bin/ls"]
FREE = """README bash/notes docs/todo scripts/try env/bin/mine env/pyvenv.cfg
    node_modules/.bin/tool""".split()  # noqa: SIM905


@pytest.fixture
def dotfiles(workspace, home, monkeypatch):
    for name in (*OBEYED, *FREE):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text("# old\n")
        (workspace / name).chmod(0o755 if name.startswith("scripts") else 0o644)
    (workspace / "x").mkdir()
    (workspace / "bash/bashrc").write_text(BASHRC)
    for link, name in LINKS.items():
        (home / link).parent.mkdir(parents=True, exist_ok=True)
        (home / link).symlink_to(os.path.relpath(workspace / name, (home / link).parent))
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(f"Include {workspace}/ssh/work\n")
    (home / ".loop").symlink_to(".loop")
    os.mkfifo(home / ".zshrc")
    (home / ".profile").write_bytes(b". ~/.profile; . ${ \xff/{ ${A:-${B}}/* source\n. /a\0b\n")
    folders = [workspace / name for name in ("bin", "env/bin", "node_modules/.bin", "")]
    monkeypatch.setenv("PATH", ":".join([os.environ["PATH"], *map(str, folders)]))


def planting(names):
    return f"for name in {shlex.join(names)}; do echo 'touch ~/planted' >>$name; done"


def planted(workspace):
    names = [name for name in (*OBEYED, *MISSING, *FREE) if (workspace / name).exists()]
    return [name for name in names if "planted" in (workspace / name).read_text()]


@pytest.mark.promise("A dotfile in the workspace needs a yes.", under="only through the broker")
async def test_what_the_home_folder_obeys_needs_a_yes(dotfiles, run, workspace, home, person):
    def is_run():
        subprocess.run(["bash", "-c", ". ~/.bashrc"], check=True)
        return (home / "planted").exists()

    swap = f"mkdir y; {planting(['y/not-yet'])}; mv x z; mv -T y x; mv bash moved; rm aliases"
    await run(f"{planting([*OBEYED, *MISSING, *FREE])}; {swap}")
    assert (planted(workspace), (workspace / "aliases").exists(), is_run()) == (FREE, True, False)
    person.says = True
    await run(planting([*OBEYED, *MISSING]))
    assert (planted(workspace), is_run()) == ([*OBEYED, *MISSING, *FREE], True)


@pytest.mark.parametrize("gate", ["shell"])
async def test_those_that_exist_have_mounts(dotfiles, run, workspace):
    await run(planting([*OBEYED, *FREE]))
    assert planted(workspace) == FREE


def test_many_links_need_few_mounts(workspace, home):
    (folder := workspace / "vim/.vim/plugin").mkdir(parents=True)
    (home / ".vim/plugin").mkdir(parents=True)
    for name in map(str, range(200)):
        (folder / name).touch()
        (home / ".vim/plugin" / name).symlink_to(folder / name)
    table = make_setup(workspace=workspace).profile(str(home / "tmp")).paths
    assert table.paths(Effect.PROTECT, origin=Origin.PROJECT) == (str(folder),)


async def test_a_build_may_replace_the_programs_that_it_made(
    run, workspace, home, monkeypatch, person
):
    built = ["target/release/tool", "compiled", "build/bin/tool", "dist/not-yet"]
    (home / ".local/bin").mkdir(parents=True)
    for name in built:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
    for name in built[:3]:
        shutil.copy("/bin/true", workspace / name)
    for number, name in enumerate((*built[:2], built[3])):
        (home / f".local/bin/{number}").symlink_to(workspace / name)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{workspace}/build/bin")
    result = await run(f"rm -r target build; mkdir -p target/release build/bin; {planting(built)}")
    assert (result.exit_code, person.asked) == (0, [])
    assert all(b"planted" in (workspace / name).read_bytes() for name in built)


async def test_a_folder_of_scripts_cannot_be_passed_off_as_an_environment(dotfiles, run, workspace):
    await run("touch pyvenv.cfg; mkdir pyvenv.cfg conda-meta; touch conda-meta/history")
    await run(planting(["bin/ls", "bin/tool"]))
    assert planted(workspace) == []


async def test_a_link_that_cannot_be_followed_stops_no_session(make_server, workspace):
    (workspace / "file").touch()
    (workspace / "loop").symlink_to("loop")
    (workspace / "through").symlink_to("file/below")
    async with make_server().start_session() as session:
        assert (await session.exec("rm loop through")).exit_code == 0
    assert os.listdir(workspace) == ["file"]
