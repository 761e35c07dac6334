"""One session in brief, with what needs attention. A record may hold anything."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...base.text import command_line, printable
from ...errors import AuditError
from .. import keys, reader, sources, verifier
from ..fields import was_confined
from ..reader import Record
from ..verifier import Finding
from . import wording
from .context import Context, link, refused
from .layout import Layout
from .wording import cell

# The most serious come first.
FLAGS = {
    "missing": "The log is missing",
    "damaged": "The log is damaged or was tampered with",
    "no-sandbox": "The session had no sandbox",
    "outside": "A program ran outside the sandbox",
    "written": "The sandbox wrote a program and then ran it",
    "refused-host": "A connection was refused",
    "refused-request": "A request or a push was refused",
    "refused-write": "A write was refused",
    "failed-host": "An allowed connection was cut, or never made",
    "unsealed": "The session crashed, or the end of its log was cut off",
    "unverified": "The log could not be checked with this key",
    "writable": "A program ran that the sandbox could have written",
}
_FLAG_OF_STATE = {"tampered": "damaged", "unreadable": "damaged", "wrong key": "unverified"}
_COUNTS = ("execs", "escalated", "denied", "connections", "requests", "pushes", "files")
_EXAMPLES = 3
_MAX_PROBLEMS = 10
_LONGEST = 1000


@dataclass(slots=True)
class Summary:
    log: str
    session: str = ""
    started: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    command: str = ""
    state: str = ""
    detail: str = ""
    counts: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    examples: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each flag, the first few distinct causes, each with the `seq` of its record or ""."""
    problems: list[str] = field(default_factory=list)
    """The first few that were met in reading the log."""

    def follow(self, records: Iterable[Record]) -> Iterator[Record]:
        """Take note of records that a `Context` has been through, and yield them."""
        for record in records:
            self._take(record)
            yield record

    def _take(self, record: Record) -> None:
        event = record["event"]
        if event == "start":
            self.session, self.started = cell(record.get("session")), cell(record.get("time"))
            if isinstance(given := record.get("command"), list):
                self.command = command_line(map(str, given))[:_LONGEST]
        if event in ("start", "sandbox"):
            names = ("user", "host", "workspace", "surface", "agent", "approvals", "version")
            for name in (*names, "sandbox", "gate"):
                if record.get(name) is not None:
                    self.facts[name] = cell(record[name])
        elif event == "exec":
            self._exec(record)
        elif event == "program" and (ran := record.get("_by")):
            self._hashed(ran, record)
        elif event == "connect":
            self.counts["connections"] += 1
            if refused(record):
                cause = f"{wording.endpoint(record)}, from {wording.author(record)}"
                self.flag("refused-host", cause, record["seq"])
        elif event == "request":
            self.counts["requests"] += 1
            if refused(record):
                cause = f"{wording.request(record)}, from {wording.author(record)}"
                self.flag("refused-request", cause, record["seq"])
            elif record.get("push"):
                self.counts["pushes"] += 1
        elif event == "disconnect" and record.get("failure"):
            self.flag("failed-host", cell(record["failure"]), link(record, "connect"))
        elif event == "file" and refused(record):
            cause = f"{wording.change(record)}, from {wording.author(record)}"
            self.flag("refused-write", cause, record["seq"])
        elif event == "file":
            self.counts["files"] += 1

    def _exec(self, record: Record) -> None:
        self.counts["execs"] += 1
        self.command = self.command or wording.command(record)[:_LONGEST]
        if refused(record):
            self.counts["denied"] += 1
            return
        self.counts["escalated"] += record.get("action") == "escalate"
        if not was_confined(self.facts):
            return  # one flag says it all
        if record.get("where") == "host":
            self.flag("outside", wording.command(record), record["seq"])
        if record.get("_written") or record.get("writable"):
            self.flag(*_own_program(record), record["seq"])

    def _hashed(self, ran: Record, late: Record) -> None:
        """Flag an exec afresh, now that its hash has come."""
        name, cause = _own_program(ran)
        self.flags -= Counter([name])
        self.examples.get(name, {}).pop(cause[:_LONGEST], None)
        self.flag(*_own_program(late), ran["seq"])

    def flag(self, name: str, cause: str, seq: int | None = None) -> None:
        self.flags[name] += 1
        if len(examples := self.examples.setdefault(name, {})) < _EXAMPLES:
            examples.setdefault(cause[:_LONGEST], cell(seq))

    def warn(self, problem: str) -> None:
        if len(self.problems) <= _MAX_PROBLEMS:
            self.problems.append(problem if len(self.problems) < _MAX_PROBLEMS else "and more")

    def finish(self, finding: Finding) -> None:
        """Add what verifying the log found, and the problems that reading it met."""
        self.state, self.detail = finding.state, cell(finding.detail)
        name = _FLAG_OF_STATE.get(finding.state, finding.state)
        if name in FLAGS and not finding.live:
            self.flag(name, self.detail)
        if name == "unverified":  # with a key, the finding has already named the damage
            for problem in self.problems:
                self.flag("damaged", problem)
        if not was_confined(self.facts):
            self.flag("no-sandbox", self.command)

    @property
    def raised(self) -> list[str]:
        return [name for name in FLAGS if name in self.flags]

    def to_json(self) -> Record:
        return {
            "session": self.session,
            "log": self.log,
            "started": self.started,
            **self.facts,
            "command": self.command,
            "state": self.state,
            **{name: self.counts[name] for name in _COUNTS},
            "flags": self.raised,
        }


def _own_program(record: Record) -> tuple[str, str]:
    """The flag and the cause for a program that the sandbox wrote, or could have."""
    digest = cell(record.get("sha256"))[:12]
    cause = cell(record.get("program")) + (f", sha256 {digest}" if digest else "")
    return "written" if record.get("_written") else "writable", cause


class Overview:
    """Summarises logs. One that cannot be read or verified still gets a summary, which says so."""

    def __init__(self, key: Path) -> None:
        self._key: bytes | AuditError
        try:
            self._key = keys.read_key(key)
        except AuditError as error:
            self._key = error

    def read(
        self, log: Path, consume: Callable[[Iterator[Record]], object] | None = None
    ) -> Summary:
        """`consume` is given the log's records too."""
        summary = Summary(printable(str(log)))
        if session := sources.named_session(log):  # all that is known of a missing log
            day, time = log.name[:8], log.name[9:15]
            summary.session = session
            summary.started = f"{day[:4]}-{day[4:6]}-{day[6:]}T{time[:2]}:{time[2:4]}:{time[4:]}Z"
        try:
            before = _stamp(log)
            finding = self._verify(log)
            if finding.state != "missing":
                records = summary.follow(Context().follow(reader.records(log, summary.warn)))
                if consume:
                    consume(records)
                deque(records, maxlen=0)
            if _stamp(log) != before and finding.state == "intact":
                # The log is read twice, and lines that were not checked must not pass for intact.
                finding = Finding("unverified", "the log changed while it was read; try again")
        except AuditError as error:
            finding = Finding("unreadable", str(error))
        summary.finish(finding)
        return summary

    def _verify(self, log: Path) -> Finding:
        if os.path.exists(log) and not log.is_file():
            raise AuditError(f"the audit log {log} is not a regular file")
        if isinstance(self._key, bytes):
            return verifier.verify(log, self._key)
        return verifier.absence(log) or Finding("unverified", str(self._key))


def _stamp(log: Path) -> tuple[int, int, int] | None:
    try:
        status = log.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def table(summaries: Iterable[Summary], layout: Layout) -> Iterator[str]:
    """A line for each session. A second one holds its flags if they do not fit in the first."""
    headings = {"execs": "EXECS", "denied": "DENY", "connections": "CONN"}
    headings |= {"requests": "REQS", "pushes": "PUSH", "files": "FILES"}
    if layout.narrow:
        headings = {"execs": "EXECS"}
    for number, each in enumerate(summaries):
        if not number:
            titles = " ".join(f"{title:>5}" for title in headings.values())
            yield layout.line(
                f"{'SESSION':8} {'STARTED (UTC)':16} {titles}  ", "WORKSPACE: COMMAND"
            )
        counts = " ".join(f"{each.counts[name]:5}" for name in headings)
        head = f"{each.session[:8]:8} {each.started[:16].replace('T', ' '):16} {counts}  "
        workspace, what = each.facts.get("workspace", ""), each.command
        if layout.width is not None and len(workspace) > (most := max(8, layout.width // 5)):
            workspace = "..." + workspace[3 - most :]
        if agent := each.facts.get("agent") or each.facts.get("surface", "").removesuffix("cli"):
            what = f"({agent}) {what}"
        what = ": ".join(filter(None, [workspace, what])) or each.log
        yield from layout.lines(head, wording.Words(what, " ".join(each.raised)))
