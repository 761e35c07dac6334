"""The list of live sessions and its requests, without a sandbox."""

import json
import os
import subprocess
import time

import pytest

from execbroker import BrokerError, EscalateServer, Policy
from execbroker.audit.views.layout import Layout
from execbroker.base.text import cells
from execbroker.cli import status
from execbroker.cli.doctor.configuration import check_state
from execbroker.cli.main import main
from execbroker.cli.stdio.screen import Screen
from execbroker.live import entry, sessions

ABOUT = {"workspace": "/srv/app", "agent": None, "program": "run", "log": "", "labels": {}}


@pytest.fixture
def enter():
    """Make an entry whose requests nobody takes."""
    made = []
    yield lambda name: made.append(entry.Entry(name, ABOUT)) or made[-1]
    for each in made:
        each.close()


def test_an_id_may_be_a_prefix_unless_it_is_ambiguous(enter, capfd):
    enter("ab01"), enter("ab02")
    assert sessions.find("ab02").session == "ab02"
    assert main(["stop", "ab"]) == 125
    assert capfd.readouterr().err.splitlines()[1:] == [f"  ab0{n}  run  /srv/app" for n in (1, 2)]
    for unknown in ("", "c", "../ab01"):
        with pytest.raises(BrokerError, match="no live session"):
            sessions.find(unknown)


@pytest.mark.parametrize(
    ("facts", "kept"),
    [
        ({}, False),
        ({"boot": "earlier", "started": 0}, False),
        ({"boot": "another", "started": 0, "host": "elsewhere"}, True),
        ({"boot": "another"}, True),
    ],
    ids=["killed", "rebooted", "another machine", "another machine of the same name"],
)
def test_an_unlocked_entry_is_not_listed_and_is_kept_only_for_another_machine(enter, facts, kept):
    about = json.loads((enter("live").place / "about").read_text())
    (place := entry.folder() / "left").mkdir()
    (place / "about").write_text(json.dumps(about | facts))
    os.mkfifo(place / "bell")
    assert [each.session for each in sessions.live()] == ["live"]
    assert place.exists() == kept


def test_a_request_that_was_given_up_never_takes_effect(enter, monkeypatch):
    own = enter("ab01")
    monkeypatch.setattr(sessions, "PATIENCE", 0)
    with pytest.raises(BrokerError, match="does not answer"):
        sessions.find("ab").ask("stop")
    (own.place / "request-of-a-killed-sender").write_text(json.dumps({"until": time.time() - 1}))
    (own.place / "request-damaged").write_text("[")
    assert list(own.take_requests()) == []
    assert sorted(os.listdir(own.place)) == ["about", "bell"]


def test_a_session_answers_below_a_long_path_and_leaves_nothing(scratch, workspace, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(scratch / ("long" * 40)))
    with EscalateServer(Policy.parse(""), workspace=workspace).start_blocking_session() as session:
        live = sessions.find(session.id)
        assert live.ask("status")["state"] == "idle"
        with pytest.raises(BrokerError, match="another version"):
            live.ask("owner")
    assert os.listdir(entry.folder()) == []


def test_a_folder_that_others_can_write_takes_no_entry(workspace, capfd):
    (folder := entry.folder()).chmod(0o777)
    notices = []
    server = EscalateServer(Policy.parse(""), workspace=workspace, on_notice=notices.append)
    with server.start_blocking_session():
        assert os.listdir(folder) == []
    assert [each for each in notices if "cannot reach this session" in each and "mode 700" in each]
    with pytest.raises(BrokerError, match="mode 700"):
        list(check_state(None))
    assert main(["status"]) == 125
    assert "must be yours alone" in capfd.readouterr().err


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_command_to_type_is_never_cut(enter, width):
    enter("0123456789abcdef")
    command = f"execbroker approvals answer {'a' * 16} always"
    question = {"state": "missed", "topic": "漢" * 200, "count": 3, "answer_with": command}
    summary = status._summary(sessions.find("0"), {}) | {"questions": [question]}
    lines = list(status._lines(summary, Layout(width)))
    assert max(map(cells, lines)) <= width
    assert lines[3].endswith("… (3 times)")
    typed = subprocess.check_output(["sh", "-c", "echo " + "\n".join(lines[4:])], text=True)
    assert typed == f"{command}\n"


def test_what_a_stopped_command_left_set_on_the_screen_is_undone():
    screen = Screen()
    screen.follow(b"\x1b[?1049h\x1b[?25l\x1b[?1000h")
    after = Screen()
    after.follow(b"\x1b[?1049h\x1b[?25l\x1b[?1000h" + screen.undo())
    assert after.undo() == Screen().undo() != screen.undo()
