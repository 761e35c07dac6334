"""A session's /tmp is not the machine's, and no command silently takes one for the other."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support import execbroker, script

pytestmark = pytest.mark.anyio

CODEX = 'prefix_rule([["cat", "cp"]])'


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def machines():
    """A folder in the machine's /tmp."""
    path = Path(tempfile.mkdtemp(prefix="execbroker-test-", dir="/tmp"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def name():
    return f"execbroker-test-{os.urandom(8).hex()}"


@pytest.mark.parametrize("gate", ["trace", "shell"])
async def test_what_codex_allows_finds_the_sessions_files(make_server, name):
    async with make_server(CODEX).start_session() as session:
        for text in (
            *(f"echo hi >{each}/$f; cat {each}/$f" for each in ("/tmp", "/var/tmp", "/dev/shm")),
            "cd /tmp; cat $f",
            "ln -s /tmp/$f link; cat link",
            "echo hi >own; cp own /tmp/$f.new; head /tmp/$f.new",
            "echo hi >$TMPDIR/$f; cat $TMPDIR/$f",
        ):
            result = await session.exec(f"f={name}; {text}")
            assert (result.stdout, result.stderr) == (b"hi\n", b""), text
    assert not os.path.exists(f"/tmp/{name}.new")


async def test_it_still_escalates_for_a_file_that_only_the_machine_has(make_server, machines):
    (machines / "a").write_text("real")
    assert (await make_server(CODEX).exec(f"cat {machines}/a")).stdout == b"real"


@pytest.mark.parametrize("rules", [CODEX, 'rule("cp", action="escalate")'])
async def test_a_command_that_needs_both_sides_is_told_of_tmpdir(make_server, outside, name, rules):
    text = f"echo hi >FOLDER/{name}; cp FOLDER/{name} {outside}/copy"
    async with make_server(rules).start_session() as session:
        result = await session.exec(text.replace("FOLDER", "/tmp"))
        assert (
            result.exit_code and "use the workspace or $TMPDIR" in f"{result.stderr}{result.hint}"
        )
        assert not (outside / "copy").exists()
        assert (await session.exec(text.replace("FOLDER", "$TMPDIR"))).exit_code == 0
    assert (outside / "copy").read_text() == "hi\n"


def test_a_served_agent_is_told_where_to_put_a_file(workspace, outside, machines):
    """The agent's own writes stand for its file tools."""
    agent = script(
        outside / "agent",
        f"""echo hi >{machines}/x
        bash -c 'cat {machines}/x' 2>failed
        bash -c 'cat {machines}/x; true' 2>passed
        folder=$(sed -n 's/.*in the workspace or in //p' failed)
        echo hi >"$folder/x"; bash -c "cat $folder/x" """,
    )
    done = execbroker("serve", "--", agent, cwd=workspace)
    assert (done.returncode, done.stdout) == (0, b"hi\n"), done.stderr
    for name in ("failed", "passed"):
        assert len(re.findall("do not see the machine's", (workspace / name).read_text())) == 1
