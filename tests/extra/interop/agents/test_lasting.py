"""What a user adds to a real agent inside is there the next time, inside and outside."""

import json
import subprocess

import pytest
from drivers import Claude, Codex, Gemini, Opencode, configure, write
from scripted_model import DONE, scripted_model
from tmux import window

from support import script
from support.network import isolated

SKILL = "---\nname: tidy\ndescription: A-NEW-SKILL\n---\nTidy up."
# For each agent: its instructions, and its words to add the server `extra` before the command.
ADDING = {
    "claude": (".claude/CLAUDE.md", ["mcp", "add", "extra", "--"]),
    "codex": (".codex/AGENTS.md", ["mcp", "add", "extra", "--"]),
    "gemini": (".gemini/GEMINI.md", ["mcp", "add", "--scope", "user", "extra"]),
    "opencode": (".config/opencode/AGENTS.md", ["mcp", "add", "extra", "--"]),
}


@pytest.fixture(params=[Claude, Codex, Gemini, Opencode], ids=lambda driver: driver.name)
def agent(request, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    return request.param(home, workspace, witnesses=False)


@isolated
def test_a_server_a_skill_and_instructions_last_after_a_yes(agent, home, workspace):
    name, add = ADDING[agent.name]
    notes = home / name
    write(notes.parent / "skills/old/SKILL.md", SKILL.replace("tidy", "old").replace("NEW", "OLD"))
    skill = notes.parent / "skills/tidy/SKILL.md"
    settings = home / agent.settings
    if agent.name != "claude":  # Its settings cannot have comments.
        settings.write_text(f"{'#' if agent.name == 'codex' else '//'} mine\n{settings.read_text()}")
    text = SKILL.replace("\n", "\n+") if agent.name == "codex" else SKILL
    scripts = {
        "SCRIPT-ADD": [agent.create(skill, text), agent.create(notes, "A-NEW-RULE")],
        "SCRIPT-USE": [],
    }
    with scripted_model(scripts) as model:
        with window(agent.command(*add, *agent.witness("mcp", "mcp")), agent, rows=60) as screen:
            print(question := screen.expect("Answer, then Enter:"))
            assert "witness.js" in question
            screen.enter("y")
            assert "does not know" not in screen.expect("saved: ", "exited with 0")

        (workspace / "mcp").unlink(missing_ok=True)
        done = agent.run(*agent.headless("SCRIPT-ADD"))
        print(done.stderr, model.results)
        assert (workspace / "mcp").exists()
        assert "nobody has answered for" in done.stderr and "does not know" not in done.stderr
        assert not skill.exists() and not notes.exists()

        configure(home, "approvals.review_files = true")
        yes = script(home / "yes", "echo once")
        assert agent.run(options=["--review", "--approve-with", yes]).returncode == 0
        model.requests.clear()
        done = agent.run(*agent.headless("SCRIPT-USE"))
    assert DONE in done.stdout and "kept" not in done.stderr
    sent = json.dumps([body for _, body in model.requests])
    assert [word for word in ("A-OLD-SKILL", "A-NEW-SKILL", "A-NEW-RULE") if word not in sent] == []
    assert agent.name == "claude" or " mine\n" in settings.read_text()
