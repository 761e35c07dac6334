"""Set-up: compiling the native programs, and installing system packages."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

from support import ROOT, script, without_namespaces

MAIN = '#include "status.h"\nint main(void) { return STATUS; }\n'


@pytest.fixture
def tree(tmp_path):
    """A project with the real build script and trivial sources."""
    for patterns in runpy.run_path(str(ROOT / "csrc" / "build.py"))["PROGRAMS"].values():
        for pattern in patterns:
            path = tmp_path / pattern.replace("*", "only")
            path.parent.mkdir(parents=True, exist_ok=True)
            name = path.parent.name
            path.write_text(f"int {name};\n" if name in ("common", "standin") else MAIN)
    (tmp_path / "csrc/common/status.h").write_text("#define STATUS 3\n")
    shutil.copy(ROOT / "csrc" / "build.py", tmp_path / "csrc")
    return tmp_path


def build(tree, *options):
    command = [sys.executable, tree / "csrc/build.py", "--output", tree / "out", *options]
    return subprocess.run([*command, "execve-wrapper"], capture_output=True, text=True)


def status(tree):
    return subprocess.run([tree / "out/execve-wrapper"]).returncode


def test_a_program_is_rebuilt_only_when_a_source_or_header_changes(tree):
    assert "built" in build(tree).stdout
    assert build(tree).stdout == ""
    assert status(tree) == 3
    (tree / "csrc/common/status.h").write_text("#define STATUS 4\n")
    build(tree)
    assert status(tree) == 4


def test_a_warning_fails_only_a_strict_build_which_keeps_the_old_program(tree):
    build(tree)
    (tree / "csrc/wrapper/only.c").write_text("int main(void) { int unused; return 5; }\n")
    strict = build(tree, "--werror")
    assert (strict.returncode, status(tree)) == (1, 3)
    assert "unused" in strict.stderr
    assert (build(tree).returncode, status(tree)) == (0, 5)


def test_a_compiler_that_cannot_link_statically_links_dynamically(tree, monkeypatch):
    compiler = script(tree / "shy-cc", 'case " $* " in *" -static "*) exit 1; esac; exec cc "$@"')
    monkeypatch.setenv("CC", str(compiler))
    assert "dynamic" in build(tree).stdout
    assert status(tree) == 3


def test_a_missing_compiler_is_named(tree, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    done = build(tree)
    assert done.returncode == 1
    assert "CC=no-such-compiler does not work" in done.stderr


@pytest.fixture
def machine(tmp_path):
    """A PATH of stubs that lacks only bubblewrap, which its package manager provides."""
    sought = re.findall(r"\bhave ([\w.+-]+)", (ROOT / "scripts/system-packages.sh").read_text())
    for name in {*sought, "cc", "python", "true"} - {"bwrap"}:
        script(tmp_path / name, "")
    for name in ("sh", "cp"):
        (tmp_path / name).symlink_to(shutil.which(name))

    def set_up(manager, *, uid, sudo=False, group=""):
        script(tmp_path / "id", f"echo {uid}")
        script(tmp_path / "sudo", '[ "$1" = -n ] || exec "$@"' if sudo else "exit 1")
        script(tmp_path / manager, 'case "$*" in *bubblewrap) cp true bwrap; esac')
        return subprocess.run(
            ["sh", ROOT / "scripts/system-packages.sh", "python", group],
            cwd=tmp_path,
            env={"PATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    return set_up


@pytest.mark.parametrize("manager", ["apt-get", "dnf", "pacman", "apk"])
@pytest.mark.parametrize("who", [{"uid": 0}, {"uid": 1000, "sudo": True}])
def test_set_up_installs_a_missing_package_where_it_may(machine, tmp_path, manager, who):
    assert machine(manager, **who).returncode == 0
    assert (tmp_path / "bwrap").exists()


def test_set_up_prints_the_command_where_it_may_not_install(machine, tmp_path):
    done = machine("apt-get", uid=1000)
    assert done.returncode == 1
    assert "sudo apt-get install -y --no-install-recommends bubblewrap\n" in done.stderr
    assert not (tmp_path / "bwrap").exists()


@pytest.mark.parametrize(
    ("absent", "packages"), [(["npm"], "npm"), (["node", "npm"], "nodejs npm")]
)
def test_set_up_asks_for_npm_where_it_is_missing(machine, tmp_path, absent, packages):
    script(tmp_path / "bwrap", "")
    for name in absent:
        (tmp_path / name).unlink()
    done = machine("apt-get", uid=1000, group="agents")
    assert done.returncode == 0
    assert done.stderr.endswith(f"--no-install-recommends {packages}\n")


def test_the_demo_asks_for_none_of_the_tests_tools(machine, tmp_path):
    script(tmp_path / "bwrap", "")
    for name in ("curl", "gdb", "git", "jq", "node", "npm", "patch", "rsyslogd", "strace"):
        (tmp_path / name).unlink()

    def asked(group):
        said = machine("apt-get", uid=1000, group=group).stderr
        return set(said.partition("--no-install-recommends")[2].split())

    assert asked("") == set()
    assert asked("demo") == {"curl", "git"}
    assert asked("test") >= {"gdb", "jq", "nodejs", "strace"}


def test_each_test_that_is_listed_for_landlock_exists():
    for name in without_namespaces.LISTED | without_namespaces.EXCEPTED:
        file, _, test = name.partition("::")
        assert f"def {test or 'test_'}" in (ROOT / file).read_text(), name
