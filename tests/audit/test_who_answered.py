"""The log says who answered a question, and by which way."""

import json
import subprocess

import pytest

from execbroker import Answer
from execbroker.approval.store import Store
from execbroker.audit.writer import user_name
from support import EXECBROKER, execbroker, records, script, wait_until

ASK = 'rule("uname", ask=True)'

traced = pytest.mark.parametrize("gate", ["trace"])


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
