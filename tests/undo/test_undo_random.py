"""Random file operations in a real session. `make soak` runs many more."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from execbroker.undo.taking_back import restore, together
from execbroker.undo.taking_back import run as undo
from support.undo_stories import check_story, stories
from support.undoing import COMMANDS, check_random_commands


@pytest.mark.heavy
@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(COMMANDS, st.data())
def test_undo_to_each_point_gives_the_tree_of_then(scratch, commands, data):
    check_random_commands(scratch, commands, data)


@pytest.mark.heavy
@settings(max_examples=5, suppress_health_check=list(HealthCheck))
@given(stories(chapters=1))
def test_no_undo_puts_content_out_of_reach(scratch, capfd, story):
    check_story(scratch, capfd, story)


WRITE = ("change_files", [("write", "c", "c", "3"), ("write", "d/a", "c", "3")])
UNDO = ("undo", "", False, 0, None)
COMMIT = ("use_git", "echo $RANDOM >>b; git commit -am more")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("owner", "name", "broken", "actions"),
    [
        (undo.Undoing, "_is_refused", lambda *_: False, [WRITE, ("user_edits", "c", False)]),
        (restore.Restore, "_note", lambda *_: None, [WRITE]),
        (together.Together, "obstacles", lambda *_: (), [COMMIT, ("user_uses_git", "git tag t")]),
    ],
    ids=["does a part", "keeps nothing", "ignores git"],
)
def test_a_story_tells_a_broken_undo(scratch, capfd, monkeypatch, owner, name, broken, actions):
    story = "wal", [*actions, UNDO]
    check_story(scratch, capfd, story)
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError):
        check_story(scratch, capfd, story)
