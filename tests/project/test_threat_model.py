"""Every promise in the threat model names a test that exists."""

import re

import pytest

from support import ROOT

PAGE = (ROOT / "docs/internals/promises.md").read_text()
ROWS = [row.split(" | ") for row in re.findall(r"^\| (?!Promise \|)(.*) \|$", PAGE, re.MULTILINE)]


def test_the_manual_has_promises_and_limits():
    assert ROWS
    threat_model = (ROOT / "docs/reference/threat-model.md").read_text()
    assert "\n- " in threat_model.partition("\n## What is not protected\n")[2]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0][:40])
def test_a_promise_names_tests_that_exist(row):
    _promise, tests = row
    for named in tests.split(", "):
        file, name = named.strip("`").split("::")
        source = (ROOT / "tests" / file).read_text()
        assert name.startswith("test_")
        assert re.search(rf"^(async )?def {re.escape(name)}\(", source, re.MULTILINE), named
