"""How an approver's relative path counts against the workspace."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(("path", "status"), [("../yes", 0), ("sub/../../yes", 125)])
def test_a_path_may_leave_the_workspace_but_not_by_its_folders(scratch, path, status):
    workspace = scratch / "workspace"
    (workspace / "sub").mkdir(parents=True)
    (scratch / "yes").write_text("#!/bin/sh\necho once\n")
    (scratch / "yes").chmod(0o755)
    (scratch / "ask.rules").write_text('rule("touch", ask=True)')
    flags = ["--workspace", ".", "--rules", "../ask.rules", "--approve-with", path]
    command = [sys.executable, "-m", "execbroker", "run", *flags, "--", "touch", "marker"]
    assert subprocess.run(command, cwd=workspace, stdin=subprocess.DEVNULL).returncode == status
    assert (workspace / "marker").exists() == (status == 0)
