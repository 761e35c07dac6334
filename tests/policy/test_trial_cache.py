"""A rules file that has passed its trial is not tried again."""

import pytest

from execbroker import Policy, RulesError
from execbroker.base import locations
from execbroker.policy.loading import limits

COMPUTES = 'for name in ["a", "b"]:\n    rule(name, action="deny")\n'


@pytest.fixture
def trials(monkeypatch):
    tried, real = [], limits._try
    monkeypatch.setattr(limits, "_try", lambda text, names: tried.append(text) or real(text, names))
    return tried


def test_a_rules_file_is_tried_once_until_it_changes(trials):
    locations.state_dir().mkdir(parents=True)
    for text in (COMPUTES, COMPUTES, COMPUTES + "# edited\n"):
        Policy.parse(text)
    assert trials == [COMPUTES, COMPUTES + "# edited\n"]


def test_a_damaged_note_of_a_pass_counts_for_nothing(trials):
    locations.state_dir().mkdir(parents=True)
    Policy.parse(COMPUTES)
    (note,) = (locations.state_dir() / "tried").iterdir()
    note.write_bytes(b"")
    Policy.parse(COMPUTES)
    assert len(trials) == 2


def test_a_failed_trial_is_not_remembered():
    locations.state_dir().mkdir(parents=True)
    for _ in range(2):
        with pytest.raises(RulesError, match="endless loop"):
            Policy.parse("for n in range(60000):\n    grant()\n")


def test_loading_rules_makes_no_state_folder(home):
    Policy.parse(COMPUTES)
    assert not list(home.iterdir())
