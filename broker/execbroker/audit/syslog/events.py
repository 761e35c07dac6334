"""A log's backlog, as OCSF events."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from ..chain import Signer
from ..encoding import to_json
from ..files import in_use
from ..reader import Record
from ..views.ocsf import Event, Stream
from .backlog import Backlog

_PATIENCE = 2.0  # seconds that an event of a running session waits for its program's hash


class EventBacklog(Backlog):
    """An event repeats facts from earlier records, so this always reads from the log's start."""

    _stream: Stream | None = None

    def unsent(self, signer: Signer) -> Iterator[tuple[Record, bytes]]:
        if self._stream is None:
            self._stream, self._offset = Stream(lambda problem: None), 0
            self._ready: deque[tuple[Record, Event]] = deque()
        live = in_use(self._file.fileno())
        yield from self._drain()
        for record, _ in self._signed(signer):
            self._ready += self._stream.take(record)
            if self._ready:
                # The stream has had this record, even if sending stops here.
                self._advance()
                yield from self._drain()
        self._ready += self._stream.release(_PATIENCE if live else 0)
        yield from self._drain()

    def _drain(self) -> Iterator[tuple[Record, bytes]]:
        while self._ready:
            record, event = self._ready[0]
            if record["seq"] > self.sent:
                yield record, to_json(event)
                self.sent = record["seq"]
            self._ready.popleft()

    @property
    def empty(self) -> bool:
        return bool(self._stream and not self._stream.held and not self._ready and super().empty)

    def rewind(self) -> None:
        super().rewind()
        self._stream = None
