"""The two backends under which execbroker itself confines nothing."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from ..backend import Backend, Launch, own_words
from ..profile import Profile


class NoSandbox(Backend):
    """It is for a machine that is a sandbox already."""

    name = "none"
    confines = follows_table = False
    no_network = "with no sandbox, commands have the machine's whole network"

    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        return nullcontext(Launch(list(command)))

    def explain(self, stderr: str) -> str:
        return f"the keeper did not start: {own_words(stderr)}"

    def gaps(self) -> list[str]:
        return ["nothing is isolated: commands have all your files, sockets and the network"]


class ApplicationSandbox(Backend):
    """It is made for one launch, from the command that `CommandExecutor.sandbox_argv` gave."""

    name = "executor"
    follows_table = False
    has_own_cgroup = True
    no_network = "the application's own sandbox decides what commands can reach"

    def __init__(self, argv: Sequence[str]) -> None:
        super().__init__()
        self._argv = list(argv)

    def launch(self, profile: Profile, command: Sequence[str]) -> AbstractContextManager[Launch]:
        return nullcontext(Launch(self._argv))

    def explain(self, stderr: str) -> str:
        return f"the application's sandbox did not start: {own_words(stderr)}"

    def gaps(self) -> list[str]:
        return ["nothing inside the workspace is protected or hidden"]
