"""A program that uses the names and flags in the manual of dc835af keeps working."""

import copy
import functools
import json
import subprocess
import sys

import interface
import pytest
from example import FIXTURES, RELEASED
from interface import breaks

DOCUMENTED = json.loads((FIXTURES / "interface.json").read_text())


def python(*words, **options):
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, timeout=100, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["async_session", "blocking_session", "own_policy"])
def test_a_program_prints_the_same(name, workspace):
    program = RELEASED / "f1210e2/programs" / f"{name}.py"
    assert python(program, cwd=workspace) == program.with_suffix(".out").read_text()


def test_every_documented_name_signature_and_flag_is_still_there():
    new = json.loads(python(interface.__file__))
    # This default changed on purpose. It still means False on every surface but the gateway.
    assert sorted(breaks(DOCUMENTED, new)) == [
        f"/library/EscalateServer/members/{name}/parameters/isolate/default: was False, is None"
        for name in ("start_blocking_session", "start_session")
    ]


SERVER = "library/EscalateServer/parameters"
RUN = "command line/commands/run/parameters"
GONE = object()


@pytest.mark.parametrize(
    ("path", "value", "compatible"),
    [
        ("library/Newcomer", {}, True),
        (f"{SERVER}/hosts", {"keyword": True, "default": "()"}, True),
        (f"{RUN}/--newcomer", {"takes": "None", "default": "None"}, True),
        (f"{RUN}/--gate/choices", ["auto", "trace", "shell", "other"], True),
        ("library/Answer/parameters/choice/required", GONE, True),
        ("library/Inbox", GONE, False),
        ("library/Verdict/members/deny", GONE, False),
        ("library/Grant/fields", ["write"], False),
        ("library/RulesError/bases", ["Exception"], False),
        ("library/EscalateServer/members/exec/async", False, False),
        (f"{SERVER}/audit", GONE, False),
        (f"{SERVER}/surface/default", "'cron'", False),
        (f"{SERVER}/policy/position", 1, False),
        (f"{SERVER}/hosts", {"keyword": True, "required": True}, False),
        (f"{RUN}/--rules", GONE, False),
        (f"{RUN}/--rules/required", True, False),
        (f"{RUN}/--rules/choices", ["mine"], False),
        (f"{RUN}/--surface/default", "'cron'", False),
        (f"{RUN}/--gate/choices", ["auto"], False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(path, value, compatible):
    new = copy.deepcopy(DOCUMENTED)
    *parents, last = path.split("/")
    holder = functools.reduce(dict.__getitem__, parents, new)
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    assert (not list(breaks(DOCUMENTED, new))) == compatible
