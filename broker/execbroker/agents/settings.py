"""Following the agent's copy of a settings file, and sending each changed key where it belongs."""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from ..base import atomic
from ..base.content import MISSING, Content
from ..filestops.edits import Edit
from . import documents
from .auth import opens_more
from .copies import Copy
from .documents import Key, is_among
from .kept import TRUST, Kept, read_users_file, write_users_file
from .merging import KeyChange, Values, merged_value, values_of
from .profile import Auth
from .rewriting import rewritten

# Agents fill in variables and files where a setting has `$NAME` or `{file:PATH}`.
_FILLED_IN = re.compile(r"\$[\w{]|\{\w+:")
_HAS_KEYS = (".json", ".jsonc", ".toml")

Fate = Literal["save", "keep", "trust", "drop", "wait"]


class Settings:
    """Make it once the copy is as the agent is to find it. It raises OSError and ValueError."""

    def __init__(self, copy: Copy, kept: Kept, auths: Sequence[Auth]) -> None:
        self.real, self.file = copy.real, copy.file
        self._path, self._copy, self._kept, self._auths = copy.path, copy, kept, auths
        self._given = self._last = read_users_file(self._path)
        self._users: Values = {}
        """The user's values that the agent's changes start from."""
        self._seen: Values | None = None
        """The copy's values at the last look. A file that has none is followed as text."""
        self._waiting: dict[Key, KeyChange] = {}
        if self._path.endswith(_HAS_KEYS):
            with suppress(ValueError):  # The agent will have its own word for a broken file.
                self._users = self._values(copy.original or b"")
                self._seen = self._values(copy.restored(self._given.data))

    def _values(self, data: bytes) -> Values:
        return values_of(documents.parse(self._path, data))

    def give_back(self, own: list[KeyChange]) -> None:
        """Add this workspace's keys to the copy, unless the user has changed them since."""
        file, values = self.file, Values()
        for change in own:
            if change.path == self.real and is_among(
                change.key, file.save + file.keep + file.trust
            ):
                value = merged_value(change, self._users.get(change.key, ""))
                values |= {} if value is None else {change.key: value}
        if values and self._seen is not None:
            data = rewritten(self._path, self._given.data, values)
            atomic.write(self._path, self._copy.concealed(data))
            self._given = self._last = read_users_file(self._path)
            self._seen = self._values(self._copy.restored(self._given.data))

    def follow(self, prompted: bool) -> None:
        """Save and keep what needs no yes. `prompted` is whether a model may have had a say."""
        now = read_users_file(self._path)
        if self._seen is None or now == self._last or now.kind != stat.S_IFREG or not now.data:
            return
        seen, values = self._seen, self._values(self._copy.restored(now.data))
        by_fate: dict[Fate, list[KeyChange]] = {}
        for key in seen | values:
            if (before := seen.get(key, "")) != (after := values.get(key, "")):
                fate = self._fate(key, before, after, prompted)
                # A list may have items of ours. Any other value is compared with the user's own.
                before = before if before.startswith("[") else self._users.get(key, "")
                change = KeyChange(self.real, key, before, after, os.path.splitext(self._path)[1])
                by_fate.setdefault(fate, []).append(change)
        if by_fate.keys() & {"save", "keep", "trust"}:
            with self._kept.locked():
                for change in self._save(by_fate.get("save", [])):
                    is_setting = is_among(change.key, self.file.ask)
                    by_fate.setdefault("wait" if is_setting else "keep", []).append(change)
                self._keep([*by_fate.get("keep", ()), *by_fate.get("trust", ())])
                if trusted := by_fate.get("trust"):
                    self._kept.extend(TRUST, trusted)
        waiting = by_fate.pop("wait", [])
        for change in waiting:
            self._waiting[change.key] = replace(
                self._waiting.get(change.key, change), after=change.after
            )
        for change in (each for changes in by_fate.values() for each in changes):
            self._waiting.pop(change.key, None)
        self._seen, self._last = values, now

    def _fate(self, key: Key, before: str, after: str, prompted: bool) -> Fate:
        file, (old, new) = self.file, (json.loads(text or "null") for text in (before, after))
        if is_among(key, file.trust):
            # Any other old value may be a refusal, such as "DO_NOT_TRUST" below a trusted folder.
            if not new and (not old or old is True):
                return "keep"
            return "wait" if prompted else "trust"
        if is_among(key, file.save):
            return (
                "wait" if _FILLED_IN.search(after) or opens_more(self._auths, key, new) else "save"
            )
        if is_among(key, file.keep):
            return "keep"
        is_dropped = is_among(key, file.drop) or (file.quiet and not is_among(key, file.ask))
        return "drop" if is_dropped else "wait"

    def _save(self, changes: list[KeyChange]) -> list[KeyChange]:
        """Change the user's file as it is by now. Returns what would overwrite another change."""
        if not changes:
            return []
        before = read_users_file(self.real)
        users = self._values(before.data)
        merged = {each.key: merged_value(each, users.get(each.key, "")) for each in changes}
        values = {key: value for key, value in merged.items() if value is not None}
        if changed := {key: value for key, value in values.items() if value != users.get(key, "")}:
            data = rewritten(self._path, before.data, changed)
            write_users_file(Edit(self.real, before, Content(stat.S_IFREG, _mode(before), data)))
        self._users |= values
        return [each for each in changes if each.key not in values]

    def _keep(self, changes: list[KeyChange]) -> None:
        if not changes:
            return
        own = {(each.path, each.key): each for each in self._kept.own_keys()}
        for change in changes:
            before, after = self._users.get(change.key, ""), change.after
            if other := own.pop((self.real, change.key), None):  # It may be another session's.
                after = merged_value(change, other.after) or after
            if before != after:
                own[self.real, change.key] = replace(change, before=before, after=after)
        self._kept.set_own_keys(own.values())

    def waiting_keys(self) -> list[KeyChange]:
        return [each for each in self._waiting.values() if each.before != each.after]

    def waiting_text(self) -> Edit | None:
        """The change to a file that has no keys, or that is gone."""
        now = read_users_file(self._path)
        has_keys = self._seen is not None and now.kind == stat.S_IFREG and now.data
        if now.data == self._given.data or has_keys or self.file.quiet:
            return None
        if self._copy.original is None:
            return None if now == MISSING else Edit(self.real, MISSING, now)
        mode = _mode(read_users_file(self.real))
        if now.kind != stat.S_IFREG or not now.data:
            return Edit(self.real, Content(stat.S_IFREG, mode, self._copy.original), MISSING)
        return Edit(self.real, self._given._replace(mode=mode), now._replace(mode=mode))


def _mode(users: Content) -> int:
    return users.mode if users.kind == stat.S_IFREG else 0o600
