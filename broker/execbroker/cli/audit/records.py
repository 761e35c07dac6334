"""`audit show` and `audit tree`: the records that match some filters, from each log in turn."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from ...audit import reader, sources
from ...audit.views import folding, listing, selection, tree
from ...audit.views.context import Context
from ...base.hostnames import canonical, split_port
from ...errors import AuditError
from ..main import REFUSED
from . import logs as audit_logs
from .logs import print_lines, warn


def add_filters(parser: argparse.ArgumentParser) -> None:
    audit_logs.add_choice(parser)
    audit_logs.add_wide(parser)
    parser.add_argument(
        "--every-read", action="store_true", help="list each download, and not only the first few"
    )
    add = parser.add_argument_group(
        "filters", "All must match. Repeat one, except a time, for alternatives."
    ).add_argument
    add("--program", action="append", metavar="NAME", help="a name, path or glob")
    add("--verdict", action="append", choices=["run", "escalate", "allow", "deny"])
    add(
        "--where",
        action="append",
        choices=["sandbox", "grant", "host", "outside"],
        help="where it ran; outside is grant or host",
    )
    add("--host", action="append", metavar="HOST[:PORT]", help="traffic to this name or glob")
    add("--file", action="append", metavar="PATH", help="changes to this file, folder or glob")
    add("--since", metavar="TIME", help="an age (15m, 7d), or an ISO 8601 time, UTC by default")
    add("--until", metavar="TIME", help="likewise")


def add_show_arguments(parser: argparse.ArgumentParser) -> None:
    add_filters(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the session ends")
    parser.add_argument("--json", action="store_true", help="print the records as JSON Lines")


def show(args: argparse.Namespace) -> int:
    wanted, layout = _wanted(args), audit_logs.layout(args)

    def render(records: Iterator[reader.Record]) -> Iterable[str]:
        if args.json:
            return map(listing.json_line, selection.select(records, wanted, heading=False))
        chosen = selection.select(Context().follow(records), wanted, heading=True)
        chosen = chosen if args.every_read else folding.folded(chosen)
        return listing.text_lines(chosen, layout, hold=not args.follow)

    return _view(args, render, follow=args.follow)


def draw_tree(args: argparse.Namespace) -> int:
    wanted, layout = _wanted(args), audit_logs.layout(args)
    fold = not args.every_read
    return _view(args, lambda log: tree.lines(Context().follow(log), wanted, layout, fold=fold))


def _wanted(args: argparse.Namespace) -> selection.Filter:
    now = datetime.now(UTC)
    since, until = (
        None if text is None else selection.parse_time(text, now)
        for text in (args.since, args.until)
    )
    if since and until and since >= until:
        raise AuditError(f"--since ({since}) must be earlier than --until ({until})")
    places = tuple(args.where or ())
    if "outside" in places:
        places += ("grant", "host")
    programs, verdicts = tuple(args.program or ()), tuple(args.verdict or ())
    hosts = tuple(map(_host, args.host or ()))
    files = tuple(form for path in args.file or () for form in _forms(path))
    return selection.Filter(programs, verdicts, places, since, until, hosts, files)


def _host(text: str) -> tuple[str, int | None]:
    try:
        name, port = split_port(text)
        return name.lower() if "*" in name or "?" in name else canonical(name), port
    except ValueError as error:
        raise AuditError(f"--host {text}: {error}") from None


def _forms(path: str) -> set[str]:
    """A relative path may count from here or from the session's workspace."""
    if not path:
        raise AuditError("--file needs a path")
    path = os.path.expanduser(path)
    return {path, os.path.abspath(path), os.path.realpath(path)}


def _view(
    args: argparse.Namespace,
    render: Callable[[Iterator[reader.Record]], Iterable[str]],
    *,
    follow: bool = False,
) -> int:
    """Print each log in turn. Among several, one that cannot be read does not stop the rest."""
    logs = audit_logs.chosen(args)
    if follow and len(logs) > 1:
        raise AuditError(f"--follow takes one log, not {len(logs)}: choose one with --session")
    status = 0

    def read(path: Path) -> Iterator[reader.Record]:
        nonlocal status
        record: reader.Record = {}
        try:
            for record in reader.records(
                path, lambda problem: warn(f"{path}: {problem}"), idle=_flush if follow else None
            ):
                yield record
        except AuditError as error:
            if len(logs) == 1:
                raise
            warn(str(error))
            status = REFUSED
        if follow and record.get("event") != "seal":
            warn(f"{path} has no seal, and no session on this machine is writing it")

    try:
        if print_lines(line for path in logs for line in render(read(path))) == 0:
            warn(f"nothing matches in {_searched(args, logs)}")
    except _ReaderGone:
        print_lines([])
    return status


def _searched(args: argparse.Namespace, logs: list[Path]) -> str:
    first, last = (sources.named_session(log) or str(log) for log in (logs[0], logs[-1]))
    if not (args.logs or args.session or args.all or args.last):
        return f"the latest session, {first}; --all searches every session"
    return f"{len(logs)} sessions, from {first} to {last}" if len(logs) > 1 else f"session {first}"


class _ReaderGone(Exception):
    """Not an OSError, which would be taken for a failure to read the log."""


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        raise _ReaderGone from error
