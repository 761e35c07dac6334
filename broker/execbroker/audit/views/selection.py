"""Which records a reader asked for. A record may hold anything. No I/O."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase

from ...base.paths import within
from ...errors import AuditError
from ..reader import Record
from .context import EFFECTS, changed_paths, link, refused, sequel_of

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_time(text: str, now: datetime) -> str:
    """A moment as the log writes it, so that moments compare as text."""
    try:
        if ago := re.fullmatch(r"((?:\d+[smhdw])+)(?: ago)?", text):
            parts = re.findall(r"(\d+)(.)", ago[1])
            moment = now - timedelta(seconds=sum(int(n) * _UNITS[unit] for n, unit in parts))
        else:
            today = f"{now.astimezone(UTC).date()}T" if re.match(r"\d\d:", text) else ""
            moment = datetime.fromisoformat(today + text)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        examples = "15m, 2h30m, 7d, 09:30, 2026-12-25 or 2026-12-25T09:30+01:00"
        raise AuditError(f"{text!r} is not a time: write it like {examples}") from None
    return moment.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"


@dataclass(frozen=True, slots=True)
class Filter:
    """Every field that is set must match, through any one of its values."""

    programs: Sequence[str] = ()
    verdicts: Sequence[str] = ()
    places: Sequence[str] = ()
    since: str | None = None
    until: str | None = None
    hosts: Sequence[tuple[str, int | None]] = ()
    """Names or globs, each with a port or None."""
    files: Sequence[str] = ()
    """Files, folders or globs. A relative one is taken to be in the session's workspace."""


class _Seqs:
    """A set of record numbers. A bitmap keeps it small, since a log can hold millions."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, int] = defaultdict(int)

    def add(self, seq: int) -> None:
        self._blocks[seq >> 8] |= 1 << (seq & 255)

    def __contains__(self, seq: int | None) -> bool:
        return seq is not None and bool(self._blocks.get(seq >> 8, 0) >> (seq & 255) & 1)


class Matcher:
    """Applies a filter to one log. It must be given every record, in order."""

    def __init__(self, wanted: Filter) -> None:
        self._wanted = wanted
        self._workspace = ""
        self._execs = _Seqs()  # those with a wanted program and place

    def matches(self, record: Record) -> bool:
        wanted, event = self._wanted, record["event"]
        if event == "start":
            self._workspace = str(record.get("workspace") or "")
        elif event == "exec" and self._wanted_exec(record):
            self._execs.add(record["seq"])
        time = str(record.get("time", ""))
        if (wanted.since and time < wanted.since) or (wanted.until and time >= wanted.until):
            return False
        if (wanted.hosts or wanted.files) and not self._wanted_effect(record):
            return False
        if event != "exec" and event not in EFFECTS:
            return not (wanted.programs or wanted.verdicts or wanted.places)
        verdict = "deny" if refused(record) else record.get("action")
        if wanted.verdicts and verdict not in wanted.verdicts:
            return False
        by = record["seq"] if event == "exec" else link(record, "exec")
        return not (wanted.programs or wanted.places) or by in self._execs

    def _wanted_exec(self, record: Record) -> bool:
        programs, places = self._wanted.programs, self._wanted.places
        if places and (refused(record) or record.get("where") not in places):
            return False
        # Not argv[0], which the caller chooses freely.
        for field in ("program", "path", "interpreter"):
            if programs and isinstance(path := record.get(field), str):
                for pattern in programs:
                    name = path if "/" in pattern else path.rpartition("/")[2]
                    if name == pattern or fnmatchcase(name, pattern):
                        return True
        return not programs

    def _wanted_effect(self, record: Record) -> bool:
        if record["event"] in ("connect", "request"):
            return any(
                fnmatchcase(str(record.get("host")), host) and port in (None, record.get("port"))
                for host, port in self._wanted.hosts
            )
        if record["event"] != "file":
            return False
        patterns = [os.path.normpath(os.path.join(self._workspace, f)) for f in self._wanted.files]
        return any(
            within(path, pattern) or fnmatchcase(path, pattern)
            for path in changed_paths(record, self._workspace)
            for pattern in patterns
        )


def select(records: Iterable[Record], wanted: Filter, *, heading: bool) -> Iterator[Record]:
    """Yield one log's matching records, and the later records that complete them.

    With `heading`, the log's start record comes before the first match, and a program's exec comes
    before the first of its connections, requests and changes that match.
    """
    if wanted == Filter():
        yield from records
        return
    matcher, chosen, start = Matcher(wanted), _Seqs(), None
    for record in records:
        if sequel_of(record) in chosen:
            yield record
        elif matcher.matches(record):
            if start:
                yield start
                start = None
            if heading and (by := record.get("_by")) and by["seq"] not in chosen:
                chosen.add(by["seq"])
                yield by
            chosen.add(record["seq"])
            yield record
        elif record["event"] == "start" and heading:
            start = record
