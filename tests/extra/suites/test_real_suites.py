"""Real projects' test suites give the same results under the starter policy as in plain bash."""

import os

import pytest
from workday import company, machine

from support import require

from .compare import compare, on_both
from .projects import PROJECTS
from .side import FETCHED, Side


@pytest.fixture
def sides(scratch):
    require(os.getuid() != 0, "needs an ordinary user: run `make test-suites`")
    require((FETCHED / "installed").exists(), "needs the projects of `make test-suites`")
    (shared := scratch / "user").mkdir()
    yield [Side(scratch / name, shared, name == "brokered") for name in ("plain", "brokered")]
    machine.remove(scratch)


@pytest.mark.parametrize("project", PROJECTS, ids=lambda project: project.name)
def test_suite(project, sides, scratch):
    authority = company.Authority(scratch / "authority", ["localhost"])
    on_both(lambda side: side.prepare(FETCHED / project.name, authority), sides)
    faults, summary = compare(project, sides)
    print(summary)
    assert not faults, "\n\n".join(faults)
