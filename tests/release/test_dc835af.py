"""What a user stored with the release dc835af opens whole, through the real commands."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from example import FIXTURES, Example, recreate, snapshot

from execbroker.cli.main import main
from support import records, script
from support.network import http_server, isolated

OPTIONS = (
    *("--config", "/example/home/.config/execbroker/local.toml"),
    *("--approve-with", "/example/bin/refuse"),
)
PROJECT = json.loads((FIXTURES / "project.json").read_text())
LOGS = sorted((FIXTURES / "state/logs").iterdir())
EVERY_EVENT = LOGS[0]
STAYS_INSIDE = r"git(?:-lfs| .*)? push|gh pr|(?:npm|uv|cargo) publish"


@pytest.fixture
def example(scratch):
    """The user's machine, as the release left it."""
    example = Example(scratch / "example")
    example.add_init_files()
    example.add_users_files()
    # A copy with the checkout's times would expire once that is two weeks old.
    shutil.copytree(FIXTURES / "state", example.state, copy_function=shutil.copy)
    recreate(example.project, PROJECT["now"])
    script(example.folder / "bin/refuse", "echo deny")
    return example


def new_records(example, event):
    old = {log.name for log in LOGS}
    logs = [log for log in sorted((example.state / "logs").iterdir()) if log.name not in old]
    return [record for log in logs for record in records(log, event)]


def test_the_init_files_give_the_same_verdicts(scratch):
    example = Example(scratch / "example")
    example.add_init_files()
    done = example.python(Path(__file__).with_name("verdicts.py"))
    assert done.returncode == 0, done.stderr
    old, new = json.loads((FIXTURES / "verdicts.json").read_text()), json.loads(done.stdout)
    # The starter's tools have stayed in the sandbox since, and it is their requests that ask.
    for command in [each for each in old if re.match(STAYS_INSIDE, each)]:
        assert old.pop(command)["action"] == "escalate"
        now = new.pop(command)
        assert (now["action"], now["ask"], now["where"]) == ("run", False, "sandbox")
    for command in ("gdb app", "strace ls"):  # Debuggers have been traced since.
        old[command] |= {"reason": new[command]["reason"]}
        assert old[command].pop("watch") is False and new[command].pop("watch", True)
    assert new == old


# ---- The undo store


def test_redo_reverses_the_stored_undo(example):
    example.execbroker("undo", "--redo")
    assert snapshot(example.project) == PROJECT["before the undo"] != PROJECT["now"]


def test_undo_goes_on_from_the_stored_undo(example):
    for seq in sorted(PROJECT["before"], key=int, reverse=True):
        example.execbroker("undo")
        assert snapshot(example.project) == PROJECT["before"][seq]


@pytest.mark.parametrize("seq", PROJECT["before"])
def test_undo_goes_back_to_each_stored_command(example, seq):
    example.execbroker("undo", "--session", PROJECT["session"], "--to", seq)
    assert snapshot(example.project) == PROJECT["before"][seq] != PROJECT["now"]


def test_changes_shows_each_stored_change(example):
    shown = example.execbroker("changes", "--session", PROJECT["session"], "--diff").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    for end in [
        *("modify notes.txt", "create docs/new.txt", "delete long.txt", "(644 -> 755)"),
        *("data.bin -> docs/moved.bin", " link", "delete src/main.c", "100%.txt"),
        "+newer",
    ]:
        assert any(line.rstrip("'").endswith(end) for line in lines), shown


# ---- Trust, approvals and the profile


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "removed"])
@isolated
def test_the_trusted_rules_give_access(example, stored):
    if not stored:
        shutil.rmtree(example.state / "trust")
    with http_server(port=8080):
        done = example.execbroker("run", *OPTIONS, "-c", "deploy now; fetch team.example; true")
    assert done.stdout == ("hello\n" if stored else "")
    assert (example.folder / "outside/marks").exists() == stored


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "removed"])
@isolated
def test_the_remembered_commands_and_host_ask_no_question(example, stored):
    if not stored:
        shutil.rmtree(example.state / "approvals")
    commands = "mark one --token=dummy-value; gh pr list; fetch remembered.example; true"
    with http_server(port=8080):
        done = example.execbroker("run", *OPTIONS, "-c", commands)
    # gh now stays in the sandbox, with a placeholder, and so needs no approval.
    placeholder, rest = re.fullmatch(r"token: (\S+)\n(.*)", done.stdout, re.DOTALL).groups()
    assert placeholder != "dummy-token" and rest == ("hello\n" if stored else "")
    assert (example.folder / "outside/marks").exists() == stored
    assert len(new_records(example, "question")) == (0 if stored else 2)
    if stored:
        cited = [r["answer"] for r in new_records(example, None) if r.get("answer")]
        given = [(r["session"], r["seq"]) for r in records(LOGS[1], "answer")]
        assert [(each["session"], each["seq"]) for each in cited] == [given[0], given[2]]


def test_the_remembered_approvals_are_listed(example):
    listed = example.execbroker("approvals", "list").stdout
    for text in ("mark one", "gh pr list", "remembered.example"):
        assert text in listed


@isolated
def test_each_key_of_the_profile_has_its_effect(example):
    with http_server(port=8080):
        done = example.execbroker("agent", *OPTIONS, "helper", "present")
    assert done.stdout.splitlines() == [
        "args: --from-profile present",
        "env: careful",
        "secrets: dummy-key dummy-other",
        "a command has: ",
        "relaunch: dummy-key",
        "interpreter_options: dummy-key",
        "model.example: 200",
        "variable.example: 200",
        "file.example: 200",
        "private: released present",  # The release's run left the first word.
        "fresh: no lock",
        "databases: copied",
        "protect: read-only",
    ]
    assert new_records(example, "question") == []  # That is the effect of `never_ask`.
    assert "The helper is starting" in done.stderr and "unknown.txt" in done.stderr
    assert "debug.log" not in done.stderr and "counts.json" not in done.stderr
    assert (example.home / ".helper/chats/first").read_text() == "hello\n"
    assert json.loads((example.home / ".helper/login.json").read_text()) == {"token": "second"}
    assert json.loads((example.home / ".helper-settings.json").read_text())["theme"] == "dark"


# ---- Logs, and the index of sessions


@pytest.fixture
def state(home):
    return shutil.copytree(FIXTURES / "state", home / ".local/state/execbroker")


@pytest.fixture
def audit(state, capfd):
    """The lines that `execbroker audit` prints. It must have no complaint."""

    def run(*words, status=0):
        ended, (out, err) = main(["audit", *map(str, words)]), capfd.readouterr()
        assert (ended, err) == (status, "")
        return out.splitlines()

    return run


def numbers(*events):
    return [record["seq"] for record in records(EVERY_EVENT) if record["event"] in events]


def numbers_without(*events):
    return [record["seq"] for record in records(EVERY_EVENT) if record["event"] not in events]


def test_one_log_has_every_kind_of_event():
    kinds = """start sandbox policy exec exit program connect disconnect expose file protected
    question answer script tool fault detach limit survivors syslog removal seal"""
    assert {record["event"] for record in records(EVERY_EVENT)} == set(kinds.split())


def test_every_log_verifies(audit):
    found = [json.loads(line) for line in audit("verify", "--all", "--json")]
    assert [(Path(each["log"]).name, each["state"]) for each in found] == [
        (log.name, "intact") for log in LOGS
    ]


def test_the_index_tells_a_lost_log_from_one_that_retention_removed(audit, state):
    assert "\nremoved " in (state / "sessions.txt").read_text()
    (state / "logs" / LOGS[2].name).unlink()
    found = [json.loads(line) for line in audit("verify", "--all", "--json", status=1)]
    assert [Path(each["log"]).name for each in found if each["state"] == "missing"] == [
        LOGS[2].name
    ]


def test_list_counts_every_session(audit):
    for row, log in zip(map(json.loads, audit("list", "--json")), LOGS, strict=True):
        counts = Counter(r["event"] for r in records(log) if not r.get("refused"))
        assert (row["session"], row["state"]) == (records(log)[0]["session"], "intact")
        listed = row["execs"], row["connections"], row["files"]
        assert listed == (counts["exec"], counts["connect"], counts["file"])


def test_show_and_tree_take_every_record(audit):
    assert list(map(json.loads, audit("show", EVERY_EVENT, "--json"))) == records(EVERY_EVENT)
    shown = [int(line.split()[0]) for line in audit("show", EVERY_EVENT)[1:]]
    # These three are shown on the line of the record that they complete.
    assert shown == numbers_without("exit", "program", "disconnect")
    tree = {line.split()[0] for line in audit("tree", EVERY_EVENT)}
    assert tree >= set(map(str, numbers("exec")))


def test_the_report_takes_every_record(state, workspace):
    page = workspace / "report.html"
    assert main(["audit", "report", str(EVERY_EVENT), "-o", str(page)]) == 0
    content = json.loads(re.search(r'application/json">([^<]*)</script>', page.read_text())[1])
    (session,) = content["sessions"]
    assert (session["state"], session["problems"]) == ("intact", [])
    rows = sorted(int(row[0]) for part in ("execs", "effects", "events") for row in content[part])
    # These are shown in the heading, or with the record that they complete.
    assert rows == numbers_without("start", "sandbox", "seal", "exit", "program", "disconnect")


def test_the_export_takes_every_record_that_ocsf_has_a_class_for(audit):
    events = [json.loads(line) for line in audit("export", "--format", "ocsf", EVERY_EVENT)]
    exported = sorted(event["metadata"]["sequence"] for event in events)
    assert exported == numbers("exec", "exit", "connect", "disconnect", "file")
