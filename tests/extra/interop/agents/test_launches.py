"""A first and a second launch of each full-screen interface, outside execbroker and inside."""

import json
import re
import subprocess
import time

import pytest
from accounts import ClaudeAccount, CodexAccount, GeminiAccount, OpencodeAccount
from drivers import DRIVERS, write
from scripted_model import DONE, scripted_model
from tmux import window

from support import EXECBROKER, records
from support.network import isolated

# A subscriber's agent calls more hosts than one with an API key.
ACCOUNTS = {
    "claude": ClaudeAccount,
    "codex": CodexAccount,
    "gemini": GeminiAccount,
    "opencode": OpencodeAccount,
}
PROMPT_FLAGS = {"gemini": ["-i"], "opencode": ["--prompt"], "qwen": ["-i"]}
DIALOGS = {
    "Yes, I trust this folder": ["Down", "Enter"],
    "Trust and continue": ["Enter"],
    "Use existing model": ["Down", "Enter"],
    "Trust folder (": ["Enter"],
}
"""For each dialog, text that only it shows, and the keys of a user who wants to get on."""
TELEMETRY = {"ab.chatgpt.com", "play.googleapis.com", "gb4w8c3ygj-default-sea.rum.aliyuncs.com"}
USUAL = r"denied: nothing|escalated: nothing|(reached|sent|log): |[\w ]+'s own sandbox is off"
"""All that execbroker may say."""
CONNECTOR = {
    "type": "mcp_server",
    "id": "mcpsrv_1",
    "display_name": "Mail",
    "url": "https://a.example",
}


def as_a_newcomer(agent, model):
    """The user has logged in, but has dismissed no dialog and has not trusted the project."""
    if agent.name in ACCOUNTS:
        account = ACCOUNTS[agent.name](agent, model)
        account.log_in(1)
        account.generation = 1
    agent.env.pop("GEMINI_CLI_TRUST_WORKSPACE", None)
    agent.env.pop("npm_config_offline", None)
    if agent.name == "claude":
        write(agent.home / ".claude.json", {"hasCompletedOnboarding": True})
        connectors = {"data": [CONNECTOR], "has_more": False}
        model.internet.serve(agent.host, {"/v1/mcp_servers": connectors})
    elif agent.name == "codex":
        write(agent.home / agent.settings, 'model = "gpt-5.5"\n')
    elif agent.name == "qwen":
        settings = json.loads((agent.home / agent.settings).read_text())
        settings["security"]["folderTrust"] = {"enabled": True}
        write(agent.home / agent.settings, settings | {"tools": {}})


def launch(agent, command):
    """Get one answer and quit. Returns the dialogs on the way, and what the terminal showed."""
    answered, deadline = {}, time.monotonic() + 180
    with window(command, agent, 160, 100) as screen:
        while True:
            text = screen.text().rpartition(" is restarting ")[2]
            dialogs = [words for words in DIALOGS if words in text]
            if DONE in text and not dialogs:
                break
            # A dialog that is not listed holds the answer up, and so fails the test.
            assert time.monotonic() < deadline and "exited with" not in text, text
            for words in dialogs:
                if time.monotonic() > answered.get(words, 0):
                    time.sleep(1)  # An agent drops keys that come just after it has drawn a dialog.
                    screen.tmux("send-keys", *DIALOGS[words])
                    answered[words] = time.monotonic() + 20
            time.sleep(0.2)
        screen.enter(agent.quit)
        last = screen.expect("exited with 0")
    print(re.sub(r"\s*\n", "\n", text + last))
    return set(answered), text + last


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
@isolated
def test_no_question_or_dialog_comes_that_would_not_outside(driver, scratch, home, workspace, logs):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = driver(home, workspace, witnesses=False)
    arguments = [*PROMPT_FLAGS.get(agent.name, ()), "Hello there"]
    no_daemon = ["--no-daemon"] * (agent.name == "codex")  # It would outlive the test.
    with scripted_model({}) as model:
        as_a_newcomer(agent, model)
        subprocess.run(["cp", "-a", home, scratch / "before"], check=True)
        outside = [launch(agent, agent.outside(*no_daemon, *arguments))[0] for _ in range(2)]
        wanted = set(model.internet.hosts)
        home.rename(f"{home}-outside")
        subprocess.run(["cp", "-a", scratch / "before", home], check=True)
        model.internet.hosts.clear()
        subprocess.run([*EXECBROKER, "init"], env=agent.env, check=True, capture_output=True)
        command = agent.command(*arguments, options=["--audit", logs, "--approval-timeout", 1])
        inside = [launch(agent, command) for _ in range(2)]
    print(
        "outside:", outside, wanted, "inside:", [each for each, _ in inside], model.internet.hosts
    )

    assert [each.get("connection", each) for each in records(logs, "question")] == []
    assert bool(outside[0]) == (agent.name not in ("opencode", "pi"))  # These ask for no trust.
    for (dialogs, text), expected in zip(inside, outside, strict=True):
        assert dialogs <= expected
        lines = re.findall("execbroker: (.*)", text)
        assert [line for line in lines if not re.match(USUAL, line)] == []
        assert not re.search(r"\bE(ROFS|ACCES|BUSY)\b", text)
    assert not model.internet.hosts & TELEMETRY
    if agent.name == "claude":
        assert "mcp-proxy.anthropic.com" in wanted & model.internet.hosts
