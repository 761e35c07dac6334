"""What collects a session's records: a syslog server, or a file of events in its place."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import select
import socket
import stat
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ...settings import AuditSettings
from ..encoding import to_json
from ..reader import Record

_AUTHPRIV, _WARNING, _NOTICE, _INFO = 10, 4, 5, 6
_HEAD = 1000  # even with every byte escaped, this fits the 8 KiB that collectors commonly take
_UNIX_KINDS = (socket.SOCK_DGRAM, socket.SOCK_STREAM)
_HOST = re.sub(r"[^!-~]", "_", os.uname().nodename) or "-"


class Destination(NamedTuple):
    address: str
    setting: str = "syslog"
    """The key under `[audit]` that names it: `syslog`, `ocsf_syslog` or `ocsf_file`."""
    tls: AuditSettings = AuditSettings()

    def __str__(self) -> str:
        return self.address if self.setting == "ocsf_file" else f"syslog at {self.address}"


def _severity(record: Record) -> int:
    action = record.get("action")
    if action == "deny" or record.get("refused") or record["event"] in ("fault", "limit", "syslog"):
        return _WARNING
    is_push = record["event"] == "request" and record.get("push")
    return _NOTICE if action == "escalate" or is_push else _INFO


def _journal_socket(address: str) -> str | None:
    """journald is known by its sockets' names, to one of which /dev/log is usually a link."""
    pattern = r"/systemd/journal(?:\.[^/]+)?/(dev-log|socket)\Z"
    found = re.search(pattern, os.path.realpath(address)) if address.startswith("/") else None
    return found[1] if found else None


def _message(record: Record, body: bytes, journal_socket: str | None) -> bytes:
    """journald does not parse RFC 5424, and would file such a message under no name."""
    if journal_socket == "socket":
        fields = b"SYSLOG_IDENTIFIER=execbroker\nSYSLOG_FACILITY=%d\nPRIORITY=%d\nMESSAGE=%b\n"
        return fields % (_AUTHPRIV, _severity(record), body)
    priority = _AUTHPRIV * 8 + _severity(record)
    if journal_socket == "dev-log":
        return b"<%d>execbroker: %b" % (priority, body)
    header = (
        f"<{priority}>1 {record['time']} {_HOST} execbroker {record['session']} "
        f'{record["event"]} [meta sequenceId="{record["seq"]}"] '
    )
    return header.encode() + body


def _cut(record: Record, line: bytes) -> bytes:
    kept = ("v", "seq", "time", "event", "action", "where", "session", "prev", "mac")
    head = line[:_HEAD].decode(errors="ignore")
    return to_json({**{k: record[k] for k in kept if k in record}, "cut": len(line), "head": head})


class Collector:
    """One connection. Every failure is an `OSError`. Setting `stop` interrupts a blocked send."""

    def __init__(self, to: Destination, stop: threading.Event) -> None:
        address, self._stop = to.address, stop
        self._journal = _journal_socket(address)
        self._scheme = "unix" if address.startswith("/") else address[:3]
        self._socket = self._open(to)
        self._socket.settimeout(0.05)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLRDHUP)

    def _open(self, to: Destination) -> socket.socket:
        choices: list[tuple[int, int, object]]
        if self._scheme == "unix":
            choices = [(socket.AF_UNIX, kind, to.address) for kind in _UNIX_KINDS]
        else:
            host, port = host_and_port(to.address)
            wanted = socket.SOCK_DGRAM if self._scheme == "udp" else socket.SOCK_STREAM
            # As bytes, since the idna codec raises no OSError for a bad name.
            found = socket.getaddrinfo(host.encode(), port, type=wanted)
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

    def send(self, record: Record, line: bytes) -> None:
        data = _message(record, line, self._journal)
        if self._socket.type == socket.SOCK_STREAM:
            # Over TCP, a message is prefixed with its length (RFC 6587). On a Unix stream it ends
            # with a newline, which no record contains.
            self._put(data + b"\n" if self._scheme == "unix" else b"%d %b" % (len(data), data))
            return
        try:
            self._put(data)
        except OSError as error:
            if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                raise
            self._put(_message(record, _cut(record, line), self._journal))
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
        flags = 0 if self._scheme == "tls" else socket.MSG_NOSIGNAL  # `ssl` takes no flags.
        while rest:
            if self._stop.is_set():
                raise InterruptedError(errno.EINTR, "the session ended")
            try:
                rest = rest[self._socket.send(rest, flags) :]
            except TimeoutError as error:
                if error.errno:  # the kernel's ETIMEDOUT; our socket's own timeout has no errno
                    raise


def host_and_port(address: str) -> tuple[str, str]:
    host, _, port = address.partition("://")[2].rpartition(":")
    return host.strip("[]"), port


class EventFile:
    """A file of OCSF events, to which many sessions may append. Every failure is an `OSError`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = self._open()

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(self._path, flags, 0o600)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.EINVAL, "it is not a regular file")
        return fd

    def send(self, record: Record, line: bytes) -> None:
        # The lock keeps another session's line from following a partial one that is taken back.
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        try:
            if (written := os.write(self._fd, line + b"\n")) <= len(line):
                os.ftruncate(self._fd, os.fstat(self._fd).st_size - written)
                raise OSError(errno.ENOSPC, "there is no room for a whole event")
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def check(self) -> None:
        """Move to a new file if this one was rotated away."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                return
        old, self._fd = self._fd, self._open()
        os.close(old)

    def close(self) -> None:
        os.close(self._fd)
