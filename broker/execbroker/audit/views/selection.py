"""Which records a reader asked for. A record may hold anything. No I/O."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase

from ...errors import AuditError
from ..reader import Record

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

    @property
    def execs_only(self) -> bool:
        return bool(self.programs or self.verdicts or self.places)

    def matches(self, record: Record) -> bool:
        if self.since or self.until:
            time = str(record.get("time", ""))
            if (self.since and time < self.since) or (self.until and time >= self.until):
                return False
        if record["event"] != "exec":
            return not self.execs_only
        action = record.get("action")
        if self.verdicts and action not in self.verdicts:
            return False
        if self.places and (action == "deny" or record.get("where") not in self.places):
            return False
        return not self.programs or self._names_program(record)

    def _names_program(self, record: Record) -> bool:
        # Not argv[0], which the caller chooses freely.
        for field in ("program", "path", "interpreter"):
            if isinstance(path := record.get(field), str):
                for pattern in self.programs:
                    name = path if "/" in pattern else path.rpartition("/")[2]
                    if name == pattern or fnmatchcase(name, pattern):
                        return True
        return False


def select(records: Iterable[Record], wanted: Filter, *, heading: bool) -> Iterator[Record]:
    """Yield one log's matching records and their exits.

    With `heading`, the log's start record comes before the first match.
    """
    if wanted == Filter():
        yield from records
        return
    # A bitmap keeps this small, since many execs never get an exit record.
    chosen: defaultdict[int, int] = defaultdict(int)
    start = None
    for record in records:
        event, of = record["event"], record.get("exec")
        if event == "exit" and isinstance(of, int) and chosen.get(of >> 8, 0) >> (of & 255) & 1:
            yield record
        elif wanted.matches(record):
            if start:
                yield start
                start = None
            if event == "exec":
                chosen[record["seq"] >> 8] |= 1 << (record["seq"] & 255)
            yield record
        elif event == "start" and heading:
            start = record
