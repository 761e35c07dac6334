"""Live OCSF events, TLS, and comparing a log with the collector's copy."""

import json
import socket
import ssl
from contextlib import contextmanager

import pytest

from execbroker.audit import AuditLog, files, keys, to_json
from execbroker.audit.chain import Signer
from execbroker.audit.syslog import events, forwarder
from execbroker.audit.syslog.collector import Destination
from execbroker.base import locations
from execbroker.settings import AuditSettings
from support import execbroker, records, wait_until
from support.logs import incident
from support.network import certificate, isolated, read_all, tcp_server

EXEC = {"pid": 7, "parent": None, "program": "/bin/sh", "argv": ["sh"], "action": "run"}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(forwarder, "_MOMENT", 20)


@contextmanager
def forwarded(*destinations):
    log = AuditLog.create()
    sender = forwarder.Forwarder(log, destinations)
    try:
        yield log
    finally:
        sender.seal()


def lines(path):
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def test_a_sessions_live_events_are_those_of_its_export(workspace, outside, home):
    (config := outside / "config.toml").write_text('audit.ocsf_file = "~/siem/events.jsonl"')
    command = [
        "sh",
        "-c",
        "cp /bin/true x; ./x; until [ -s ~/siem/events.jsonl ]; do sleep .1; done",
    ]
    (home / "siem").mkdir()
    done = execbroker("run", "--config", config, "--read", "~/siem", "--", *command, cwd=workspace)
    assert done.returncode == 0, done.stderr
    live = lines(home / "siem/events.jsonl")
    assert live and live == execbroker("audit", "export").stdout.splitlines()[: len(live)]
    assert len(json.loads(live[0])["process"]["file"]["hashes"][0]["value"]) == 64


def test_a_file_that_the_sandbox_can_write_is_refused(workspace, outside):
    (config := outside / "config.toml").write_text(f'audit.ocsf_file = "{workspace}/events"')
    done = execbroker("run", "--config", config, "--", "touch", "marker", cwd=workspace)
    assert (done.returncode, list(workspace.iterdir())) == (125, [])
    assert b"audit.ocsf_file" in done.stderr and b"which the sandbox can write" in done.stderr


def test_an_event_waits_for_its_hash_but_not_for_ever(outside, monkeypatch):
    monkeypatch.setattr(events, "_PATIENCE", 60)
    with forwarded(Destination(str(path := outside / "events"), "ocsf_file")) as log:
        log.write("exec", EXEC)
        seq = log.write("exec", EXEC | {"sha256": None})
        wait_until(lambda: lines(path))
        log.write("program", {"exec": seq, "sha256": "a" * 64})
        wait_until(lambda: len(lines(path)) == 2)
        assert b"a" * 64 in lines(path)[1]
        path.rename(outside / "rotated")
        wait_until(path.exists)
        monkeypatch.setattr(events, "_PATIENCE", 0.1)
        log.write("exec", EXEC | {"sha256": None})
        wait_until(lambda: lines(path))
    assert (len(lines(outside / "rotated")), len(lines(path))) == (2, 1)


def test_a_later_session_sends_each_missed_event_once_with_its_parent(outside, capfd):
    to = Destination(str(path := outside / "events"), "ocsf_file")
    with forwarded(to) as first:
        parent = first.write("exec", EXEC)
        wait_until(lambda: lines(path))
        path.rename(outside / "rotated")
        wait_until(path.exists)
        (link := outside / "link").symlink_to(outside / "elsewhere")
        link.replace(path)
        wait_until(lambda: records(first.path, "syslog"))
        first.write("exec", EXEC | {"parent": parent})
    assert f"{path} lacks records from {parent + 1} on" in capfd.readouterr().err
    assert not (outside / "elsewhere").exists()
    path.unlink()
    with forwarded(to):
        wait_until(lambda: lines(path))
    (event,) = map(json.loads, lines(path))
    assert event["process"]["parent_process"]["cmd_line"] == "sh"
    wait_until(lambda: not list((locations.state_dir() / "unsent-ocsf_file").iterdir()))


@pytest.mark.parametrize(
    ("host", "trusted", "cause"),
    [
        ("localhost", "localhost.pem", None),
        ("127.0.0.1", "localhost.pem", "mismatch"),
        ("localhost", "other.example.pem", "certificate verify failed"),
        ("localhost", "absent.pem", "cannot load audit.tls_ca"),
    ],
)
@isolated
def test_tls_sends_only_to_a_collector_that_proves_its_name(outside, capfd, host, trusted, cause):
    context, received = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(*certificate(outside, "localhost"))
    certificate(outside, "other.example")
    with tcp_server(lambda sock: received.append(read_all(sock)), tls=context) as server:
        tls = AuditSettings(tls_ca=str(outside / trusted))
        with forwarded(Destination(f"tls://{host}:{server.port}", tls=tls)) as log:
            log.write("exec", {"argv": ["x" * 1_000_000]})
        if cause:
            assert cause in capfd.readouterr().err and not any(received)
        else:
            wait_until(lambda: received)
            assert all(line in received[0] for line in lines(log.path))


def test_journald_gets_a_form_that_it_files_under_our_name(scratch):
    (scratch / "systemd/journal").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(address := str(scratch / "systemd/journal/dev-log"))
        journal.settimeout(20)
        with forwarded(Destination(address)) as log:
            assert journal.recv(8192) == b"<86>execbroker: " + lines(log.path)[0]


def sign_again(path, change):
    """Rewrite a log as its own user can."""
    signer, prev, signed = Signer(keys.own_key()), "0" * 32, []
    for seq, record in enumerate(change(records(path)), 1):
        del record["mac"]
        line, prev = signer.sign(to_json(record | {"seq": seq, "prev": prev}))
        signed.append(line)
    path.write_bytes(b"".join(signed))


@pytest.fixture
def log():
    return incident().log.path


@pytest.fixture
def copy(log, outside):
    """As a collector may keep it: with headers, repeats and other programs' lines, out of order."""
    kept = [b"Dec 25 laptop execbroker: " + line + b"\r\n" for line in reversed(lines(log))]
    (path := outside / "copy").write_bytes(b"".join([*kept, b"cron: \xff hello\n", *kept[3:6]]))
    return path


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda all: all, "intact"),
        (lambda all: [each for each in all if each["event"] != "connect"], "tampered: line 5 "),
        (lambda all: [*all[:-3], all[-1]], "tampered"),
        (lambda all: all[:-3], "tampered: the log ends at record"),
    ],
)
def test_a_log_that_its_user_signed_again_disagrees_with_the_copy(
    audit, log, copy, change, finding
):
    sign_again(log, change)
    assert "tampered" not in audit("verify")[1]
    status, out, _ = audit("verify", "--copy", copy)
    assert (status, f": {finding}" in out) == (int(finding != "intact"), True), out


@pytest.mark.parametrize(
    ("kept", "finding"),
    [
        (slice(4, None), "agrees"),
        (slice(4), "ends at record 4 of"),
        (slice(0), "lacks this session"),
    ],
)
def test_a_copy_confirms_a_log_up_to_its_last_record(audit, log, copy, kept, finding):
    copy.write_bytes(b"\n".join(lines(log)[kept]))
    status, out, _ = audit("verify", "--copy", copy)
    assert (status, "unconfirmed" in out) == (finding != "agrees",) * 2 and finding in out


def test_a_log_that_was_deleted_without_trace_is_missed_by_the_copy(audit, log, copy):
    session = records(log)[0]["session"]
    log.unlink()
    (locations.state_dir() / "sessions.txt").unlink()
    other = incident().log.path
    assert files.entries() == [other]
    status, out, _ = audit("verify", "--all", "--copy", copy, "--copy", other)
    assert (status, f"{session}: missing: only the collector" in out) == (1, True)
    assert "1 of 2 logs are intact" in out
