"""The answers of "session" and "always", and which execs, connections and requests they cover.

The approvals file is read, hashed and written in threads. Another process may hold its lock, and
each masked entry costs a slow hash, neither of which may stall the application's event loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import anyio

from ..approval.outcome import Outcome
from ..approval.scopes import Scope
from ..approval.store import Remembered, Store, StoreError
from ..approval.traffic_scopes import entry_for
from ..question import Question
from ..secrets.masking import mask_arguments


class RememberedAnswers:
    """One session's own answers, together with those stored for its project.

    Each `key` is that of `PolicySource.key`, under the rules that asked the question. With no
    `workspace`, nothing is stored and nothing that was stored counts.
    """

    def __init__(self, workspace: str | None, warn: Callable[[str], None]) -> None:
        self._damage: list[str] = []  # The store finds it in a thread.
        self._store = (
            None if workspace is None else Store(workspace, mask_arguments, self._damage.append)
        )
        self._warn = warn
        self._in_memory: list[Remembered] = []
        self._answers_kept = 0
        # Reads take turns, so that a flood of requests cannot use up the application's threads.
        self._reader = anyio.CapacityLimiter(1)

    def entry(self, question: Question, key: str) -> Remembered:
        if question.traffic is not None:
            return entry_for(question.traffic, question.credentials, key, question.workspace)
        if connection := question.connection:
            return Remembered(
                rule=key,
                program="",
                args=(),
                workspace=question.workspace,
                where="sandbox",
                host=connection.host,
                port=connection.port,
            )
        return Remembered(
            rule=key,
            program=question.request.program,
            args=question.request.argv[1:],
            workspace=question.workspace,
            where=question.where,
            grant=question.grant,
            env=question.env,
            children=question.children,
            watch=question.watch,
        )

    def adopt(self, entry: Remembered) -> None:
        """Have it count for the rest of this session."""
        self._in_memory.append(entry)
        self._answers_kept += 1

    async def recall(self, question: Question, key: str, scope: Scope) -> Outcome | None:
        """The outcome, if this was approved before."""
        wanted = self.entry(question, key)

        def covers(entry: Remembered) -> bool:
            if entry.prefix and (scope.prefix is None or len(entry.args) < scope.shortest):
                return False
            return entry.covers(wanted)

        while not (found := next(filter(covers, self._in_memory), None)):
            kept_before = self._answers_kept
            found = await self._find_stored(covers)
            # An answer that arrived during the read may cover this too, so then look again.
            if found or self._answers_kept == kept_before:
                break
        return Outcome("remembered", found.decided_by, record=found.answer) if found else None

    async def _find_stored(self, covers: Callable[[Remembered], bool]) -> Remembered | None:
        if (store := self._store) is None:
            return None

        def find() -> Remembered | None:
            return next(filter(covers, store.entries()), None)

        try:
            return await anyio.to_thread.run_sync(
                find, abandon_on_cancel=True, limiter=self._reader
            )
        except StoreError as error:
            self._warn(str(error))
            return None
        finally:
            while self._damage:
                self._warn(self._damage.pop())

    async def keep(self, question: Question, key: str, outcome: Outcome) -> None:
        """Remember a "session" or an "always". It counts at once, even while it is being stored."""
        if (answer := outcome.answer) is None or answer.choice not in ("session", "always"):
            return
        entry = replace(
            self.entry(question, key), decided_by=outcome.decided_by, answer=outcome.record
        )
        if answer.prefix and question.prefix is not None:
            entry = replace(entry, args=question.prefix, prefix=True)
        self.adopt(entry)
        if answer.choice == "session" or self._store is None:
            return
        try:
            # A limiter of its own, so that a wait for the file's lock holds up nothing else.
            await anyio.to_thread.run_sync(
                self._store.add, entry, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        except StoreError as error:
            self._warn(f"{error}; the approval holds for this session only")
            self._in_memory.append(replace(entry))
        finally:
            # Once the file has the entry, a copy in memory would outlast its revocation.
            self._in_memory = [each for each in self._in_memory if each is not entry]
