"""`execbroker doctor`: try each thing that `run` needs, and say how to fix what fails.

To add a check, write a function and give it a row in `CHECKS`.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...base.obstacles import Obstacle, ObstacleError
from ...base.text import printable
from ...errors import BrokerError
from ..main import describe
from ..options import add_server_options
from . import configuration, fix, machine, opened, paths, sessions


class Check(NamedTuple):
    name: str
    attempt: Callable[[argparse.Namespace], Iterator[str]]
    """Yields a finding, which may be empty, and then warnings. A failure raises `BrokerError`."""
    needs: tuple[str, ...] = ()
    """Earlier checks without which this one would only repeat their failure."""


CHECKS = (
    Check("programs", machine.check_programs),
    Check("workspace", configuration.check_workspace),
    Check("rules", configuration.check_rules),
    Check("settings", configuration.check_settings),
    Check("layers", configuration.check_layers, ("workspace", "settings")),
    Check("surfaces", machine.check_surfaces, ("programs", "workspace", "settings")),
    Check("variables", configuration.check_variables, ("settings",)),
    Check("state", configuration.check_state),
    Check("sandbox", machine.check_sandbox, ("programs", "workspace", "settings")),
    Check("ptrace", machine.check_ptrace, ("programs", "settings")),
    Check("shell", machine.check_shell, ("ptrace",)),
    Check("gate", sessions.check_gate, ("state", "sandbox", "shell")),
    Check("run", sessions.check_run, ("rules", "gate")),
    Check("paths", paths.check_paths, ("run",)),
    Check("limits", sessions.check_limits, ("run",)),
    Check("network", sessions.check_network, ("run",)),
    Check("opened", opened.check_hosts, ("run",)),
    Check("secrets", opened.check_credentials, ("run",)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser, audit=False)
    mends = "show the commands that mend this machine, and run them after a yes"
    parser.add_argument("--fix", action="store_true", help=mends)


def _show(outcome: str, name: str, text: str) -> None:
    first, *rest = map(printable, text.split("\n"))
    print(f"{outcome:6}{name:11}{first}", *rest, sep="\n" + " " * 17, flush=True)


def _examine(args: argparse.Namespace) -> tuple[bool, list[Obstacle]]:
    """Whether every check passes, and what the machine puts in the way of those that fail."""
    passed: set[str] = set()
    obstacles = []
    for name, attempt, needs in CHECKS:
        if missing := [need for need in needs if need not in passed]:
            _show("skip", name, f"needs {' and '.join(missing)}")
            continue
        try:
            found, *warnings = attempt(args)
        except (BrokerError, OSError) as error:
            _show("FAIL", name, describe(error) if isinstance(error, OSError) else str(error))
            if isinstance(error, ObstacleError):
                obstacles.append(error.obstacle)
            continue
        passed.add(name)
        if found:
            _show("ok", name, found)
        for warning in warnings:
            _show("warn", name, warning)
    return len(passed) == len(CHECKS), obstacles


def main(args: argparse.Namespace) -> int:
    """One obstacle can hide the next, as a missing bubblewrap hides AppArmor's refusal of it."""
    tried: list[Obstacle] = []
    while True:
        passed, obstacles = _examine(copy.copy(args))
        if passed or not args.fix:
            return 0 if passed else 1
        if not fix.offer(obstacles, tried, args.workspace):
            return 1
        tried += obstacles
        print("\nChecking again.")
