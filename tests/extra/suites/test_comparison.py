"""The comparison finds each kind of difference, and bears a failure by chance."""

import pytest

from .compare import RERUNS, compare
from .projects import Known, Project

LISTED = {"a": Known("a reason", says="words")}


class Scripted:
    """A side on which the test `a` has these outcomes in turn, and then keeps the last."""

    def __init__(self, outcomes):
        self.outcomes = outcomes.split()

    def test(self, command, selection=None):
        outcome = self.outcomes.pop(0) if self.outcomes[1:] else self.outcomes[0]
        return {} if outcome == "missing" else {"a": (outcome, "its words")}


def faults(plain, brokered, minimum=0, known=None):
    project = Project("example", "1", "", minimum, known=known or {})
    return compare(project, [Scripted(plain), Scripted(brokered)]).faults


@pytest.mark.parametrize(
    ("plain", "brokered", "agree"),
    [
        ("passed", "passed", True),
        ("skipped", "skipped", True),
        ("passed", "failed " * RERUNS + "passed", True),
        ("failed passed", "passed failed", True),
        ("failed", "passed failed", True),
        ("passed", "failed " * (RERUNS + 1) + "passed", False),
        ("passed failed", "failed", False),
        ("failed", "passed", False),
        ("passed", "skipped", False),
        ("failed", "skipped", False),
        ("passed", "missing", False),
        ("missing", "passed", False),
    ],
)
def test_outcomes(plain, brokered, agree):
    assert (not faults(plain, brokered)) == agree


def test_agreement_is_not_enough_when_too_little_passes():
    assert faults("failed", "failed", minimum=1) and not faults("passed", "passed", minimum=1)


def test_a_listed_test_must_still_differ_and_for_its_reason():
    assert not faults("failed passed", "failed", known=LISTED)
    for outcome in ("passed", "skipped", "missing"):
        assert faults("passed", outcome, known=LISTED)
    assert faults("missing", "missing", known=LISTED)
    assert faults("passed", "failed", known={"a": Known("a reason", says="something else")})
