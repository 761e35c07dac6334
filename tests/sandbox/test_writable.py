"""Which paths count as the sandbox's to write."""

import os

import pytest

from execbroker.sandbox import Profile, Writable
from execbroker.sandbox.entries import Effect, Entry, Origin
from execbroker.sandbox.table import PathTable
from support import script


def reach_with(workspace, *holes):
    entries = [Entry(str(hole), Effect.PROTECT, Origin.SETTINGS) for hole in holes]
    return Writable(Profile(PathTable.of_writable([str(workspace)]).changed(entries)))


def test_the_workspace_is_writable_and_its_neighbours_are_not(workspace, outside):
    for reach in (reach_with(workspace), Writable.of([workspace])):
        assert reach.can_write(workspace)
        assert reach.can_write(script(workspace / "tool", ""))
        assert reach.can_write(workspace / "not/yet")
        assert not reach.can_write(script(outside / "tool", ""))
        assert not reach.can_write(outside / "not/yet")
        assert not reach.can_write(f"{workspace}-2/tool")
        assert not reach.can_write("/bin/sh")


@pytest.mark.parametrize("path", ["/tmp/x", "/proc/self/exe", "/dev/fd/3", "tool", "", "/a\0b"])
def test_private_and_malformed_paths_count_as_writable(workspace, path):
    for reach in (reach_with(workspace), Writable.of([]), Writable.unknown()):
        assert reach.can_write(path)


def test_every_link_on_the_way_counts(workspace, outside):
    tool = script(outside / "tool", "")
    (workspace / "hop").symlink_to(tool)
    (outside / "via").symlink_to("../workspace/hop")
    (outside / "into").symlink_to(workspace)
    (outside / "safe").symlink_to("tool")
    (outside / "loop").symlink_to("loop")
    (workspace / "sub").mkdir()
    reach = reach_with(workspace)
    for name in ("via", "into/new", "loop", "../workspace/hop", "into/sub/../../outside/tool"):
        assert reach.can_write(f"{outside}/{name}"), name
    assert not reach.can_write(outside / "safe")
    assert not reach.can_write(f"{workspace}/../outside/tool")


def test_a_hole_is_safe_but_for_what_leads_out_of_it(workspace):
    hole = workspace / "a/venv"
    tool = script(hole / "bin/tool", "")
    (hole / "bin/system").symlink_to("/bin/sh")
    (hole / "bin/out").symlink_to(workspace / "tool")
    os.link(script(workspace / "twin", ""), hole / "bin/twin")
    (workspace / "alias").symlink_to(hole)
    reach = reach_with(workspace, hole)
    assert not reach.can_write(tool)
    assert not reach.can_write(hole / "bin/system")
    assert not reach.can_write(hole / "bin/missing")
    for name in ("a/venv/bin/out", "a/venv/bin/twin", "alias/bin/tool", "a/other", "a"):
        assert reach.can_write(workspace / name), name


def test_a_missing_hole_protects_nothing(workspace):
    assert reach_with(workspace, workspace / "venv").can_write(workspace / "venv/tool")


def test_a_hole_that_the_host_replaced_is_one_no_longer(workspace):
    tool = script(workspace / "tool", "")
    reach = reach_with(workspace, tool)
    assert not reach.can_write(tool)
    script(workspace / "new", "").rename(tool)
    assert reach.can_write(tool)


def test_an_unknown_sandbox_leaves_only_what_root_alone_can_change(outside):
    assert not Writable.unknown().can_write("/bin/sh")
    assert Writable.unknown().can_write(script(outside / "tool", ""))  # under the shared /var/tmp
