"""A file's result is not recorded while a call that changes it is still under way."""

import os
import time

import pytest

from execbroker.undo.content import Beneath
from execbroker.undo.recording.results import Results
from execbroker.undo.records import Seen, State, Step

SECOND = 10**9


@pytest.mark.parametrize("name", ["a", "twin"])
def test_a_file_that_is_being_opened_has_no_result_yet(workspace, name):
    (workspace / "a").write_text("first")
    os.link(workspace / "a", workspace / "twin")
    lines, job = [], object()
    results = Results(Beneath([str(workspace)]), (), lambda *new: lines.extend(new), time.time_ns)

    def opens(name, when):
        before = State.of((workspace / name).stat())
        results.expect(Step(when, "write", "modify", str(workspace / name), before), job)

    def sizes():
        return [line.state.size for line in lines if isinstance(line, Seen)]

    later = time.time_ns() + 10 * SECOND  # By then, the file's own times show nothing recent.
    opens("a", later - 5 * SECOND)
    (workspace / "a").write_text("second")
    opens(name, later)
    os.truncate(workspace / name, 0)
    results.take(job, later + SECOND, [], over=False)
    assert sizes() == []
    (workspace / name).write_text("end")
    results.take(job, later + 2 * SECOND, [], over=True)
    assert set(sizes()) == {3}
