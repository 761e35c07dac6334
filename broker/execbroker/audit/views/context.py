"""What earlier records say about a later one. A record may hold anything. No I/O."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from ...base.paths import within
from ..fields import is_about_traffic, was_confined
from ..reader import Record

# The events that record something that a program did, and name that program in `exec`.
EFFECTS = ("connect", "request", "file")
JUDGED = ("exec", "connect", "request")
_WRITES = ("create", "modify", "rename")
# Only this many running execs are kept, since the shell gate logs few exits.
_REMEMBERED = 4096


def link(record: Record, field: str) -> int | None:
    """The `seq` of the record that a field points to."""
    value = record.get(field)
    return value if type(value) is int else None


def sequel_of(record: Record) -> int | None:
    """The `seq` of the exec or connection that this record completes."""
    if record["event"] == "disconnect":
        return link(record, "connect")
    return link(record, "exec") if record["event"] in ("exit", "program") else None


def awaits_hash(record: Record) -> bool:
    """Whether this is an exec whose hash comes later, in a `program` record."""
    return record["event"] == "exec" and record.get("sha256", "") is None


def refused(record: Record) -> bool:
    return record.get("action") == "deny" or bool(record.get("refused"))


def is_routine_read(record: Record) -> bool:
    """Whether this is a read that was allowed, and that nobody was asked about."""
    is_read = record["event"] == "request" and record.get("reads") is True
    return is_read and not (
        refused(record) or record.get("push") or record.get("approval") == "approved"
    )


def changed_paths(record: Record, workspace: str) -> list[str]:
    """The absolute path of a `file` record, followed by the new one if it is a rename."""
    given = (record.get("path"), record.get("to"))
    return [os.path.join(workspace, path) for path in given if isinstance(path, str)]


class Context:
    """The state of a session at one point in its log."""

    def __init__(self) -> None:
        self.workspace = ""
        self.confined = True
        self._running: OrderedDict[int | None, Record] = OrderedDict()
        self._written: set[str] = set()
        self._hashes: dict[str, str] = {}
        self._unhashed: dict[int | None, Record] = {}
        self._askers: dict[str, tuple[str, bool]] = {}
        self._answers: dict[tuple[str, bool], Record] = {}

    def follow(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the records with three fields added where they apply.

        `_by` is the exec record of the program behind a connection, a request or a changed file.
        `_answer` is the answer that decided a verdict. `_written` is true for an exec of a
        program that the log shows the sandbox to have written. The `program` record of a
        writable program has `_by` and `_written` too, since its hash may be what shows that.
        """
        for record in records:
            for name in ("_by", "_answer", "_written", "_more"):
                record.pop(name, None)
            self._take(record)
            yield record

    def _take(self, record: Record) -> None:
        event = record["event"]
        if event == "exec":
            self._exec(record)
        elif event == "program":
            self._program(record)
        elif event == "exit":
            self._running.pop(link(record, "exec"), None)
        elif event == "start":
            self.workspace = str(record.get("workspace") or "")
        elif event == "sandbox":
            self.confined = was_confined(record)
        elif event == "question" and not is_about_traffic(record):
            asker = str(record.get("pid")), bool(record.get("connection"))
            self._askers[str(record.get("question"))] = asker
        elif event == "answer":
            if (known := self._askers.pop(str(record.get("question")), None)) is not None:
                self._answers[known] = record
        elif event == "file" and not refused(record) and record.get("change") in _WRITES:
            self._written.update(changed_paths(record, self.workspace)[-1:])
        if event in EFFECTS and (by := self._recall(link(record, "exec"))):
            record["_by"] = by
        if event in JUDGED and isinstance(record.get("answer"), dict):
            record["_answer"] = record["answer"]
        elif event in ("exec", "connect") and record.get("approval"):
            answer = self._answers.pop((str(record.get("pid")), event == "connect"), None)
            if answer and answer.get("approval") == record["approval"]:
                record["_answer"] = answer

    def _exec(self, record: Record) -> None:
        if record.get("writable") and self.confined and self._was_written(record):
            record["_written"] = True
        if record.get("writable") and not record.get("sha256") and not refused(record):
            self._unhashed[record["seq"]] = record
            if len(self._unhashed) > _REMEMBERED:
                del self._unhashed[next(iter(self._unhashed))]
        self._recall(link(record, "parent"))
        if record.get("action") != "deny":
            self._running[record["seq"]] = record
            if len(self._running) > _REMEMBERED:
                self._running.popitem(last=False)

    def _program(self, record: Record) -> None:
        if (ran := self._unhashed.pop(link(record, "exec"), None)) and self.confined:
            record["_by"] = ran
            if self._has_changed(ran, record.get("sha256")) or ran.get("_written"):
                record["_written"] = True

    def _has_changed(self, ran: Record, digest: object) -> bool:
        program = str(ran.get("program"))
        return isinstance(digest, str) and self._hashes.setdefault(program, digest) != digest

    def _recall(self, seq: int | None) -> Record | None:
        if seq in self._running:
            self._running.move_to_end(seq)
        return self._running.get(seq)

    def _was_written(self, record: Record) -> bool:
        program = str(record.get("program"))
        if self._has_changed(record, record.get("sha256")):
            return True
        if within(program, "/tmp") and not within(program, self.workspace):
            return True  # a sandbox's /tmp starts empty
        path = program
        while self._written and path.strip("/"):  # its folder may have been renamed into place
            if path in self._written:
                return True
            path = os.path.dirname(path)
        return False
