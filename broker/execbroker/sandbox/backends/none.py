"""No isolation, for a machine that is a sandbox already."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ...base.text import printable
from ..backend import Backend, Launch
from ..profile import Profile


class NoSandbox(Backend):
    name = "none"

    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        return nullcontext(Launch(list(command)))

    def explain(self, stderr: str) -> str:
        return f"the keeper did not start: {printable(stderr.strip()) or 'it gave no reason'}"

    def gaps(self) -> list[str]:
        return ["nothing is isolated: commands have all your files, sockets and the network"]
