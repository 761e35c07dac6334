"""execbroker as a user gets it: built, installed outside the checkout, and put to work."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from execbroker.version import __version__
from support import PYTHON, ROOT, require, script

BASH = ROOT / "build" / "bash"
PATCH = "bash-exec-wrapper.patch"


def run(*command, cwd=None, **variables):
    env = {k: v for k, v in os.environ.items() if k not in ("EXECBROKER_BASH", "PYTHONPATH")}
    return subprocess.run(
        command,
        cwd=cwd,
        env=env | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# The module's fixtures run before HOME is replaced, so pip still finds the user's settings.
@pytest.fixture(scope="module")
def area():
    with tempfile.TemporaryDirectory(prefix="execbroker-install-", dir="/var/tmp") as folder:
        yield Path(folder).resolve()


@pytest.fixture(scope="module")
def repository(area):
    """The working tree as a commit would hold it, so changes are tested before they are in."""
    path = area / "repository"
    listed = succeed("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        succeed("git", *words, cwd=path, GIT_CONFIG_GLOBAL=os.devnull)
    return path


@pytest.fixture(scope="module")
def wheel(area, repository):
    """`build` makes the wheel from the sdist, which proves the sdist complete."""
    succeed(sys.executable, "-m", "build", "--outdir", area / "dist", repository, cwd=area)
    (path,) = (area / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="module")
def installers(area):
    succeed(sys.executable, "-m", "venv", area / "installers", cwd=area)
    succeed(area / "installers/bin/pip", "install", "pipx", "uv", cwd=area)
    return area / "installers/bin"


def install_as_a_tool(installer, wheel, folder):
    """With an empty PATH, on which no build could find a compiler, and with no cache of builds."""
    (folder / "empty").mkdir(parents=True)
    variables = {"PATH": folder / "empty", "CC": folder / "no-such-compiler"}
    if installer.name == "pipx":
        words = ["install"]
        variables |= {"PIPX_HOME": folder, "PIPX_BIN_DIR": folder / "bin", "PIP_NO_CACHE_DIR": "1"}
        variables |= {"PIPX_MAN_DIR": folder / "man"}
    else:
        words = ["tool", "install", "--no-cache"]
        variables |= {"UV_TOOL_DIR": folder / "tools", "UV_TOOL_BIN_DIR": folder / "bin"}
    succeed(installer, *words, "--python", PYTHON, wheel, cwd=folder, **variables)
    assert os.access(folder / "bin/execbroker-bash", os.X_OK)
    return folder / "bin/execbroker"


@pytest.fixture(scope="module", params=["wheel", "git", "pipx", "uv"])
def execbroker(request, area, repository):
    """The command, in an environment that has only the declared dependencies."""
    if request.param in ("pipx", "uv"):
        installer = request.getfixturevalue("installers") / request.param
        return install_as_a_tool(installer, request.getfixturevalue("wheel"), area / request.param)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        source = request.getfixturevalue("wheel")
    venv = area / f"venv-{request.param}"
    succeed(sys.executable, "-m", "venv", venv, cwd=area)
    succeed(venv / "bin" / "pip", "install", source, cwd=area)
    return venv / "bin" / "execbroker"


@pytest.fixture(scope="module")
def without_a_compiler(area, repository):
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", area / "none", repository]
    return run(*command, cwd=area, CC=str(area / "no-such-compiler"))


@pytest.fixture(scope="module")
def dynamic_wheel(area, repository):
    shy = script(area / "shy-cc", 'case " $* " in *" -static "*) exit 1; esac; exec cc "$@"')
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", area / "dynamic", repository]
    succeed(*command, cwd=area, CC=shy, CFLAGS="-O0")
    (path,) = (area / "dynamic").glob("*.whl")
    return path


def test_the_wheel_is_for_any_python_on_glibc_or_musl(wheel, scratch):
    families = ("manylinux2014", "manylinux_2_17", "musllinux_1_1")
    platforms = [f"{family}_{os.uname().machine}" for family in families]
    assert wheel.name == f"execbroker-{__version__}-py3-none-{'.'.join(platforms)}.whl"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch)
    described = (scratch / f"execbroker-{__version__}.dist-info/WHEEL").read_text()
    tags = {line.removeprefix("Tag: ") for line in described.splitlines() if "Tag: " in line}
    assert tags == {f"py3-none-{platform}" for platform in platforms}
    programs = list(scratch.glob("execbroker/bin/*"))
    assert programs
    for program in programs:
        assert "NEEDED" not in succeed("readelf", "--dynamic", program)


def test_a_wheel_that_needs_this_machines_library_claims_no_other(dynamic_wheel):
    assert dynamic_wheel.name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")


def test_the_wheel_holds_the_programs_the_patch_the_client_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        modes = {entry.filename: entry.external_attr >> 16 for entry in archive.infolist()}
        assert archive.read(f"execbroker/bash/{PATCH}") == (ROOT / "patches" / PATCH).read_bytes()
    programs = {Path(name).name: mode for name, mode in modes.items() if "/bin/" in name}
    assert set(programs) == {path.name for path in ROOT.glob("broker/execbroker/bin/[!.]*")}
    assert "execve-wrapper" in programs
    assert all(mode & stat.S_IXOTH for mode in programs.values())
    assert "execbroker/py.typed" in modes
    assert modes.pop(f"execbroker-{__version__}.data/scripts/execbroker-bash") & stat.S_IXOTH
    tops = {name.split("/")[0] for name in modes}
    assert tops == {"execbroker", f"execbroker-{__version__}.dist-info"}


def test_a_build_without_a_compiler_says_what_to_install(without_a_compiler):
    output = without_a_compiler.stdout + without_a_compiler.stderr
    assert without_a_compiler.returncode != 0
    assert "execbroker needs a C compiler" in output
    assert "Traceback" not in output


def test_a_plain_install_is_enough_to_judge_what_make_starts(
    execbroker, scratch, workspace, outside
):
    rules = scratch / "job.rules"
    rules.write_text('rule("mkdir", action="escalate")\nrule("ln", action="deny", reason="No.")\n')
    recipe = f"touch ran {outside}/blocked; mkdir {outside}/escalated; ln -s ran denied"
    (workspace / "Makefile").write_text(f"all:\n\t{recipe}\n")

    done = run(execbroker, "run", "--rules", rules, "-c", "make", cwd=workspace)

    assert done.returncode == 2 and "Execution denied: No." in done.stderr, done.stderr
    assert sorted(os.listdir(workspace)) == ["Makefile", "ran"]
    assert os.listdir(outside) == ["escalated"]
    assert "the trace gate caught" in succeed(execbroker, "doctor", cwd=workspace)
    succeed(execbroker, "audit", "verify", cwd=workspace)


def test_an_installed_copy_works_behind_the_shell_gate(execbroker, scratch, workspace, outside):
    require(BASH.exists(), "needs the patched shell: run `make bash`")
    rules, log = scratch / "job.rules", scratch / "audit.jsonl"
    rules.write_text('rule("mkdir", action="escalate")\nrule("ln", action="deny", reason="No.")\n')
    job = f"touch ran {outside}/blocked; mkdir {outside}/escalated; ln -s ran denied; exit 7"
    options = ["--gate", "shell", "--rules", rules, "--audit", log]
    shell = shutil.copy(BASH, scratch)

    done = run(execbroker, "run", *options, "-c", job, cwd=workspace, EXECBROKER_BASH=shell)

    assert done.returncode == 7, done.stderr
    assert "Execution denied: No." in done.stderr
    assert os.listdir(workspace) == ["ran"]
    assert os.listdir(outside) == ["escalated"]
    records = [json.loads(line) for line in log.read_text().splitlines()]
    verdicts = [(r["argv"][0], r["action"]) for r in records if r["event"] == "exec"]
    # The first is the shell itself.
    assert verdicts[1:] == [("touch", "run"), ("mkdir", "escalate"), ("ln", "deny")]
    succeed(execbroker, "audit", "verify", log, cwd=workspace)


def test_without_the_patched_shell_the_shell_gate_names_the_command(execbroker, workspace):
    done = run(execbroker, "run", "--gate", "shell", "-c", "touch marker", cwd=workspace)
    assert done.returncode == 125
    assert "execbroker build-bash" in done.stderr
    assert not (workspace / "marker").exists()
