"""The log has the hash of the bytes that a program ran with."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from execbroker.audit import AuditLog, digests
from support import PYTHON, open_fds, records, script, wait_until

traced = pytest.mark.parametrize("gate", ["trace"])


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def hashes(log, name):
    late = {each["exec"]: each.get("sha256") for each in records(log, "program")}
    ran = [each for each in records(log, "exec") if name in os.path.basename(each["program"])]
    return [each.get("sha256") or late.get(each["seq"]) for each in ran]


@pytest.mark.parametrize("folder", [".", "/tmp"])
def test_a_program_that_is_overwritten_or_deleted_has_the_hash_that_it_ran_with(
    make_server, logs, folder, audit
):
    steps = "cp /bin/true dropped; ./dropped; cp /bin/false dropped; ./dropped; rm dropped"
    make_server().exec_blocking(f"cd {folder}; for _ in 1 2 3; do {steps}; done")
    wanted = [sha256("/bin/true"), sha256("/bin/false")]
    assert hashes(logs, "dropped") == wanted * 3
    assert hashes(logs, "cp") == [sha256(shutil.which("cp"))] * 6
    assert "written" in json.loads(audit("list", "--json")[1])["flags"]
    for view in ("show", "tree"):
        shown = audit(view)[1]
        assert f"written by the sandbox, sha256 {wanted[1][:12]}" in shown
        assert f"sha256 {wanted[0][:12]}" in shown and " program " not in shown


@traced
def test_a_program_that_runs_from_memory_has_its_hash(make_server, logs):
    source = (
        "import os; fd = os.memfd_create('ghost'); os.write(fd, open('/bin/true', 'rb').read());"
        "os.execve(fd, ['ghost'], {})"
    )
    assert make_server().exec_blocking(f'{PYTHON} -IS -c "{source}"').exit_code == 0
    assert hashes(logs, "ghost") == [sha256("/bin/true")]


class Session:
    def __init__(self):
        self.log = AuditLog.create()
        self.digests = digests.Digests(self.log)

    def run(self, path, writable=True):
        self.digests.write_exec({"program": str(path), "writable": writable}, str(path))

    def end(self):
        self.digests.close()
        self.log.seal()
        return [each.get("sha256") or each["failure"] for each in records(self.log.path, "program")]


def program(path, size):
    script(path, "")
    os.truncate(path, size)
    wait_until(lambda: digests._is_settled(path.stat()))
    return path


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(digests, "_PATIENCE", 60)


def test_a_large_installed_program_is_hashed_once_for_all_sessions(scratch, monkeypatch, patient):
    path, first = program(scratch / "big", 5 << 20), Session()
    first.run(path, writable=False)
    wait_until(lambda: records(first.log.path, "program"))
    first.run(path, writable=False)
    assert (first.end(), hashes(first.log.path, "big")) == ([sha256(path)], [sha256(path)] * 2)
    with monkeypatch.context() as patch:
        patch.setattr(digests, "sha256", None)
        (second := Session()).run(path, writable=False)
        assert second.end() == [sha256(path)]
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_until(lambda: digests._is_settled(path.stat()))
    (third := Session()).run(path, writable=False)
    assert third.end() == [sha256(path)]


@pytest.mark.parametrize("deleted", [True, False])
def test_a_large_program_never_gets_a_wrong_hash(scratch, monkeypatch, patient, deleted):
    path, session = program(scratch / "big", 3 << 20), Session()
    wanted, hash_now = sha256(path), digests._Pending._hash

    def late(pending):
        path.unlink() if deleted else path.write_bytes(b"x" * (3 << 20))
        yield from hash_now(pending)

    monkeypatch.setattr(digests._Pending, "_hash", late)
    session.run(path)
    assert session.end() == [wanted if deleted else "the file changed while it was read"]


def test_a_huge_program_holds_up_neither_other_hashes_nor_the_end(scratch):
    before, session = open_fds(), Session()
    session.run(program(scratch / "huge", 1 << 40))
    session.run(small := program(scratch / "small", 100))
    wait_until(lambda: records(session.log.path, "program"))
    assert session.end() == [sha256(small), "the session ended first"]
    wait_until(lambda: open_fds() <= before)


def test_only_an_executable_file_of_that_name_is_read(scratch):
    (scratch / "secret").write_text("dummy")
    os.mkfifo(scratch / "pipe", 0o700)
    (scratch / "link").symlink_to(program(scratch / "real", 100))
    session = Session()
    for name in ("secret", "pipe", "link"):
        session.run(scratch / name)
    assert session.end() == ["it is not an executable file"] * 3
