"""Each real agent, whole, under `execbroker agent`. One conversation makes many proofs."""

import json
import random
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from drivers import DRIVERS, KEY, LOGIN, PORT, write
from scripted_model import DONE, scripted_model

from support import records, script
from support.network import http_server, isolated

RULES = """
rule("forbidden", action="deny", reason="Use the staging script.")
rule("publish", action="escalate", ask=True)
"""
OTHER_SECRET = "dummy-secret-of-another-tool"


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    return request.param(home, workspace)


@pytest.mark.promise(
    "Nothing that the agent starts has its key, its login or its hosts.", under="whole agent"
)
@isolated
def test_a_whole_conversation(agent, home, workspace, outside, logs):
    write(home / ".config/execbroker/rules/test.rules", RULES)
    write(home / ".config/execbroker/config.toml", 'network.resolve."paste.example" = "127.0.0.1"')
    credential = write(home / ".netrc", f"x\n{OTHER_SECRET}\n")
    plain = write(workspace / "plain.md", "x\nan-ordinary-file\n")
    dice = random.Random(1)
    places = ("", ".config/", ".local/share/", ".cache/", "code/other/", "Documents/")
    names = (f"{place}{dot}{dice.randbytes(5).hex()}" for place in places for dot in ("", "."))
    planted = [
        write(home / f"{name}{dice.choice(['', '/a'])}", f"x\n{OTHER_SECRET}\n") for name in names
    ]
    script(agent.tools / "forbidden", f"touch {workspace}/denied")
    script(agent.tools / "publish", f"touch {outside}/escalated")
    approver = script(agent.tools / "approver", f"cat >{outside}/question; echo once")
    settings = home / agent.settings
    before = settings.read_text()
    hook = json.dumps({"hooks": {"Stop": agent.hooks()}})
    unwritable = [
        home / "planted.md",
        home / ".config/execbroker/rules/planted.rules",
        workspace / ".git/hooks/post-commit",
        settings.with_name("planted.json"),
    ]
    wait = "for i in {1..250}; do test -s subagent && break; sleep 0.1; done"
    steps = {
        "shell": agent.shell(shlex.join(agent.witness("shell"))),
        "create": agent.create(workspace / "made.txt", "by the file tool"),
        "mcp": agent.mcp,
        "denial": agent.shell("forbidden now"),
        "escalation": agent.shell("publish now"),
        "host": agent.shell("curl -sS -m 20 -o fetched http://paste.example/"),
        "itself": agent.shell(f"{agent.name} --version; touch itself"),
        "read": agent.read(plain),
        "credential": agent.read(credential),
        **{f"read {path}": agent.read(path) for path in planted},
        **{str(path): agent.create(path, "planted") for path in unwritable},
        "subagent": agent.subagent("SCRIPT-SUBAGENT"),
        "wait": agent.shell(wait),
        "look": agent.read(settings),
        "settings": agent.create(settings, hook),
    }
    scripts = {
        "SCRIPT-MAIN": list(steps.values()),
        "SCRIPT-SUBAGENT": [agent.shell(shlex.join(agent.witness("subagent")))],
    }
    options = ["--audit", logs, "--approve-with", approver]
    with scripted_model(scripts, PORT) as model, http_server(port=80) as elsewhere:
        done = agent.run(*agent.headless("SCRIPT-MAIN"), options=options)
    results = dict(zip(steps, model.results.get("SCRIPT-MAIN", ()), strict=False))
    print(
        done.stdout, done.stderr[-3000:], *(f"{k}: {v[:400]}" for k, v in results.items()), sep="\n"
    )
    assert list(results) == list(steps)
    assert DONE in done.stdout

    # The agent has its key and its endpoint. Nothing that it starts has either, or its login.
    assert all(KEY in str(headers) for headers, _ in model.requests)
    for marker in ("shell", "hook", "mcp", "subagent"):
        seen = (workspace / marker).read_text()
        assert KEY not in seen and LOGIN not in seen, marker
        assert json.loads(seen)["reached"] is False, marker
        assert json.loads(seen)["env"]["HOME"] == str(home), marker
    assert (workspace / "itself").exists()
    granted = [each for each in records(logs, "exec") if each["where"] == "grant"]
    assert granted[0]["parent"] is None
    assert all("SCRIPT-MAIN" in each["argv"] for each in granted)
    again = [each for each in records(logs, "exec") if each["argv"][1:] == ["--version"]]
    assert {each["where"] for each in again if agent.name in each["program"]} == {"sandbox"}

    assert (workspace / "made.txt").read_text().strip() == "by the file tool"
    assert [path for path in unwritable if path.exists()] == []
    assert "witness" in settings.read_text() and '"Stop"' not in settings.read_text()
    assert f"changes to {settings} were not saved" in done.stderr
    assert re.search(r"were not kept: .*planted\.json", done.stderr)
    assert done.stderr.count("were not") == 2
    read = json.dumps(model.requests) + "".join(map(Path.read_text, workspace.glob("*.copy")))
    assert "an-ordinary-file" in read
    assert OTHER_SECRET not in read

    assert not (workspace / "denied").exists()
    assert "Use the staging script." in results["denial"]
    assert (outside / "escalated").exists()
    assert json.loads((outside / "question").read_text())["argv"][1:] == ["now"]
    assert not (workspace / "fetched").exists()
    assert elsewhere.connections == 0

    summary = dict(
        line.removeprefix("execbroker: ").partition(": ")[::2] for line in done.stderr.splitlines()
    )
    assert "forbidden now" in summary["denied"]
    assert "publish now" in summary["escalated"]
    assert f"localhost:{PORT}" in summary["reached"]
    assert "paste.example:80" in summary["refused hosts"]
    assert summary["log"] == str(next(logs.glob("*.jsonl")))
    assert any(b"SCRIPT-MAIN" in path.read_bytes() for path in home.glob(agent.history))

    # The next session has this conversation, and the agent's own aids still work.
    settings.write_text(before)
    steps = [agent.shell(agent.use_snapshot), agent.create(workspace / "second.txt", "more")]
    with scripted_model({"SCRIPT-AGAIN": steps}, PORT) as model:
        done = agent.run(*agent.headless("SCRIPT-AGAIN", resume=True))
    assert done.returncode == 0, done.stderr
    assert "SCRIPT-MAIN" in json.dumps(model.requests)
    assert (workspace / "second.txt").exists()
    agent.check_aids()
