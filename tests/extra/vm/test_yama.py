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
    ("scope", "sandbox", "gate", "cause"),
    [
        (2, "none", "trace", ""),
        (2, "bwrap", "shell", "ptrace_scope is 2"),
        (3, "none", "shell", "until the machine restarts"),
    ],
)
def test_root_gets_the_gate_that_works_and_the_fix(workspace, logs, scope, sandbox, gate, cause):
    assert os.getuid() == 0
    SCOPE.write_text(str(scope))
    options = ["--sandbox", sandbox, "--audit", logs]
    if cause:
        done = execbroker("run", *options, "-c", "/bin/echo ran; :", cwd=workspace)
        assert (done.returncode, done.stdout) == (125, b"")
        assert cause in done.stderr.decode() and b"doctor --fix" in done.stderr
        options += ["--gate", gate]
    done = execbroker("run", *options, "-c", "/bin/echo ran; :", cwd=workspace)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ran\n", b"")
    assert {record["gate"] for record in records(logs, "exec")} == {gate}
