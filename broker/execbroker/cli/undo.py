"""Take back a command, everything since a record, or some paths."""

from __future__ import annotations

import argparse
import os
import termios
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

from ..base.paths import within, within_any
from ..base.text import printable, quote
from ..errors import BrokerError
from ..sandbox import Workspace, default_profile
from ..settings import Settings
from ..undo import choice
from ..undo.diff import Contents, difference
from ..undo.journal import Journal
from ..undo.plan import Plan
from ..undo.undo import only_undo, undo
from . import changes, options
from .audit import logs as audit_logs


def _seq(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a record's number, as `changes` shows")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", type=options.path, metavar="PATH", help="only these files or folders")
    changes.add_choice(parser)
    add("--to", type=_seq, metavar="SEQ", help="take back this record and all after it")
    add("--dry-run", action="store_true", help="only say what would be done")
    add("--config", type=options.path, metavar="FILE", help="a settings file; replaces yours")


def _real(path: str) -> str:
    """A link that is named stands for itself."""
    folder, name = os.path.split(path.rstrip("/") or "/")
    if name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _choose(args: argparse.Namespace, every: list[Journal]) -> choice.Choice:
    paths = list(map(_real, args.paths))
    folders = [folder for journal in every[-1:] for folder in choice.folders_of(journal)]
    for path in paths if folders else ():
        if not within_any(path, folders) and not within(folders[0], path):
            raise BrokerError(f"{quote(path)} is outside the workspace {quote(folders[0])}")
    last = choice.last_work(every, paths)
    if args.to is None and (rest := choice.interrupted(every, last)):
        return rest
    if last is None:
        raise BrokerError(
            f"no change to {'those paths' if paths else 'this workspace'} is on record"
        )
    if args.to is None:
        return choice.of_work(last, every, paths)
    # With no session named, the number is one that `changes` shows.
    latest = choice.last_work(every) or last
    chosen = choice.since(choice.family_of(latest.journal, every), args.to, paths)
    if not chosen.steps and not chosen.skipped:
        raise BrokerError(f"no such change is on record from {chosen.title}")
    return chosen


def main(args: argparse.Namespace) -> int:
    settings = options.load_settings(args).for_surface("cli")
    with nullcontext() if args.dry_run else only_undo():
        chosen = _choose(args, changes.candidates(args))
        folders = choice.folders_of(chosen.family[0])
        root, megabytes = folders[0], settings.undo.keep_megabytes
        confirm = partial(_confirm, root, chosen)
        report = undo(
            chosen, megabytes, _protected(folders, settings), confirm, dry_run=args.dry_run
        )
    verb = (
        "Would take back"
        if args.dry_run
        else "Took back"
        if report.actions
        else "Nothing to do for"
    )
    lines = [f"  {action:<7}  {changes.shown(path, root)}" for action, path in report.actions]
    audit_logs.print_lines([f"{verb}: {printable(chosen.title)}", *lines])
    for path, why in sorted(report.left.items()):
        audit_logs.warn(f"left {changes.shown(path, root)}: {why}")
    return 1 if report.left else 0


def _protected(folders: list[str], settings: Settings) -> Callable[[str], bool]:
    workspace = Workspace(folders[0], folders[1] if folders[1:] else None)
    profile = default_profile(
        workspace, tmpdir=folders[0], protect=settings.files, paths=settings.paths
    )
    return lambda path: profile.paths.lookup(path).protected_by is not None


def _confirm(root: str, chosen: choice.Choice, plan: Plan, paths: list[str]) -> bool:
    """Ask on the terminal. With none, the answer is no."""
    contents = Contents(chosen.family, plan.model.beneath)
    lines = ["These protected files tell programs outside the sandbox what to run:"]
    for path in paths:
        entry, name = plan.model.find(path), changes.shown(path, root)
        assert entry is not None and entry.now is not None
        node = entry.now
        old = contents.get(entry.disk.origin, entry.disk.disk) if entry.disk else b""
        lines.append(f"  {name} (mode {node.state.mode & 0o777:o})")
        lines += difference(name, old, contents.get(node.origin, node.state))
    with suppress(OSError, termios.error), open("/dev/tty", "r+b", buffering=0) as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed ahead is no answer.
        with open(terminal.fileno(), "w", errors="backslashreplace", closefd=False) as out:
            out.write("\n".join([*lines, "Restore them? [y/N] "]))
        return terminal.readline().strip().lower() in (b"y", b"yes")
    return False
