"""Only the mounts that a path leads to count as protecting it."""

from execbroker.sandbox.backends.mountinfo import mount_points

TABLE = rb"""
1 0 0:1 / / ro - tmpfs x rw
2 1 0:1 / /src/app rw - ext4 x rw
3 2 0:1 / /src/app/buried ro - ext4 x rw
4 1 0:1 / /src ro - ext4 x rw
5 4 0:1 / /src/a\040b ro - ext4 x rw
6 5 0:1 / /src/a\040b/stacked-over ro - ext4 x rw
7 5 0:1 / /src/a\040b rw - ext4 x rw
8 7 0:1 / /src/a\040b/kept ro - ext4 x rw
"""


def test_a_mount_under_a_later_one_is_left_out():
    assert mount_points(TABLE) == {
        "/": True,
        "/src": True,
        "/src/a b": False,
        "/src/a b/kept": True,
    }
