"""The address guard, for a server that ssh will dial by itself."""

from __future__ import annotations

import socket

import anyio

from ...base.hostnames import as_address
from ...model import Grant
from ...policy.source import PolicySource
from ..addresses import GuardedAddress, Kind, classify, guard
from ..dial import denying_rule, is_own
from .settings import Settings


async def objection_to(
    settings: Settings, policy: PolicySource, grant: Grant | None, is_a_remote: bool
) -> str | None:
    """Why ssh may not go where the allowed name leads. It could take any of the addresses."""
    if not settings.is_direct:
        return None
    host, port = settings.server
    try:
        found = await anyio.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except OSError as error:  # A shared connection to a remote may still be open.
        return None if is_a_remote else f"cannot look up {host}: {error.strerror or error}"
    # Whoever wrote the remote or allowed the address knew that it may be this machine.
    is_meant = is_a_remote or host == "localhost" or as_address(host) is not None

    def named(address: str) -> bool:
        if is_meant and not policy.isolated and classify(address) is not Kind.METADATA:
            return True
        return policy.names_address(address, port, grant)

    for address in dict.fromkeys(str(each[4][0]) for each in found):
        if rule := denying_rule(address, lambda each: policy.denies_address(each, port)):
            return f"{host} resolves to {address}, which {rule} denies"
        try:
            guard(host, [address], exact=True, named=named, is_own=is_own)
        except GuardedAddress as error:
            return str(error)
    return None
