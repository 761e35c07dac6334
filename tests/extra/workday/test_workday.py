"""Everyday tasks give the same result under the starter policy as under plain bash."""

import re
from contextlib import nullcontext

import pytest

from support import ROOT
from support.network import isolated

from . import compare, machine, servers
from .tasks import TASKS


def test_init_finds_each_registry(starter):
    rules = (starter / "rules/registries.rules").read_text()
    assert sorted(re.findall(r'registry\("(.*)", port=80\)', rules)) == sorted(servers.REGISTRIES)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.area}-{task.name}")
def test_task(task, scratch, starter):
    (check if task.offline else isolated(check))(task, scratch, starter)


def check(task, scratch, starter):
    (machine.stay if task.offline else machine.enter)(scratch)
    day = compare.Day(task, scratch, starter)
    try:
        with nullcontext() if task.offline else servers.serving(day.user / "remote"):
            day.prepare()
            plain = day.plain()
            said = plain.stdout + plain.stderr + plain.afterwards
            assert plain.status == task.status and task.shows in said, f"plain bash:\n{said}"
            if task.needs:
                refused, _, changed = day.brokered()
                assert refused.status != 0 and not changed, f"it needs no flag: {refused[:3]}"
            brokered, asked, changed = day.brokered(task.needs)
    finally:
        machine.remove(day.user)
    assert brokered[:4] == plain[:4], f"\nplain:    {plain[:4]}\nbrokered: {brokered[:4]}\n{asked}"
    assert brokered.files == plain.files, compare.differences(plain.files, brokered.files)
    assert not changed, f"the home folder changed:\n{changed}"
    assert asked == task.asks, asked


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
