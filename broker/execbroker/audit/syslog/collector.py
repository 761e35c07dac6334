"""Talking to a syslog collector: RFC 5424 messages, and the socket that carries them."""

from __future__ import annotations

import errno
import os
import re
import select
import socket
import threading
import time

from ..encoding import to_json
from ..reader import Record

_AUTHPRIV, _WARNING, _NOTICE, _INFO = 10, 4, 5, 6
_HEAD = 1000  # even with every byte escaped, this fits the 8 KiB that collectors commonly take
_HOST = re.sub(r"[^!-~]", "_", os.uname().nodename) or "-"


def message(record: Record, body: bytes) -> bytes:
    action = record.get("action")
    if action == "deny" or record["event"] in ("fault", "syslog"):
        severity = _WARNING
    else:
        severity = _NOTICE if action == "escalate" else _INFO
    header = (
        f"<{_AUTHPRIV * 8 + severity}>1 {record['time']} {_HOST} execbroker {record['session']} "
        f'{record["event"]} [meta sequenceId="{record["seq"]}"] '
    )
    return header.encode() + body


def _cut(record: Record, line: bytes) -> bytes:
    kept = ("v", "seq", "time", "event", "action", "where", "session", "prev", "mac")
    head = line[:_HEAD].decode(errors="ignore")
    return to_json({**{k: record[k] for k in kept if k in record}, "cut": len(line), "head": head})


class Collector:
    """One connection. Every failure is an `OSError`. Setting `stop` interrupts a blocked send."""

    def __init__(self, address: str, stop: threading.Event) -> None:
        self._stop = stop
        self._scheme = "unix" if address.startswith("/") else address[:3]
        self._socket = _connect(address, self._scheme)
        self._socket.settimeout(0.05)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLRDHUP)

    def send(self, record: Record, line: bytes) -> None:
        data = message(record, line)
        if self._socket.type == socket.SOCK_STREAM:
            # Over TCP, a message is prefixed with its length (RFC 6587). On a Unix stream it ends
            # with a newline, which no record contains.
            self._put(b"%d %b" % (len(data), data) if self._scheme == "tcp" else data + b"\n")
            return
        try:
            self._put(data)
        except OSError as error:
            if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                raise
            self._put(message(record, _cut(record, line)))
        if self._scheme == "udp":
            time.sleep(0.0002)  # UDP has no flow control, and a backlog would swamp the receiver

    def check(self) -> None:
        """Raise if the collector has hung up. A send can succeed even after it has."""
        if self._poll.poll(0):
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or errno.ECONNRESET
            raise OSError(code, os.strerror(code))

    def close(self) -> None:
        self._socket.close()

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._stop.is_set():
                raise InterruptedError(errno.EINTR, "the session ended")
            try:
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
            except TimeoutError as error:
                if error.errno:  # the kernel's ETIMEDOUT; our socket's own timeout has no errno
                    raise


def _connect(address: str, scheme: str) -> socket.socket:
    choices: list[tuple[int, int, object]]
    if scheme == "unix":
        choices = [(socket.AF_UNIX, k, address) for k in (socket.SOCK_DGRAM, socket.SOCK_STREAM)]
    else:
        host, _, port = address.partition("://")[2].rpartition(":")
        wanted = socket.SOCK_STREAM if scheme == "tcp" else socket.SOCK_DGRAM
        # As bytes, since the idna codec raises no OSError for a bad name.
        found = socket.getaddrinfo(host.strip("[]").encode(), port, type=wanted)
        choices = [(family, kind, place) for family, kind, _, _, place in found]
    failure = OSError(errno.EPROTOTYPE, os.strerror(errno.EPROTOTYPE))
    for family, kind, place in choices:
        connection = socket.socket(family, kind)
        try:
            connection.settimeout(5)
            connection.connect(place)  # type: ignore[arg-type]
        except OSError as error:
            connection.close()
            failure = failure if error.errno == errno.EPROTOTYPE else error
        else:
            return connection
    raise failure
