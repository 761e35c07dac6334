"""`run`, `check` and each view of the log say the same of a command."""

import pytest

from execbroker import EscalateServer, Policy, Settings
from support import execbroker, records, script

pytestmark = pytest.mark.anyio


def test_check_and_run_agree_with_approvals_off(workspace, outside, scratch):
    tool = script(workspace / "tool", f"touch {outside}/marker")
    (rules := scratch / "my.rules").write_text('rule("tool", action="escalate", ask=True)')
    (config := scratch / "config.toml").write_text('[approvals]\nmode = "off"')
    options = ["--rules", rules, "--config", config, "--", tool]
    assert b"verdict  run\nwhere    sandbox" in execbroker("check", *options, cwd=workspace).stdout
    server = EscalateServer(Policy.load(rules), settings=Settings.load(config), workspace=workspace)
    assert server.check([str(tool)])[1].action == "run"
    execbroker("run", *options, cwd=workspace)
    assert not (outside / "marker").exists()


async def test_the_log_says_why_an_escalation_did_not_start(make_server, logs, scratch):
    result = await make_server('rule("date", action="escalate")').exec("cd /tmp && date")
    assert result.exit_code == 126
    (failed,) = (record for record in records(logs, "exit") if "failure" in record)
    assert "does not exist outside the sandbox" in failed["failure"]
    for view in ("show", "tree", "export"):
        shown = execbroker("audit", view, *logs.iterdir())
        assert b"does not exist outside the sandbox" in shown.stdout, shown.stderr
    execbroker("audit", "report", "-o", scratch / "report.html", *logs.iterdir())
    assert "does not exist outside the sandbox" in (scratch / "report.html").read_text()


async def test_with_no_sandbox_everything_is_logged_as_outside(make_server, logs, scratch):
    (rules := scratch / "my.rules").write_text(
        'rule("date", action="escalate", grant=grant(network=True))\nrule("id", ask=True)'
    )
    asked = []
    approver = lambda question: asked.append(question.where) or True  # noqa: E731
    server = make_server(Policy.load(rules), sandbox="none", approver=approver)
    assert (await server.exec("date; id; uname")).exit_code == 0
    assert {record["where"] for record in records(logs, "exec")} == {"host"} == set(asked)
    assert b"uname" in execbroker("audit", "tree", "--where", "host", *logs.iterdir()).stdout
    assert execbroker("replay", "--rules", rules, logs).stdout.startswith(b"0 of 4 ")
