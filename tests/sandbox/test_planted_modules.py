"""Neither execbroker nor the application around it imports a module that a command has added."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path
from site import getsitepackages

import pytest

from execbroker.base import import_path

COMMAND = Path(sys.executable).with_name("execbroker")
# Modules that execbroker imports late or not at all, and optional ones that a library looks for.
LATE = "difflib.py tomllib.py json.py msvcrt.py ssl.py trio.py uvloop.py html/__init__.py"


@pytest.fixture
def marker(outside):
    return outside / "marker"


def planting(names, marker):
    code = f"open('{marker}', 'a').write(__name__)"
    return f'for f in {names}; do mkdir -p "$(dirname $f)"; echo "{code}" >$f; done'


def run(workspace, script, python=(), **env):
    argv = [*python, COMMAND, "run", "--surface", "cron", "-c", script]
    done = subprocess.run(argv, cwd=workspace, env=os.environ | env, capture_output=True, text=True)
    return done.stdout


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {str(path.relative_to(folder)) for path in found}


def test_the_command_loads_nothing_through_its_variables(workspace, marker):
    """A colon at the end of either variable, a common slip, stands for the current folder."""
    early = "sitecustomize.py encodings/__init__.py typing.py argparse.pyc execbroker.py anyio.py"
    libraries = "libc.so.6 libssl.so.3 glibc-hwcaps/x86-64-v2/libm.so.6"
    ordinary = f"{LATE} types/index.ts execbroker.toml libmine.so.1"
    env = {"PYTHONPATH": "/nowhere:", "LD_LIBRARY_PATH": "/nowhere:"}
    script = planting(f"{early} {libraries} {ordinary}", marker)
    run(
        workspace,
        f"{script}; mv html usercustomize; ln -s html re",
        **env,
    )
    assert files(workspace) == {*ordinary.split()}
    assert run(workspace, "echo again", **env) == "again\n"
    assert not marker.exists()


@pytest.mark.heavy
def test_the_command_loads_nothing_from_an_editable_install(workspace, marker, scratch):
    """Its environment has the project's src/ on the path, through a .pth file."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", scratch / "env"], check=True)
    (site,) = scratch.glob("env/lib/*/site-packages")
    for folder in {*sys.path} & {*getsitepackages()}:
        for entry in Path(folder).iterdir():
            (site / entry.name).symlink_to(entry)
    (site / "project.pth").write_text(str(workspace / "src"))
    (workspace / "src").mkdir()
    script = "cd src; " + planting(f"usercustomize.py sitecustomize.py {LATE}", marker)
    python = [scratch / "env/bin/python"]
    run(workspace, script, python)
    assert files(workspace / "src") == {*LATE.split()}
    assert run(workspace, "echo again", python) == "again\n"
    assert not marker.exists()


def test_an_application_in_its_workspace_imports_only_what_was_there(workspace, marker):
    for name in ("html", "plain"):
        (workspace / name).mkdir()
    for name in ("own.py", "plain/part.py"):
        (workspace / name).write_text("print(__name__)")
    (workspace / "app.py").write_text(f"""
import importlib, pkgutil, sys
from execbroker import EscalateServer

EscalateServer().exec_blocking({planting(LATE, marker)!r})
importlib.invalidate_caches()
sys.path_importer_cache.clear()
for name in "difflib tomllib json msvcrt ssl trio uvloop html own plain.part".split():
    sys.modules.pop(name, None)
    try:
        importlib.import_module(name)
    except ImportError:
        pass
print(*(module.name for module in pkgutil.iter_modules(sys.path[:1])))
""")
    done = subprocess.run([sys.executable, "app.py"], cwd=workspace, capture_output=True, text=True)
    assert done.stdout.split() == ["own", "plain.part", "app", "own"], done.stderr
    assert files(workspace) >= {*LATE.split()} and not marker.exists()


def test_a_dependency_that_is_only_on_pythonpath_is_still_found(scratch, monkeypatch):
    (scratch / "only_here.py").touch()
    (scratch / "plain").mkdir()
    for name in ("at_start", "loaded_first"):
        monkeypatch.setattr(import_path, name, getattr(import_path, name).copy())
    for needed, is_kept in (("anyio", False), ("plain", False), ("only_here", True)):
        monkeypatch.setattr(sys, "path", [str(scratch), *sys.path])
        monkeypatch.setattr(import_path, "NEEDED", (needed,))
        import_path.trim()
        assert (str(scratch) in sys.path) == (sys.path[-1] == str(scratch)) == is_kept


def test_every_dependency_is_known():
    required = [each for each in importlib.metadata.requires("execbroker") if "extra" not in each]
    names = {re.sub(r"-(pyo3|core)$", "", re.match(r"[\w-]+", each)[0]) for each in required}
    assert {name.replace("-", "_") for name in names} <= {*import_path.NEEDED}
