"""Each promise of the threat model has a marked test, and each marker names a promise.

    @pytest.mark.promise("A policy that fails denies.", under="the log fails")

The text states exactly what the test holds. `under` quotes some words of one sentence in the threat
model's "What is protected". A promise that only another page makes has `page` instead, which is a
path under docs/. The tests are read and not imported, since tests/extra needs more packages.
"""

import ast
import re

import pytest

from support import ROOT

THREAT_MODEL = (ROOT / "docs/reference/threat-model.md").read_text()


def promises_of(page):
    """Each sentence of the list, as plain text."""
    section = page.partition("\n## What is protected\n")[2].partition("\n## ")[0]
    items = re.findall(r"(?m)^- (.*(?:\n  .*)*)", re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", section))
    return [each for item in items for each in re.split(r"(?<=\.) ", " ".join(item.split()))]


def markers_of(source):
    """The name, the statements and the keywords of each marked test."""
    found = [
        (
            node.name,
            [ast.literal_eval(each) for each in call.args],
            {each.arg: ast.literal_eval(each.value) for each in call.keywords},
        )
        for node in ast.parse(source).body
        if getattr(node, "name", "").startswith("test_")
        for call in node.decorator_list
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "pytest.mark.promise"
    ]
    assert len(found) == source.count("mark.promise"), "a marker is not called on a test"
    return found


def problems(promises, markers):
    held = set()
    for test, statements, place in markers:
        if len(statements) != 1 or not statements[0] or list(place) not in (["under"], ["page"]):
            yield f"{test} needs one statement, and either `under` or `page`"
        elif "page" in place:
            if not (ROOT / "docs" / place["page"]).is_file():
                yield f"{test} names a page that does not exist"
        elif len(named := [each for each in promises if place["under"] in each]) != 1:
            yield f"{test} names {len(named)} promises"
        else:
            held.update(named)
    yield from (f"no test holds: {each}" for each in promises if each not in held)


def test_the_promises_and_the_markers_agree():
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if not path.samefile(__file__)]
    sources = [source for path in files if "mark.promise" in (source := path.read_text())]
    markers = [marker for source in sources for marker in markers_of(source)]
    promises = promises_of(THREAT_MODEL)
    assert promises and list(problems(promises, markers)) == []


def test_the_threat_model_lists_its_limits():
    assert "\n- " in THREAT_MODEL.partition("\n## What is not protected\n")[2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('"Exactly.", under="two holds"', []),
        ('"Exactly.", page="reference/rules.md"', ["no test holds: Part two holds."]),
        ('"Exactly.", under="three"', ["test_b names 0", "no test holds: Part two"]),
        ('"Exactly.", under="Part"', ["test_b names 2", "no test holds: Part two"]),
        ('"Exactly.", page="none.md"', ["test_b names a page", "no test holds: Part two"]),
        ('"Exactly."', ["test_b needs", "no test holds: Part two"]),
    ],
)
def test_a_gap_on_either_side_is_found(arguments, expected):
    page = (
        "\n## What is protected\n\n- Part one holds. Part\n  [two](a.md) holds.\n\n## Next\n- No."
    )
    source = '@pytest.mark.promise("First.", under="one holds")\ndef test_a(): ...\n'
    source += f"@pytest.mark.promise({arguments})\nasync def test_b(): ...\n"
    found = problems(promises_of(page), markers_of(source))
    assert all(each.startswith(start) for each, start in zip(found, expected, strict=True))
