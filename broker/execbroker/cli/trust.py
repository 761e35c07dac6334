"""`execbroker trust`: let the project's rules give access, as they are now."""

from __future__ import annotations

import argparse
import sys

from ..base.text import printable, quote, say
from ..errors import BrokerError
from ..policy.layers import trust
from ..policy.layers.administrator import TIGHTEN, Administrator
from ..policy.layers.layer import lines
from ..policy.layers.project import Project
from ..sandbox import find_workspace
from .options import path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workspace", type=path, metavar="DIR", help="default: this repo")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--yes", action="store_true", help="show the files, and do not ask")
    action.add_argument("--revoke", action="store_true", help="stop trusting them")


def main(args: argparse.Namespace) -> int:
    workspace = find_workspace(args.workspace).root
    if args.revoke:
        was = "are no longer" if trust.revoke(workspace) else "were not"
        print(f"The rules of {quote(workspace)} {was} trusted.")
        return 0
    project = Project(workspace)
    if project.problems:
        raise BrokerError(f"nothing was trusted: {project.problems[0]}")
    if not project.origin.files:
        raise BrokerError(f"there are no rules to trust in {quote(project.folder)}")
    for file in project.origin.files:
        print(f"{printable(file.label)} (SHA-256 {file.sha256})")
        # The margin keeps a line of a file from passing for a line of ours.
        print(*(f"  | {printable(line)}" for line in lines(file.text)), "", sep="\n")
    if Administrator.load("cli").tightens:
        say(f"trusted or not, these rules only restrict, since {TIGHTEN}")
    if not (args.yes or project.is_trusted or _agrees()):
        print("Nothing was trusted.")
        return 1
    trust.pin(workspace, project.hashes)
    print(f"These rules are trusted in {quote(workspace)} until they change.")
    return 0


def _agrees() -> bool:
    if sys.stdin is None or not sys.stdin.isatty():
        raise BrokerError("there is no terminal to ask on: read the files, then pass --yes")
    question = "These rules may open hosts, use your logins and run commands outside the sandbox."
    print(f"{question} Trust them? [y/N] ", end="", flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")
