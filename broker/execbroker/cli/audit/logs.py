"""What the commands that read logs share: choosing the logs, and printing."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from ...audit import sources
from ...audit.views.layout import Layout
from ...base.text import printable
from ...errors import AuditError


def add_choice(parser: argparse.ArgumentParser, *, every: bool = False, default: str = "") -> None:
    """With `every`, the default is all of the user's sessions, and not just the latest.

    `default` is for the help of a command that has another default of its own.
    """
    add = parser.add_argument
    default = default or ("all of your sessions" if every else "the latest session's log")
    add(
        "logs",
        nargs="*",
        type=Path,
        metavar="LOG",
        help=f"a log, or a folder of logs (default: {default})",
    )
    add(
        "--session",
        action="append",
        default=[],
        metavar="ID",
        help="only sessions whose id starts so; with no LOG, any of your own",
    )
    add("--all", action="store_true", default=every, help="with no LOG, all of your sessions")
    add("--last", type=_count, metavar="N", help="only the last N sessions")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of sessions, such as 10")
    return int(text)


def chosen(args: argparse.Namespace) -> list[Path]:
    logs = sources.find(args.logs, args.session, every=args.all or bool(args.last))
    return logs[-args.last :] if args.last else logs


def add_key(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--key", type=Path, metavar="FILE", help="the key that signed the logs (default: your own)"
    )


def add_wide(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wide", action="store_true", help="do not cut lines to fit the terminal")


def layout(args: argparse.Namespace) -> Layout:
    """Only a terminal has a width. A program that reads a pipe gets whole lines."""
    terminal = sys.stdout.isatty()
    width = shutil.get_terminal_size((0, 0)).columns if terminal and not args.wide else 0
    return Layout(
        width=width or None,
        colour=terminal and not (os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"),
        ascii=not sys.stdout.encoding.lower().startswith("utf"),
    )


def warn(message: str) -> None:
    print(f"execbroker: {printable(message)}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> int | None:
    """Return how many lines were printed, or None if their reader went away."""
    count = 0
    try:
        for line in lines:
            sys.stdout.write(line + "\n")
            count += 1
        sys.stdout.flush()
    except OSError as error:
        # Or Python would fail again, loudly, when it flushes on the way out.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise AuditError(f"cannot write the output: {error.strerror}") from error
        return None
    return count
