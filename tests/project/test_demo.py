"""The demo, which is a newcomer's first sight of execbroker."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from execbroker.sandbox.backends.landlock import kernel_abi
from support import ROOT, require, script
from support.network import isolated


@pytest.fixture
def demo(scratch):
    """Run a copy of the demo, after one replacement in its rules."""
    require(shutil.which("bwrap") or kernel_abi(), "needs bubblewrap or Landlock")
    examples = shutil.copytree(ROOT / "examples", scratch / "examples")
    script(scratch / "bin" / "execbroker", f'exec "{sys.executable}" -m execbroker "$@"')
    env = {
        **os.environ,
        "PATH": f"{scratch / 'bin'}:{os.environ['PATH']}",
        "EXECBROKER_BASH": str(scratch / "no-patched-bash"),
    }

    def run(old="", new="", within=()):
        rules = examples / "demo.rules"
        rules.write_text(rules.read_text().replace(old, new))
        command = [*within, "bash", examples / "demo.sh"]
        return subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True)

    return run


@isolated
def test_the_demo_shows_each_verdict_and_leaves_home_alone(demo, home):
    done = demo()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Hello from a program built in the sandbox." in done.stdout
    direct, from_make = done.stdout.split("$ make pristine\n")
    assert "Execution denied: That discards work." in direct
    assert "Execution denied: That discards work." in from_make
    assert "ok: the escalated command wrote releases/hello" in done.stdout
    assert "curl may not connect to paste.example" in done.stderr
    assert "ok: undo brought hello.c back" in done.stdout
    assert "weaker" not in done.stdout
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("action", "complaint"), [("escalate", "this command fails"), ("deny", "this command succeeds")]
)
@isolated
@pytest.mark.heavy
def test_the_demo_fails_when_a_verdict_is_not_the_one_it_announces(demo, action, complaint):
    done = demo(f'action="{action}"', 'action="run"')
    assert done.returncode != 0
    assert complaint in done.stderr


@isolated
@pytest.mark.heavy
def test_the_demo_works_on_a_machine_without_bubblewrap(demo):
    require(kernel_abi(), "needs Landlock")
    within = []
    if bwrap := shutil.which("bwrap"):  # covered, in a mount namespace of the test's own
        within = [bwrap, "--dev-bind", "/", "/", "--ro-bind", os.devnull, os.path.realpath(bwrap)]
    done = demo(within=within)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.count("bubblewrap is not installed") == 1
    assert 'accepts the weaker sandbox, with sandbox = "landlock"' in done.stdout
    assert "ok: the stopped write left no file" in done.stdout


def test_set_up_does_not_insist_on_bubblewrap_where_there_is_landlock(tmp_path):
    require(kernel_abi(), "needs Landlock")
    packages = ROOT / "scripts/system-packages.sh"
    for name in {*re.findall(r"\bhave ([\w.+-]+)", packages.read_text()), "cc"} - {"bwrap"}:
        script(tmp_path / name, "")
    script(tmp_path / "apt-get", "exit 1")
    script(tmp_path / "sudo", "exit 1")
    script(tmp_path / "id", "echo 1000")
    script(tmp_path / "python", f'case "$2" in *ctypes*) exec "{sys.executable}" "$@"; esac')
    command = ["/bin/sh", packages, "python"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stderr.startswith("Optional") and done.stderr.endswith(" bubblewrap\n")
