"""All that a keeper needs to start one command."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..base import linux
from ..base.rlimits import callers_limit
from ..model import Command
from ..wire import protocol
from ..wire.line import Line
from ..wire.protocol import Calls, Kind


class Spawn(Struct, frozen=True):
    """Borrows its descriptors: they need stay open only until `send` returns."""

    command: Command
    fds: Mapping[int, int]
    """The command's descriptor numbers, and the broker's descriptor for each."""
    attributes: Sequence[int]
    directory: int | None = None
    """A descriptor of `command.cwd`. Without one, the keeper looks up the path in its own place.
    A sandbox never gets one, because it would lead to the machine's mounts."""
    identity: tuple[int, int] = (0, 0)
    """The device and inode that the directory must turn out to have, if any."""

    def send(self, line: Line, traced: bool, judged: bool, calls: Calls = Calls.NONE) -> None:
        command = self.command
        pinned = [] if self.directory is None else [self.directory]
        flags = (protocol.SPAWN_PINNED if pinned else 0) | (protocol.SPAWN_TRACED if traced else 0)
        flags |= protocol.SPAWN_JUDGED if judged else 0
        flags |= calls << protocol.SPAWN_CALLS_SHIFT
        variables = [f"{name}={value}" for name, value in command.env.items()]
        line.send(
            Kind.SPAWN,
            [flags, len(command.argv), *map(_signed, self.identity), *self.attributes, *self.fds],
            [command.program, command.cwd, *command.argv, *variables],
            [*self.fds.values(), *pinned],
        )


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _umask() -> int:
    if shown := linux.own_status("Umask"):
        return int(shown, 8)
    os.umask(mask := os.umask(0o077))  # the POSIX way, which other threads could notice
    return mask


def own_attributes() -> list[int]:
    """What a child of the application would inherit, in the order of csrc/common/attributes.h."""
    ignored_by_python = {signal.SIGPIPE, signal.SIGXFSZ}
    ignored = sum(
        1 << (number - 1)
        for number in range(1, 32)
        if number not in ignored_by_python and signal.getsignal(number) is signal.SIG_IGN
    )
    row = [_umask(), os.getpriority(os.PRIO_PROCESS, 0), ignored, 0]
    for number in range(protocol.LIMIT_COUNT):
        row += (limit if 0 <= limit < 2**63 - 1 else -1 for limit in callers_limit(number))
    return row
