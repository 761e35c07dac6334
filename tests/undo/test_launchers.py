"""Changes to the ignored files that the user's own shell and tools run."""

import json
import subprocess

import pytest

from execbroker.cli.main import main
from support import PYTHON
from support.undoing import undo


@pytest.fixture
def gate():
    return "trace"


@pytest.fixture
def named(workspace, capsys):
    """The paths with which `changes` begins."""

    def run():
        capsys.readouterr()
        assert main(["changes", "--workspace", str(workspace)]) == 0
        lines = capsys.readouterr().out.splitlines()[2:]
        paths = [line.split()[1].rstrip(",") for line in lines if line.startswith("  check ")]
        assert all(line.startswith("  check ") for line in lines[: len(paths)])
        return paths

    return run


@pytest.fixture
def installed(workspace):
    script = f"""git init -q; printf '.venv\\nnode_modules\\n' >.gitignore
        {PYTHON} -m venv --without-pip .venv; ln -s $(echo .venv/lib/*/site-packages) site
        mkdir -p node_modules/{{.bin,tool}}; echo old >node_modules/tool/cli.js
        ln -s ../tool/cli.js node_modules/.bin/tool"""
    subprocess.run(["bash", "-ec", script], cwd=workspace, check=True)
    return (workspace / "site").readlink()


def test_what_another_program_changes_is_named_first(installed, make_server, workspace, named):
    with make_server().start_blocking_session() as session:
        session.exec("""
            echo 'echo >node_modules/.bin/git' >pip; sh pip; echo >>node_modules/.bin/tool
            sed -i 1d .venv/bin/activate; echo 'import os' >site/a.pth; echo >site/sitecustomize.py
            echo >site/plain.py; echo >node_modules/tool/a; mkdir bin; echo >bin/mine
            echo >.venv/bin/brief; rm .venv/bin/brief .venv/bin/activate.csh""")
    skipped = ["node_modules/.bin/git", "node_modules/tool/cli.js"]
    hooks = [f"{installed}/a.pth", f"{installed}/sitecustomize.py"]
    assert named() == [".venv/bin/activate", *skipped, *hooks]
    assert undo(workspace) == 0
    assert named() == skipped


def test_a_folder_that_is_moved_into_place_counts(installed, make_server, named):
    with make_server().start_blocking_session() as session:
        session.exec("mkdir a b; echo >a/git; echo >b/activate; rm -r node_modules/.bin .venv/bin")
        session.exec("mv a node_modules/.bin; mv b .venv/bin")
    assert named() == ["node_modules/.bin", ".venv/bin"]


def test_run_says_so_when_it_ends(installed, workspace, capfd, monkeypatch):
    monkeypatch.chdir(workspace)
    assert main(["run", "-c", "echo >>.venv/bin/activate # \x1b[2J"]) == 0
    said = capfd.readouterr().err
    assert said.startswith("execbroker: check .venv/bin/activate, ") and "\x1b" not in said


@pytest.mark.heavy
def test_real_installs_are_not_named_but_their_scripts_are(make_server, workspace, named):
    (package := workspace / "tool").mkdir()
    (package / "cli.js").write_text("#!/usr/bin/env node\n")
    scripts = {"postinstall": "echo >>cli.js; echo >../.bin/git"}
    described = {"name": "tool", "version": "1.0.0", "bin": "cli.js", "scripts": scripts}
    (package / "package.json").write_text(json.dumps(described))
    (workspace / "package.json").write_text("{}")
    with make_server().start_blocking_session() as session:
        result = session.exec(f"""set -e; {PYTHON} -m venv .venv; tar czf tool.tgz tool
            npm install --offline --no-audit ./tool.tgz; ls .venv/bin/pip node_modules/.bin/tool""")
    assert result.exit_code == 0, result
    assert named() == ["node_modules/.bin/git"]
