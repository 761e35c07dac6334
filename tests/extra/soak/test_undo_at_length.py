"""Many random file operations in real sessions."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.undo_stories import check_story, stories
from support.undoing import COMMANDS, check_random_commands


@pytest.mark.timeout(900)
@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(COMMANDS, st.data())
def test_undo_to_each_point_gives_the_tree_of_then(scratch, commands, data):
    check_random_commands(scratch, commands, data)


@pytest.mark.timeout(1800)
@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(stories(chapters=3))
def test_no_undo_puts_content_out_of_reach(scratch, capfd, story):
    check_story(scratch, capfd, story)
