"""Forwarding a log to syslog.

A thread follows the file. The writer knows nothing of it, so no collector can hold up an exec, and
the file is the only queue.
"""

from __future__ import annotations

import queue
import threading
import time
from contextlib import suppress

from ...base.text import printable, say
from ...errors import AuditError
from ..chain import Signer
from ..keys import own_key
from ..writer import AuditLog
from .backlog import Backlog
from .collector import Collector

_POLL = 0.1
_LONGEST_RETRY = 5.0
_MOMENT = 0.4


class Forwarder:
    """Sends a log's records to syslog. Call this object's `seal` instead of the log's."""

    def __init__(self, log: AuditLog, address: str) -> None:
        self._log, self._address = log, address
        self._signer = Signer(own_key())
        try:
            self._own = Backlog.start(log.session, log.path, address)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}"
            raise AuditError(f"cannot forward the audit log to syslog: {cause}") from error
        self._left_over = Backlog.left_over(address)
        self._old: Backlog | None = None
        self._collector: Collector | None = None
        self._failure: str | None = None
        self._flushes: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="execbroker-syslog", daemon=True)
        self._thread.start()

    def seal(self) -> None:
        """Seal the log, and give the collector a moment to take the rest."""
        keeping_up = self._flush()
        if not keeping_up:
            self._note("behind")
        try:
            self._log.seal()
        finally:
            keeping_up = keeping_up and self._flush()
            self._stop.set()
            self._flushes.put(threading.Event())
            self._thread.join(_POLL * 2)
        if not keeping_up:
            problem = f"syslog at {self._address} lacks records from {self._own.sent + 1} on"
            say(printable(f"{problem} ({self._cause()}); a later session will send them"))

    def _flush(self) -> bool:
        self._flushes.put(done := threading.Event())
        return done.wait(_MOMENT) and self._collector is not None

    def _run(self) -> None:
        delay, asked = _POLL, None
        try:
            while not self._stop.is_set():
                try:
                    self._send()
                    delay = _POLL
                except InterruptedError:
                    break
                except OSError as error:
                    self._lose(error)
                    delay = min(delay * 2, _LONGEST_RETRY)
                if asked:
                    asked.set()
                try:
                    asked = self._flushes.get(timeout=0 if self._old and self._collector else delay)
                except queue.Empty:
                    asked = None
        finally:
            if self._collector:
                self._collector.close()
            if self._old:
                self._old.close(done=False)
            self._own.close(done=self._own.empty)

    def _send(self) -> None:
        held = self._collector is not None
        collector = self._collector = self._collector or Collector(self._address, self._stop)
        collector.check()
        if held and self._failure:  # not on connecting, which over UDP always succeeds
            self._failure = None
            self._note("resumed")
        for record, line in self._own.unsent(self._signer):
            collector.send(record, line)
        collector.check()
        # Earlier sessions get a slice of time, so that they cannot hold up this one's records.
        deadline = time.monotonic() + _POLL
        while old := self._old or next(self._left_over, None):
            self._old = old
            for record, line in old.unsent(self._signer):
                if time.monotonic() > deadline:
                    return
                collector.send(record, line)
            collector.check()
            self._old = None
            old.close(done=True)

    def _lose(self, error: OSError) -> None:
        if self._collector:
            self._collector.close()
            self._collector = None
        self._own.rewind()
        if self._old:
            self._old.rewind()
        first, self._failure = self._failure is None, error.strerror or str(error)
        if first:
            self._note("lost")

    def _cause(self) -> str:
        return self._failure or "the collector is slow"

    def _note(self, state: str) -> None:
        fields = {"address": self._address, "state": state, "unsent": self._own.sent + 1}
        with suppress(AuditError):  # the log is sealed, or the next exec will report the failure
            self._log.write(
                "syslog", {**fields, "reason": "" if state == "resumed" else self._cause()}
            )
