"""Read and check audit logs."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..audit import keys, reader, sources, verifier
from ..audit.views import listing, selection, tree
from ..base.text import printable
from ..errors import AuditError
from .main import REFUSED

_ELSEWHERE = {
    "report": "write a session as one self-contained HTML page",
    "export": "print a log in a format that other tools read",
}


def _on_first_use(command: argparse.ArgumentParser, name: str) -> None:
    """Import a command's module only if that command is the one called."""

    def parse(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        del command.parse_known_args
        module = importlib.import_module(f".audit_{name}", __package__)
        module.add_arguments(command)
        command.set_defaults(audit_command=module.main)
        return command.parse_known_args(args, namespace)

    vars(command)["parse_known_args"] = parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, summary: str, run: Callable[..., int]) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(audit_command=run)
        command.add_argument(
            "logs",
            nargs="*",
            type=Path,
            metavar="LOG",
            help="a log, or a folder of logs (default: the latest session's log)",
        )
        command.add_argument(
            "--session",
            action="append",
            default=[],
            metavar="ID",
            help="only sessions whose id starts so; with no LOG, any of your own",
        )
        return command

    show = add("show", "list what a session ran", _show)
    _add_filters(show)
    show.add_argument("-f", "--follow", action="store_true", help="go on until the session ends")
    show.add_argument("--json", action="store_true", help="print the records as JSON Lines")
    _add_filters(add("tree", "draw which program started which", _tree))
    add("verify", "check that a log is intact and sealed", _verify).add_argument(
        "--key", type=Path, metavar="FILE", help="the key that signed it (default: your own)"
    )
    for name, summary in _ELSEWHERE.items():
        _on_first_use(
            actions.add_parser(name, help=summary, description=summary, allow_abbrev=False), name
        )


def _add_filters(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "filters", "All must match. Repeat --program, --verdict or --where for alternatives."
    ).add_argument
    add("--program", action="append", metavar="NAME", help="a name, path or glob")
    add("--verdict", action="append", choices=["run", "escalate", "deny"])
    add(
        "--where",
        action="append",
        choices=["sandbox", "grant", "host", "outside"],
        help="where it ran; outside is grant or host",
    )
    add("--since", metavar="TIME", help="an age (15m, 7d), or an ISO 8601 time, UTC by default")
    add("--until", metavar="TIME", help="likewise")


def _filter(args: argparse.Namespace) -> selection.Filter:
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
    return selection.Filter(programs, verdicts, places, since, until)


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8 in every locale; a listing follows the locale and escapes what that lacks.
        encoding = "utf-8" if getattr(args, "json", False) else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    status: int = args.audit_command(args)
    return status


def _colour() -> bool:
    return sys.stdout.isatty() and not (
        os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    )


def _view(
    args: argparse.Namespace, render: Callable[[Iterator[reader.Record]], Iterable[str]]
) -> int:
    """Print each log in turn. Among several, one that cannot be read does not stop the rest."""
    logs = sources.find(args.logs, args.session)
    follow = getattr(args, "follow", False)
    if follow and len(logs) > 1:
        raise AuditError(f"--follow takes one log, not {len(logs)}: choose one with --session")
    status = 0

    def read(path: Path) -> Iterator[reader.Record]:
        nonlocal status
        record: reader.Record = {}
        try:
            for record in reader.records(
                path, lambda problem: _warn(f"{path}: {problem}"), idle=_flush if follow else None
            ):
                yield record
        except AuditError as error:
            if len(logs) == 1:
                raise
            _warn(str(error))
            status = REFUSED
        if follow and record.get("event") != "seal":
            _warn(f"{path} has no seal, and no session on this machine is writing it")

    try:
        _print(line for path in logs for line in render(read(path)))
    except _ReaderGone:
        _print([])
    return status


class _ReaderGone(Exception):
    """Not an OSError, which would be taken for a failure to read the log."""


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        raise _ReaderGone from error


def _show(args: argparse.Namespace) -> int:
    wanted = _filter(args)

    def render(records: Iterator[reader.Record]) -> Iterable[str]:
        chosen = selection.select(records, wanted, heading=not args.json)
        if args.json:
            return map(listing.json_line, chosen)
        return listing.text_lines(chosen, colour=_colour(), hold=not args.follow)

    return _view(args, render)


def _tree(args: argparse.Namespace) -> int:
    wanted = _filter(args)
    plain = not sys.stdout.encoding.lower().startswith("utf")
    return _view(args, lambda records: tree.lines(records, wanted, colour=_colour(), plain=plain))


def _verify(args: argparse.Namespace) -> int:
    try:
        logs = sources.find(args.logs, args.session)
    except AuditError as error:
        _warn(str(error))
        return 1
    try:
        # Never a key that lies beside the log: whoever forged the one could supply the other.
        key = keys.read_key(args.key or keys.key_path())
    except AuditError as error:
        _warn(f"{error}" if args.key else f"{error}; name the signer's with --key")
        return 1
    intact = 0
    for path in logs:
        try:
            finding = verifier.verify(path, key)
        except AuditError as error:
            _warn(str(error))
            continue
        intact += finding.state == "intact"
        _print([printable(f"{path}: {finding.state}: {finding.detail}")])
    if len(logs) > 1:
        _print([f"{intact} of {len(logs)} logs are intact"])
    return 0 if intact == len(logs) else 1


def _warn(message: str) -> None:
    print(f"execbroker: {printable(message)}", file=sys.stderr)


def _print(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            sys.stdout.write(line + "\n")
        sys.stdout.flush()
    except OSError as error:
        # Or Python would fail again, loudly, when it flushes on the way out.
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise AuditError(f"cannot write the output: {error.strerror}") from error
