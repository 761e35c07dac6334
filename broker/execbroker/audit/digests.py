"""The SHA-256 of each program that a session runs.

An exec costs one `stat`. A file that has not been seen is opened while its process is still held,
so that deleting or replacing it afterwards changes nothing, and a thread does the hashing.
"""

from __future__ import annotations

import os
import re
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

from ..base import locations
from ..errors import AuditError
from .writer import AuditLog

_CHUNK = 1 << 20
_SHARED_FROM = 4 << 20  # A smaller program is hashed about as fast as a session starts.
_MOST_PENDING = 32
_MOST_KNOWN = 4096
_PATIENCE = 0.5  # seconds that the end of a session waits

_Identity = tuple[int, int, int, int, int]


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_settled(status: os.stat_result) -> bool:
    """Whether another write would change the file's times.

    Linux takes them from a clock that ticks every 10 ms at worst. Some file systems keep seconds.
    """
    tick = 20_000_000 if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    return abs(time.time_ns() - status.st_ctime_ns) > tick


def _open_program(file: str, program: str) -> int:
    """The name comes from a sandbox, so this opens only an executable file of just that name."""
    handle = os.open(file, os.O_PATH)
    try:
        link, mode = f"/proc/self/fd/{handle}", os.fstat(handle).st_mode
        if not (stat.S_ISREG(mode) and mode & 0o111) or os.readlink(link) != program:
            raise OSError(0, "it is not an executable file")
        return os.open(link, os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


class _Pending:
    """One file whose hash is not known yet, and the execs that wait for it."""

    def __init__(self, file: str, program: str, writable: bool) -> None:
        self.program = program
        self.execs: list[int] = []
        self.result = {"failure": "the session ended first"}
        self._content: bytes | None = None
        with ExitStack() as stack:
            self._fd = _open_program(file, program)
            stack.callback(os.close, self._fd)
            self.status = os.fstat(self._fd)
            self.settled = _is_settled(self.status)
            self._writable = writable
            if writable and self.status.st_size <= _CHUNK:
                # An open file can still be overwritten in place, as `cp` does.
                self._content = os.pread(self._fd, _CHUNK + 1, 0)
                stack.close()
            self.close = stack.pop_all().close
        self.steps = self._hash()

    def _hash(self) -> Iterator[bool]:
        """Yields after each piece, so that a huge program holds up no other."""
        if self._content is not None:
            self.result = {"sha256": sha256(self._content).hexdigest()}
            return
        shared = self.settled and not self._writable and self.status.st_size >= _SHARED_FROM
        if shared and (digest := _recall(self.status)):
            self.result = {"sha256": digest}
            return
        state = sha256()
        try:
            for offset in range(0, self.status.st_size, _CHUNK):
                if offset:
                    yield True
                state.update(os.pread(self._fd, _CHUNK, offset))
            unchanged = self._is_unchanged(os.fstat(self._fd))
        except OSError as error:
            self.result = {"failure": str(error.strerror)}
            return
        if not unchanged:
            self.result = {"failure": "the file changed while it was read"}
            return
        self.result = {"sha256": state.hexdigest()}
        if shared:
            _share(self.status, state.hexdigest())

    def _is_unchanged(self, now: os.stat_result) -> bool:
        compared = 4 if now.st_nlink < self.status.st_nlink else 5  # Deleting changes the ctime.
        return _identity(now)[:compared] == _identity(self.status)[:compared]


def _shared_file(status: os.stat_result) -> Path:
    return locations.state_dir() / "hashes" / f"{status.st_dev}-{status.st_ino}"


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "


def _recall(status: os.stat_result) -> str | None:
    """The hash that an earlier session worked out for this very file."""
    with suppress(OSError):
        pattern = re.escape(_stamp(status)).encode() + rb"([0-9a-f]{64})\n"
        if found := re.fullmatch(pattern, _shared_file(status).read_bytes()):
            return found[1].decode()
    return None


def _share(status: os.stat_result, digest: str) -> None:
    with suppress(OSError):
        (path := _shared_file(status)).parent.mkdir(0o700, exist_ok=True)
        path.write_text(f"{_stamp(status)}{digest}\n")


class Digests:
    """Writes exec records with their programs' hashes. Call `close` before sealing the log."""

    def __init__(self, log: AuditLog) -> None:
        self._log = log
        self._known: dict[_Identity, str] = {}
        self._lock = threading.Lock()
        self._queue: deque[_Pending] = deque()
        self._thread: threading.Thread | None = None
        self._reading: _Pending | None = None  # Only the thread may close this one.
        self._closed = False

    def write_exec(self, fields: dict[str, object], file: str | None) -> int:
        """Write an exec record, and return its `seq`. `file` is how the broker reaches the program.

        If the hash is not known yet, `sha256` is null, and a `program` record follows.
        """
        try:
            identity = _identity(os.stat(file)) if file else None
        except (OSError, ValueError):
            identity = None
        if not file or not identity:
            return self._log.write("exec", fields)
        digest = fields["sha256"] = self._known.get(identity)
        seq = self._log.write("exec", fields)
        if digest is None:
            self._begin(seq, file, identity, str(fields["program"]), bool(fields["writable"]))
        return seq

    def _begin(
        self, seq: int, file: str, identity: _Identity, program: str, writable: bool
    ) -> None:
        with self._lock:
            for pending in self._queue:
                if pending.settled and _identity(pending.status) == identity:
                    pending.execs.append(seq)
                    return
            try:
                if self._closed or len(self._queue) >= _MOST_PENDING:
                    raise OSError(0, "too many programs are waiting to be hashed")
                pending = _Pending(file, program, writable)
            except OSError as error:
                self._report(seq, program, {"failure": str(error.strerror)})
                return
            pending.execs.append(seq)
            self._queue.append(pending)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="execbroker-hash", daemon=True)
                with suppress(RuntimeError):  # With no thread to spare, the next exec tries again.
                    thread.start()
                    self._thread = thread

    def _work(self) -> None:
        while pending := self._next():
            more = next(pending.steps, False)
            with self._lock:
                if more and not self._closed:
                    self._queue.rotate(-1)
                    self._reading = None
                    continue
                if not self._closed:
                    self._finish(self._queue.popleft())
            pending.close()

    def _next(self) -> _Pending | None:
        with self._lock:
            self._reading = self._queue[0] if self._queue else None
            if self._reading is None:
                self._thread = None
            return self._reading

    def _finish(self, pending: _Pending) -> None:
        if pending.settled and (digest := pending.result.get("sha256")):
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[_identity(pending.status)] = digest
        for seq in pending.execs:
            self._report(seq, pending.program, pending.result)

    def _report(self, seq: int, program: str, result: dict[str, str]) -> None:
        with suppress(AuditError):  # The next exec will report the failure.
            self._log.write("program", {"exec": seq, "program": program, **result})

    def close(self) -> None:
        """Wait a moment for the hashes under way, and record those that did not finish."""
        if thread := self._thread:
            thread.join(_PATIENCE)
        with self._lock:
            self._closed = True
            for pending in self._queue:
                self._finish(pending)
                if pending is not self._reading:
                    pending.close()
            self._queue.clear()
        if thread:
            thread.join(_PATIENCE / 5)
