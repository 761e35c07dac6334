"""The benchmark does the work that it names. Nothing here asserts a speed."""

import importlib
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support import ROOT, execbroker, script


def bench(*words):
    argv = [sys.executable, ROOT / "benchmarks/bench.py", *words]
    return subprocess.run(argv, capture_output=True, text=True, timeout=100)


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("harness")


@pytest.mark.parametrize(
    ("row", "lines"),
    {
        "trace": 1,
        "shell": 1,
        "escalate": 2,
        "dropin": 1,
        "cold": 1,
        "threads": 1,
        "submodules": 1,
        "rules": 2,
        "download": 2,
        "requests": 3,
        "opened-download": 2,
        "opened-requests": 1,
        "opened-npm": 1,
        "opened-stream": 1,
        "memory": 1,
        "sessions": 1,
        "audit": 3,
        "unpack": 2,
        "edit": 1,
    }.items(),
)
@pytest.mark.heavy
def test_a_row_prints_its_lines_of_the_table(row, lines):
    done = bench(row, "--rounds=1", "--scale=0.001")
    assert (done.returncode, done.stderr) == (0, "")
    table = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith(f"| {row} ")]
    assert [cells[5] in ("yes", "**no**") for cells in table] == [True] * lines


@pytest.mark.heavy
def test_the_build_row_builds_afresh_for_each_contender(harness, scratch, outside, monkeypatch):
    rows = importlib.import_module("rows")
    (outside / "a.c").write_text("int a;\n")
    script(outside / "configure", "test ! -e a.o && echo 'all: a.o' >Makefile")
    monkeypatch.setattr(rows, "BASH_SOURCE", outside)
    (folder := scratch / "bench").mkdir()
    (line,) = rows.build(harness.Bench(folder, 1), 1)
    assert [cell.split()[0] for cell in line.beside.split("; ")] == ["plain", "undo", "strace"]
    assert (folder / "workspace/bash/a.o").exists()


def test_a_run_without_undo_does_the_work_and_saves_nothing(harness, scratch):
    (folder := scratch / "bench").mkdir()
    harness.Bench(folder, 1).without_undo("echo new >file")
    assert (folder / "workspace/file").read_text() == "new\n"
    assert list(folder.glob("home/.local/state/execbroker/*"))
    assert not list(folder.glob("home/.local/state/execbroker/undo/*"))


def test_an_unknown_row_is_refused_with_the_names():
    done = bench("trcae")
    assert done.returncode == 2
    assert "unknown row 'trcae': choose from trace, shell" in done.stderr


@pytest.mark.parametrize(
    ("sandbox", "count", "action"),
    [("bwrap", 2, "run"), ("bwrap", 1, "escalate"), ("none", 1, "run")],
)
def test_a_log_that_shows_other_work_makes_the_run_invalid(
    harness, workspace, logs, sandbox, count, action
):
    log = logs / "log.jsonl"
    done = execbroker("run", "--sandbox", sandbox, "--audit", log, "--", "true", cwd=workspace)
    assert done.returncode == 0
    with pytest.raises(harness.InvalidRun):
        harness.require_logged(log, count, action=action)


def test_contenders_take_turns_to_go_first_and_ratios_are_paired(harness):
    clock = iter(range(1, 7))
    times = harness.race({"a": lambda: next(clock), "b": lambda: next(clock)}, 3)
    assert times == {"a": [1, 4, 5], "b": [2, 3, 6]}
    assert harness.Ratio.of(times["b"], times["a"]) == harness.Ratio(1.2, 0.75, 2)


def test_processor_time_counts_other_processes(harness):
    burn = "import time\nwhile time.process_time() < 0.2: pass"
    times = harness.race({"a": lambda: subprocess.call([sys.executable, "-c", burn])}, 1)
    assert times["a"].processor > 0.05


# What keeps the cold start short.


UNUSED_BY_RUN = """
    api approval.inbox approval.open_questions approval.program approval.prompt approval.store
    cli.stdio.relay decision.asking dropin.listener escalation.command escalation.standin
    execcode.run policy.execs.explanation policy.rule_key question result runtime.collect
    sandbox.backends.bwrap_causes sandbox.backends.container sandbox.backends.landlock
    sandbox.home.lent_settings traffic_text
"""


def test_run_imports_nothing_that_it_does_not_use(workspace, monkeypatch):
    assert execbroker("init", "--no-registries", cwd=workspace).returncode == 0
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = execbroker("run", "--", "true", cwd=workspace)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0
    assert "execbroker.runtime.request" in imported
    unused = {f"execbroker.{name}" for name in UNUSED_BY_RUN.split()}
    assert all(map(find_spec, unused))
    unused |= {"wcwidth", "tomli_w", "tempfile", "difflib", "dnslib", "h11", "idna", "cryptography"}
    assert not imported & unused
