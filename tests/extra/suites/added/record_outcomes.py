"""A pytest plugin that writes the outcome of each test, and what it said, to outcomes.json.

If there is a selection.json, only the tests that it lists are run.
"""

import json
from pathlib import Path

_TOP = Path(__file__).parent
_found = {}


def pytest_collection_modifyitems(items):
    if (path := _TOP / "selection.json").exists():
        selected = set(json.loads(path.read_text()))
        items[:] = [item for item in items if item.nodeid in selected]


def pytest_collectreport(report):
    if not report.passed:
        _record(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _record(report)


def _record(report):
    """Of a test's phases and subtests, the worst counts."""
    order = ["passed", "skipped", "failed"]
    earlier, _ = _found.get(report.nodeid, ("passed", ""))
    if order.index(report.outcome) >= order.index(earlier):
        _found[report.nodeid] = report.outcome, report.longreprtext + report.capstderr


def pytest_sessionfinish():
    (_TOP / "outcomes.json").write_text(json.dumps(_found))
