"""The demo, which is a newcomer's first sight of execbroker."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, require, script


@pytest.fixture
def demo(scratch):
    """Run a copy of the demo, after one replacement in its rules."""
    require(shutil.which("bwrap"), "needs bubblewrap")
    examples = shutil.copytree(ROOT / "examples", scratch / "examples")
    script(scratch / "bin" / "execbroker", f'exec "{sys.executable}" -m execbroker "$@"')
    env = {
        **os.environ,
        "PATH": f"{scratch / 'bin'}:{os.environ['PATH']}",
        "EXECBROKER_BASH": str(scratch / "no-patched-bash"),
    }

    def run(old="", new=""):
        rules = examples / "demo.rules"
        rules.write_text(rules.read_text().replace(old, new))
        command = ["bash", examples / "demo.sh"]
        return subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True)

    return run


def test_the_demo_shows_each_verdict_and_leaves_home_alone(demo, home):
    done = demo()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Hello from a program built in the sandbox." in done.stdout
    direct, from_make = done.stdout.split("$ make pristine\n")
    assert "Execution denied: That discards work." in direct
    assert "Execution denied: That discards work." in from_make
    assert "ok: the escalated command wrote releases/hello" in done.stdout
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("action", "complaint"), [("escalate", "this command fails"), ("deny", "this command succeeds")]
)
def test_the_demo_fails_when_a_verdict_is_not_the_one_it_announces(demo, action, complaint):
    done = demo(f'action="{action}"', 'action="run"')
    assert done.returncode != 0
    assert complaint in done.stderr
