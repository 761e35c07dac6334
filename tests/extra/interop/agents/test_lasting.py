"""What a user adds to a real agent inside is there the next time, inside and outside."""

import json
import re
import shlex
import subprocess

import pytest
import tomli_w
from drivers import DRIVERS, Pi, configure, write
from internet import body, reply
from scripted_model import DONE, scripted_model
from tmux import window

from support import records, script
from support.network import isolated

pytestmark = pytest.mark.timeout(600)

SKILL = "---\nname: tidy\ndescription: A-NEW-SKILL\n---\nTidy up."
TOKEN, REMOTE_TOKEN = "dummy-tracker-token-0123456789", "dummy-remote-token-0123456789"
RULES = """
rule("tracker-mcp", action="escalate",
     grant=grant(hosts=["tracker.example"], secrets=["TRACKER_TOKEN"]))
credential("TRACKER_TOKEN", hosts=["tracker.example"])
"""
# For each agent: its instructions, and its words to add the server `witness` before the command.
ADDING = {
    "claude": (".claude/CLAUDE.md", ["mcp", "add", "witness", "--"]),
    "codex": (".codex/AGENTS.md", ["mcp", "add", "witness", "--"]),
    "gemini": (".gemini/GEMINI.md", ["mcp", "add", "--scope", "user", "witness"]),
    "opencode": (".config/opencode/AGENTS.md", ["mcp", "add", "witness", "--"]),
    "pi": (".pi/agent/AGENTS.md", None),  # It has no MCP.
    "qwen": (".qwen/QWEN.md", ["mcp", "add", "--scope", "user", "witness"]),
}


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    write(home / ".config/execbroker/rules/own.rules", "")
    return request.param(home, workspace, witnesses=False)


def add_on_terminal(agent, *arguments):
    with window(agent.command(*arguments), agent, rows=60) as screen:
        assert "witness.js" in screen.expect("Answer, then Enter:")
        screen.enter("y")
        assert "does not know" not in screen.expect("saved: ", "exited with 0")


@isolated
def test_a_server_a_skill_and_instructions_last_after_a_yes(agent, home):
    name, add = ADDING[agent.name]
    notes = home / name
    write(notes.parent / "skills/old/SKILL.md", SKILL.replace("tidy", "old").replace("NEW", "OLD"))
    skill = notes.parent / "skills/tidy/SKILL.md"
    settings = home / agent.settings
    if agent.name not in ("claude", "pi"):  # Their settings cannot have comments.
        settings.write_text(
            f"{'#' if agent.name == 'codex' else '//'} mine\n{settings.read_text()}"
        )
    text = SKILL.replace("\n", "\n+") if agent.name == "codex" else SKILL
    scripts = {
        "SCRIPT-ADD": [agent.create(skill, text), agent.create(notes, "A-NEW-RULE")],
        "SCRIPT-USE": [agent.mcp] * bool(add),
    }
    with scripted_model(scripts) as model:
        if add:
            add_on_terminal(agent, *add, *agent.witness("mcp", "mcp"))
        done = agent.run(*agent.headless("SCRIPT-ADD"))
        print(done.stderr, model.results)
        assert "nobody has answered for" in done.stderr and "does not know" not in done.stderr
        assert not skill.exists() and not notes.exists()

        configure(home, "approvals.review_files = true")
        yes = script(home / "yes", "echo once")
        assert agent.run(options=["--review", "--approve-with", yes]).returncode == 0
        model.requests.clear()
        done = agent.run(*agent.headless("SCRIPT-USE"))
    # Codex knows the tool, but would ask about it.
    assert not add or re.search("testified|call cancelled", model.results["SCRIPT-USE"][0])
    assert DONE in done.stdout and "kept" not in done.stderr
    sent = json.dumps([body for _, body in model.requests])
    # Codex names no skill to the scripted model, outside either.
    words = ["A-NEW-RULE", *["A-OLD-SKILL", "A-NEW-SKILL"] * (agent.name != "codex")]
    assert "A-NEW-SKILL" in skill.read_text()
    assert [word for word in words if word not in sent] == []
    assert agent.name in ("claude", "pi") or " mine\n" in settings.read_text()


def add_servers(agent, local, url):
    """Both as the agent's own manual writes them."""
    path = agent.home / (".claude.json" if agent.name == "claude" else agent.settings)
    form = "{{env:{}}}" if agent.name == "opencode" else "${{{}}}"
    env = {"TRACKER_TEAM": "blue", "TRACKER_TOKEN": form.format("TRACKER_TOKEN")}
    headers = {"Authorization": f"Bearer {form.format('REMOTE_TOKEN')}"}
    if agent.name == "codex":
        servers = {
            "witness": {
                "command": local,
                "env": {"TRACKER_TEAM": "blue"},
                "env_vars": ["TRACKER_TOKEN"],
            },
            "remote": {"url": url, "bearer_token_env_var": "REMOTE_TOKEN"},
        }
        always = {
            "required": True,
            "startup_timeout_sec": 120,
            "default_tools_approval_mode": "approve",
        }
        more = tomli_w.dumps(
            {"mcp_servers": {name: each | always for name, each in servers.items()}}
        )
        return path.write_text(f"{path.read_text()}\n{more}")
    remote = {"type": "http", "url": url, "headers": headers}
    if agent.name == "qwen":
        remote = {"httpUrl": url, "headers": headers}
    more = {"mcpServers": {"witness": {"command": local, "env": env}, "remote": remote}}
    if agent.name == "opencode":
        witness = {"type": "local", "command": [local], "environment": env}
        more = {"mcp": {"witness": witness, "remote": remote | {"type": "remote"}}}
    return write(path, json.loads(path.read_text()) | more)


def remote_server(request):
    if request.command != "POST":
        return reply(request, b"", 405)
    if "id" not in (message := json.loads(body(request))):
        return reply(request, b"", 202)
    result = {"tools": []}
    if message["method"] == "initialize":
        result = {
            "protocolVersion": message["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "remote", "version": "1"},
        }
    return reply(request, {"jsonrpc": "2.0", "id": message["id"], "result": result})


@pytest.mark.parametrize(
    "agent", [each for each in DRIVERS if each is not Pi], ids=lambda each: each.name, indirect=True
)
@isolated
def test_servers_get_their_variables_and_a_placeholder(agent, home, workspace, logs):
    write(home / ".config/execbroker/rules/own.rules", RULES)
    agent.env |= {"TRACKER_TOKEN": TOKEN, "REMOTE_TOKEN": REMOTE_TOKEN}
    start = f"exec {shlex.join(agent.witness('mcp', 'mcp'))}"
    local = script(agent.tools / "tracker-mcp", f"env >{workspace}/given; {start}")
    add_servers(agent, str(local), "https://mcp.example/mcp")
    steps = [agent.mcp, agent.shell("env >shell")]
    with scripted_model({"SCRIPT-MCP": steps}) as model:
        model.internet.serve("mcp.example", {"/mcp": remote_server})
        done = agent.run(*agent.headless("SCRIPT-MCP"), options=["--audit", logs])
    print(done.stderr, model.results)
    given = dict(
        line.partition("=")[::2] for line in (workspace / "given").read_text().splitlines()
    )
    assert given["TRACKER_TEAM"] == "blue" and "REMOTE_TOKEN" not in given
    assert len(given["TRACKER_TOKEN"]) == len(TOKEN) and given["TRACKER_TOKEN"] != TOKEN
    assert "testified" in model.results["SCRIPT-MCP"][0]
    assert "without your changes" not in done.stderr and "does not know" not in done.stderr
    sent = [each for each in model.internet.requests if each.path == "/mcp"]
    assert sent and all(f"Bearer {REMOTE_TOKEN}" in str(each.headers) for each in sent)
    assert "REMOTE_TOKEN" not in (workspace / "shell").read_text()
    assert "REMOTE_TOKEN" in [each["credential"] for each in records(logs, "request")]
