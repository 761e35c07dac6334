"""What the user's own settings say about one destination, as `ssh -G` prints it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ...base.hostnames import canonical, port_number
from ...base.ssh_command import Option, SshCommand
from ...model import Grant


class Settings(NamedTuple):
    values: dict[str, str]

    @classmethod
    def read(cls, printed: bytes) -> Settings:
        return cls(dict(line.partition(" ")[::2] for line in os.fsdecode(printed).splitlines()))

    @property
    def server(self) -> tuple[str, int]:
        """The real host and port. Raises `ValueError` if they are not that."""
        return canonical(self.values.get("hostname", "")), port_number(self.values.get("port"))

    @property
    def is_direct(self) -> bool:
        """Whether ssh dials the server itself. A jump host or a proxy looks the name up instead."""
        return self.values.keys().isdisjoint(("proxyjump", "proxycommand"))

    def needs(
        self, command: SshCommand, can_write: Callable[[str], bool]
    ) -> tuple[Grant, list[Option]]:
        """What they need in a sandbox where ~/.ssh is read-only. This may block.

        No option of the caller's can have named one of these paths.
        """
        sockets = [self.values.get("identityagent", "")]
        options = []
        if not command.has("-M", "-S", "controlmaster", "controlpath"):
            # It can use a shared connection that is open, but could not make the socket for one.
            sockets.append(self.values.get("controlpath", ""))
            options.append(Option("controlmaster", "no"))
        write = []
        known_hosts = self.values.get("userknownhostsfile", "").partition(" /")[0]
        # A jump host of the caller's choosing could answer with a key of its own.
        saves_key = command.only_logs_in and not command.has("-J", "proxyjump")
        if saves_key and _is_ready(known_hosts, can_write):
            write.append(known_hosts)
            options.append(Option("updatehostkeys", "no"))  # That would replace the whole file.
        paths = [each for each in sockets if each.startswith(("/", "$"))]
        return Grant(write=write, sockets=paths), options


def _is_ready(known_hosts: str, can_write: Callable[[str], bool]) -> bool:
    """Whether this is a file that a grant can name. A missing one is made, as ssh would make it."""
    if not known_hosts.startswith("/") or can_write(os.path.dirname(known_hosts)):
        return False
    with suppress(OSError):
        os.close(os.open(known_hosts, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    return os.path.isfile(known_hosts) and os.access(known_hosts, os.W_OK)
