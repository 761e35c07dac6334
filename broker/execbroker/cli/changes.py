"""Review what a session changed in the workspace."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ..errors import BrokerError
from ..sandbox import Workspace, default_profile, find_workspace
from ..settings import Settings
from ..undo import choice
from ..undo.content import Beneath
from ..undo.diff import Contents
from ..undo.folding import Folding
from ..undo.journal import Journal, journals
from ..undo.review import Review
from ..undo.review import shown as shown
from ..undo.stack import Stack
from ..undo.summary import NO_TURNS, Work, net_result, works
from . import options
from .audit import logs as audit_logs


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
    every = candidates(args)
    if not (sessions := _sessions(every)):
        audit_logs.warn("no change to this workspace is on record")
        return 0
    stack = Stack(every)
    if args.turn:
        sessions = [(journal, _last_turn(found, stack)) for journal, found in sessions]
        if not (sessions := [each for each in sessions if each[1]]):
            raise BrokerError(NO_TURNS)
    audit_logs.print_lines(_lines(sessions, every, stack, args))
    return 0


def _sessions(every: Sequence[Journal]) -> list[tuple[Journal, list[Work]]]:
    """The last session that changed anything and all that are live, the latest first."""
    found: list[tuple[Journal, list[Work]]] = []
    latest = 0
    for written, journal in sorted(_written(every), key=lambda pair: pair[0], reverse=True):
        if journal.is_live or written + 10**9 >= latest:
            own = [x for x in works([journal]) if x.unrecorded or x.skipped or any(x.changed())]
            if own:
                latest = max(latest, own[-1].time)
                found.append((journal, own))
    found.sort(key=lambda pair: pair[1][-1].time, reverse=True)
    return found[:1] + [pair for pair in found[1:] if pair[0].is_live]


def _written(every: Sequence[Journal]) -> Iterator[tuple[int, Journal]]:
    for journal in every:
        with suppress(FileNotFoundError):  # It has just made room for another.
            if not journal.header.undoes:
                yield journal.path.stat().st_mtime_ns, journal


def _last_turn(found: list[Work], stack: Stack) -> list[Work]:
    """The last that is not taken back, which is the one that `undo --turn` would take."""
    standing = [work for work in found if work.turn and not stack.is_taken_back(work)]
    last = max(work.turn for work in standing or found)
    return [work for work in found if last and work.turn == last]


def _lines(
    sessions: Sequence[tuple[Journal, list[Work]]],
    every: Sequence[Journal],
    stack: Stack,
    args: argparse.Namespace,
) -> Iterator[str]:
    settings = options.load_settings(args).for_surface("cli")
    for number, (journal, found) in enumerate(sessions):
        folders = choice.folders_of(journal)
        beneath = Beneath(folders)
        contents = Contents(choice.family_of(journal, every), beneath)
        net = net_result(journal).outcomes
        folding = Folding(beneath, contents, net, protected(folders, settings))
        review = Review(journal, stack, contents, folding, whole=args.all)
        yield from [""] * bool(number)
        yield from review.lines(sorted(found, key=lambda x: (x.turn, x.started)), diff=args.diff)


def protected(folders: Sequence[str], settings: Settings) -> Callable[[str], bool]:
    workspace = Workspace(folders[0], folders[1] if folders[1:] else None)
    profile = default_profile(
        workspace, tmpdir=folders[0], protect=settings.files, paths=settings.paths
    )
    return lambda path: profile.paths.lookup(path).protected_by is not None
