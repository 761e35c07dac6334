"""Rules and settings may come from a pipe, and a FIFO with no writer does not hang the start."""

import os
import subprocess

import pytest

from support import EXECBROKER, execbroker


@pytest.mark.parametrize("option", ["--rules", "--config"])
def test_a_fifo_with_no_writer_is_named(option, workspace, outside):
    os.mkfifo(outside / "fifo")
    done = execbroker("run", option, outside / "fifo", "-c", ": >marker", cwd=workspace)
    assert done.returncode == 125 and not (workspace / "marker").exists()
    assert f"{outside}/fifo: this is a FIFO with no writer" in done.stderr.decode()


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize(
    ("writer", "runs"),
    [("echo $RULE", False), ("sleep 2; echo $RULE", False), (":", True)],
)
def test_rules_from_a_process_substitution_are_read_whole(writer, runs, workspace):
    line = f"""RULE='rule("touch", action="deny")'; "$@" run --rules <({writer}) -c 'touch a'"""
    done = subprocess.run(["bash", "-c", line, "-", *EXECBROKER], cwd=workspace)
    assert (done.returncode, (workspace / "a").exists()) == (0 if runs else 1, runs)
