"""When a session was last heard from, and how it ended. A record may hold anything. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..reader import Record
from .context import link
from .summary import Summary
from .wording import cell


class Course:
    def __init__(self) -> None:
        self.last_time = ""
        self._commands: list[int] = []
        """The `seq` of the first two execs that no other program started."""
        self._exit: Record | None = None
        self._is_stopped = False

    def follow(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            event, self.last_time = record["event"], cell(record.get("time"))
            if event == "exec" and record.get("parent") is None and len(self._commands) < 2:
                self._commands.append(record["seq"])
            elif event == "exit" and link(record, "exec") in self._commands[:1]:
                self._exit = record
            self._is_stopped |= event == "stop"
            yield record

    def ending(self, summary: Summary) -> str:
        if summary.state == "unsealed":
            return "crashed, or its log was cut off" if "unsealed" in summary.flags else "running"
        if summary.state != "intact":
            return f"its log cannot be trusted ({summary.state}: {summary.detail})"
        if self._is_stopped:
            return "stopped with `execbroker stop`"
        # A session that served many commands has no status of its own.
        if self._exit is None or self._commands[1:]:
            return "ended"
        if signal := self._exit.get("signal"):
            return f"killed by signal {cell(signal)}"
        return f"exited with {cell(self._exit.get('status'))}"
