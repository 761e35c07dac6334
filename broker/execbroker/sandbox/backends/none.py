"""No isolation, for a machine that is a sandbox already."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ..backend import Backend, Launch, own_words
from ..profile import Profile


class NoSandbox(Backend):
    name = "none"
    confines = follows_table = False
    no_network = "with no sandbox, commands have the machine's whole network"

    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        return nullcontext(Launch(list(command)))

    def explain(self, stderr: str) -> str:
        return f"the keeper did not start: {own_words(stderr)}"

    def gaps(self) -> list[str]:
        return ["nothing is isolated: commands have all your files, sockets and the network"]
