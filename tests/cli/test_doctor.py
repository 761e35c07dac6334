"""`execbroker doctor` passes where `run` works, and otherwise names the cause and the fix."""

import os
import shutil
import subprocess

import pytest

from execbroker import find_bash
from execbroker.base import locations, ptrace_probe
from execbroker.cli.doctor import CHECKS
from execbroker.sandbox import choose_backend
from support import EXECBROKER, ROOT, execbroker, records, require, script


@pytest.fixture(autouse=True)
def in_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace)


@pytest.fixture
def programs(scratch, monkeypatch):
    """The native programs of a copy of execbroker, which a test may break."""
    monkeypatch.setenv("PYTHONPATH", str(scratch / "site"))
    return shutil.copytree(locations.PACKAGE, scratch / "site" / "execbroker") / "bin"


def lines(done, outcome):
    rows = [line.split(None, 2) for line in done.stdout.decode().splitlines()]
    return [(row[1], row[2]) for row in rows if row[0] == outcome]


def failure(check, *options):
    """What `doctor` says of a check that fails, where `run` must fail too."""
    done = execbroker("doctor", *options)
    assert (done.returncode, done.stderr) == (1, b"")
    assert "run" not in dict(lines(done, "ok"))
    assert execbroker("run", *options, "-c", ":").returncode != 0
    return dict(lines(done, "FAIL"))[check]


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("sandbox", ["auto", "landlock", "none"])
def test_a_good_machine_passes_with_its_gaps_listed_and_nothing_left(workspace, sandbox):
    done = execbroker("doctor", "--sandbox", sandbox)
    assert (done.returncode, done.stderr) == (0, b"")
    assert [name for name, _ in lines(done, "ok")] == [check.name for check in CHECKS]
    warned = [text for name, text in lines(done, "warn") if name != "surfaces"]
    assert warned == choose_backend(sandbox).gaps()
    assert not [*workspace.iterdir(), *(locations.state_dir() / "logs").iterdir()]


def test_its_trials_do_not_count_as_deleted_logs():
    assert execbroker("run", "-c", ":").returncode == execbroker("doctor").returncode == 0
    done = execbroker("audit", "verify", "--all")
    assert done.returncode == 0, done.stdout


def test_each_surface_is_shown_with_what_it_cannot_start_or_enforce(scratch):
    (scratch / "my.toml").write_text(
        '[surface.gateway]\nsandbox = "container"\nlifetime = 90\n'
        '[surface.cron]\nsandbox = "none"\ngate = "shell"'
    )
    done = execbroker("doctor", "--config", scratch / "my.toml")
    said = done.stdout.decode()
    assert (done.returncode, done.stderr) == (0, b"")
    assert "cli: gate trace, sandbox bwrap\n" in said
    assert "gateway: gate trace, sandbox container, image not set, lifetime 90 s\n" in said
    assert "cron: gate shell, sandbox none\n" in said
    gateway, cron = (text for name, text in lines(done, "warn") if name == "surfaces")
    assert gateway.startswith("gateway: the container sandbox needs an image")
    assert cron.startswith("cron: nothing is isolated")
    said = failure("sandbox", "--config", scratch / "my.toml", "--surface", "gateway")
    assert "[surface.gateway]" in said


def test_a_gap_that_the_surfaces_share_is_listed_once(scratch):
    (scratch / "my.toml").write_text('sandbox = "landlock"')
    done = execbroker("doctor", "--config", scratch / "my.toml")
    assert [text for _, text in lines(done, "warn")] == choose_backend("landlock").gaps()


def test_without_bubblewrap_only_a_choice_of_landlock_passes():
    # Covered, in a mount namespace of the test's own.
    bwrap = os.path.realpath(shutil.which("bwrap"))
    doctor = [bwrap, "--dev-bind", "/", "/", "--ro-bind", os.devnull, bwrap, *EXECBROKER, "doctor"]
    done = subprocess.run(doctor, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    said = dict(lines(done, "FAIL"))["sandbox"]
    assert "not installed" in said and "doctor --fix" in said and "--sandbox landlock" in said
    done = subprocess.run([*doctor, "--sandbox", "landlock"], capture_output=True)
    assert done.returncode == 0 and dict(lines(done, "ok"))["sandbox"] == "landlock"


def test_each_check_needs_only_earlier_ones():
    for place, check in enumerate(CHECKS):
        assert set(check.needs) <= {earlier.name for earlier in CHECKS[:place]}


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("content", [None, "not a program", "#!/bin/sh\nexit 0"])
def test_a_broken_native_program_is_named(programs, content):
    keeper = programs / "execbroker-keeper"
    keeper.unlink()
    if content:
        script(keeper, content, shebang=None)
    said = failure("programs")
    assert str(keeper) in said and "reinstall" in said


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("name", sorted(path.name for path in locations.PACKAGE.glob("bin/exec*")))
def test_each_native_program_is_needed(programs, name):
    (programs / name).unlink()
    done = execbroker("doctor")
    assert done.returncode == 1 and f"{name} is missing" in dict(lines(done, "FAIL"))["programs"]


def test_an_old_copy_of_the_starter_is_reported_even_if_edited(scratch):
    old = (ROOT / "tests/fixtures/released/f1210e2/starter.rules").read_text()
    (scratch / "mine.rules").write_text(old.replace("= False", "= True"), newline="\r\n")
    (current := scratch / "starter.rules").write_text("starter()")
    done = execbroker("doctor", "--rules", scratch / "mine.rules", "--rules", current)
    (warning,) = (text for name, text in lines(done, "warn") if name == "rules")
    assert done.returncode == 0 and warning.startswith(f"{scratch}/mine.rules holds a copy")


def test_home_is_refused_as_the_workspace(home, monkeypatch):
    monkeypatch.chdir(home)
    assert "--workspace" in failure("workspace")


def test_a_bad_rule_is_cited():
    rules = locations.config_dir() / "rules" / "mine.rules"
    rules.parent.mkdir(parents=True)
    rules.write_text('\nrule("curl", action="dney")\n')
    assert "mine.rules:2" in failure("rules")


def test_a_bad_setting_is_cited(scratch):
    (scratch / "my.toml").write_text('\nsandbox = "jail"\n')
    assert "my.toml:2" in failure("settings", "--config", scratch / "my.toml")


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("surface", ["cli", "cron"])
def test_dropped_variables_are_listed_by_name_only(scratch, monkeypatch, surface):
    for name in ("MY_TOKEN", "KEPT_TOKEN", "FLAVOUR"):
        monkeypatch.setenv(name, "hunter2")
    (scratch / "my.toml").write_text('env.passthrough = ["KEPT_*"]')
    done = execbroker("doctor", "--config", scratch / "my.toml", "--surface", surface)
    words = done.stdout.decode().split()
    assert done.returncode == 0 and b"hunter2" not in done.stdout
    assert "MY_TOKEN" in words and "KEPT_TOKEN" not in words
    assert ("FLAVOUR" in words) == (surface == "cron")
    assert b"MY_TOKEN" in execbroker("run", "--surface", surface, "--", "true").stderr


def test_a_rule_with_no_effect_gets_a_warning(scratch):
    rules = scratch / "codex.rules"
    rules.write_text('network_rule(host="a.example", protocol="https", decision="allow")')
    done = execbroker("doctor", "--rules", rules)
    assert done.returncode == 0 and "network_rule" in dict(lines(done, "warn"))["rules"]


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("name", ["audit.key", "logs"])
def test_a_damaged_state_folder_is_named(name):
    locations.state_dir().mkdir(parents=True)
    (locations.state_dir() / name).write_text("junk")
    said = failure("state")
    assert name in said and "XDG_STATE_HOME" in said


def test_a_plain_bash_is_refused_with_the_fix(monkeypatch):
    monkeypatch.setenv("EXECBROKER_BASH", shutil.which("bash"))
    assert "execbroker build-bash" in failure("shell", "--gate", "shell")


def test_a_sandbox_that_cannot_start_gets_its_cause_and_fix():
    # Inside execbroker's own sandbox, the kernel really does refuse user namespaces.
    inner = ["env", "HOME=/tmp/home", *EXECBROKER, "doctor", "--sandbox", "bwrap"]
    done = subprocess.run([*EXECBROKER, "run", "--", *inner], capture_output=True)
    said = dict(lines(done, "FAIL"))["sandbox"]
    assert done.returncode == 1 and "user namespaces" in said and "--security-opt" in said
    assert "run" in dict(lines(done, "skip"))


def test_a_gate_that_lets_everything_through_is_caught(programs, monkeypatch):
    monkeypatch.setenv("EXECBROKER_BASH", find_bash())
    body = '[ $# = 0 ] && echo "Execution denied: usage" >&2; exit 0'
    script(programs / "execve-wrapper", body)
    done = execbroker("doctor", "--gate", "shell")
    assert done.returncode == 1 and "was not denied" in dict(lines(done, "FAIL"))["gate"]


def test_the_patched_shell_is_optional_where_the_trace_gate_works(scratch, monkeypatch):
    monkeypatch.setenv("EXECBROKER_BASH", str(scratch / "missing"))
    done = execbroker("doctor")
    assert (done.returncode, done.stderr) == (0, b"")
    assert "the trace gate caught" in dict(lines(done, "ok"))["gate"]


@pytest.mark.parametrize(
    ("scope", "sandbox", "advice"),
    [(1, "auto", None), (2, "none", None), (2, "auto", "capability"), (3, "auto", "restart")],
)
def test_yama_is_judged_for_the_sandbox(scratch, monkeypatch, scope, sandbox, advice):
    """The trial passes, as root's does under scope 2. `make test-vm` tries the real scopes."""
    (scratch / "kernel/yama").mkdir(parents=True)
    (scratch / "kernel/yama/ptrace_scope").write_text(f"{scope}\n")
    monkeypatch.setattr("execbroker.base.obstacles.SYSCTLS", scratch)
    refusal = ptrace_probe.trace_refusal(confined=sandbox != "none")
    assert advice in refusal.cause if advice else refusal is None


class TestWherePtraceIsRefused:
    LOST = "not what make, sh or a script starts"

    @pytest.fixture(params=["being traced", "a seccomp filter"])
    def cause(self, request):
        return request.param

    @pytest.fixture
    def refused(self, cause, scratch):
        if cause == "being traced":
            require(shutil.which("strace"), "needs strace")
            prefix = ["strace", "-f", "--seccomp-bpf", "-e", "trace=execve", "-o", os.devnull]
        else:
            prefix = [scratch / "no_ptrace"]
            subprocess.run(["cc", "-o", *prefix, ROOT / "tests/support/no_ptrace.c"], check=True)
        return lambda *args: subprocess.run(
            [*prefix, *EXECBROKER, *args], stdin=subprocess.DEVNULL, capture_output=True
        )

    @pytest.mark.heavy_after(2)
    @pytest.mark.parametrize("options", [[], ["--gate", "trace"]])
    def test_nothing_runs_and_the_weaker_gate_is_named(self, refused, cause, workspace, options):
        done = refused("run", *options, "-c", ": >marker")
        (said,) = done.stderr.decode().splitlines()
        assert done.returncode == 125 and cause in said and 'gate = "shell"' in said
        assert not (workspace / "marker").exists()

    def test_doctor_fails_and_says_why_once(self, refused, cause):
        done = refused("doctor")
        assert done.returncode == 1 and cause in dict(lines(done, "FAIL"))["ptrace"]
        assert done.stdout.decode().count(cause) == 1

    @pytest.mark.heavy_after(1)
    def test_the_shell_gate_works_for_whoever_chooses_it(self, refused, logs):
        done = refused("run", "--gate", "shell", "--audit", logs, "-c", "/bin/echo a; /bin/echo b")
        assert (done.returncode, done.stdout, done.stderr) == (0, b"a\nb\n", b"")
        assert [record["gate"] for record in records(logs, "exec")] == ["shell"] * 3
        done = refused("doctor", "--gate", "shell")
        assert done.returncode == 0 and self.LOST in dict(lines(done, "warn"))["ptrace"]

    @pytest.mark.parametrize("cause", ["a seccomp filter"])
    def test_the_patched_shell_is_then_needed(self, refused, scratch, monkeypatch):
        monkeypatch.setenv("EXECBROKER_BASH", shutil.which("bash"))
        done = refused("doctor", "--gate", "shell")
        assert done.returncode == 1 and "build-bash" in dict(lines(done, "FAIL"))["shell"]
