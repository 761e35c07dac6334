"""Yama's scopes, on the real kernel. These change the machine, so they run only in `test-vm`."""

import os
from pathlib import Path

import pytest

from support import execbroker, records

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")

pytestmark = pytest.mark.skipif(
    "execbroker_vm=1" not in Path("/proc/cmdline").read_text().split(),
    reason="needs the machine that `make test-vm` boots",
)


@pytest.mark.parametrize(
    ("scope", "sandbox", "gate", "advice"),
    [
        (2, "none", "trace", ""),
        (2, "bwrap", "shell", "sysctl kernel.yama.ptrace_scope=1"),
        (3, "none", "shell", "restart the machine"),
    ],
)
def test_root_gets_the_gate_that_works_and_the_fix(workspace, logs, scope, sandbox, gate, advice):
    assert os.getuid() == 0
    SCOPE.write_text(str(scope))
    options = ["--sandbox", sandbox, "--audit", logs]
    done = execbroker("run", *options, "-c", "/bin/echo ran; :", cwd=workspace)
    assert (done.returncode, done.stdout) == (0, b"ran\n"), done.stderr
    assert {record["gate"] for record in records(logs, "exec")} == {gate}
    assert advice in done.stderr.decode() if advice else not done.stderr
