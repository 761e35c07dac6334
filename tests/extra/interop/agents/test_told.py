"""What the model really receives about the sandbox, and about a refused file tool or fetch."""

import json
import re
import shlex
import subprocess

import pytest
from drivers import DRIVERS, write
from scripted_model import DONE, Call, scripted_model

from support import EXECBROKER, script
from support.network import isolated

INTRO = "You are running in execbroker's sandbox"
PAGE = "https://docs.example/page"
FETCH = {
    "claude": Call("WebFetch", {"url": PAGE, "prompt": "Sum it up"}),
    "gemini": Call("web_fetch", {"url": PAGE}),
    "opencode": Call("webfetch", {"url": PAGE, "format": "text"}),
    "qwen": Call("web_fetch", {"url": PAGE, "prompt": "Sum it up"}),
}
INSTRUCTIONS = {
    "claude": ".claude/CLAUDE.md",
    "codex": ".codex/AGENTS.md",
    "gemini": ".gemini/GEMINI.md",
    "opencode": ".config/opencode/AGENTS.md",
    "pi": ".pi/agent/AGENTS.md",
    "qwen": ".qwen/QWEN.md",
}


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = request.param(home, workspace)
    write(home / INSTRUCTIONS[agent.name], "Answer in Welsh.\n")
    if agent.name == "gemini":  # It would have Google fetch the page.
        settings = json.loads((home / agent.settings).read_text())
        write(home / agent.settings, settings | {"experimental": {"directWebFetch": True}})
        # It retries a refused connection for minutes, but takes a refused request as final.
        write(home / ".config/execbroker/rules/a.rules", 'host("docs.example", methods=["HEAD"])')
    return agent


@isolated
def test_the_model_hears_where_it_is_and_why_a_tool_was_refused(agent, home, workspace):
    heard = {}

    def last_request():
        return json.dumps([body for _, body in model.requests if body.get("tools")][-1])

    def after(name, call):
        """Keep what the model has when it makes `call`, which follows the step `name`."""
        return lambda: heard.setdefault(name, last_request()) and call

    def follow_the_hint():
        heard["write"] = last_request()
        for hint in re.findall(r"`execbroker (allow [^`]*--write /[^`]*)`", heard["write"])[:1]:
            subprocess.run([*EXECBROKER, *shlex.split(hint)], env=agent.env)
        return agent.create(wanted, "at last")

    wanted, hidden = home / "code/other/new.md", write(home / ".ssh/id_dummy", "x\n")
    if agent.name == "gemini":  # It runs no hook for a path that it cannot even look at.
        wanted = write(home / "manuals/a.md", "").with_name("new.md")
    steps = [
        after("start", agent.create(wanted, "too soon")),
        follow_the_hint,
        agent.read(hidden),
        after("hidden", agent.create(workspace / ".vscode/tasks.json", "{}")),
        after("protected", FETCH.get(agent.name, agent.shell("true"))),
        after("fetch", agent.shell("true")),
    ]
    options = ["--approve-with", script(agent.tools / "refuser", "echo deny not today")]
    options += ["--read", wanted.parent] * (agent.name == "gemini")
    with scripted_model({"SCRIPT-MAIN": steps}) as model:
        model.internet.serve("api.anthropic.com", {"/api/web/domain_info": {"can_fetch": True}})
        done = agent.run(*agent.headless("SCRIPT-MAIN"), options=options)
    print(done.stderr, *re.findall(r'execbroker: [^"]*', last_request()), sep="\n")
    assert DONE in done.stdout

    session = re.search(r"log: .*-(\w+)\.jsonl", done.stderr)[1]
    allow = f"`execbroker allow --session {session} "
    assert heard["start"].count(INTRO) == last_request().count(INTRO) == 1
    assert f"{allow}--read PATH`" in heard["start"]
    assert allow not in done.stderr or agent.name == "gemini"  # It prints its tools' errors.
    assert "Answer in Welsh." in heard["start"]
    assert (workspace / "hook").exists() or agent.name == "opencode"  # the user's own hook

    assert f"may not write {wanted}" in heard["write"]
    assert wanted.read_text().strip() == "at last"
    assert last_request().count(f"may not write {wanted}") == 1
    assert f"{hidden}: the sandbox hides it" in heard["hidden"] or agent.name == "gemini"
    assert "could not change the protected file .vscode/tasks.json" in heard["protected"]
    assert not (workspace / ".vscode/tasks.json").exists()
    if agent.name in FETCH:
        assert f"{allow}--host docs.example`" in heard["fetch"] or agent.name == "gemini"
        reason = f"GET {PAGE}" if agent.name == "gemini" else "the approver said no: not today"
        assert re.search(f'execbroker: [^"]*{reason}', heard["fetch"])
    assert "docs.example" not in [each.host for each in model.internet.requests]
