"""What an agent gets of the desktop: pasted images, and a way to the editor."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Awaitable

from ..keeper.tree import Tree
from ..runtime.owner import Owner
from ..sandbox.profile import Profile
from .clipboard import Clipboard, has_clipboard
from .editors import Editors
from .profile import AgentProfile, expand
from .state import Bind, State


class Desktop:
    def __init__(self, profile: AgentProfile, state: State, store: str) -> None:
        self._state, self._pasted = state, tempfile.mkdtemp(prefix="pasted-", dir=store)
        state.own[self._pasted] = Bind(self._pasted, writable=False)
        self._by_name = bool(profile.pasted)
        self.editors = Editors(profile.editors, state, store)
        self._clipboard: Clipboard | None = None
        for path, table in profile.pasted.items() if has_clipboard() else ():
            text = json.dumps(table, default=str)
            text = text.replace("{pasted}", json.dumps(self._pasted)[1:-1])
            state.add_settings(expand(path), json.loads(text))

    def for_agent(self, usual: Profile, widened: Profile) -> Profile:
        profile = self._state.for_agent(usual, widened)
        return profile.changed(self.editors.for_agent(profile.env["TMPDIR"]))

    def paste(self, keys: bytes) -> Awaitable[bytes] | None:
        return self._clipboard.paste(keys) if self._clipboard else None

    def start(self, owner: Owner, tree: Tree) -> None:
        self._clipboard = Clipboard(owner, self._pasted, tree.place.keeper.root, self._by_name)
        self.editors.start(owner, tree)
