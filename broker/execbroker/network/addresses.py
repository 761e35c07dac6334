"""Which of the addresses behind an allowed name may be dialled. Nothing here does any I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network


class Kind(Enum):
    """A class of addresses. Each value completes the sentence "That is ..."."""

    PUBLIC = "a public address"
    PRIVATE = "a private address"
    LOOPBACK = "a loopback address"
    LINK_LOCAL = "a link-local address"
    MULTICAST = "a multicast address"
    METADATA = "a cloud's metadata address"
    RESERVED = "a reserved address"
    OWN = "an address of this machine"


class DialError(Exception):
    """An allowed host was not reached. The message is the cause, fit for the log and the user."""


class GuardedAddress(Exception):
    """A name leads only to addresses that must not be dialled."""


# The first match wins. `ipaddress` has such tables too, but they differ between Python versions.
_RANGES = [
    (ip_network(prefix), kind)
    for kind, prefixes in [
        (Kind.METADATA, "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192"),
        (Kind.METADATA, "fd00:ec2::/32 fd20:ce::254 fd00:42::42 fd00:c1::a9fe:a9fe"),
        # Linux takes a connection to the unspecified address to loopback.
        (Kind.LOOPBACK, "127.0.0.0/8 0.0.0.0 ::1 ::"),
        (Kind.LINK_LOCAL, "169.254.0.0/16 fe80::/10"),
        (Kind.MULTICAST, "224.0.0.0/4 255.255.255.255 ff00::/8"),
        (Kind.RESERVED, "0.0.0.0/8"),
        (Kind.PRIVATE, "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 198.18.0.0/15"),
        (Kind.PRIVATE, "192.0.0.0/24 192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4"),
        (Kind.PRIVATE, "fc00::/7 fec0::/10 2001:db8::/32 64:ff9b:1::/48"),
        (Kind.PUBLIC, "0.0.0.0/0 2000::/3"),
    ]
    for prefix in prefixes.split()
]
# The IPv4-mapped, translated, compatible and NAT64 forms all end in an IPv4 address.
_WRAPPERS = [ip_network(p) for p in ("::ffff:0:0/96", "::ffff:0:0:0/96", "::/96", "64:ff9b::/96")]
_LOCAL_NAT64 = ip_network("64:ff9b:1::/48")


@lru_cache(maxsize=256)
def unwrapped(text: str) -> IPv4Address | IPv6Address:
    """The address where packets for `text` end up: the IPv4 address inside it, if there is one."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv4Address) or int(address) <= 1:
        return address
    last = IPv4Address(address.packed[12:])
    if any(address in wrapper for wrapper in _WRAPPERS):
        return last
    # A site chooses where in this prefix the IPv4 address stands, so the end is only a suspicion.
    if address in _LOCAL_NAT64 and int(last) >> 24 and classify(str(last)) is not Kind.PUBLIC:
        return last
    return address.sixtofour or (address.teredo[1] if address.teredo else address)


@lru_cache(maxsize=256)
def classify(text: str) -> Kind:
    """The class of an address, as the resolver prints it. Anything else is a ValueError."""
    address = unwrapped(text)
    return next((kind for network, kind in _RANGES if address in network), Kind.RESERVED)


def guard(
    host: str,
    resolved: Iterable[str],
    *,
    exact: bool,
    named: Callable[[str], bool],
    is_own: Callable[[str], bool],
) -> list[str]:
    """Those of the addresses that `host` resolved to which may be dialled, in their order.

    `exact` says that the name was allowed as such, and not by a wildcard. `named` says whether a
    rule names an address, and `is_own` whether it is this machine's.
    """
    passed, objections = [], []
    for address in dict.fromkeys(resolved):
        kind = classify(address)
        if kind in (Kind.PUBLIC, Kind.PRIVATE) and is_own(str(unwrapped(address))):
            kind = Kind.OWN
        if (
            kind is Kind.PUBLIC
            or (kind is Kind.PRIVATE and exact)
            or (kind is Kind.LOOPBACK and host == "localhost")
            or named(address)
        ):
            passed.append(address)
        else:
            subject = f"{host} is" if host == address else f"{host} resolves to {address},"
            rule = "the exact name or the address" if kind is Kind.PRIVATE else "the address"
            objections.append(f"{subject} {kind.value}, which needs a rule for {rule}")
    if not passed:
        raise GuardedAddress(objections[0] if objections else f"{host} has no address")
    return passed
