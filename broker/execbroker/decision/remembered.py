"""The answers of "session" and "always", and which execs they cover."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace

from msgspec.structs import asdict

from ..approval.scopes import Scope
from ..approval.store import Remembered, Store, StoreError
from ..audit.masking import mask_arguments
from ..model import DecidedBy, Grant
from ..policy import Policy
from ..question import Answer, Question
from .judge import AnyPolicy

_NO_MEANING = frozenset({"source", "reason", "match", "not_match", "host_executables"})


def _plain(value: object) -> object:
    """The same in every process, which the order of a set is not."""
    if isinstance(value, frozenset):
        return sorted(value)
    return repr(value) if isinstance(value, Grant) else str(value)


def _rule_key(policy: AnyPolicy, question: Question) -> str:
    """The rule's file, and a hash of what the asking rules say, wherever their lines are.

    It takes in the names that a program may choose its behaviour by.
    """
    request = question.request
    said: list[object] = [question.rule or question.reason]
    if isinstance(policy, Policy):
        said = [
            {name: value for name, value in asdict(rule).items() if name not in _NO_MEANING}
            for rule in policy.explain(request).matches
            if rule.ask
        ]
    names = [os.path.basename(name) for name in (request.path, *request.argv[:1])]
    rules = sorted(json.dumps(each, default=_plain) for each in said)
    text = json.dumps([rules, names, request.interpreter, request.shebang])
    file = re.sub(r":\d+$", "", str(question.rule or ""))
    return f"{os.path.basename(file)}#{hashlib.sha256(text.encode()).hexdigest()[:32]}"


class RememberedAnswers:
    def __init__(self, policy: AnyPolicy, workspace: str, warn: Callable[[str], None]) -> None:
        self._policy = policy
        self._store = Store(workspace, mask_arguments)
        self._warn = warn
        self._session: list[Remembered] = []

    def _entry(self, question: Question) -> Remembered:
        return Remembered(
            rule=_rule_key(self._policy, question),
            program=question.request.program,
            args=question.request.argv[1:],
            workspace=question.workspace,
            where=question.where,
            grant=question.grant,
            env=question.env,
            children=question.children,
            watch=question.watch,
        )

    def recall(self, question: Question, scope: Scope) -> DecidedBy | None:
        """Who approved this before, if anyone did."""
        wanted = self._entry(question)

        def covers(entry: Remembered) -> bool:
            if entry.prefix and (scope.prefix is None or len(entry.args) < scope.shortest):
                return False
            return entry.covers(wanted)

        try:
            found = next(filter(covers, self._session), None)
            found = found or next(filter(covers, self._store.entries()), None)
            return found.decided_by if found else None
        except StoreError as error:
            self._warn(str(error))
            return None

    def keep(self, question: Question, answer: Answer, by: DecidedBy) -> None:
        entry = replace(self._entry(question), decided_by=by)
        if answer.prefix and question.prefix is not None:
            entry = replace(entry, args=question.prefix, prefix=True)
        if answer.choice == "session":
            self._session.append(entry)
        elif answer.choice == "always":
            try:
                self._store.add(entry)  # and not the session too, which would outlast a revocation
            except StoreError as error:
                self._warn(f"{error}; the approval holds for this session only")
                self._session.append(entry)
