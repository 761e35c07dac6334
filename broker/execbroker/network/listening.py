"""Which TCP ports have a listener, by the kernel's tables in /proc/net."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

Endpoint = tuple[str, int]

_LISTEN = b"0A"
_ON_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def read_tables(tables: Iterable[int]) -> list[Endpoint]:
    """The listeners in these open tables. This can take milliseconds, so call it off the loop."""
    return [endpoint for table in tables for endpoint in _listeners(table)]


def _listeners(table: int) -> Iterator[Endpoint]:
    with open(table, "rb", closefd=False) as rows:
        rows.readline()
        for row in rows:
            _, local, _, state, *_ = row.split()
            if state != _LISTEN:
                return  # The kernel lists listeners first.
            address, port = local.split(b":")
            words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
            family = socket.AF_INET if len(words) == 1 else socket.AF_INET6
            yield socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words)), int(port, 16)


def on_machine() -> list[Endpoint]:
    """The listeners outside the sandbox."""
    found: list[Endpoint] = []
    for name in ("tcp", "tcp6"):
        with suppress(OSError):
            table = os.open(f"/proc/self/net/{name}", os.O_RDONLY)
            try:
                found += _listeners(table)
            finally:
                os.close(table)
    return found


def on_loopback(
    listeners: Iterable[Endpoint], without: Collection[Endpoint] = ()
) -> dict[int, str]:
    """For each port with a listener that loopback reaches, an address at which it does."""
    found: dict[int, str] = {}
    for bound, port in listeners:
        address = _ON_LOOPBACK.get(bound, bound.removeprefix("::ffff:"))
        if is_loopback(address) and (bound, port) not in without:
            found.setdefault(port, address)
    return found


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
