import json
import os
import re
import resource

import pytest

from execbroker.audit import AuditLog, keys
from support import execbroker


@pytest.fixture
def log():
    log = AuditLog.create(None)
    log.write("exec", {"program": "/bin/make", "argv": ["make"], "action": "run"})
    log.write("exec", {"program": "/bin/cc", "argv": ["cc", "</script><!--"], "parent": 2})
    log.write("exit", {"exec": 3, "status": 1, "duration": 0.5})
    log.seal()
    return log.path


@pytest.fixture
def out(workspace):
    return workspace / "out.html"


def report(out, *args):
    done = execbroker("audit", "report", *args, "-o", out)
    assert done.returncode == 0, done.stderr
    content = json.loads(re.search(r'application/json">([^<]*)</script>', out.read_text())[1])
    return content["sessions"][0] | content


def test_the_latest_session_replaces_the_output_with_a_private_file(log, out):
    out.write_text("old")
    content = report(out)
    assert (content["state"], content["log"]) == ("intact", str(log))
    assert content["execs"][1][4] == "cc '</script><!--'"
    assert (out.stat().st_mode & 0o777, os.listdir(out.parent)) == (0o600, [out.name])


@pytest.mark.parametrize("kind", ["log", "hard link", "link", "another log", "key"])
def test_no_log_or_key_is_written_over(log, out, kind):
    if kind == "hard link":
        out.hardlink_to(log)
    elif kind == "link":
        out.symlink_to(log)
    else:
        out = {"log": log, "key": keys.key_path(), "another log": AuditLog.create(None).path}[kind]
    before = out.read_bytes()
    done = execbroker("audit", "report", log, "-o", out)
    assert (done.returncode, out.read_bytes()) == (125, before)
    assert b"name another file" in done.stderr


def test_a_failed_write_keeps_the_old_report(log, out):
    out.write_text("old")
    done = execbroker(
        *("audit", "report", "-o", out),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert b"cannot write the report" in done.stderr
    assert (out.read_text(), os.listdir(out.parent)) == ("old", [out.name])


def test_a_missing_key_gives_an_unverified_report(log, out):
    content = report(out, "--key", out.with_name("none"))
    assert (content["state"], len(content["execs"])) == ("unverified", 2)


def test_forged_fields_of_any_type_still_give_a_report(log, out):
    names = ["time", "argv", "program", "grant", "parent", "exec", "duration", "action", "session"]
    with log.open("a") as file:
        for value in (None, True, 9, -1.5, "x", [[]], {"a": {}}):
            for event in (
                "start",
                "exec",
                "exit",
                "connect",
                "disconnect",
                "file",
                "answer",
                "new",
            ):
                record = {"v": 1, "seq": 9, "event": event} | dict.fromkeys(names, value)
                print(json.dumps(record), file=file)
    content = report(out)
    assert (content["state"], len(content["execs"])) == ("tampered", 9)
    assert all(row[1] < index for index, row in enumerate(content["execs"]))
