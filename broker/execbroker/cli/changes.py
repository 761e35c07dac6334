"""Review what a session changed in the workspace."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Mapping

from ..errors import BrokerError
from ..sandbox import find_workspace, kept_tmp, scratch
from ..secrets import known
from ..secrets.dotenv import EnvFiles
from ..undo.history.commands import History
from ..undo.history.summary import NO_TURNS, Work
from ..undo.store.journal import Journal, journals
from ..undo.taking_back import choice
from . import options
from .audit import logs as audit_logs
from .reviews import review_of

_MOST_KEPT = 3


def add_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    session = "the session whose id starts so (default: the last that changed the workspace)"
    add("--session", type=options.path, metavar="ID", help=session)
    add("--workspace", type=options.path, metavar="DIR", help="default: this repo")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choice(parser)
    extent = parser.add_mutually_exclusive_group().add_argument
    extent("--turn", action="store_true", help="only what the agent did for the last prompt")
    extent("--all", action="store_true", help="the whole session, with nothing folded")
    parser.add_argument("--diff", action="store_true", help="show how each file changed")
    parser.set_defaults(config=None)


def of_session(args: argparse.Namespace) -> list[Journal]:
    try:
        here = find_workspace(args.workspace).root
    except BrokerError:  # A session can be named from any folder.
        here = None
    return choice.of_session(args.session, here)


def candidates(args: argparse.Namespace) -> list[Journal]:
    """The journals of the session that is named, or else all of this workspace's."""
    if args.session:
        return of_session(args)
    return journals(find_workspace(args.workspace).root)


def main(args: argparse.Namespace) -> int:
    kept = _kept(args)
    try:
        history = History(candidates(args))
    except BrokerError:
        if not kept:
            raise
        history = History([])  # The session has left files only in /tmp.
    if (last := history.last(_is_shown)) is None:
        audit_logs.warn("no change to this workspace is on record")
        audit_logs.print_lines(kept)
        return 0
    # With --turn, the first session is the one that `undo --turn` would go to.
    first = (history.last(history.is_due) if args.turn else None) or last
    chosen = [first.journal, *(each for each in history.sessions[::-1] if each.is_live)]
    sessions = {journal: list(filter(_is_shown, history.works(journal))) for journal in chosen}
    if args.turn:
        sessions = {journal: _last_turn(found, history) for journal, found in sessions.items()}
        if not any(sessions.values()):
            raise BrokerError(NO_TURNS)
    audit_logs.print_lines(_lines(sessions, history, last.journal, args))
    audit_logs.print_lines([""] * bool(kept) + kept)
    return 0


def _kept(args: argparse.Namespace) -> list[str]:
    """Where the files are that the chosen session, or the workspace's last ones, left in /tmp."""
    root = b"" if args.session else os.fsencode(find_workspace(args.workspace).root)

    def is_wanted(kept: kept_tmp.Kept) -> bool:
        return kept.path.name.startswith(args.session) if args.session else kept.workspace == root

    scratch.salvage_now(is_wanted)
    found = list(filter(is_wanted, kept_tmp.every()))
    shown = found if args.all else found[:_MOST_KEPT]
    lines = [f"Session {each.path.name} {each.describe()}" for each in shown]
    return lines + ["--all shows what earlier sessions left."] * (len(shown) < len(found))


def _is_shown(work: Work) -> bool:
    return bool(work.unrecorded or work.skipped) or any(work.changed())


def _last_turn(found: list[Work], history: History) -> list[Work]:
    """The last that is not taken back."""
    standing = [work for work in found if history.is_due(work) or not work.ended]
    last = max((work.turn for work in standing), default=0)
    last = last or max((work.turn for work in found), default=0)
    return [work for work in found if last and work.turn == last]


def _lines(
    sessions: Mapping[Journal, list[Work]],
    history: History,
    last: Journal,
    args: argparse.Namespace,
) -> Iterator[str]:
    settings = options.load_settings(args).for_surface("cli")
    for number, journal in enumerate(filter(sessions.get, sessions)):
        review = review_of(journal, history, settings, whole=args.all)
        yield from [""] * bool(number)
        with known.in_session(os.environ, EnvFiles(choice.folders_of(journal)[0])):
            yield from review.lines(sessions[journal], diff=args.diff)
        if journal is not last and any(work.steps for work in sessions[journal]):
            yield f"\nWith these numbers, `undo --to` needs `--session {journal.session}`."
