"""A session with a policy function protects the rules files that the process holds."""

import os
import tempfile

import pytest

from execbroker import Policy, Verdict
from execbroker.sandbox.backends.landlock import kernel_abi
from support import require

pytestmark = pytest.mark.anyio


async def test_rules_behind_a_function_are_read_only(make_server, workspace):
    (rules := workspace / "agent.rules").write_text('rule("curl", action="deny")\n')
    policy = Policy.load(rules)
    result = await make_server(lambda request: policy(request)).exec("echo >agent.rules")
    assert result.exit_code != 0
    assert "curl" in rules.read_text()


def run_all(request):
    return Verdict.run()


@pytest.mark.parametrize("sandbox", ["bwrap", "landlock"])
async def test_rules_that_were_dropped_do_not_bind_a_function(make_server, workspace, sandbox):
    require(sandbox == "bwrap" or kernel_abi() > 0, "Landlock")
    (rules := workspace / "draft.rules").write_text("")
    Policy.load(rules)
    result = await make_server(run_all, sandbox=sandbox).exec("echo '# new' >draft.rules")
    assert result.exit_code == 0 and rules.read_text() == "# new\n"


async def test_the_fate_of_other_rules_does_not_stop_a_function(make_server, workspace):
    paths = [workspace / name for name in ("gone", "folder", "link", "loop", "later")]
    for path in paths:
        path.write_text("")
    others = Policy.load(*paths)
    gone, folder, link, loop, later = paths
    for path in (gone, folder, link, loop):
        path.unlink()
    folder.mkdir()
    link.symlink_to(workspace)
    loop.symlink_to(loop)
    async with make_server(run_all).start_session() as session:
        assert (await session.exec("touch gone folder/file")).exit_code == 0
        later.unlink()
        assert (await session.exec("touch marker")).exit_code == 0
    assert gone.exists() and (folder / "file").exists() and (workspace / "marker").exists()
    assert len(others.files) == len(paths)


async def test_other_rules_are_not_uncovered_for_a_function(make_server):
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as rules:
        print("# another customer's", file=rules, flush=True)
        os.chmod(rules.name, 0o700)  # as every file is on some mounts
        others = Policy.load(rules.name)
        result = await make_server(run_all).exec(["cat", *others.files])
    assert result.exit_code == 1 and result.stdout == b""
