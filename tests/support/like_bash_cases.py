"""The scripts that must behave as under plain bash."""

import subprocess
from functools import cache

import pytest

from support.like_bash import ROWS

CASES = [
    pytest.param(row, action, id=f"{row.name}-{action}")
    for row in ROWS
    for action in (["run"] if row.run_only else ["run", "escalate"])
]


@cache
def release(shell):
    return subprocess.check_output([shell, "-c", 'echo "${BASH_VERSINFO[@]:0:2}"'])
