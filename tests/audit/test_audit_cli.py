import argparse
import json
import os
import pty
import subprocess
import sys

import pytest

from execbroker.audit import AuditLog, exec_fields, keys
from execbroker.audit.verifier import verify
from execbroker.audit.views import listing
from execbroker.cli import audit
from execbroker.model import ExecRequest, Verdict

PROGRAM = """
import argparse
from execbroker.cli import audit
parser = argparse.ArgumentParser()
audit.add_arguments(parser)
raise SystemExit(audit.main(parser.parse_args()))
"""
SHOW = [sys.executable, "-c", PROGRAM, "show"]


@pytest.fixture
def cli(capsys):
    def call(*words):
        parser = argparse.ArgumentParser()
        audit.add_arguments(parser)
        return audit.main(parser.parse_args(map(str, words))), *capsys.readouterr()

    return call


def write_exec(log, *argv, verdict=None, where="sandbox", program=None):
    request = ExecRequest(program=program or f"/bin/{argv[0]}", argv=argv, cwd="/")
    return log.write(
        "exec", exec_fields(request, verdict or Verdict.run(), parent=None, where=where)
    )


def session(seal=True):
    log = AuditLog.create(None)
    write_exec(log, "make", "all")
    write_exec(log, "git", "push", verdict=Verdict.escalate(), where="host")
    write_exec(log, "curl", verdict=Verdict.deny("Use the copy."))
    log.write("exit", {"exec": 3, "status": 143, "signal": 15})
    if seal:
        log.seal()
    return log


def lines_of(log):
    return log.path.read_bytes().splitlines(keepends=True)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("123456", "intact: 6 records"),
        ("12e456", "tampered: line 3 was edited"),
        ("12x456", "tampered: line 3 was edited"),
        ("x23456", "tampered: line 1 was edited"),
        ("12x3456", "tampered: line 3 is foreign"),
        ("12456", "tampered: line 3 follows a gap: record 3 was removed"),
        ("3456", "tampered: line 1 follows a gap: records 1 to 2 were removed"),
        ("124536", "tampered: line 3 is out of order: record 3 belongs there, and is on line 5"),
        ("1223456", "tampered: line 3 repeats record 2"),
        ("12f456", "tampered: line 3 is foreign"),
        ("F23456", "tampered: line 1 is foreign"),
        ("f123456", "tampered: line 1 is foreign"),
        ("1234566", "tampered: line 7 was added after the seal"),
        ("12345", "unsealed: intact up to line 5, with no seal: the session crashed"),
        ("12h", "unsealed: intact up to line 2 (line 3 is incomplete)"),
        ("", "unsealed: the file is empty"),
        ("x", "unreadable: line 1"),
    ],
)
def test_verify_names_the_first_fault(cli, order, expected):
    other, log = lines_of(session()), session()
    own = lines_of(log)
    parts = dict(zip("123456", own, strict=True))
    parts |= {"e": own[2].replace(b"push", b"pull"), "h": own[2][:40], "x": b"junk\n"}
    parts |= {"f": other[2], "F": other[0]}
    log.path.write_bytes(b"".join(parts[name] for name in order))
    status, out, _ = cli("verify")
    assert f"{log.path}: {expected}" in out
    assert status == (0 if order == "123456" else 1)


def test_no_changed_byte_or_cut_passes():
    log = AuditLog.create(None)
    log.seal()
    data, key = log.path.read_bytes(), keys.own_key()
    for at in range(len(data)):
        for changed in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            log.path.write_bytes(changed)
            assert verify(log.path, key).state != "intact"


def test_verify_tells_a_running_session_from_a_dead_one(cli):
    log = session(seal=False)
    assert "still running" in cli("verify")[1]
    del log
    assert "crashed" in cli("verify")[1]


def test_verify_needs_the_right_key_and_makes_none(cli, outside):
    log = session()
    moved = keys.key_path().rename(outside / "key")
    status, _, err = cli("verify", log.path)
    assert (status, "cannot read the audit key" in err, keys.key_path().exists()) == (
        1,
        True,
        False,
    )
    keys.own_key()
    status, out, _ = cli("verify", log.path)
    assert (status, "wrong key" in out) == (1, True)
    assert cli("verify", log.path, "--key", moved)[0] == 0


def test_an_older_log_never_stands_in_for_a_deleted_one(cli, outside):
    session()
    AuditLog.create(outside / "gone").path.unlink()
    status, _, err = cli("verify")
    assert (status, f"{outside}/gone" in err) == (1, True)


def test_show_prints_a_line_per_exec_with_its_status(cli):
    session()
    assert [" ".join(line.split()[2:]) for line in cli("show")[1].splitlines()[2:]] == [
        "run sandbox by host make all",
        "escalate host by host 143 git push",
        "deny by host curl # Use the copy.",
        "seal",
    ]


def test_an_exit_long_after_its_exec_gets_its_own_line(cli, monkeypatch):
    monkeypatch.setattr(listing, "_WINDOW", 0)
    session()
    assert "exec=3 status=143 signal=15" in cli("show")[1]


def test_show_escapes_sandbox_text_and_sees_through_argv0(cli):
    log = AuditLog.create(None)
    nasty = "\x1b[2J\n\x7f\x9b\u202e\udcff"
    write_exec(log, "ls", nasty, program="/bin/rm", verdict=Verdict.deny(nasty))
    log.write(nasty, {nasty: [nasty], "b": nasty})
    log.write("exec", {"argv": 5, "action": [nasty], "where": {}})
    text, as_json = cli("show")[1], cli("show", "--json")[1]
    assert "[/bin/rm] ls $'\\e[2J\\n" in text
    assert (text.count("\n"), as_json.count("\n")) == (5, 4)
    assert (text + as_json).replace("\n", "").isprintable()
    assert list(map(json.loads, as_json.splitlines())) == list(map(json.loads, lines_of(log)))


def test_every_whole_record_of_a_damaged_log_is_shown(cli):
    log = session()
    a, b, c, d, e, f = lines_of(log)
    log.path.write_bytes(
        b"".join([a, b[:50], c[:-1], d, b"\xff\0\n[]\n", b"[" * 9999, b"\n", e, f])
    )
    _, out, err = cli("show", "--json")
    assert [json.loads(line)["seq"] for line in out.splitlines()] == [1, 3, 4, 5, 6]
    assert "line 2 is damaged" in err


def test_show_is_quiet_when_its_pipe_is_closed():
    session()
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run(SHOW, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.stderr, done.returncode) == (b"", 0)


def test_show_colours_on_a_terminal():
    session()
    master, slave = pty.openpty()
    with open(master, "rb", 0) as terminal, open(slave, "wb", 0) as out:
        env = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
        subprocess.run(SHOW, stdout=out, env=env, check=True)
        out.write(b"END OF TEST\n")
        seen = b""
        while b"END OF TEST" not in seen:
            seen += terminal.read(4096)
    assert b"\x1b[1;31mdeny" in seen
