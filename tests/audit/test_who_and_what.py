"""Who answered a question, and which bytes a program had."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from execbroker import Answer
from execbroker.approval.store import Store
from execbroker.audit import AuditLog, digests
from execbroker.audit.writer import user_name
from support import EXECBROKER, PYTHON, execbroker, open_fds, records, script, wait_until

ASK = 'rule("uname", ask=True)'
traced = pytest.mark.parametrize("gate", ["trace"])


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def hashes(log, name):
    late = {each["exec"]: each.get("sha256") for each in records(log, "program")}
    ran = [each for each in records(log, "exec") if name in os.path.basename(each["program"])]
    return [each.get("sha256") or late.get(each["seq"]) for each in ran]


def asked(log):
    return [each for each in records(log, "exec") if each["approval"]]


def test_a_remembered_approval_points_to_its_answer(make_server, logs, workspace, audit):
    server = make_server(ASK, approver=lambda question: Answer("always"))
    for _ in range(2):
        assert server.exec_blocking("uname").exit_code == 0
    (answer,) = records(logs, "answer")
    pointer = {"session": answer["session"], "seq": answer["seq"]}
    pointer |= {"user": user_name(), "via": "application"}
    assert pointer.items() <= answer.items()
    assert [each["approval"] for each in asked(logs)] == ["approved", "remembered"]
    assert [each["answer"] for each in asked(logs)] == [pointer, pointer]
    assert [entry.answer for entry in Store(workspace).entries()] == [pointer]
    assert (
        f"via application (answer #{answer['seq']} of {answer['session'][:8]})" in audit("show")[1]
    )
    listed = execbroker("approvals", "list", cwd=workspace).stdout.decode()
    assert f"record {answer['seq']} of session {answer['session']}" in listed


@traced
def test_a_question_with_no_answer_names_nobody(make_server, logs):
    make_server(ASK, approver=lambda question: 1 / 0).exec_blocking("uname")
    assert [(each["user"], each["via"]) for each in records(logs, "answer")] == [(None, None)]
    assert "answer" not in asked(logs)[0]


@pytest.mark.parametrize("via", ["inbox", "program"])
def test_an_answer_says_which_way_it_came(via, workspace, outside, logs):
    (rules := outside / "a.rules").write_text(ASK)
    command = [*EXECBROKER, "run", "--rules", rules, "--audit", logs]
    if via == "program":
        command += ["--approve-with", script(outside / "approver", "echo deny")]
    options = {"cwd": workspace, "stdin": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen([*command, "--", "uname"], **options) as run:
        if via == "inbox":

            def questions():
                listed = execbroker("approvals", "list", "--json", cwd=workspace)
                return json.loads(listed.stdout)["questions"]

            execbroker("approvals", "answer", wait_until(questions)[0]["id"], "deny")
        assert run.wait(60)
    (answer,) = records(logs, "answer")
    assert (answer["approval"], answer["user"], answer["via"]) == ("denied", user_name(), via)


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


@traced
def test_a_refused_change_to_a_protected_file_is_in_every_view(make_server, workspace, audit):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    make_server().exec_blocking("echo x | tee .git/hooks/pre-commit; git config user.name a")
    assert json.loads(audit("list", "--json")[1])["flags"] == ["refused-write"]
    for view in ("show", "tree"):
        shown = audit(view, "--file", ".git/hooks", "--verdict", "deny")[1]
        assert "refused" in shown and "tee .git/hooks/pre-commit" in shown
    events = [json.loads(line) for line in audit("export")[1].splitlines()]
    changes = [(e["file"]["name"], e["disposition"]) for e in events if e["class_uid"] == 1001]
    assert changes.count(("pre-commit", "Blocked")) == changes.count(("config", "Allowed")) == 1
