"""Which folders beside a project may hold a new worktree."""

from execbroker.sandbox.worktree_places import _is_beside


def test_the_empty_folder_that_undo_leaves_is_no_obstacle(scratch):
    (scratch / "tasks/topic").mkdir(parents=True)
    assert _is_beside(f"{scratch}/tasks/topic", str(scratch))
    (scratch / "tasks/notes").mkdir()
    (scratch / "tasks/notes/todo").touch()
    assert not _is_beside(f"{scratch}/tasks/topic", str(scratch))
