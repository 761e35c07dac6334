import hashlib
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from execbroker.audit import AuditLog, exec_fields, files, keys, reader, to_json
from execbroker.audit.encoding import from_json
from execbroker.audit.verifier import verify
from execbroker.errors import AuditError
from execbroker.model import ExecRequest, Verdict
from support import ROOT, execbroker, require


def read(log):
    return list(reader.records(log.path, pytest.fail))


def state(log):
    return verify(log.path, keys.own_key()).state


@contextmanager
def room_for(log, size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.path.stat().st_size + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_record_is_in_the_file_when_write_returns(workspace):
    log = AuditLog.create(None, workspace=workspace, gate="shell")
    request = ExecRequest(program="/bin/dash", path="/bin/sh", argv=("sh",), cwd="/", pid=4)
    seq = log.write("exec", exec_fields(request, Verdict.deny("no"), parent=None, where="sandbox"))
    start, record = read(log)
    assert (start["workspace"], start["session"]) == (str(workspace), log.session)
    assert all(start[name] for name in ("user", "host", "version", "key_id"))
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", record["time"])
    assert (record["seq"], record["path"], record["reason"]) == (seq, "/bin/sh", "no")
    assert "interpreter" not in record
    assert log.path.stat().st_mode & 0o777 == keys.key_path().stat().st_mode & 0o777 == 0o600


def test_sealing_is_idempotent_and_final():
    log = AuditLog.create(None)
    log.seal()
    log.seal()
    with pytest.raises(AuditError, match="sealed"):
        log.write("exit", {})
    assert [record["event"] for record in read(log)] == ["start", "seal"]


@pytest.mark.promise(
    "Text from the sandbox cannot forge a record.", under="rules, settings and log"
)
def test_fields_cannot_forge_the_envelope_or_break_the_chain():
    log = AuditLog.create(None)
    log.write("fault", {"seq": 9, "event": "seal", "mac": "x"})
    for event, fields in [("seal", {}), ("fault", {"what": object()})]:
        with pytest.raises(AuditError):
            log.write(event, fields)
    log.seal()
    assert (read(log)[1]["seq_"], state(log)) == (9, "intact")


def test_racing_sessions_get_one_key_and_a_file_each(outside):
    (outside / "log.jsonl").touch(0o644)
    with ThreadPoolExecutor(8) as pool:
        logs = list(pool.map(AuditLog.create, [outside / "log.jsonl"] * 8))
        list(pool.map(lambda n: logs[0].write("tick", {"n": n}), range(500)))
    for log in logs:
        log.seal()
    names = {"log.jsonl", *(f"log.{n}.jsonl" for n in range(2, 9))}
    assert {log.path.name for log in logs} == names
    assert {(state(log), log.path.stat().st_mode & 0o777) for log in logs} == {("intact", 0o600)}


def test_nothing_is_overwritten_or_written_through_a_link(outside):
    victim = outside / "victim"
    victim.touch()
    (outside / "log").write_text("mine")
    (outside / "log.2").symlink_to(victim)
    (outside / "log.3").hardlink_to(victim)
    os.mkfifo(outside / "pipe")
    assert AuditLog.create(outside / "log").path == outside / "log.4"
    for name, why in [("log.2", "symbolic link"), ("pipe", "regular"), ("log/x", "cannot create")]:
        with pytest.raises(AuditError, match=why):
            AuditLog.create(outside / name)
    assert (victim.read_text(), (outside / "log").read_text()) == ("", "mine")


def test_the_latest_session_is_found_wherever_it_was_written(outside):
    for target in (None, outside, outside / "named.jsonl", files.logs_dir(), None):
        assert AuditLog.create(target).path == files.latest()


def test_a_damaged_key_is_reported_and_kept():
    keys.own_key()
    keys.key_path().write_text("oops")
    with pytest.raises(AuditError, match="64 hex digits"):
        AuditLog.create(None)
    assert keys.key_path().read_text() == "oops"


@pytest.mark.parametrize("room", [0, 1, 50])
def test_a_full_disk_fails_the_write_and_leaves_the_log_intact(room):
    log = AuditLog.create(None)
    with room_for(log, room), pytest.raises(AuditError):
        log.write("lost", {})
    assert log.write("kept", {}) == 2
    log.seal()
    assert state(log) == "intact"


def test_a_failed_write_that_cannot_be_taken_back_never_reads_as_a_record(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "ftruncate", refuse)
    log = AuditLog.create(None)
    log.write("kept", {})
    all_but_the_newline = len(log.path.read_bytes().splitlines()[-1])
    with room_for(log, all_but_the_newline), pytest.raises(AuditError):
        log.write("lost", {})
    log.seal()
    events = [record["event"] for record in reader.records(log.path, print)]
    assert (events, state(log)) == (["start", "kept", "seal"], "damaged")


@given(st.lists(st.binary(max_size=3) | st.sampled_from([b"\xef\xbf\xbd", b"ff", b"\xff"])))
@example([b"\xef\xbf\xbdff"])
def test_any_bytes_survive_in_strict_json(parts):
    text = b"".join(parts).decode(errors="surrogateescape")
    line = to_json({text: [text]})
    json.dumps(json.loads(line.decode()), ensure_ascii=False).encode()  # no lone surrogate
    assert from_json(line) == {text: [text]}


def test_jq_keeps_bytes_that_are_not_utf8():
    require(shutil.which("jq"), "needs jq")
    value = ["caf\udce9", "\ufffde9"]
    done = subprocess.run(["jq", "-c", "."], input=to_json(value), capture_output=True, check=True)
    assert from_json(done.stdout) == value


def test_the_verifier_in_the_manual_agrees():
    code = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/internals/audit-format.md").read_text(), re.S
    )[1]
    assert "execbroker" not in code
    manual = {}
    exec(code, manual)
    log = AuditLog.create(None, note="é\udcff\n")
    log.write("exit", {"status": 0})
    log.seal()
    key = bytes.fromhex(keys.key_path().read_text())
    a, b, c = log.path.read_bytes().splitlines(keepends=True)
    assert manual["intact"]([a, b, c], key)
    for lines in ([], [a, b], [a, c], [b, a, c], [a, b.replace(b":0", b":1"), c], [a, b, c, c]):
        assert not manual["intact"](lines, key)
    key_id = hashlib.blake2b(b"key id", key=key, digest_size=16).hexdigest()[:16]
    assert json.loads(a)["key_id"] == key_id


def test_importing_the_writer_leaves_the_readers_out():
    code = "import sys, execbroker.audit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "execbroker.audit.writer" in loaded
    assert not {"wcwidth", "execbroker.audit.reader", "execbroker.audit.verifier"} & set(loaded)


def replace(path):
    shutil.copy(path, copy := path.with_suffix(".new"))
    copy.replace(path)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (os.unlink, "deleted"),
        (replace, "replaced"),
        (lambda path: os.truncate(path, 0), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
    ],
    ids=["deleted", "replaced", "emptied", "shortened"],
)
async def test_nothing_runs_once_the_live_log_has_lost_records(make_server, workspace, harm, cause):
    with pytest.raises(AuditError, match=cause):
        async with make_server().start_session() as session:
            assert (await session.exec("touch before")).exit_code == 0
            harm(session.audit_path)
            for _ in range(2):
                result = await session.exec("touch marker")
                assert result.exit_code != 0 and cause.encode() in result.stderr
    assert not (workspace / "marker").exists()


def test_run_reports_a_log_that_its_last_command_deleted(workspace):
    done = execbroker("run", "--sandbox=none", "--audit=log", "--", "rm", "log", cwd=workspace)
    assert done.returncode == 125 and b"was deleted or replaced" in done.stderr


def test_a_truncated_log_shows_how_many_records_it_lost():
    log = AuditLog.create(None)
    log.write("exit", {})
    os.truncate(log.path, 0)
    with pytest.raises(AuditError, match="truncated"):
        log.seal()
    assert "records 1 to 2 were removed" in verify(log.path, keys.own_key()).detail


def test_a_renamed_log_keeps_every_record(outside):
    log = AuditLog.create(outside / "log")
    moved = log.path.rename(outside / "log.1")
    log.write("exit", {})
    log.seal()
    assert verify(moved, keys.own_key()).detail.startswith("3 records")
