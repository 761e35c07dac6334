"""`execbroker doctor --fix` mends a mock machine, and only after a yes from a person."""

import shutil
import subprocess
import sys

import pytest

from execbroker import BrokerError
from execbroker.base import obstacles
from execbroker.cli.doctor import repairs
from execbroker.sandbox import Writable
from execbroker.sandbox.backends import bwrap_causes
from support import EXECBROKER, ROOT, require, script
from support.terminals import start  # noqa: F401

QUESTION = "Run them? [y/N] "
PROFILE = "bwrap-userns-restrict"
YAMA = "kernel.yama.ptrace_scope"


class Machine:
    """It is like a fresh Ubuntu 24.04: bubblewrap is missing, and needs a profile."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.doctor = [sys.executable, "-P", ROOT / "tests/support/broken_machine.py", folder]
        self.doctor += ["doctor", "--fix"]
        for name in ("etc/apparmor.d", "etc/sysctl.d", "extra"):
            (folder / name).mkdir(parents=True)
        script(
            folder / "bwrap",
            f'[ -e {folder}/loaded ] && exec {shutil.which("bwrap")} "$@"\n'
            "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1",
        )
        for name, body in {
            "sudo": f'echo "$*" >>{folder}/calls; exec "$@"',
            "apt-get": f'case "$3" in bubblewrap) cp {folder}/bwrap {self.bin};;'
            f" apparmor-profiles) echo profile >{folder}/extra/{PROFILE}; esac",
            "apparmor_parser": f'cp "$2" {folder}/loaded',
            "sysctl": f'echo "${{2#*=}}" >{folder}/sys/"$(echo "${{2%=*}}" | tr . /)"',
        }.items():
            script(self.bin / name, body)
        for name in ("sh", "install"):
            (self.bin / name).symlink_to(shutil.which(name))

    def with_bubblewrap(self):
        (self.bin / "bwrap").symlink_to(shutil.which("bwrap"))

    def set(self, name, value):
        script(self.folder / "sys" / name.replace(".", "/"), str(value), shebang="")

    @property
    def calls(self):
        path = self.folder / "calls"
        text = path.read_text() if path.exists() else ""
        return text.replace(f"{self.bin}/", "").replace(f"{self.folder}/", "").splitlines()


@pytest.fixture
def machine(scratch):
    require(shutil.which("bwrap"), "needs bubblewrap")
    return Machine(scratch / "machine")


@pytest.fixture
def terminal(start):  # noqa: F811
    return start


def test_each_obstacle_is_shown_mended_and_checked_again(machine, terminal, workspace):
    for name in ("sudo", "apt-get"):  # A command has left these, first on PATH.
        script(workspace / name, f": >{workspace}/marker")
    machine.set(YAMA, 2)
    screen = terminal(*machine.doctor)
    shown = screen.expect(QUESTION).decode()
    assert f"{machine.bin}/sudo {machine.bin}/apt-get install -y bubblewrap" in shown
    assert machine.calls == []
    screen.type("y\n")
    assert b"AppArmor" in screen.expect(QUESTION)
    screen.type("yes\n")
    assert b"FAIL" not in screen.expect("status 0")
    assert machine.calls == [
        "apt-get update",
        "apt-get install -y bubblewrap",
        f"sh -c echo {YAMA}=1 >etc/sysctl.d/zz-execbroker-{YAMA}.conf",
        f"sysctl -w {YAMA}=1",
        "apt-get update",
        "apt-get install -y apparmor-profiles",
        f"install -m 644 extra/{PROFILE} etc/apparmor.d/{PROFILE}",
        f"apparmor_parser -r etc/apparmor.d/{PROFILE}",
    ]
    (kept,) = (machine.folder / "etc/sysctl.d").iterdir()
    assert kept.read_text() == f"{YAMA}=1\n" and not (workspace / "marker").exists()


def test_a_yes_that_was_typed_ahead_is_no_answer(machine, terminal):
    screen = terminal(*machine.doctor)
    screen.type("y\n")
    screen.expect(QUESTION)
    screen.type("\n")
    assert b"Nothing was changed" in screen.expect("status 1") and machine.calls == []


def test_a_yes_through_a_pipe_is_no_answer(machine, workspace):
    done = subprocess.run(machine.doctor, input=b"y\n", cwd=workspace, capture_output=True)
    assert b"install -y bubblewrap" in done.stdout and done.stdout.endswith(b"status 125\n")
    assert b"no terminal" in done.stderr and machine.calls == []


@pytest.mark.heavy
@pytest.mark.parametrize("gate", ["trace", "shell"])
def test_no_command_of_a_session_is_asked(machine, terminal, gate):
    """With no backend and the shell gate, only the keeper above it gives a command away."""
    screen = terminal(
        *EXECBROKER, "run", "--sandbox", "none", "--gate", gate, "--", *machine.doctor
    )
    assert b"a sandbox may not mend" in screen.expect("status 125") and machine.calls == []


@pytest.mark.heavy
def test_a_failed_command_stops_the_rest(machine, terminal):
    script(machine.bin / "apt-get", "exit 100")
    screen = terminal(*machine.doctor)
    screen.expect(QUESTION)
    screen.type("y\n")
    assert b"update` failed with status 100" in screen.expect("status 125")
    assert machine.calls == ["apt-get update"]


@pytest.mark.heavy
def test_what_needs_a_restart_is_asked_about_once(machine, terminal):
    machine.with_bubblewrap()
    machine.set(YAMA, 3)
    screen = terminal(*machine.doctor)
    screen.expect(QUESTION)
    screen.type("y\n")
    assert b"at boot, and restart" in screen.expect("status 1")
    assert machine.calls == [f"sh -c echo {YAMA}=1 >etc/sysctl.d/zz-execbroker-{YAMA}.conf"]


@pytest.mark.heavy
def test_in_a_container_it_says_what_to_do(machine, terminal):
    shutil.copy(machine.folder / "bwrap", machine.bin)
    (machine.folder / "container").touch()
    machine.set(YAMA, 2)
    _, namespaces, ptrace = terminal(*machine.doctor).expect("status 1").split(b"Left to you")
    assert b"--security-opt" in namespaces and b"host" in ptrace and machine.calls == []


@pytest.fixture
def commands(machine, monkeypatch):
    monkeypatch.setenv("PATH", str(machine.bin))
    monkeypatch.setattr(repairs, "SBIN", ())
    monkeypatch.setattr(repairs, "ETC", f"{machine.folder}/etc")
    monkeypatch.setattr(obstacles, "SYSCTLS", f"{machine.folder}/sys")
    monkeypatch.setattr(obstacles, "in_container", lambda: False)
    return lambda error: [
        " ".join(each).removeprefix(f"{machine.bin}/")
        for each in repairs.Repairs(Writable.of(())).commands(error.obstacle)
    ]


def test_each_package_manager_gets_its_own_words(machine, commands):
    (machine.bin / "apt-get").unlink()
    with pytest.raises(BrokerError, match="Install bubblewrap with this system's"):
        commands(bwrap_causes.missing())
    for words in ("apk add", "pacman -S --needed --noconfirm", "dnf install -y"):
        script(machine.bin / words.split()[0], "")
        assert commands(bwrap_causes.missing()) == [f"{words} bubblewrap"]


@pytest.mark.parametrize(
    "line",
    [
        "kernel.unprivileged_userns_clone=1",
        "user.max_user_namespaces=15000",
        "user.max_net_namespaces=15000",
    ],
)
def test_the_sysctl_that_is_off_is_the_one_that_is_set(machine, commands, line):
    machine.set(line.partition("=")[0], 0)
    kept, now = commands(bwrap_causes.failed("bwrap: Creating new namespace failed"))
    assert f"echo {line} >" in kept and now == f"sysctl -w {line}"


def test_a_profile_that_is_there_is_not_replaced(machine, commands):
    (path := machine.folder / "etc/apparmor.d" / PROFILE).touch()
    error = bwrap_causes.failed("bwrap: setting up uid map: Permission denied")
    assert commands(error) == [f"apparmor_parser -r {path}"]
