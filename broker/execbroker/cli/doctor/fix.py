"""`doctor --fix`: show the commands that mend the machine, and run them after a person's yes."""

from __future__ import annotations

import os
import subprocess
import sys
import termios

from ...approval.own_terminal import has_terminal, in_foreground
from ...base import linux
from ...base.obstacles import Obstacle
from ...base.text import command_line
from ...base.users_commands import is_below_a_keeper
from ...errors import BrokerError
from ...sandbox import find_workspace
from ...sandbox.backend import reach_of
from .repairs import Repairs

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PASSED_ON = ("TERM", "LANG", "HOME", "http_proxy", "https_proxy", "no_proxy")


def offer(obstacles: list[Obstacle], tried: list[Obstacle], workspace: str | None) -> bool:
    """Whether any commands were run. Those for an obstacle that was `tried` are not run again."""
    print()
    if not obstacles:
        print("No command can mend this. Each line that starts with FAIL says what to do.")
        return False
    repairs = Repairs(reach_of(find_workspace(workspace)))
    commands = [each for one in obstacles for each in _commands(repairs, one, one in tried)]
    if not commands:
        return False
    sudo = repairs.find("sudo") if os.geteuid() else None
    commands = [[sudo, *command] if sudo else command for command in commands]
    print("These commands mend the machine, for all of its users and for good:\n")
    print(*(f"    {command_line(command)}" for command in commands), "", sep="\n", flush=True)
    if os.geteuid() and not sudo:
        raise BrokerError("nothing was changed, as there is no sudo: run those commands as root")
    if not _person_agrees():
        print("Nothing was changed.")
        return False
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {"PATH": _PATH}
    for command in commands:
        if status := subprocess.run(command, env=env, cwd="/", check=False).returncode:
            raise BrokerError(f"`{command_line(command)}` failed with status {status}")
    return True


def _commands(repairs: Repairs, obstacle: Obstacle, was_tried: bool) -> list[list[str]]:
    """If there are none, this prints what is left for the user to do."""
    advice = obstacle.advice
    if not advice and was_tried:
        advice = "The commands did not help"
        if obstacle.needs_restart and obstacle.sysctl:
            advice = f"Remove any other line that sets {obstacle.sysctl[0]} at boot, and restart"
    if not advice:
        try:
            return repairs.commands(obstacle)
        except BrokerError as error:
            advice = str(error)
    print(f"Left to you: {obstacle.cause}. {advice}.")
    return []


def _person_agrees() -> bool:
    if _is_confined():
        raise BrokerError(
            "nothing was changed, as a sandbox may not mend the machine: run `execbroker doctor"
            " --fix` in a terminal of your own"
        )
    if not (os.isatty(0) and os.isatty(1) and has_terminal() and in_foreground()):
        raise BrokerError("nothing was changed, as there is no terminal to ask on")
    termios.tcflush(0, termios.TCIFLUSH)  # What was typed before the question is no answer.
    print("Run them? [y/N] ", end="", flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def _is_confined() -> bool:
    """Whether this is in a sandbox, or below a keeper as even an escalated command is.

    An agent holds the terminal of such a process, and so could type the yes.
    """
    return linux.own_status("NoNewPrivs") != "0" or is_below_a_keeper()
