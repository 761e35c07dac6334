"""Under Run and under Escalate, a script cannot tell execbroker from plain bash."""

import os

import pytest

from execbroker import find_bash
from support import records, require, script
from support.like_bash import ESCALATE, PLAIN_BASH, Outcome, install_stubs, plain
from support.like_bash_cases import CASES, release


@pytest.mark.parametrize(("row", "action"), CASES)
def test_a_script_behaves_as_under_plain_bash(
    row, action, gate, make_server, scratch, outside, logs, monkeypatch
):
    monkeypatch.setenv("PATH", f"{install_stubs(outside)}:{os.environ['PATH']}")
    (scratch / "plain").mkdir()
    expected = plain(row, scratch / "plain")
    assert expected.stdout == row.stdout
    shell = find_bash() if gate == "shell" else PLAIN_BASH
    if expected.stderr:
        require(release(PLAIN_BASH) == release(shell), "bash's messages vary by release")

    server = make_server(ESCALATE if action == "escalate" else "")
    result = server.exec_blocking(row.text(shell), timeout=100, max_output=2**22)

    stderr = result.stderr.replace(b"/workspace/", b"/plain/")
    assert Outcome.of(result.exit_code, result.stdout, stderr) == expected
    on_host = sum(record["where"] == "host" for record in records(logs, "exec"))
    least = row.escalations + (row.unseen if gate == "trace" else 0)
    assert on_host >= least if action == "escalate" else on_host == 0


def test_a_scripts_first_word_is_its_path_as_called(make_server, workspace, logs):
    script(workspace / "tool", 'echo "$0"')
    server = make_server()
    assert server.exec_blocking("./tool x").output == b"./tool\n"
    request, _ = server.check(["./tool", "x"])
    assert records(logs, "exec")[1]["argv"] == list(request.argv) == ["./tool", "x"]
    server.exec_blocking(f"exec -a other {workspace}/tool")
    assert [str(workspace / "tool")] in [record["argv"] for record in records(logs, "exec")]
