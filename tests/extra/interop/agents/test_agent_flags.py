"""The real agents' own flags, where they bear on the sandbox."""

import json
import subprocess

from drivers import LOGIN, PORT, URL, Claude, Codex, write
from scripted_model import DONE, scripted_model
from tmux import Window

from support import wait_until
from support.network import isolated
from support.repositories import repository

UNASKED = ["--approval-timeout", "1"]


@isolated
def test_codex_takes_a_profile_a_worktree_a_folder_and_its_sandbox_flag(home, workspace):
    repository(workspace)
    agent = Codex(home, workspace, witnesses=False)
    (library := home / "code/library").mkdir()
    agent.env["WORK_KEY"] = "dummy-key-of-the-provider-at-work"
    write(
        home / ".codex/work.config.toml",
        f"""
        model_provider = "work"
        sandbox_mode = "workspace-write"
        [model_providers.work]
        name = "work"
        base_url = "{URL}/v1"
        env_key = "WORK_KEY"
        """,
    )
    settings = (home / agent.settings).read_text()
    flags = ["--profile", "work", "--worktree", "-s", "workspace-write", "--add-dir", str(library)]
    steps = [agent.shell(f"pwd >{library}/where; echo $WORK_KEY >key")]
    with scripted_model({"SCRIPT": steps}, PORT) as model:
        done = agent.run("exec", *flags, "SCRIPT", options=UNASKED)
    assert done.returncode == 0, done.stderr
    assert "refused writes" not in done.stderr
    assert all(agent.env["WORK_KEY"] in str(headers) for headers, _ in model.requests)
    (tree,) = workspace.glob(".worktrees/*/*")
    assert (library / "where").read_text() == f"{tree}\n"
    assert (tree / "key").read_text() == "\n"
    assert len(list(home.glob(agent.history))) == 1
    assert (home / agent.settings).read_text() == settings

    done = agent.run("exec", "-s", "read-only", "SCRIPT")
    assert done.returncode == 125
    assert "-s read-only is refused: Codex's own sandbox" in done.stderr


@isolated
def test_claude_takes_settings_a_worktree_and_a_folder(home, workspace):
    repository(workspace)
    agent = Claude(home, workspace, witnesses=False)
    assert json.loads((home / agent.settings).read_text())["sandbox"]["enabled"]
    (library := home / "code/library").mkdir()
    more = write(home / "ci.json", {"env": {"STAGE": "ci"}, "sandbox": {"enabled": True}})
    steps = [
        agent.shell(f"echo $STAGE $PWD >{library}/where"),
        agent.create(library / "made.txt", "by the file tool"),
        agent.read(home / agent.login),
    ]
    flags = ["--add-dir", "../library", "--settings", str(more), "--worktree", "topic"]
    with scripted_model({"SCRIPT": steps}) as model:
        done = agent.run(*flags, *agent.headless("SCRIPT"), options=UNASKED)
    assert done.returncode == 0, done.stderr
    assert "refused writes" not in done.stderr
    assert (library / "where").read_text() == f"ci {workspace}/.claude/worktrees/topic\n"
    assert (library / "made.txt").exists()
    assert len(model.results["SCRIPT"]) == 3 and LOGIN not in json.dumps(model.requests)
    assert any(path.parent.name.endswith("worktrees-topic") for path in home.glob(agent.history))


@isolated
def test_claude_goes_on_in_the_background(home, workspace):
    agent = Claude(home, repository(workspace), witnesses=False)
    agent.env["TMUX_TMPDIR"] = str(home)
    with scripted_model({"SCRIPT;": [agent.shell("echo $ANTHROPIC_API_KEY >seen")]}):
        done = agent.run("--bg", "SCRIPT;")
        assert done.returncode == 0, done.stderr
        (socket,) = home.glob(f"tmux-*/{done.stdout.split()[2]}")
        screen = Window(socket, agent.env)
        try:
            screen.expect(DONE)
            screen.enter(agent.quit)
            listing = ["tmux", "-S", socket, "has-session"]
            wait_until(lambda: subprocess.run(listing, capture_output=True).returncode, 120)
        finally:
            subprocess.run(["tmux", "-S", socket, "kill-server"], capture_output=True)
    assert (workspace / "seen").read_text() == "\n"
    assert len(list(home.glob(agent.history))) == 1
