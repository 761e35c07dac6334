"""Making addresses local in a sandbox's network, through a netlink socket that was made in it.

The broker's user owns that network's user namespace, and so may configure it from outside.
"""

from __future__ import annotations

import os
import socket
import struct
from ipaddress import IPv4Network, IPv6Network

_NEW_ADDRESS, _NEW_ROUTE = 20, 24
_CREATE_AND_CONFIRM = 0x1 | 0x4 | 0x100 | 0x400  # NLM_F_REQUEST, ACK, REPLACE and CREATE
_IFA_LOCAL, _RTA_DST, _RTA_OIF = 2, 1, 4
_TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _TYPE_LOCAL = 255, 3, 254, 2
_LOOPBACK = 1  # the interface's index in every network


def add_address(kernel: socket.socket, network: IPv4Network) -> None:
    """Give loopback the first address of `network`, which makes all of the others local too."""
    head = struct.pack("=BBBBI", socket.AF_INET, network.prefixlen, 0, 0, _LOOPBACK)
    _request(kernel, _NEW_ADDRESS, head + _attribute(_IFA_LOCAL, network[1].packed))


def add_route(kernel: socket.socket, network: IPv4Network | IPv6Network) -> None:
    family = socket.AF_INET if network.version == 4 else socket.AF_INET6
    kind = (_TABLE_LOCAL, _PROTOCOL_BOOT, _SCOPE_HOST, _TYPE_LOCAL)
    body = struct.pack("=BB2x4B4x", family, network.prefixlen, *kind)
    body += _attribute(_RTA_DST, network.network_address.packed)
    _request(kernel, _NEW_ROUTE, body + _attribute(_RTA_OIF, struct.pack("=I", _LOOPBACK)))


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value


def _request(kernel: socket.socket, kind: int, body: bytes) -> None:
    header = struct.pack("=IHH8x", 16 + len(body), kind, _CREATE_AND_CONFIRM)
    # Unless the destination is spelled out, Linux also wants the socket's maker to be privileged.
    kernel.sendto(header + body, (0, 0))
    if error := -struct.unpack_from("=i", kernel.recv(4096), 16)[0]:
        raise OSError(error, os.strerror(error))
