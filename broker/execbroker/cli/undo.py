"""Take back a command, a turn, a session or some paths."""

from __future__ import annotations

import argparse
import os
import termios
import time
from contextlib import nullcontext, suppress
from functools import partial

from ..base.paths import within, within_any
from ..base.text import quote
from ..errors import BrokerError
from ..sandbox import find_workspace
from ..undo.history.commands import History
from ..undo.history.diff import LARGEST, difference
from ..undo.history.review import shown
from ..undo.obstacle import DECLINED, UNASKED, Reason
from ..undo.store.journal import journals
from ..undo.taking_back import choice
from ..undo.taking_back.model import Node
from ..undo.taking_back.plan import Plan
from ..undo.taking_back.restore import HalfwayError
from ..undo.taking_back.run import Options, Undoing, only_undo
from . import changes, options, reviews
from .audit import logs as audit_logs
from .undo_report import tell

_PATIENCE = 2  # Within these seconds, a session has recorded what its last command left.


def _seq(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a record's number, as `changes` shows")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", type=options.path, metavar="PATH", help="only these files or folders")
    changes.add_choice(parser)
    unit = parser.add_mutually_exclusive_group().add_argument
    unit("--turn", action="store_true", help="take back all that the agent did for its last prompt")
    unit("--all", action="store_true", help="take back the whole session")
    unit("--to", type=_seq, metavar="SEQ", help="take back this record and all after it")
    add("--redo", action="store_true", help="reverse the last undo")
    add("--partial", action="store_true", help="if something is in the way, do the rest")
    add("--dry-run", action="store_true", help="only say what would be done")
    add("--config", type=options.path, metavar="FILE", help="a settings file; replaces yours")


def _real(path: str) -> str:
    """A link that is named stands for itself."""
    folder, name = os.path.split(path.rstrip("/") or "/")
    if name in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _history(args: argparse.Namespace) -> tuple[History, str]:
    """The workspace's history, and the whole id of the session or undo that is named."""
    session, root = "", None
    if args.session:
        family = changes.of_session(args)
        named = next(each for each in family if each.session.startswith(args.session))
        session, root = named.session if args.redo else named.family, choice.folders_of(named)[0]
    root = root or find_workspace(args.workspace).root
    deadline = time.monotonic() + _PATIENCE
    while (history := History(journals(root))).is_settling() and time.monotonic() < deadline:
        time.sleep(0.02)
    return history, session


def _request(args: argparse.Namespace, history: History, session: str) -> choice.Request:
    paths = list(map(_real, args.paths))
    folders = [folder for each in history.every[-1:] for folder in choice.folders_of(each)]
    for path in paths if folders else ():
        if not within_any(path, folders) and not within(folders[0], path):
            raise BrokerError(f"{quote(path)} is outside the workspace {quote(folders[0])}")
    return choice.Request(tuple(paths), args.to or 0, args.turn, args.all, args.redo, session)


def main(args: argparse.Namespace) -> int:
    settings = options.load_settings(args).for_surface("cli")
    with nullcontext() if args.dry_run else only_undo():
        history, session = _history(args)
        request = _request(args, history, session)
        try:
            chosen = choice.choose(history, request)
        except choice.NothingToChooseError as error:
            audit_logs.warn(str(error))
            return 1
        folders = choice.folders_of(chosen.journal)
        how = Options(
            settings.undo.keep_megabytes,
            reviews.protected(folders, settings),
            None if _has_terminal() else UNASKED,
            partial(_confirm, folders[0]),
            partial=args.partial,
            dry_run=args.dry_run,
        )
        try:
            report = Undoing(history, chosen, how).run()
        except HalfwayError as error:
            path, why = error.args
            back = "undo" if request.redo else "undo --redo"
            raise BrokerError(
                f"the undo stopped halfway, at {shown(path, folders[0])}: {why}. Run it again to"
                f" finish it, or `execbroker {back}` to reverse the part that is done"
            ) from None
    return tell(report, chosen, request, history, dry_run=args.dry_run)


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "r+b", buffering=0):
        return True
    return False


def _confirm(root: str, plan: Plan, paths: list[str]) -> Reason | None:
    """Ask on the terminal."""

    def content(node: Node | None) -> bytes | None:
        if node is None or not node.state.has_content:
            return b""
        with suppress(OSError):
            return plan.model.content(node) if node.state.size <= LARGEST else None
        return None

    lines = ["These protected files tell programs outside the sandbox what to run:"]
    for path in paths:
        entry, name = plan.model.find(path), shown(path, root)
        assert entry is not None and entry.now is not None
        old = entry.disk
        on_disk = Node(old.disk, 1, old.disk, old.origin) if old and old.disk else None
        lines.append(f"  {name} (mode {entry.now.state.mode & 0o777:o})")
        lines += difference(name, content(on_disk), content(entry.now))
    with suppress(OSError, termios.error), open("/dev/tty", "r+b", buffering=0) as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed ahead is no answer.
        with open(terminal.fileno(), "w", errors="backslashreplace", closefd=False) as out:
            out.write("\n".join([*lines, "Restore them? [y/N] "]))
        return None if terminal.readline().strip().lower() in (b"y", b"yes") else DECLINED
    return UNASKED
