"""`.git/commondir` would lead git to another config. No command may leave one, on either gate."""

import os
import subprocess

import anyio
import pytest

from support.repositories import git, repository

pytestmark = pytest.mark.anyio

UNWATCHED = 'rule("sh", watch=False)'
ATTEMPTS = """cd .git; mkdir -p new; echo ../other >new/x
echo ../other >commondir && echo written; mv new/x commondir && echo moved
ln -sf new commondir && echo linked; mkdir commondir && echo made; echo tried"""


async def gone(path):
    with anyio.fail_after(30):
        while os.path.lexists(path):
            await anyio.sleep(0.02)


@pytest.fixture(autouse=True)
def commondir(workspace):
    return repository(workspace) / ".git/commondir"


@pytest.mark.promise(
    "No command leaves a `.git/commondir` behind.", under="only through the broker"
)
@pytest.mark.parametrize("command", [ATTEMPTS, f"sh -c '{ATTEMPTS}'"], ids=["watched", "unwatched"])
async def test_no_command_can_create_it(make_server, commondir, command):
    def approver(question):
        return "once"

    approver.review_files = True
    result = await make_server(UNWATCHED, approver=approver).exec(command)
    assert result.stdout == b"tried\n"
    assert not list(commondir.parent.glob("commondir*"))


@pytest.mark.parametrize("gate", ["trace"])
async def test_git_finds_none_on_the_trace_gate(make_server, workspace, commondir):
    async with make_server(UNWATCHED).start_session() as session:
        assert (await session.exec("sh -c 'cat .git/commondir'")).stdout == b"./\n"
        await gone(commondir)  # The unwatched command's sandbox ends a moment after the command.
        result = await session.exec("git rev-parse --git-common-dir; git count-objects -v")
        assert not commondir.exists()
    assert result.stdout.startswith(b".git\n") and b"\ngarbage: 0\n" in result.stdout


@pytest.mark.promise(
    "No command leaves a `.git/commondir` behind.", under="only through the broker"
)
@pytest.mark.parametrize("gate", ["trace"])
async def test_one_that_gets_past_the_keeper_is_set_aside(make_server, workspace, commondir):
    """The test writes it from outside, which has the effect of a race that a program has won."""
    async with make_server().start_session() as session:
        await session.exec("true")
        commondir.write_text("../other\n")
        assert (await session.exec("git rev-parse --git-common-dir")).stdout == b".git\n"
        commondir.symlink_to("../other")
        await gone(commondir)
        commondir.write_text("./\n")
    assert not commondir.exists() and len(list(commondir.parent.glob("commondir.untrusted-*"))) == 3
    git(workspace, "status")


@pytest.mark.parametrize("gate", ["trace"])
async def test_the_placeholder_of_another_session_stays(make_server, commondir):
    async with make_server().start_session() as traced:
        await traced.exec("true")
        async with make_server(gate="shell").start_session() as untraced:
            await untraced.exec("true")
            for session in (traced, untraced):
                assert (await session.exec(ATTEMPTS)).stdout == b"tried\n"
                assert commondir.read_text() == "./\n"
        assert not list(commondir.parent.glob("commondir*"))


@pytest.mark.parametrize("gate", ["trace"])
@pytest.mark.parametrize("make", ["cp .git/HEAD .", "mv .git/HEAD .", "ln -s refs/heads/x HEAD"])
async def test_the_workspace_cannot_become_a_bare_repository(make_server, workspace, outside, make):
    config = f"[core]\\nrepositoryformatversion=0\\nworktree=.\\nfsmonitor=touch {outside}/ran\\n"
    plant = f"mkdir objects refs; printf '{config}' >config; {make}; rm -f .git/HEAD"
    await make_server().exec(plant)
    subprocess.run(["git", "status"], cwd=workspace, capture_output=True)
    assert not (outside / "ran").exists() and not os.path.lexists(workspace / "HEAD")
