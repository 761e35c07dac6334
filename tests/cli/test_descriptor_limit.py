"""The command line raises its own limit on descriptors, and no command inherits that."""

import pytest

from support import execbroker
from support.descriptors import escalate_at_once, limited

SHOW = "ulimit -Sn; ulimit -Hn"


def test_more_escalations_run_at_once_than_the_soft_limit_has_room_for(workspace, outside, gate):
    """Under a limit of 128, a session has room for 32. `make soak` tries 300 under 1,024."""
    escalate_at_once(48, 128, workspace, outside, gate)


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    "words",
    [("run", "-c", SHOW), ("run", "-c", f"env sh -c '{SHOW}'"), ("serve", "--", "sh", "-c", SHOW)],
)
def test_commands_keep_the_callers_limit(workspace, outside, words):
    (rules := outside / "rules").write_text('rule("env", action="escalate", children=["*"])')
    command, *rest = words
    done = execbroker(
        command, "--rules", rules, *rest, cwd=workspace, preexec_fn=limited(200, 4096)
    )
    assert done.stdout == b"200\n4096\n", done.stderr
