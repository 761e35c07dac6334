"""The scripts that must behave as under plain bash."""

import subprocess
from functools import cache

import pytest

from support.like_bash import ROWS


def _case(row, action):
    heavy = row.escalations + row.unseen >= 1000
    marks = [pytest.mark.heavy] if heavy else []
    return pytest.param(row, action, id=f"{row.name}-{action}", marks=marks)


CASES = [
    _case(row, action)
    for row in ROWS
    for action in (["run"] if row.run_only else ["run", "escalate"])
]


@cache
def release(shell):
    return subprocess.check_output([shell, "-c", 'echo "${BASH_VERSINFO[@]:0:2}"'])
