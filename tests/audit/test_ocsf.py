import json
import tracemalloc

import pytest
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from execbroker.audit import AuditLog
from execbroker.audit.views import ocsf
from support import execbroker, records
from support.logs import Story, incident

EXEC = {"pid": 7, "parent": None, "program": "/bin/sh", "argv": ["sh"], "action": "run"}
EXIT = {"exec": 2, "pid": 7, "status": 3, "signal": None, "duration": 1.5}


@pytest.fixture(scope="module")
def schema():
    published = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=ocsf.SCHEMA_VERSION))
    return Draft202012Validator(
        published.get_class_schema("process_activity", ["security_control"])
    )


@pytest.fixture(scope="module")
def network_schema():
    published = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=ocsf.SCHEMA_VERSION))
    return Draft202012Validator(
        published.get_class_schema("network_activity", ["host", "security_control"])
    )


@pytest.fixture(scope="module")
def file_schema():
    published = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=ocsf.SCHEMA_VERSION))
    return Draft202012Validator(published.get_class_schema("file_activity", ["security_control"]))


@pytest.fixture
def export(schema, network_schema, file_schema):
    def run(*args, status=0):
        done = execbroker("audit", "export", "--format", "ocsf", *args)
        assert done.returncode == status, done.stderr
        events = [json.loads(line) for line in done.stdout.splitlines()]
        for event in events:
            {1001: file_schema, 1007: schema, 4001: network_schema}[event["class_uid"]].validate(
                event
            )
        return events, done.stderr.decode()

    return run


def log_of(*entries, **start):
    log = AuditLog.create(**start)
    for entry in entries:
        log.write("exec" if "argv" in entry else "exit", entry)
    log.seal()
    return log.path


def test_a_real_session_exports_launches_and_ends_with_their_parents(export, workspace, logs):
    command = ["sh", "-c", "/bin/false; exit 3"]
    done = execbroker("run", "--gate", "trace", "--audit", logs, "--", *command, cwd=workspace)
    assert done.returncode == 3, done.stderr
    events, warnings = export()
    assert (len(events), warnings) == (len(records(logs, "exec") + records(logs, "exit")), "")
    shell, child = [e["process"] for e in events if e["type_uid"] == 100701][-2:]
    assert (child["name"], child["parent_process"]["uid"]) == ("false", shell["uid"])
    ends = {e["process"]["uid"]: e["exit_code"] for e in events if e["type_uid"] == 100702}
    assert (ends[shell["uid"]], ends[child["uid"]]) == (3, 1)


def test_verdicts_places_rules_and_approvals_are_mapped(export):
    asked = {"decided_by": "person", "approval": "once", "rule": "a.rules:3"}
    events, _ = export(
        log_of(
            {**EXEC, "where": "sandbox"},
            {**EXEC, "action": "escalate", "where": "host", **asked},
            {**EXEC, "action": "deny", "reason": "no"},
            {**EXEC, "action": "deny", "decided_by": "person"},
            EXIT,
        )
    )
    assert [(e["action_id"], e["disposition"], e["severity_id"]) for e in events[:4]] == [
        (1, "Allowed", 1),
        (1, "Approved", 2),
        (2, "Blocked", 3),
        (2, "Rejected", 3),
    ]
    run, escalated, denied, _, end = events
    assert run["process"]["sandbox"] == "sandbox" and "sandbox" not in escalated["process"]
    assert escalated["authorizations"] == [
        {"decision": "escalate", "policy": {"name": "a.rules:3"}}
    ]
    assert (escalated["unmapped"]["approval"], denied["status_detail"]) == ("once", "no")
    assert (end["duration"], end["process"]["name"]) == (1500, "sh")


@pytest.mark.parametrize(
    "change", [{"class_uid": 1}, {"time": "now"}, {"process": {}}, {"extra": 1}, {"action_id": 7}]
)
def test_the_schema_rejects_a_wrong_event(schema, change):
    (event,) = ocsf.events(records(log_of(EXEC)), pytest.fail)
    assert schema.is_valid(event) and not schema.is_valid({**event, **change})


def test_odd_text_stays_valid(export):
    argv = ["a\nb", "caf\udce9", "x" * 70000]
    (event,), _ = export(log_of({**EXEC, "program": "/\udcff", "argv": argv}, host="a_b."))
    assert event["process"]["cmd_line"].startswith(r"$'a\nb' $'caf\xe9' xxx")
    assert event["process"]["cmd_line"].endswith("…")
    assert event["unmapped"]["argv"][2] == argv[2]


def test_a_damaged_log_exports_its_whole_records_and_says_so(export):
    path = log_of(EXEC, EXEC, {**EXEC, "argv": 5}, EXIT)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([lines[0], lines[1][:50] + b"\n", *lines[2:]]))
    events, warnings = export(path, status=1)
    assert [event["metadata"]["sequence"] for event in events] == [3, 5]
    assert "line 2 is damaged" in warnings and "record 4 is malformed" in warnings


def test_a_missing_log_is_named(export, scratch):
    assert "No such file" in export(scratch / "none", status=125)[1]


def test_memory_does_not_grow_with_the_log(monkeypatch):
    monkeypatch.setattr(ocsf, "_REMEMBERED", 10)
    record = records(log_of(EXEC), "exec")[0]
    tracemalloc.start()
    try:
        many = ({**record, "seq": seq} for seq in range(1, 2001))
        assert sum(1 for _ in ocsf.events(many, pytest.fail)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()


def test_connections_become_network_activity_with_their_program(export):
    incident()
    opened, closed, refused = [event for event in export()[0] if event["class_uid"] == 4001]
    assert [each["type_uid"] for each in (opened, closed, refused)] == [400101, 400102, 400105]
    for event in (opened, closed):
        assert event["dst_endpoint"] == {"hostname": "index.example", "port": 443}
        assert event["actor"]["process"]["name"] == "npm"
    assert opened["connection_info"]["uid"] == closed["connection_info"]["uid"]
    assert closed["traffic"] == {"bytes_out": 900, "bytes_in": 2_500_000, "bytes": 2_500_900}
    assert (refused["disposition"], refused["actor"]["process"]["name"]) == ("Blocked", "x")


def test_changes_become_file_activity_and_a_late_hash_joins_its_launch(export):
    incident()
    events, _ = export()
    changed, refused, renamed = [event for event in events if event["class_uid"] == 1001]
    assert (changed["type_uid"], changed["file"]["path"]) == (100103, "/srv/app/Makefile")
    assert changed["actor"]["process"]["parent_process"]["cmd_line"] == "npm install"
    assert (refused["disposition"], renamed["file_result"]["path"]) == ("Blocked", "/srv/app/x")
    launched = [e["process"]["file"] for e in events if e["type_uid"] == 100701]
    assert [each["hashes"][0]["value"][0] for each in launched if each["name"] == "x"] == ["a", "b"]


def test_addresses_odd_names_and_failures_are_valid_too(export):
    story = Story()
    story.connect(None, "2001:db8::1", failure="refused")
    story.connect(None, "_a.example")
    story.end()
    events, _ = export()
    assert (events[1]["activity_name"], events[1]["dst_endpoint"]["ip"]) == ("Fail", "2001:db8::1")
    assert events[2]["dst_endpoint"]["name"] == "_a.example"
