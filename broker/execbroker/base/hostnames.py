"""One spelling for each host, so that what is judged is also what is logged and dialled. No I/O.

Every function here raises `ValueError` with the cause.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

MOST_EXPOSED = 1024
_LONGEST_NAME = 253
_LONGEST_LABEL = 63
_LONGEST_TEXT = 1024


@lru_cache(maxsize=256)  # Each connection has its host and its address spelled several times.
def canonical(text: str) -> str:
    """A name in lower-case ASCII with no trailing dot, or an address in its shortest form.

    An IPv6 address has no brackets, and one that maps an IPv4 address becomes that address.
    """
    try:
        if len(text) > _LONGEST_TEXT:
            raise ValueError("it is too long")
        return _ipv6(text) if ":" in text else _name(text)
    except ValueError as error:
        raise ValueError(f"{text[:100]!r} is not a host name or an address: {error}") from None


def _ipv6(text: str) -> str:
    if "%" in text:
        raise ValueError("an IPv6 zone is not supported")
    try:
        address = ipaddress.IPv6Address(text[1:-1] if text[0] + text[-1] == "[]" else text)
    except ValueError:
        raise ValueError("it holds a colon, but is no IPv6 address") from None
    return str(address.ipv4_mapped or address)


def _name(text: str) -> str:
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    if not name:
        raise ValueError("it is empty")
    if odd := re.search(r"[^a-z0-9._-]", name):
        raise ValueError(f"it holds {odd[0]!r}")
    labels = name.split(".")
    if not all(labels):
        raise ValueError("a part between its dots is empty")
    if len(name) > _LONGEST_NAME or max(map(len, labels)) > _LONGEST_LABEL:
        raise ValueError(f"a name has at most {_LONGEST_NAME} characters, {_LONGEST_LABEL} a part")
    # The C library reads 127.1, 0x7f000001 and 0177.0.0.1 as addresses, so none may pass as a name.
    if re.fullmatch(r"[0-9]+|0x[0-9a-f]*", labels[-1]):
        try:
            return str(ipaddress.IPv4Address(name))
        except ValueError:
            raise ValueError("write an IPv4 address as four plain numbers up to 255") from None
    return name


def _to_ascii(text: str) -> str:
    import idna  # Python's own codec follows IDNA 2003, which turns "faß" into another name.

    labels = idna.uts46_remap(text, std3_rules=False).split(".")
    return ".".join(each if each.isascii() else idna.alabel(each).decode() for each in labels)


def as_address(host: str) -> Address | None:
    """The address that a canonical host spells, or None if it is a name."""
    if ":" in host or host.rpartition(".")[2].isdigit():
        return ipaddress.ip_address(host)
    return None


def port_number(given: object) -> int:
    """A port, from a number or from its digits."""
    if isinstance(given, str) and re.fullmatch(r"[0-9]{1,5}", given):
        given = int(given)
    if type(given) is not int or not 0 < given < 65536:
        raise ValueError(f"{given!r:.40} is not a port: give a number from 1 to 65535")
    return given


def port_list(given: Iterable[object]) -> tuple[int, ...]:
    """The ports to expose, each once, from ports and ranges such as "3000-3010"."""
    ports: dict[int, None] = {}
    for each in given:
        ports |= dict.fromkeys(_port_range(each))
        if len(ports) > MOST_EXPOSED:
            raise ValueError(f"{each!r:.40} goes over the limit of {MOST_EXPOSED} exposed ports")
    return tuple(ports)


def _port_range(given: object) -> range:
    ends = [end.strip() for end in given.split("-", 1)] if isinstance(given, str) else [given]
    try:
        first, last = port_number(ends[0]), port_number(ends[-1])
    except ValueError:
        raise ValueError(
            f"{given!r:.40} is not a port or a range: give a number from 1 to 65535, or two such"
            " as 3000-3010"
        ) from None
    if first > last:
        raise ValueError(f"the range {given!r:.40} is backwards: write {last}-{first}")
    return range(first, last + 1)


def split_port(text: str) -> tuple[str, int | None]:
    """HOST[:PORT] as its two parts, with the host unchecked. IPv6 needs brackets before a port."""
    if "://" in text:
        raise ValueError(f"{text[:100]!r} is a URL: give only its host, with no scheme or path")
    if found := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?|([^:]*):([^:]*)", text):
        host, port = found.group(1, 2) if found[1] else found.group(3, 4)
        return host, None if port is None else port_number(port)
    return text, None


def host_and_port(text: str) -> tuple[str, int | None]:
    """HOST[:PORT] as a canonical host, and its port if it has one."""
    host, port = split_port(text)
    return canonical(host), port


def join_port(host: str, port: int | None) -> str:
    """The reverse of `split_port`."""
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
