"""Asking about an agent's kept changes, and writing them to the user's own files after a yes."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from ..approval.outcome import Outcome
from ..base import atomic
from ..base.application_call import ApplicationCall
from ..base.content import MISSING, Content
from ..base.paths import within_any
from ..base.text import printable, quote
from ..base.threads import off_loop
from ..decision.plan import refused
from ..decision.recorder import Proposal, ProposedFile
from ..decision.routing import Ruling
from ..filestops.edits import Edit
from ..model import ExecRequest
from ..runtime.owner import Owner
from . import documents
from .kept import TRUST, Batch, Kept, read_users_file, write_users_file
from .lasting import summary, waiting
from .merging import KeyChange, Values, merged_file, merged_value, values_of
from .rewriting import rewritten
from .state import protected_paths

_LONGEST_SHOWN = 150_000  # characters
_MEANWHILE = "This replaces a change that was made after the agent read the file:"


class _Plan:
    """A batch, as it applies to the user's files as they are now."""

    def __init__(self, batch: Batch, with_clashes: bool) -> None:
        """With `with_clashes`, it also has what replaces a change that was made meanwhile."""
        self._clashing: set[str] = set()
        keys: list[KeyChange] = []
        files: list[Edit] = []
        values = {
            path: _values_in(path, kind) for path, kind in {(c.path, c.syntax) for c in batch.keys}
        }
        for change in batch.keys:
            now = values[change.path].get(change.key, "")
            if (value := merged_value(change, now)) is None:
                self._clashing.add(change.path)
            if (value := change.after if value is None else value) != now:
                keys.append(replace(change, before=now, after=value))
        for edit in batch.files:
            if (new := merged_file(edit, old := read_users_file(edit.path))) is None:
                self._clashing.add(edit.path)
            if (new := new or edit.after) != old:
                files.append(Edit(edit.path, old, new))
        held = set() if with_clashes else self._clashing
        self.changes = Batch(
            tuple(each for each in keys if each.path not in held),
            tuple(each for each in files if each.path not in held),
        )
        self.held = Batch(
            tuple(each for each in batch.keys if each.path in held),
            tuple(each for each in batch.files if each.path in held),
        )

    def _keys_by_file(self) -> dict[str, list[KeyChange]]:
        paths = dict.fromkeys(each.path for each in self.changes.keys)
        return {path: [each for each in self.changes.keys if each.path == path] for path in paths}

    def lines(self) -> Iterator[str]:
        """Keys are shown by themselves, since the rest of their file changes all the time."""
        for path, changes in self._keys_by_file().items():
            yield from [_MEANWHILE] * (path in self._clashing)
            yield f"modify {quote(path)}"
            for change in changes:
                name = ".".join(p if p.isidentifier() else json.dumps(p) for p in change.key)
                for sign, value in (("-", change.before), ("+", change.after)):
                    yield from [f"{sign}{name} = {value}"] * bool(value)
        for edit in self.changes.files:
            yield from [_MEANWHILE] * (edit.path in self._clashing)
            yield from edit.lines(edit.path)

    def files(self) -> Iterator[ProposedFile]:
        for path, changes in self._keys_by_file().items():
            digest = hashlib.sha256(json.dumps([(c.key, c.after) for c in changes]).encode())
            yield ProposedFile(path, "modify", digest.hexdigest())
        for edit in self.changes.files:
            yield ProposedFile(edit.path, edit.change, edit.sha256)

    def apply(self) -> None:
        edits = sorted(self.changes.files, key=lambda edit: edit.after != MISSING)
        for path, changes in self._keys_by_file().items():
            old = read_users_file(path)
            data = rewritten(
                changes[0].syntax, old.data, {each.key: each.after for each in changes}
            )
            edits.append(Edit(path, old, Content(stat.S_IFREG, old.mode or 0o600, data)))
        for edit in edits:
            write_users_file(edit)
            if edit.after == MISSING:
                with suppress(OSError):  # A skill's folder goes with its last file.
                    os.rmdir(os.path.dirname(edit.path))


def _values_in(path: str, syntax: str) -> Values:
    return values_of(documents.parse(syntax, read_users_file(path).data))


class Review:
    def __init__(self, agent: str, program: str, owner: Owner, waits: bool, whole: bool) -> None:
        """Without `waits`, a question is kept as missed at once. With `whole`, the user has asked
        for this review, and so is also offered what replaces a change of their own."""
        self._agent, self._owner, self._waits, self._whole = agent, owner, waits, whole
        root = owner.setup.workspace.root
        self._kept = Kept(agent, root)
        request = ExecRequest(program=program, argv=(agent,), cwd=root)
        self._writer = Ruling(request, refused("it has ended").route, None, 0)

    async def settle(self, name: str) -> bool:
        """Ask about one batch, and say what became of it. Returns whether nothing of it is left."""
        notify, batch = self._owner.setup.notify, Batch()
        try:
            batch = await off_loop(self._kept.batch, name)
            plan = await off_loop(_Plan, batch, self._whole)
            protected = protected_paths(self._owner.setup)
            if fixed := [each.path for each in plan.files() if within_any(each.path, protected)]:
                raise ValueError(f"{quote(fixed[0])} is in paths.protect")
            outcome = Outcome("auto")
            if plan.changes:
                proposal = Proposal(tuple(plan.files()), self._diff(name, plan), 0, self._writer)
                call = ApplicationCall(self._owner.setup.carry)
                outcome = await self._owner.requests.propose(proposal, call, self._waits)
            await off_loop(self._conclude, name, batch, plan, outcome)
        except (OSError, ValueError) as error:
            cause = printable(getattr(error, "strerror", None) or str(error))
            notify(f"the changes by {self._agent} could not be saved: {cause}")
            if batch:
                notify(waiting(self._agent, batch, "were not saved"))
            return False
        if not outcome.allowed and outcome.answer is None:
            notify(waiting(self._agent, plan.changes, "nobody has answered for"))
        elif plan.changes:
            refusal = "left to this workspace" if name == TRUST else "discarded"
            notify(f"{'saved' if outcome.allowed else refusal}: {summary(plan.changes)}")
        if plan.held:
            notify(waiting(self._agent, plan.held, "clash with a later change"))
        return not plan.held and (outcome.allowed or outcome.answer is not None)

    def _diff(self, name: str, plan: _Plan) -> str:
        lines = list(plan.lines())
        if len(diff := "\n".join(lines)) <= _LONGEST_SHOWN:
            return diff
        path = self._kept.folder / f"{name}.diff"
        atomic.write(path, "\n".join(map(printable, lines)).encode())
        return f"It is too long to show here, so read it first in {quote(str(path))}"

    def _conclude(self, name: str, batch: Batch, plan: _Plan, outcome: Outcome) -> None:
        with self._kept.locked():
            if outcome.allowed:
                if _Plan(batch, self._whole).changes != plan.changes:
                    raise ValueError("your files have changed since the question was asked")
                plan.apply()
            now = self._kept.batch(name)  # Another session may have added to it, or settled it.
            if outcome.allowed or outcome.answer is not None:
                keys = (c for c in now.keys if c not in batch.keys or c in plan.held.keys)
                files = (e for e in now.files if e not in batch.files or e in plan.held.files)
                self._kept.put(name, Batch(tuple(keys), tuple(files)))
            else:
                self._kept.put(name, replace(now, missed=outcome.missed))
