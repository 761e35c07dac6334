"""List what a session changed in the workspace, by command."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from ..base.text import printable, quote
from ..sandbox import find_workspace
from ..undo import choice
from ..undo.content import Beneath
from ..undo.diff import Contents, difference
from ..undo.journal import Journal, journals
from ..undo.records import PERMISSIONS, UNSAVED
from ..undo.summary import Outcome, works
from . import options
from .audit import logs as audit_logs


def add_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    session = "the session whose id starts so (default: the last that changed the workspace)"
    add("--session", type=options.path, metavar="ID", help=session)
    add("--workspace", type=options.path, metavar="DIR", help="default: this repo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choice(parser)
    parser.add_argument("--diff", action="store_true", help="show how each file changed")


def candidates(args: argparse.Namespace) -> list[Journal]:
    """The journals of the session that is named, or else all of this workspace's."""
    if args.session:
        return choice.of_session(args.session)
    return journals(find_workspace(args.workspace).root)


def shown(path: str, root: str) -> str:
    return quote("." if path == root else path.removeprefix(f"{root}/"))


def main(args: argparse.Namespace) -> int:
    family = candidates(args)
    if not args.session:
        if (last := choice.last_work(family)) is None:
            audit_logs.warn("no change to this workspace is on record")
            return 0
        family = choice.family_of(last.journal, family)
    audit_logs.print_lines(_lines(family, args.diff))
    return 0


def _lines(family: Sequence[Journal], diff: bool) -> Iterator[str]:
    folders = choice.folders_of(family[0])
    root, contents = folders[0], Contents(family, Beneath(folders))
    yield f"Session {family[0].family} in {quote(root)}"
    for work in works(family):
        outcomes, program = list(work.changed()), work.seq
        if outcomes or work.skipped:
            yield ""
            yield f"{work.seq or '':>6}  {printable(work.text)}"
        for outcome in outcomes:
            step = outcome.step
            if step.exec != program:
                program = step.exec
                yield f"{program or '':>6}    {printable(work.journal.texts.get(program, ''))}"
            yield f"{step.seq or '':>6}      {_describe(outcome, root)}"
            states = (outcome.before, outcome.after)
            has_text = any(state and state.has_content for state in states)
            if diff and has_text and outcome.change not in ("rename", "mode"):
                old, new = (contents.get(outcome.path, state) for state in states)
                known = outcome.known or outcome.change == "delete"
                yield from difference(shown(outcome.path, root), old, new if known else None)
        for each in work.skipped:
            what = f"{each.count:,} changes in {shown(each.path, root)}/"
            yield f"{each.seq:>6}      {what}  (cannot be undone: {UNSAVED['skipped']})"
    if any(journal.end and journal.end.cut for journal in family):
        yield "\nThe undo store filled up. Later changes are only in the log, and cannot be undone."


def _describe(outcome: Outcome, root: str) -> str:
    before, after = outcome.before, outcome.after
    state = after or before
    text = shown(outcome.path, root) + ("/" if state and state.is_folder else "")
    if outcome.moved_from:
        text = f"{shown(outcome.moved_from, root)} -> {text}"
    if before and after and before.mode != after.mode and not outcome.moved_from:
        text += f"  ({before.mode & PERMISSIONS:o} -> {after.mode & PERMISSIONS:o})"
    if outcome.unsaved:
        text += f"  (cannot be undone: {UNSAVED.get(outcome.unsaved, 'it was not saved')})"
    elif not outcome.known and outcome.change != "delete":
        text += "  (cannot be undone: its result is not on record)"
    return f"{outcome.change:<6}  {text}"
