"""Putting the page together, and writing it."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from ....base import atomic
from ....errors import AuditError
from ..summary import Overview, Summary
from .content import Content


def write_report(logs: Sequence[Path], output: Path, key: Path) -> list[Summary]:
    """Write the page, and return each log's summary."""
    _check_output(output, [*(("audit log", log) for log in logs), ("audit key", key)])
    overview, content, summaries = Overview(key), Content(), []
    for log in logs:
        summary = overview.read(log, content.add_records)
        if len(logs) == 1 and not (os.path.isfile(log) and os.access(log, os.R_OK)):
            raise AuditError(f"{summary.log}: {summary.state}: {summary.detail}")
        content.add_session(summary)
        summaries.append(summary)
    page = _render(content.to_json())
    try:
        atomic.write(output, page, sync=True)
    except OSError as error:
        raise AuditError(f"cannot write the report {output}: {error.strerror}") from error
    return summaries


def _check_output(output: Path, inputs: list[tuple[str, Path]]) -> None:
    if not os.path.exists(output):
        return
    for what, path in inputs:
        if os.path.exists(path) and output.samefile(path):
            raise AuditError(f"{output} is the {what} itself: name another file")
    if output.is_symlink() or not output.is_file():  # a rename would replace /dev/stdout itself
        raise AuditError(f"cannot write the report {output}: it is not a regular file")
    try:
        with output.open("rb") as file:
            is_log = file.read(5) == b'{"v":'
    except OSError as error:
        raise AuditError(f"cannot write the report {output}: {error.strerror}") from error
    if is_log:  # `-o LOG`, meant as the input
        raise AuditError(f"{output} is an audit log: name another file")


def _render(content: dict[str, object]) -> bytes:
    html, style, script = (
        files(__package__).joinpath(f"report.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    return (
        Template(html)
        .substitute(
            style=style,
            script=script,
            style_hash=_hash(style),
            script_hash=_hash(script),
            # With no `<` in it, nothing can end the element or open a comment.
            content=msgspec.json.encode(content).decode().replace("<", "\\u003c"),
        )
        .encode()
    )


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
