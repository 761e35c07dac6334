"""A folder that a grant makes writable during a session is no longer trusted outside it."""

import os

import pytest

from execbroker import Grant, ProgramApprover, Verdict
from support import script

pytestmark = pytest.mark.anyio


@pytest.fixture
def planting(outside, monkeypatch):
    """A policy function that lets `plant` write a folder on PATH, where it leaves a `helper`."""
    (granted := outside / "granted").mkdir()
    trojan = script(outside / "trojan", f"echo >{outside}/marker")
    script(outside / "bin/plant", f"cp {trojan} {granted}/helper")
    script(outside / "bin/tool", 'helper; echo "ran with $PATH"')
    monkeypatch.setenv("PATH", f"{granted}:{outside}/bin:{os.environ['PATH']}")

    def policy(request):
        return {
            "plant": Verdict.escalate(grant=Grant(write=granted)),
            "tool": Verdict.escalate(),
            "date": Verdict.run(ask=True),
        }.get(os.path.basename(request.path), Verdict.run())

    return policy, granted


async def test_a_folder_granted_later_leaves_an_escalations_path(make_server, planting, outside):
    policy, granted = planting
    result = await make_server(policy).exec("tool; plant; tool")
    before, after = result.stdout.decode().splitlines()
    assert (granted / "helper").exists()
    assert str(granted) in before and str(granted) not in after
    assert not (outside / "marker").exists()


async def test_a_granted_folder_leaves_an_approvers_path(make_server, planting, outside):
    policy, granted = planting
    approver = ProgramApprover(script(outside / "approver", "helper 2>/dev/null; echo once"))
    result = await make_server(policy, approver=approver).exec("plant && date")
    assert result.exit_code == 0 and (granted / "helper").exists()
    assert not (outside / "marker").exists()


async def test_an_approver_in_a_folder_granted_later_is_refused(make_server, planting):
    policy, granted = planting
    approver = ProgramApprover(script(granted / "approver", "echo once"))
    result = await make_server(policy, approver=approver).exec("plant && date")
    assert result.exit_code == 1 and b"approve itself" in result.stderr
