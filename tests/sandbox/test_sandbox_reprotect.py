"""A protected file that is replaced from outside is protected again, or the sandbox ends."""

import subprocess

import anyio
import pytest

from execbroker import BrokerError, Grant, Verdict
from support import script

pytestmark = pytest.mark.anyio


@pytest.fixture
def workspace(scratch):
    path = scratch / "work space"  # the mount table escapes this
    subprocess.run(["git", "init", "-q", path], check=True)
    return path


def escalating(name, grant=None):
    def policy(request):
        wanted = request.path.endswith(f"/{name}")
        return Verdict.escalate(grant=grant) if wanted else Verdict.run()

    return policy


@pytest.mark.parametrize("grant", [None, Grant(write=".git/config")])
async def test_config_is_read_only_as_soon_as_git_config_returns(make_server, workspace, grant):
    text = "for n in 1 2 3; do git config a.b$n c; echo '#agent' >>.git/config; done"
    async with make_server(escalating("git", grant)).start_session() as session:
        await session.exec(f"{text}; mv .git/config .git/old; mv .git old")
    config = (workspace / ".git/config").read_text()
    assert "b3 = c" in config
    assert "#agent" not in config


async def test_a_deleted_hooks_folder_cannot_be_filled_anew(make_server, workspace):
    async with make_server(escalating("rm")).start_session() as session:
        result = await session.exec(
            "rm -r .git/hooks && echo gone; mkdir -p .git/hooks; echo >.git/hooks/x"
        )
    assert result.stdout == b"gone\n"
    assert not (workspace / ".git/hooks/x").exists()


@pytest.mark.parametrize("keep_backup", [False, True])
async def test_what_the_user_replaces_is_covered_while_a_command_runs(
    make_server, workspace, home, keep_backup
):
    files = [workspace / ".git/config", script(home / ".pgpass", "old")]

    async def replace():
        while not (workspace / "started").exists():
            await anyio.sleep(0.01)
        for file in files:
            if keep_backup:
                file.rename(f"{file}~")
            script(file.with_name("new"), "#new", shebang="").rename(file)
        (workspace / "replaced").touch()

    text = """: >started; until [ -e replaced ]; do sleep 0.01; done
        while [ -w .git/config ] || [ -r ~/.pgpass ]; do sleep 0.01; done
        cat .git/config ~/.pgpass"""
    async with make_server(read="~").start_session() as session, anyio.create_task_group() as group:
        group.start_soon(replace)
        result = await session.exec(text, timeout=20)
    assert (result.exit_code, result.stdout) == (1, b"#new\n")
    assert b".pgpass: Permission denied" in result.stderr


async def test_the_sandbox_ends_if_a_path_cannot_be_protected_again(make_server, workspace):
    said = []
    async with make_server(on_notice=said.append).start_session() as session:
        await session.exec("true")
        (workspace / "link").symlink_to(script(workspace / "other", ""))
        (workspace / "link").rename(workspace / ".git/config")
        with pytest.raises(BrokerError, match="config: it is now a link"):
            await session.exec("touch marker")
    assert not (workspace / "marker").exists()
    assert "the sandbox was ended" in said[0]
