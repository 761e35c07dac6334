"""A pytest plugin for `make test`, which also has to work where bubblewrap cannot start.

There it says so, lets `auto` stand for Landlock, and runs only what without_namespaces.txt lists.
"""

import os
import sys
from pathlib import Path

import pytest

from execbroker import SandboxError
from execbroker.sandbox import choose_backend
from execbroker.settings import FIRST_CHOICE
from support import EXECBROKER

_LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
LISTED = {line for line in _LINES if line.startswith("tests/")}
EXCEPTED = {line.removeprefix("not ") for line in _LINES if line.startswith("not ")}


def pytest_configure(config):
    try:
        refusal = choose_backend("bwrap").refusal()
    except SandboxError as error:
        refusal = str(error)
    if refusal and os.environ.get("CI"):
        raise pytest.UsageError(f"CI skips no test, but {refusal}")
    if refusal:
        FIRST_CHOICE["sandbox"] = "landlock"
        EXECBROKER[:] = [sys.executable, "-P", str(Path(__file__).with_name("under_landlock.py"))]
        config.pluginmanager.register(_UnderLandlock(refusal))


class _UnderLandlock:
    def __init__(self, refusal):
        self._lines = (
            f"execbroker: {refusal}",
            "These tests accept the weaker sandbox, Landlock, and skip what may need bubblewrap.",
        )

    def pytest_sessionstart(self, session):
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            self.pytest_terminal_summary(reporter)

    def pytest_terminal_summary(self, terminalreporter):
        for line in self._lines:
            terminalreporter.write_line(line, yellow=True)

    def pytest_collection_modifyitems(self, items):
        for item in items:
            test = item.nodeid.partition("[")[0]
            if test.partition("::")[0] not in LISTED or test in EXCEPTED:
                item.add_marker(pytest.mark.skip(reason="bubblewrap cannot start here"))
