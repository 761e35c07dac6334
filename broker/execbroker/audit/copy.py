"""Comparing logs with the copy that a collector keeps.

The logged user holds the signing key, so that user can rewrite a log and sign it again. The records
that had already left the machine then no longer agree with it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from .reader import Record, lines, opened, parse
from .sources import named_session
from .verifier import Finding

_OPENING = b'{"v":'


def _mark(record: Record, text: bytes, cut: bool) -> object:
    """What two forms of a record must share. One that was cut to fit a datagram has its MAC."""
    return str(record.get("mac")) if cut else sha256(text).digest()


class Copy:
    """The records in a collector's files: one on each line, after any header, in any order."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._sessions: defaultdict[str, dict[int, set[object]]] = defaultdict(dict)
        self._keys: dict[str, object] = {}
        self._accounted: set[str | None] = set()
        for path in paths:
            with opened(path) as file:
                for _, line in lines(file):
                    self._take(line[max(0, line.find(_OPENING)) :].rstrip())

    def _take(self, text: bytes) -> None:
        if (record := parse(text)) and isinstance(session := record.get("session"), str):
            marks = self._sessions[session].setdefault(record["seq"], set())
            marks.add(_mark(record, text, "cut" in record))
            if record["event"] == "start":
                self._keys[session] = record.get("key_id")
            elif record["event"] == "removal":
                self._accounted.add(named_session(Path(str(record.get("file")))))

    def compare(self, path: Path, alone: Finding) -> Finding:
        """The finding for a log, given what checking it `alone` found."""
        if alone.state in ("missing", "unreadable"):
            return alone
        session, theirs, last, confirmed = "", dict[int, set[object]](), 0, 0
        with opened(path) as file:
            for number, line in lines(file):
                if not (record := parse(text := line.rstrip())):
                    continue
                if not session:
                    self._accounted.add(session := str(record.get("session")))
                    theirs = self._sessions.get(session, {})
                    if alone.state not in ("intact", "unsealed"):
                        return alone
                last = record["seq"]
                if marks := theirs.get(last):
                    if marks - {_mark(record, text, False), _mark(record, text, True)}:
                        detail = f"line {number} is signed, but differs from the collector's copy"
                        return Finding("tampered", detail, number)
                    # Each record has the MAC of the one before, so this vouches for all so far.
                    confirmed = last
        if (end := max(theirs, default=0)) > last:
            detail = f"the log ends at record {last}, and the collector's copy goes on to {end}"
            return Finding("tampered", detail)
        if confirmed == last and last:
            return Finding(alone.state, f"{alone.detail}; the collector's copy agrees")
        lack = f"ends at record {confirmed} of {last}" if confirmed else "lacks this session"
        state = "unconfirmed" if alone.state == "intact" else alone.state
        return Finding(state, f"{alone.detail}; the collector's copy {lack}")

    def others(self, key_id: str) -> list[str]:
        """This key's sessions that were neither compared with a log nor removed by retention."""
        signed = (session for session, key in self._keys.items() if key == key_id)
        return [session for session in signed if session not in self._accounted]
