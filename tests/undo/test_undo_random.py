"""Random file operations in a real session. `make soak` runs many more."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.undoing import COMMANDS, check_random_commands


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(COMMANDS, st.data())
def test_undo_to_each_point_gives_the_tree_of_then(scratch, commands, data):
    check_random_commands(scratch, commands, data)
