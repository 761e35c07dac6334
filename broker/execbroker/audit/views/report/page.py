"""Putting the page together, and writing it."""

from __future__ import annotations

import base64
import hashlib
import os
import stat
import tempfile
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from ....base.text import printable
from ....errors import AuditError
from ... import keys, reader, verifier
from .content import gather

_MAX_PROBLEMS = 10


def write_report(log: Path, output: Path, key: Path) -> verifier.Finding | None:
    """Write the page. Returns what verifying found, or None if the key could not be read."""
    before = _stamp(log)
    _check_output(output, {"audit log": log, "audit key": key})
    try:
        secret = keys.read_key(key)
    except AuditError as error:
        finding, state, detail = None, "unverified", str(error)
    else:
        finding = verifier.verify(log, secret)
        state, detail = finding.state, finding.detail

    problems: list[str] = []
    count = 0

    def warn(problem: str) -> None:
        nonlocal count
        count += 1
        if count <= _MAX_PROBLEMS:
            problems.append(problem)

    content = gather(reader.records(log, warn))
    if count > _MAX_PROBLEMS:
        problems.append(f"and {count - _MAX_PROBLEMS} more")
    if _stamp(log) != before:
        # The log is read twice, and the page must not vouch for lines that were not checked.
        problems.append("the log changed while this report was made")
        if state == "intact":
            finding, state, detail = None, "unverified", "make the report again"
    content |= {
        "log": printable(str(log)),
        "state": state,
        "detail": printable(detail),
        "problems": problems,
    }
    _replace(output, _render(content))
    return finding


def _stamp(log: Path) -> tuple[int, int, int]:
    try:
        status = log.stat()
    except OSError as error:
        raise AuditError(f"cannot read the audit log {log}: {error.strerror}") from error
    if not stat.S_ISREG(status.st_mode):
        raise AuditError(f"the audit log {log} is not a regular file")
    return status.st_ino, status.st_size, status.st_ctime_ns


def _check_output(output: Path, inputs: dict[str, Path]) -> None:
    if not os.path.exists(output):
        return
    for what, path in inputs.items():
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


def _replace(output: Path, page: bytes) -> None:
    try:
        fd, draft = tempfile.mkstemp(prefix=".report-", dir=output.parent)
        try:
            with open(fd, "wb") as file:
                os.fchmod(fd, 0o600)
                file.write(page)
                file.flush()
                os.fsync(fd)
            os.replace(draft, output)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError as error:
        raise AuditError(f"cannot write the report {output}: {error.strerror}") from error
