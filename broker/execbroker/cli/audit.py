"""Read and check audit logs."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..audit import files, keys, listing, reader, verifier
from ..errors import AuditError
from ..text import printable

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
    show = actions.add_parser("show", help="list what a session ran")
    show.add_argument("--json", action="store_true", help="print the records as JSON Lines")
    show.set_defaults(audit_command=_show)
    verify = actions.add_parser("verify", help="check that a log is intact and sealed")
    verify.add_argument(
        "--key", type=Path, metavar="FILE", help="the key that signed it (default: your own)"
    )
    verify.set_defaults(audit_command=_verify)
    for each in (show, verify):
        each.add_argument(
            "file", nargs="?", type=Path, metavar="FILE", help="default: the latest session's log"
        )
    for name, summary in _ELSEWHERE.items():
        _on_first_use(
            actions.add_parser(name, help=summary, description=summary, allow_abbrev=False), name
        )


def main(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8 in every locale; a listing follows the locale and escapes what that lacks.
        encoding = "utf-8" if getattr(args, "json", False) else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    status: int = args.audit_command(args)
    return status


def _show(args: argparse.Namespace) -> int:
    path = args.file or files.latest()
    records = reader.records(path, lambda problem: _warn(f"{path}: {problem}"))
    if args.json:
        _print(map(listing.json_line, records))
    else:
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        _print(listing.text_lines(records, colour=sys.stdout.isatty() and not plain))
    return 0


def _verify(args: argparse.Namespace) -> int:
    try:
        path = args.file or files.latest()
        finding = verifier.verify(path, keys.read_key(args.key or keys.key_path()))
    except AuditError as error:
        _warn(str(error))
        return 1
    _print([printable(f"{path}: {finding.state}: {finding.detail}")])
    return 0 if finding.state == "intact" else 1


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
