import json
import shutil
import subprocess
from datetime import UTC, datetime

import pytest

from execbroker.audit import AuditLog, keys
from execbroker.audit.views.selection import parse_time
from execbroker.audit.views.wording import details, duration
from execbroker.cli.main import main
from support import EXECBROKER, ROOT, records, wait_until

FIXTURE = ROOT / "tests/fixtures/released/f1210e2/audit"
LOG = FIXTURE / "session.jsonl"


def run(log, name, parent=None):
    fields = {"program": f"/bin/{name}", "argv": [name], "action": "run", "where": "sandbox"}
    return log.write("exec", {**fields, "parent": parent})


def sealed(name, target=None):
    log = AuditLog.create(target)
    run(log, name)
    log.seal()
    return log


def names(out):
    return [r["argv"][0] for r in map(json.loads, out.splitlines()) if r["event"] == "exec"]


def test_the_version_1_log_has_every_event_and_verifies(audit):
    events = "start sandbox exec question answer script tool exit fault detach survivors seal"
    assert {record["event"] for record in records(LOG)} == set(events.split())
    assert audit("verify", LOG, "--key", FIXTURE / "audit.key")[0] == 0
    assert list(map(json.loads, audit("show", LOG, "--json")[1].splitlines())) == records(LOG)


@pytest.mark.parametrize("command", ["show", "tree", "export --format ocsf"])
def test_the_version_1_log_opens(audit, command):
    status, out, _ = audit(*command.split(), LOG)
    assert (status, "uname" in out) == (0, True)


@pytest.mark.parametrize("command", ["show", "tree"])
def test_a_line_says_who_allowed_it(audit, command):
    lines = [" ".join(line.split()) for line in audit(command, LOG)[1].splitlines()]
    for head, tail in [
        ("escalate host by person 0", "uname -s # agent.rules:2, approved"),
        ("escalate grant by rule 0", "# agent.rules:4, grant(write=/srv/cache)"),
        ("deny by person", "id # agent.rules:3, denied: a person said no"),
    ]:
        assert any(head in line and line.endswith(tail) for line in lines)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--verdict deny", "rm id"),
        ("--verdict deny --verdict escalate", "rm uname id touch"),
        ("--where outside", "uname touch"),
        ("--where host", "uname"),
        ("--program cc", "cc"),
        ("--program make --where sandbox --program */hi.sh", "make ./hi.sh"),
        ("--program /usr/bin/un*", "uname"),
        ("--program rm --verdict run", ""),
        ("--program rm --since 2020-01-01", "rm"),
        ("--program rm --until 2020-01-01", ""),
    ],
)
def test_filters_choose_execs(audit, flags, expected):
    out = audit("show", LOG, "--json", *flags.split())[1]
    assert names(out) == expected.split()


def test_since_and_until_split_a_log_and_a_match_keeps_its_exit(audit):
    middle = records(LOG, "question")[0]["time"]
    before, after = (audit("show", LOG, "--json", f, middle)[1] for f in ("--until", "--since"))
    assert names(before) + names(after) == [r["argv"][0] for r in records(LOG, "exec")]
    assert names(after)[0] == "uname"
    assert json.loads(before.splitlines()[-1])["exec"] == records(LOG, "exec")[0]["seq"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h30m", "2026-12-25T09:30"),
        ("1w ago", "2026-12-18T12:00"),
        ("09:30", "2026-12-25T09:30"),
        ("2026-01-02", "2026-01-02T00:00"),
        ("2026-01-02T09:30+01:00", "2026-01-02T08:30"),
    ],
)
def test_times_are_ages_or_iso(text, expected):
    assert parse_time(text, datetime(2026, 12, 25, 12, tzinfo=UTC)) == expected + ":00.000Z"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--since soon", "not a time"),
        ("--since 99999999999d", "not a time"),
        ("--since 1h --until 2h", "must be earlier"),
        ("--session zz", "no session"),
    ],
)
def test_a_bad_filter_is_refused(audit, flags, cause):
    status, out, err = audit("show", LOG, *flags.split())
    assert (status, out, cause in err) == (125, "", True)


def test_sessions_are_chosen_by_id_folder_or_file(audit, outside):
    a, b, c = sealed("a"), sealed("b", outside / "mine.jsonl"), sealed("c")
    assert names(audit("show", "--json")[1]) == ["c"]
    assert names(audit("show", "--json", "--session", a.session[:10])[1]) == ["a"]
    assert names(audit("show", "--json", outside, a.path, "--session", b.session)[1]) == ["b"]
    assert names(audit("show", "--json", c.path, a.path)[1]) == ["c", "a"]
    assert "takes one log" in audit("show", "-f", c.path, a.path)[2]
    b.path.unlink()
    status, out, err = audit("show", "--json", a.path.parent)
    assert (status, names(out), b.session in err) == (125, ["a", "c"], True)


@pytest.mark.parametrize("crash", [False, True])
def test_follow_prints_as_the_log_grows_and_ends_with_the_session(outside, crash):
    log, out = AuditLog.create(None), outside / "out"
    with out.open("wb") as file:
        child = subprocess.Popen([*EXECBROKER, "audit", "show", "-f"], stdout=file, stderr=file)
    try:
        wait_until(lambda: "start" in out.read_text())
        line = b'{"v":1,"seq":2,"event":"halves"}\n'
        run(log, "first")
        with log.path.open("ab", 0) as raw:
            raw.write(line[:9])
            wait_until(lambda: "first" in out.read_text())
            raw.write(line[9:])
        wait_until(lambda: "halves" in out.read_text())
        if not crash:
            log.seal()
        del log
        assert child.wait(20) == 0
    finally:
        child.kill()
    assert ("has no seal" in out.read_text(), "damaged" in out.read_text()) == (crash, False)


def test_a_filtered_tree_keeps_ancestors(audit):
    log = AuditLog.create(None)
    make = run(log, "make")
    run(log, "cc", run(log, "sh", make))
    run(log, "ls", make)
    log.write("exit", {"exec": run(log, "cc", make), "status": 2, "duration": 1.5})
    lines = audit("tree", "--program", "cc")[1].splitlines()
    column = lines[1].index("COMMAND")
    assert [line[column:] for line in lines[2:]] == ["make", "├─ sh", "│  └─ cc", "└─ cc"]
    assert lines[-1][:column].split()[-2:] == ["2", "1.5s"]


def test_a_tree_survives_deep_chains_and_impossible_parents(audit):
    log, parent = AuditLog.create(None), None
    for _ in range(3000):
        parent = run(log, "sh", parent)
    for odd in (parent + 1, 10**9, [1]):
        run(log, "odd", odd)
    lines = audit("tree")[1].splitlines()
    assert (len(lines), lines[-4].endswith("(2999) sh")) == (3005, True)
    assert max(map(len, lines[1:])) < 130


def test_durations_are_short():
    given = [0.012, 0.9999, 59.99, 7260, "x", -1]
    assert list(map(duration, given)) == ["12ms", "1.0s", "1m00s", "2h01m", "", ""]


def test_another_machines_state_folder_verifies_only_with_a_named_key(audit, outside):
    a, b = sealed("a"), sealed("b")
    state = shutil.move(keys.key_path().parent, outside / "state")
    status, _, err = audit("verify", state)
    assert (status, "--key" in err) == (1, True)
    status, out, _ = audit("verify", state, "--key", state / "audit.key")
    assert (status, "2 of 2" in out) == (0, True)
    shutil.copy(state / "logs" / a.path.name, state / "logs" / b.path.name)
    status, out, _ = audit("verify", state, "--key", state / "audit.key")
    assert (status, f"named for session {b.session}" in out, "1 of 2" in out) == (1, True, True)


def test_a_torn_line_hides_no_later_edit(audit):
    log = sealed("curl")
    start, rest = log.path.read_bytes().split(b"\n", 1)
    log.path.write_bytes(start + b"\n{ torn\n" + rest)
    assert "damaged: line 2" in audit("verify")[1]
    log.path.write_bytes(start + b"\n{ torn\n" + rest.replace(b"curl", b"true"))
    assert "tampered: line 3" in audit("verify")[1]


def test_the_version_1_log_makes_a_report(audit, outside):
    assert audit("report", LOG, "-o", outside / "page.html")[0] == 0
    assert records(LOG)[0]["session"] in (outside / "page.html").read_text()


def test_the_version_1_log_is_learned_from_and_replayed(capfd, outside):
    source = [str(LOG), "--key", str(FIXTURE / "audit.key")]
    assert main(["learn", *source]) == 0
    assert '"make"' in capfd.readouterr().out
    (outside / "new.rules").write_text('rule("make", action="deny")')
    assert main(["replay", *source, "--rules", str(outside / "new.rules")]) == 1
    assert "make" in capfd.readouterr().out


def test_a_rules_file_is_shown_by_its_fields():
    record = {"event": "policy", "files": [{"path": "/a b\n.rules", "sha256": "00ff"}, "c d"]}
    assert details(record) == r"files=[(path=$'/a b\n.rules' sha256=00ff) 'c d']"
