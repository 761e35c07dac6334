"""A question in the middle of a real agent's full-screen interface."""

import subprocess
import sys

import pytest
from drivers import PORT, Claude, Opencode, write
from scripted_model import DONE, scripted_model
from tmux import window

from support import EXECBROKER, script, wait_until
from support.network import isolated

READY = "Answer, then Enter:"
MODES = ("alternate_on", "mouse_any_flag", "mouse_all_flag", "mouse_sgr_flag", "wrap_flag")
# For each agent, text that shows that it is ready, and text that it draws only once.
LANDMARKS = {"claude": ("accept edits", "Claude Code v"), "opencode": ("Ask anything", "ctrl+p")}


@pytest.fixture(params=[Claude, Opencode], ids=lambda driver: driver.name)
def agent(request, home, workspace, outside):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = request.param(home, workspace)
    write(home / ".config/execbroker/rules/a.rules", 'rule("publish", action="escalate", ask=True)')
    script(agent.tools / "publish", f"touch {outside}/$1")
    return agent


@isolated
def test_questions_leave_the_screen_whole(agent, outside):
    ready, landmark = LANDMARKS[agent.name]
    impatient = agent.shell("publish late")
    impatient.arguments["timeout"] = 15000
    scripts = {
        "SCRIPT-ASK": [agent.shell("publish yes && echo 'it''s out'"), agent.shell("publish no")],
        "SCRIPT-LATE": [impatient],
    }
    with scripted_model(scripts, PORT) as model, window(agent.command(), agent) as screen:
        screen.expect(ready)
        modes = screen.state(*MODES)
        print(modes)
        assert screen.state("window_bell_flag") == {"window_bell_flag": "0"}
        screen.enter("SCRIPT-ASK")

        print(question := screen.expect(READY))
        assert question.startswith("execbroker: may this run?") and landmark not in question
        assert "bash -c 'publish yes && echo " in question and "eval" not in question
        assert screen.state("window_bell_flag", "mouse_any_flag", "cursor_flag") == {
            "window_bell_flag": "1",
            "mouse_any_flag": "0",
            "cursor_flag": "1",
        }
        assert not (outside / "yes").exists()
        screen.enter("yes")
        screen.expect("publish no", READY)
        screen.enter("n wait for the review")

        print(after := screen.expect(DONE, landmark, "SCRIPT-ASK"))
        assert "may this run" not in after and READY not in after
        assert screen.state(*MODES) == modes
        assert [path.name for path in outside.iterdir()] == ["yes"]
        approved, denied = model.results["SCRIPT-ASK"]
        assert "its out" in approved and "the user approved the run of publish" in approved
        assert "a person said no: wait for the review" in denied

        screen.enter("SCRIPT-LATE")  # The agent has the keyboard again.
        screen.expect("publish late", READY)
        wait_until(lambda: model.results.get("SCRIPT-LATE"), 120)
        print(model.results["SCRIPT-LATE"], screen.text())
        assert "is waiting for the user's approval" in model.results["SCRIPT-LATE"][0]
        assert not (outside / "late").exists()


INLINE = r"""
import subprocess, sys, tty
tty.setraw(0)
print("\x1b[?1000h\x1b[?25lone\r\n\x1b[31mtwo", end="", flush=True)
sys.stdin.read(1)
subprocess.run(["touch", "x" * 200, *["long"] * 700, "the-end"])
print("three", end="", flush=True)
sys.stdin.read(1)
"""


@isolated
def test_a_program_that_cannot_redraw_gets_its_screen_back(home, workspace):
    user = Claude(home, workspace)
    del user.env["ANTHROPIC_API_KEY"]  # It would be withheld, and a notice would say so.
    rules = write(home / "a.rules", 'rule("touch", ask=True)')
    command = [*EXECBROKER, "run", "--rules", rules, "--", sys.executable, "-c", INLINE]
    with window(command, user, 80, 24) as screen:
        screen.expect("two")
        modes = screen.state(*MODES, "cursor_flag")
        screen.tmux("send-keys", "x")
        screen.expect(READY, "[v]")
        screen.tmux("send-keys", "v", "Enter")
        assert "the-end" not in screen.expect("Command:", "Enter goes on:")
        screen.tmux("send-keys", "Enter", "Enter", "Enter", "Enter")
        screen.expect(READY)
        screen.tmux("send-keys", "y", "Enter")
        assert screen.expect("twothree").split() == ["one", "twothree"]
        assert "\x1b[31mtwothree" in screen.tmux("capture-pane", "-p", "-e")
        assert screen.state(*MODES, "cursor_flag") == modes
    assert (workspace / "the-end").exists()
