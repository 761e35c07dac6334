"""What an agent gets of the desktop: pasted images, and a way to the editor."""

from __future__ import annotations

import glob
import os
import tempfile
from collections.abc import Awaitable
from functools import partial

from ..base.paths import open_folder
from ..base.text import quote
from ..errors import BrokerError
from ..keeper.tree import Tree
from ..runtime.owner import Owner
from ..sandbox.profile import Profile
from .clipboard import Clipboard
from .editors import Editors, read_own
from .profile import AgentProfile, expand
from .state import Bind, State


class Desktop:
    def __init__(self, profile: AgentProfile, state: State, store: str) -> None:
        self._state, self._pasted = state, tempfile.mkdtemp(prefix="pasted-", dir=store)
        state.own[self._pasted] = Bind(self._pasted, writable=False)
        self._wanted = profile.pasted and os.path.realpath(expand(profile.pasted))
        self.editors = Editors(profile.editors, state, store)
        self._clipboard: Clipboard | None = None

    def for_agent(self, usual: Profile, widened: Profile) -> Profile:
        profile = self._state.for_agent(usual, widened)
        return profile.changed(self.editors.for_agent(profile.env["TMPDIR"]))

    def paste(self, keys: bytes) -> Awaitable[bytes] | None:
        return self._clipboard.paste(keys) if self._clipboard else None

    def start(self, owner: Owner, tree: Tree) -> None:
        root = tree.place.keeper.root
        self._clipboard = Clipboard(owner, partial(self._keep, root), root)
        self.editors.start(owner, tree)

    def _keep(self, root: str | None, name: str, image: bytes) -> str:
        """The agent can write the folder that its profile names, so no link there is followed."""
        if root and self._wanted:
            path = _chosen(root, self._wanted)
            folder = open_folder(f"{root}/.", path.split("/")[1:], create=True)
        else:
            folder = os.open(path := self._pasted, os.O_PATH)
        try:
            with open(name, "xb", opener=partial(os.open, mode=0o600, dir_fd=folder)) as file:
                file.write(image)
        finally:
            os.close(folder)
        return f"{path}/{name}"


def _chosen(root: str, wanted: str) -> str:
    """With a glob, the folder of the file that names the current folder."""
    if "*" not in wanted:
        return wanted
    for marker in glob.glob(root + wanted):
        if os.fsdecode(read_own(marker).strip()) == os.getcwd():
            return os.path.dirname(marker.removeprefix(root))
    raise BrokerError(f"the agent has no {quote(wanted)} for this folder, to keep the image by")
