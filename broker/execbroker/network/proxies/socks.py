"""Both ends of SOCKS 5's CONNECT (RFC 1928), with its password (RFC 1929). Each raises OSError."""

from __future__ import annotations

import socket
from ipaddress import ip_address

from ...base.hostnames import as_address
from .streams import Stream

VERSION = b"\x05"
SUCCEEDED, NOT_ALLOWED = (VERSION + code + b"\0\x01" + bytes(6) for code in (b"\0", b"\x02"))
_NO_LOGIN, _PASSWORD = b"\0", b"\x02"
_CONNECT = VERSION + b"\x01\0"
_IPV4, _NAME, _IPV6 = b"\x01", b"\x03", b"\x04"
_ERRORS = {2: "its rules forbid it", 4: "the host is unreachable", 5: "the host refused"}


async def ask(sock: socket.socket, host: str, port: int, login: tuple[bytes, bytes] | None) -> None:
    """Turn `sock`, a new connection to a proxy, into one to `host`."""
    proxy = Stream(sock)
    await proxy.send(VERSION + _counted(_NO_LOGIN + (_PASSWORD if login else b"")))
    chosen = await proxy.exactly(2)
    if login and chosen == VERSION + _PASSWORD:
        await proxy.send(b"\x01" + b"".join(map(_counted, login)))
        if (await proxy.exactly(2))[1] != 0:
            raise OSError("it wants a user and password that it knows")
    elif chosen != VERSION + _NO_LOGIN:
        is_socks = chosen.startswith(VERSION)
        raise OSError("it wants a user and password" if is_socks else "its answer is not SOCKS 5")
    if address := as_address(host):
        named = (_IPV4 if address.version == 4 else _IPV6) + address.packed
    else:
        named = _NAME + _counted(host.encode())
    await proxy.send(_CONNECT + named + port.to_bytes(2))
    if code := (await proxy.exactly(3))[1]:
        raise OSError(_ERRORS.get(code, f"it answered with error {code}"))
    await _endpoint(proxy)


async def hear(client: Stream) -> tuple[str, int]:
    """Where a client wants to go. It has only a placeholder, so any password will do."""
    await client.exactly(1)
    if _NO_LOGIN in await _read_counted(client):
        await client.send(VERSION + _NO_LOGIN)
    else:
        await client.send(VERSION + _PASSWORD)
        await client.exactly(1)
        await _read_counted(client)
        await _read_counted(client)
        await client.send(b"\x01\0")
    if await client.exactly(3) != _CONNECT:
        raise OSError("it asked for something other than a TCP connection")
    return await _endpoint(client)


async def _endpoint(peer: Stream) -> tuple[str, int]:
    if (kind := await peer.exactly(1)) == _NAME:
        host = (await _read_counted(peer)).decode("latin-1")
    elif kind in (_IPV4, _IPV6):
        host = str(ip_address(await peer.exactly(4 if kind == _IPV4 else 16)))
    else:
        raise OSError("its message is not SOCKS 5")
    return host, int.from_bytes(await peer.exactly(2))


async def _read_counted(peer: Stream) -> bytes:
    return await peer.exactly((await peer.exactly(1))[0])


def _counted(field: bytes) -> bytes:
    if len(field) > 255:
        raise OSError("SOCKS allows only 255 bytes for a user or a password")
    return bytes([len(field)]) + field
