"""Forwarding a log to syslog, or to a file of events.

A thread follows the file. The writer knows nothing of it, so no collector can hold up an exec, and
the file is the only queue.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from ...base.paths import within_any
from ...base.text import printable, say
from ...errors import AuditError
from ...settings import AuditSettings
from ..chain import Signer
from ..keys import own_key
from ..writer import AuditLog
from .backlog import Backlog
from .collector import Collector, Destination, EventFile

_POLL = 0.1
_LONGEST_RETRY = 5.0
_MOMENT = 0.4


def destinations(settings: AuditSettings, writable: Sequence[str]) -> list[Destination]:
    """`writable` is the folders that the session's sandboxes can write."""
    for name in ("ocsf_file", "tls_ca", "tls_cert", "tls_key"):
        path = os.path.expanduser(getattr(settings, name))
        if path and any(within_any(each, writable) for each in (path, os.path.realpath(path))):
            raise AuditError(f"audit.{name} is {path}, which the sandbox can write: move it")
    if settings.tls_key and not settings.tls_cert:
        raise AuditError("audit.tls_key needs audit.tls_cert")
    return [
        Destination(os.path.expanduser(address), name, settings)
        for name in ("syslog", "ocsf_syslog", "ocsf_file")
        if (address := getattr(settings, name))
    ]


class Forwarder:
    """Sends a log's records to each destination. Call this object's `seal` instead of the log's."""

    def __init__(self, log: AuditLog, destinations: Iterable[Destination]) -> None:
        self._log = log
        self._senders: list[_Sender] = []
        with ExitStack() as undo:
            for destination in destinations:
                self._senders.append(sender := _Sender(log, destination))
                undo.callback(sender.stop)
            undo.pop_all()

    def seal(self) -> None:
        """Seal the log, and give the collectors a moment to take the rest."""
        keeping_up = _flush(self._senders)
        for sender in self._senders:
            if sender not in keeping_up:
                sender.note("behind")
        try:
            self._log.seal()
        finally:
            keeping_up = _flush(keeping_up)
            for sender in self._senders:
                sender.stop()
        for sender in self._senders:
            if sender not in keeping_up:
                say(printable(f"{sender.shortfall}; a later session will send them"))


def _flush(senders: list[_Sender]) -> list[_Sender]:
    """Those that have sent everything within a moment."""
    deadline = time.monotonic() + _MOMENT
    asked = [(sender, sender.wake()) for sender in senders]
    return [
        sender
        for sender, done in asked
        if done.wait(max(0, deadline - time.monotonic())) and sender.connected
    ]


class _Sender:
    """The thread for one destination."""

    def __init__(self, log: AuditLog, to: Destination) -> None:
        self._log, self._to = log, to
        self._signer = Signer(own_key())
        kind = Backlog
        if to.setting != "syslog":
            from .events import EventBacklog

            kind = EventBacklog
        try:
            self._own = kind.start(log.session, log.path, to)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}"
            raise AuditError(f"cannot forward the audit log to {to}: {cause}") from error
        self._left_over = kind.left_over(to)
        self._old: Backlog | None = None
        self._collector: Collector | EventFile | None = None
        self._failure: str | None = None
        self._flushes: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="execbroker-syslog", daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        return self._collector is not None

    @property
    def shortfall(self) -> str:
        return f"{self._to} lacks records from {self._own.sent + 1} on ({self._cause()})"

    def wake(self) -> threading.Event:
        """Send what is new at once. The event is set when that has been tried."""
        self._flushes.put(done := threading.Event())
        return done

    def stop(self) -> None:
        self._stop.set()
        self.wake()
        self._thread.join(_POLL * 2)

    def _connect(self) -> Collector | EventFile:
        if self._to.setting == "ocsf_file":
            return EventFile(self._to.address)
        if self._to.address.startswith("tls"):
            from .tls import TlsCollector  # `ssl` is slow to import.

            return TlsCollector(self._to, self._stop)
        return Collector(self._to, self._stop)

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
        collector = self._collector = self._collector or self._connect()
        collector.check()
        if held and self._failure:  # not on connecting, which over UDP always succeeds
            self._failure = None
            self.note("resumed")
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
        if self._to.setting != "ocsf_file":  # What a file has taken is not in doubt.
            self._own.rewind()
            if self._old:
                self._old.rewind()
        first, self._failure = self._failure is None, error.strerror or str(error)
        if first:
            self.note("lost")

    def _cause(self) -> str:
        return self._failure or "the collector is slow"

    def note(self, state: str) -> None:
        fields = {"address": self._to.address, "state": state, "unsent": self._own.sent + 1}
        with suppress(AuditError):  # the log is sealed, or the next exec will report the failure
            self._log.write(
                "syslog", {**fields, "reason": "" if state == "resumed" else self._cause()}
            )
