"""Everyday tasks give the same result under the starter policy as under plain bash."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest

from support import ROOT, require
from support.network import isolated

from . import compare, home, machine, registries, tokens
from .tasks import TASKS
from .tasks.task import area


def test_init_finds_each_registry(base):
    rules = (base.saved.store / "home/.config/execbroker/rules/registries.rules").read_text()
    found = re.findall(r'(?m)^registry\("(\S*\.example)", port=443', rules)
    assert sorted(found) == sorted([*registries.PUBLIC, *registries.PRIVATE])


@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.area}-{task.name}")
def test_task(task, scratch, base):
    for name in task.managers.split():
        missing = f"needs {name}: install it, then remove build/workday"
        require((machine.FETCHED / "managers" / name).exists(), missing)
    (check if task.offline else isolated(check))(task, scratch, base)


def check(task, scratch, base):
    day = compare.Day(task, scratch, base)
    if not task.offline:
        day.enter()
    with nullcontext() if task.offline else day.serving():
        day.prepare()
        plain = day.plain()
        said = plain.stdout + plain.stderr + plain.afterwards
        assert plain.status == task.status and task.shows in said, f"plain bash:\n{said}"
        if task.needs:
            refused, _, changed = day.brokered()
            assert refused.status != 0 and not changed, f"it needs no flag: {refused[:3]}"
            assert task.hint.format(**day.env) in refused.stderr, refused.stderr
        brokered, asked, changed = day.brokered(task.needs)
    assert brokered[:5] == plain[:5], f"\nplain:    {plain[:5]}\nbrokered: {brokered[:5]}\n{asked}"
    assert brokered.files == plain.files, compare.differences(plain.files, brokered.files)
    assert not changed, f"the home folder changed:\n{changed}"
    assert asked == task.asks, asked
    assert set(task.makes) <= set(day.made), day.made


@isolated
def test_the_home_folder_is_closed_but_for_its_toolchains(scratch, base):
    """Otherwise the tasks would pass with the system's toolchains, or with everything open."""
    folders = """python3 -c 'import os; print(os.__file__)'; node -p process.execPath
    rustc --print sysroot; go env GOROOT; mvn -v | sed -n 's/.*runtime: //p'"""
    look = f"(cd; cat {' '.join(home.PRIVATE)} .bashrc .profile .npmrc || true; env) | grep -c "
    day = compare.Day(
        area("Home")("closed", folders, look + tokens.OTHER[:-1] + "."), scratch, base
    )
    day.enter()
    day.prepare()
    *paths, found = day.plain().stdout.split()
    assert len(paths) == 5 and all(Path(path).resolve().is_relative_to(day.home) for path in paths)
    assert int(found) > 1 and day.brokered()[0].stdout.split() == [*paths, "0"]


def test_the_manual_has_the_tally():
    def row(label, tasks):
        ruled = sum(bool(task.needs) for task in tasks)
        asking = sum(bool(task.asks) and not task.needs for task in tasks)
        return f"| {label} | {len(tasks)} | {len(tasks) - asking - ruled} | {asking} | {ruled} |"

    areas = dict.fromkeys(task.area for task in TASKS)
    rows = [row(area, [task for task in TASKS if task.area == area]) for area in areas]
    table = "\n".join([*rows, row("All", TASKS)])
    guide, free = (ROOT / "docs/internals/tested.md").read_text(), sum(not t.needs for t in TASKS)
    assert table in guide, f"\n{table}"
    assert f"{free} of {len(TASKS)} tasks, or {free / len(TASKS):.1%}" in guide
    assert free >= 0.95 * len(TASKS)
