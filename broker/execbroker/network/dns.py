"""The sandbox's name server: it answers with made-up addresses, and never asks anyone else."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Network
from typing import TYPE_CHECKING

from ..base.hostnames import canonical

if TYPE_CHECKING:
    from dnslib import DNSRecord

MADE_UP = IPv4Network("28.198.0.0/15")
"""Careful fetchers refuse every range that is set aside, so this one must count as public. It is
part of a block that the US military holds and does not use for public services."""
MOST_NAMES = 4096
_LONGEST_QUERY = 1232
_BEFORE_A_CONNECTION = ("AAAA", "CNAME", "HTTPS", "SVCB", "PTR")


class NameTable:
    """Gives each name an address of its own, and forgets the least recently used beyond `limit`.

    Addresses are handed out in a circle. A client that kept a forgotten name's address therefore
    reaches nothing, rather than another host, until the whole range has been gone through.
    """

    def __init__(self, network: IPv4Network = MADE_UP, limit: int = MOST_NAMES) -> None:
        self._network = network
        # The first two addresses and the last are the network's, the interface's and broadcast.
        self._size = network.num_addresses - 3
        self._limit = min(limit, self._size)
        self._issued = 0
        self._addresses: OrderedDict[str, str] = OrderedDict()
        self._names: dict[str, str] = {}

    def address_of(self, name: str) -> str:
        if address := self._addresses.get(name):
            self._addresses.move_to_end(name)
            return address
        if len(self._addresses) >= self._limit:
            del self._names[self._addresses.popitem(last=False)[1]]
        while not address or address in self._names:
            address = str(self._network[2 + self._issued % self._size])
            self._issued += 1
        self._addresses[name], self._names[address] = address, name
        return address

    def name_of(self, address: str) -> str | None:
        if name := self._names.get(address):
            self._addresses.move_to_end(name)
        return name


def answer(query: bytes, address_of: Callable[[str], str | None]) -> bytes | None:
    """The reply to one message, or None if it is not a query.

    `address_of` gets the canonical name of an A query, and gives None for "no such name". The
    other queries that come before a connection get an empty answer, so clients settle for IPv4.
    The rest, such as for MX or TXT, are refused, since an empty answer would be a wrong one.
    """
    if (request := _read(query[2:_LONGEST_QUERY])) is None:
        return None
    reply = _reply(request, request.name and address_of(request.name))
    return reply and query[:2] + reply


class _Request:
    """A query without its id. The same few come again and again, and dnslib is slow."""

    def __init__(self, record: DNSRecord) -> None:
        from dnslib import CLASS, QTYPE

        self.record = record
        question = record.q
        self.is_plain = not record.header.opcode and len(record.questions) == 1
        self.spelled = _name(question.qname.label) if self.is_plain else None
        wants_address = (question.qtype, question.qclass) == (QTYPE.A, CLASS.IN)
        self.name = self.spelled if wants_address else None
        """The name whose address is asked for, if any."""


@lru_cache(maxsize=128)
def _reply(request: _Request, address: str | None) -> bytes | None:
    """The reply without its id."""
    from dnslib import QTYPE, RCODE, RR, A, DNSError, DNSHeader, DNSRecord

    asked, question = request.record.header, request.record.q
    reply = DNSRecord(DNSHeader(0, 0, qr=1, aa=1, ra=1, rd=asked.rd, opcode=asked.opcode))
    if not request.is_plain:
        reply.header.rcode = RCODE.NOTIMP if asked.opcode else RCODE.FORMERR
    else:
        reply.add_question(question)
        if address:
            # Nothing may be cached, since the rules can change and the table forgets.
            reply.add_answer(RR(question.qname, QTYPE.A, rdata=A(address), ttl=0))
        elif request.name or not request.spelled:
            reply.header.rcode = RCODE.NXDOMAIN
        elif QTYPE.get(question.qtype) not in _BEFORE_A_CONNECTION:
            reply.header.rcode = RCODE.REFUSED
    try:
        return bytes(reply.pack()[2:])
    except DNSError:  # The name is too long to be repeated.
        return None


@lru_cache(maxsize=128)
def _read(query: bytes) -> _Request | None:
    from dnslib import DNSError, DNSRecord

    try:
        record = DNSRecord.parse(bytes(2) + query)
    except (DNSError, ValueError, RecursionError):
        return None
    return None if record.header.qr else _Request(record)


def _name(labels: tuple[bytes, ...]) -> str | None:
    if any(b"." in label for label in labels):
        return None
    try:
        return canonical(b".".join(labels).decode())
    except ValueError:
        return None
