"""`[limits]`. Every command here is small and ends by itself, even if no limit stops it."""

import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from execbroker import BrokerError, Settings, SettingsError
from execbroker.limits import cgroups
from execbroker.limits.session import Limits, Meter
from execbroker.sandbox import choose_backend
from execbroker.setup import make_setup
from support import execbroker, records, require, script, wait_until

PYTHON = shutil.which("python3", path="/usr/bin:/usr/local/bin") or sys.executable
LIMITS = '[limits]\nmemory = "64M"\nprocesses = 20\n'


def hold(megabytes, then="time.sleep(15)"):
    return f"{PYTHON} -Sc 'import os, time; held = b\"x\" * ({megabytes} << 20); {then}'"


def sleepers(count):
    return f"for ((i = 0; i < {count}; i++)); do sleep 15 & done"


def our_cgroups():
    own = cgroups.own_cgroups().values()
    return [path for folder in own for path in folder.glob(f"execbroker-{os.getpid()}-*")]


def has_cgroup():
    try:
        cgroups.Cgroup.for_session(cgroups.find_home(cgroups.own_cgroups()), 0, 0).remove()
    except OSError:
        return False
    return True


# Root must have a cgroup. An ordinary user has one only if the machine delegates it.
@pytest.fixture(params=["keeper", "cgroup"] if os.getuid() == 0 or has_cgroup() else ["keeper"])
def enforcer(request, monkeypatch):
    if request.param == "keeper":
        monkeypatch.setattr("execbroker.limits.session.own_cgroups", dict)
    else:
        require(has_cgroup(), "no cgroup is delegated to this process")
    return request.param


@pytest.fixture
def start(make_server, enforcer):
    def start(policy="", **options):
        server = make_server(policy, settings=Settings.parse(LIMITS), **options)
        return server.start_blocking_session()

    yield start
    assert not our_cgroups()


def passed(session):
    return [(each["limit"], each["most"]) for each in records(session.audit_path, "limit")]


@pytest.mark.promise(
    "A command that passes a limit ends, even if it was escalated.", page="reference/settings.md"
)
def test_the_command_that_passes_a_limit_ends_and_the_session_goes_on(start, enforcer, workspace):
    with start() as session:
        session.exec("(until [ -e go ]; do sleep 0.1; done; touch spared) >/dev/null 2>&1 &")
        assert bool(our_cgroups()) == (enforcer == "cgroup")
        result = session.exec(f"{hold(128)}; sleep 15; touch marker")
        assert result.exit_code == 137
        assert b"limit of 64M of memory (limits.memory)" in result.stderr
        result = session.exec(f"{sleepers(40)}; wait; touch marker")
        assert result.exit_code == 137
        assert b"limit of 20 processes and threads (limits.processes)" in result.stderr
        assert session.exec(f"{hold(24, 'time.sleep(0.2)')} && touch go").exit_code == 0
        wait_until((workspace / "spared").exists)
    assert not (workspace / "marker").exists()
    assert passed(session) == [("memory", 64 << 20), ("processes", 20)]


@pytest.mark.promise(
    "A command that passes a limit ends, even if it was escalated.", page="reference/settings.md"
)
def test_an_escalated_command_shares_the_sessions_limits(start, outside, workspace):
    tool = script(outside / "tool", 'eval "$1"', shebang="#!/bin/bash")
    with start(f'prefix_rule(pattern=["{tool}"], decision="allow")') as session:
        kept = f"{sleepers(12)} >/dev/null 2>&1; sleep 0.5"
        work = f"touch {outside}/began; {sleepers(12)}; wait; touch {outside}/marker"
        assert session.exec(kept).exit_code == 0
        result = session.exec(f"{tool} '{work}'; echo status $?")
        assert b"limits.processes" in result.stderr
        assert result.stdout == b"status 137\n"
        (workspace / "hog").write_text(f"{hold(128)}; sleep 15; touch {outside}/marker")
        result = session.exec(f"{tool} '. ./hog'")
        assert (result.exit_code, b"limits.memory" in result.stderr) == (137, True)
    assert (outside / "began").exists()
    assert not (outside / "marker").exists()
    execs = {each["seq"]: each for each in records(session.audit_path, "exec")}
    ended = [execs[each["exec"]]["action"] for each in records(session.audit_path, "limit")]
    assert ended == ["escalate", "escalate"]


def test_a_late_report_does_not_end_a_command_that_hardly_grew(monkeypatch):
    monkeypatch.setattr("execbroker.limits.session.time", clock := Mock())
    limits = Limits(Mock(settings=Settings.parse(LIMITS), view="executor"))
    old, caller, forker = jobs = [Mock() for _ in range(3)]
    for job in jobs:
        Meter(limits, job, Mock(), None)
    for now, job, count in ((0, old, 12), (1, forker, 7), (1.05, forker, 8), (1.06, caller, 2)):
        clock.monotonic.return_value = now
        job.on_usage(count, 0)
    assert [job.kill.called for job in jobs] == [False, False, True]


@pytest.mark.parametrize("gate", ["trace"])
def test_memory_is_added_up_and_shared_pages_count_once(start):
    notices = []
    with start(on_notice=notices.append) as session:
        forks = hold(32, "os.fork(); os.fork(); time.sleep(0.4)")
        assert session.exec(forks).exit_code == 0
        ready = 'open("held", "w"); time.sleep(15)'
        session.exec(f"{hold(44, ready)} >/dev/null 2>&1 & until [ -e held ]; do sleep 0.1; done")
        session.exec(f"{hold(28)} >/dev/null 2>&1 &")
        wait_until(lambda: notices)
    assert notices[0].startswith("what a command left in the background was ended")
    assert passed(session) == [("memory", 64 << 20)]


def test_a_session_without_limits_loads_none_of_this(workspace):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = execbroker("run", "-c", "true", cwd=workspace, env=env, text=True)
    assert "execbroker.runtime.owner" in done.stderr
    assert "execbroker.limits" not in done.stderr


@pytest.mark.heavy
def test_doctor_and_run(workspace, scratch):
    (config := scratch / "config.toml").write_text(LIMITS)
    done = execbroker("doctor", "--config", config, cwd=workspace, text=True)
    assert "memory 64M, processes 20; enforced by " in done.stdout
    done = execbroker("run", "--config", config, "-c", f"{sleepers(40)}; wait", cwd=workspace)
    assert (done.returncode, done.stderr.count(b"limits.processes")) == (137, 1)


@pytest.mark.parametrize("size", ["1.5G", "1536M", "1536 MB", "1.5GiB", "1.5g"])
def test_sizes(size):
    assert Settings.parse(f'limits.memory = "{size}"').limits.memory_bytes == 1536 << 20


@pytest.mark.parametrize(
    "line",
    ["memory = 4096", 'memory = "4096"', 'memory = "0G"', 'memory = "1,5G"', "processes = -1"],
)
def test_a_bad_limit_is_named(line):
    with pytest.raises(SettingsError, match=f":2: limits.{line.split()[0]} must be"):
        Settings.parse(f"[limits]\n{line}")


@pytest.mark.promise(
    "A user cannot raise the administrator's limits.", under="lift what the administrator"
)
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("", ("64M", 20)),
        ('memory = ""\nprocesses = 0', ("64M", 20)),
        ('memory = "1G"\nprocesses = 10', ("64M", 10)),
        ('memory = "32M"\nprocesses = 99', ("32M", 20)),
    ],
)
def test_a_user_can_only_lower_the_administrators_limits(etc, workspace, own, expected):
    etc.mkdir()
    (etc / "config.toml").write_text(LIMITS)
    setup = make_setup(workspace=workspace, settings=Settings.parse(f"[limits]\n{own}"))
    assert (setup.settings.limits.memory, setup.settings.limits.processes) == expected
    with pytest.raises(BrokerError, match="get round the administrator"):
        setup.require_own_shell_allowed()


def test_cgroup_v2_on_plain_files(tmp_path, monkeypatch):
    own = tmp_path / "mounted/app.scope"
    own.mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/app.scope\n")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {own.parent} rw - cgroup2 cgroup2 rw\n")
    (own / "cgroup.controllers").write_text("cpu memory pids\n")
    (own / "cgroup.subtree_control").write_text("")
    (own / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    found = cgroups.own_cgroups(tmp_path)
    with pytest.raises(OSError, match="other processes share"):
        cgroups.find_home(found)
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n")
    with pytest.raises(OSError, match="not delegated"):
        cgroups.find_home(found)
    monkeypatch.setattr(os, "listxattr", lambda _: ["user.delegate"])
    job = cgroups.Cgroup.for_session(cgroups.find_home(found), 4096, 7).for_job()
    assert (own / "execbroker-broker/cgroup.procs").read_text() == "0"
    folder = Path(*job.entrances).parent
    assert folder.parent.parent == own
    assert [(folder.parent / f"{n}.max").read_text() for n in ("memory", "pids")] == ["4096", "7"]
    for kills in (0, 1):
        (folder / "memory.events").write_text(f"max 9\noom 1\noom_kill {kills}\n")
        assert job.ran_out_of_memory() == bool(kills)


@pytest.mark.parametrize("engine", ["podman", "docker"])
@pytest.mark.parametrize(
    ("usable", "flags"), [("cpu memory pids", ["--memory=352321536", "--pids-limit=89"]), ("", [])]
)
def test_an_engine_gets_the_ceilings_that_it_can_set(outside, monkeypatch, engine, usable, flags):
    script(outside / engine, f"""[ $1 = info ] && echo {usable} || echo '[{{"Id": "1"}}]'""")
    monkeypatch.setenv("PATH", str(outside))
    settings = Settings.parse(f'image = "any"\nengine = "{engine}"\n{LIMITS}')
    assert choose_backend("container", None, settings).limit_flags == flags
