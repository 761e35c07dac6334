"""`read_file` and `write_file` have the sandbox's rights, and no more."""

import errno
import os
import subprocess

import pytest

from execbroker import Verdict


def test_any_bytes_go_in_and_out_whatever_the_policy(make_server, workspace):
    data = bytes(range(256)) * 8192
    with make_server(lambda _: Verdict.deny()).start_blocking_session() as session:
        for path in ("-new/deep er/\udcff", "/tmp/own"):
            session.write_file(path, data)
            assert session.read_file(path, max_bytes=len(data)) == data
        assert (workspace / "-new/deep er/\udcff").read_bytes() == data
        session.write_file("/tmp/own", b"")
        assert session.read_file("/tmp/own") == b""


@pytest.mark.promise(
    "`read_file` and `write_file` have only the sandbox's rights.", under="write only the workspace"
)
def test_a_planted_link_leads_nowhere(make_server, workspace, outside, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/key").write_text("dummy")
    (workspace / "in").symlink_to(home / ".ssh/key")
    (workspace / "out").symlink_to(outside / "marker")
    with make_server().start_blocking_session() as session:
        with pytest.raises(PermissionError):
            session.read_file("in")
        with pytest.raises(PermissionError):
            session.write_file("out", b"x")
    assert not (outside / "marker").exists()


@pytest.mark.promise(
    "`read_file` and `write_file` have only the sandbox's rights.", under="write only the workspace"
)
def test_a_protected_file_stays_as_it_is(make_server, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    with make_server().start_blocking_session() as session, pytest.raises(PermissionError):
        session.write_file(".git/hooks/pre-commit", b"#!/bin/sh\n")
    assert not (workspace / ".git/hooks/pre-commit").exists()


def test_only_a_regular_file_of_a_bounded_size_is_read(make_server, workspace):
    os.mkfifo(workspace / "fifo")
    (workspace / "big").write_bytes(b"12345")
    wanted = {"fifo": errno.ENXIO, "/dev/zero": errno.ENXIO, ".": errno.EISDIR, "big": errno.EFBIG}
    with make_server().start_blocking_session() as session:
        for path, number in wanted.items():
            with pytest.raises(OSError) as raised:
                session.read_file(path, max_bytes=4)
            assert (raised.value.errno, raised.value.filename) == (number, path)
        with pytest.raises(OSError, match="Not a regular file"):
            session.write_file("fifo", b"x")
