"""Many sessions: listing them, choosing among them, and noticing one that is gone."""

import json
import shutil
import time

import pytest

from execbroker.audit import AuditLog, files, keys
from execbroker.audit.retention import prune
from execbroker.cli.main import main
from support import execbroker
from support.logs import Story, incident


def listed(audit, *words):
    return [json.loads(line) for line in audit("list", "--json", *words)[1].splitlines()]


def quiet(name="ls", target=None, **options):
    story = Story(target, **options)
    story.run(name)
    story.end()
    return story.log


def test_each_session_has_a_line_with_its_flags(audit):
    quiet()
    incident()
    quiet(sandbox="none")
    quiet("./configure")
    quiet().path.unlink()
    edited = quiet().path
    edited.write_bytes(edited.read_bytes().replace(b'"ls"', b'"id"'))
    Story().log.close()
    running = Story()
    expected = [
        *("", "outside written refused-host refused-write", "no-sandbox", "writable"),
        *("missing", "damaged", "unsealed", ""),
    ]
    found = listed(audit)
    assert [" ".join(each["flags"]) for each in found] == expected
    assert [found[1][name] for name in ("execs", "connections", "files")] == [6, 2, 2]
    assert (found[0]["workspace"], found[0]["command"]) == ("/srv/app", "ls")
    assert found[-1]["session"] == running.log.session
    lines = audit("list")[1].splitlines()[1:]
    assert all(line.endswith(flags) for line, flags in zip(lines, expected, strict=True))
    assert listed(audit, "--flag", "written", "--flag", "missing") == [found[1], found[4]]
    assert listed(audit, "--flag", "any") == found[1:-1]


def test_a_real_session_that_builds_and_runs_a_program_is_flagged(audit, workspace):
    done = execbroker("run", "-c", "cp /bin/true /tmp/x && /tmp/x", cwd=workspace)
    assert done.returncode == 0, done.stderr
    assert [each["flags"] for each in listed(audit)] == [["written"]]


def test_a_connection_that_was_allowed_and_then_stopped_is_flagged(audit):
    story = Story()
    story.connect(None, "inner.example", failure="it resolves to a private address")
    story.end()
    assert listed(audit)[0]["flags"] == ["failed-host"]


def test_without_the_key_logs_are_listed_as_unverified(audit):
    quiet()
    with quiet().path.open("a") as file:
        file.write("junk\n")
    keys.key_path().unlink()
    assert [each["flags"] for each in listed(audit)] == [["unverified"], ["damaged", "unverified"]]
    assert audit("list", "--key", keys.key_path())[0] == 125


def test_a_deleted_log_is_named_wherever_it_was(audit, outside):
    quiet(target=outside)
    here, there = quiet(), quiet(target=outside)
    here.path.unlink()
    there.path.unlink()
    for place in ("--all", files.logs_dir(), files.logs_dir().parent):
        status, out, _ = audit("verify", place)
        assert (status, out.splitlines()[-1]) == (1, "1 of 3 logs are intact; 2 missing")
        assert f"{here.path}: missing" in out and str(there.path) in out
    assert f"{there.path}: missing" in audit("verify", outside)[1]
    shutil.rmtree(files.logs_dir())
    assert [each["state"] for each in listed(audit)] == ["missing"] * 3


def test_a_log_that_retention_removed_is_not_missing(audit):
    old = quiet()
    prune(log := AuditLog.create(), 0, 1e-9)
    assert not old.path.exists()
    assert [each["session"] for each in listed(audit)] == [log.session]


def test_logs_from_before_the_index_and_after_a_torn_line_are_found(audit):
    old = quiet()
    files.index_path(files.logs_dir()).write_text("20261225T09")
    new = quiet()
    new.path.unlink()
    assert [each["session"] for each in listed(audit)] == [old.session, new.session]


def test_the_latest_session_is_the_last_started_whatever_the_clock_said(audit, monkeypatch):
    ahead = time.time_ns() + 10**17
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: ahead)
        quiet("ahead")
    quiet("later")
    assert "later" in audit("show")[1]
    assert [each["command"] for each in listed(audit)] == ["ahead", "later"]


def test_a_search_that_finds_nothing_says_where_it_looked(audit):
    first, last = incident().log.session, quiet().session
    _, out, err = audit("tree", "--where", "outside")
    assert (out, f"the latest session, {last}; --all" in err) == ("", True)
    assert "git push" in audit("tree", "--where", "outside", "--all")[1]
    assert f"2 sessions, from {first} to {last}" in audit("show", "--program", "no", "--all")[2]


@pytest.mark.parametrize(
    "command",
    ["list", "show", "tree", "verify --json", "export", "report -o page", "learn", "replay"],
)
def test_every_command_chooses_logs_alike(capfd, monkeypatch, outside, command):
    monkeypatch.chdir(outside)
    (outside / "rules").write_text('default(action="deny")')
    logs = {name: quiet(name) for name in ("prog1", "prog2", "prog3")}
    others = {"learn": "learn", "replay": "replay --rules rules"}
    words = others.get(command, f"audit {command}").split()
    for choice, expected in [
        (["--all"], "123"),
        (["--last", "2"], "23"),
        (["--session", logs["prog1"].session[:12]], "1"),
        ([files.logs_dir().parent], "123"),
        ([logs["prog1"].path, logs["prog3"].path], "13"),
    ]:
        assert main([*words, *map(str, choice)]) == int(command == "replay")
        out = capfd.readouterr().out or (outside / "page").read_text()
        found = [name for name, log in logs.items() if name in out or log.session in out]
        assert "".join(name[-1] for name in found) == expected
