from ipaddress import IPv4Network, ip_address

import pytest
from dnslib import RCODE, DNSLabel, DNSQuestion, DNSRecord
from hypothesis import given, settings
from hypothesis import strategies as st

from execbroker.base.hostnames import canonical
from execbroker.network.dns import MADE_UP, NameTable, answer

QUERY = bytes(DNSRecord.question("a.example").pack())


def ask(query, address_of):
    reply = DNSRecord.parse(answer(bytes(query.pack()), address_of))
    assert reply.header.qr and reply.header.id == query.header.id
    return RCODE[reply.header.rcode], [str(record.rdata) for record in reply.rr]


def test_a_name_has_one_address_in_any_case():
    table = NameTable()
    status, [address] = ask(DNSRecord.question("A.Example."), table.address_of)
    assert status == "NOERROR" and ip_address(address) in MADE_UP
    assert table.name_of(address) == "a.example"
    assert ask(DNSRecord.question("a.example"), table.address_of)[1] == [address]
    assert ask(DNSRecord.question("b.example"), table.address_of)[1] != [address]


def test_the_same_query_again_gets_its_own_id_and_the_address_of_the_moment():
    for number, address in enumerate(["198.18.0.2", "198.18.0.2", None, "198.18.0.3"]):
        query = DNSRecord.question("a.example")
        query.header.id = number
        expected = ("NOERROR", [address]) if address else ("NXDOMAIN", [])
        assert ask(query, lambda name, address=address: address) == expected


def test_a_refused_name_does_not_exist():
    assert ask(DNSRecord.question("a.example"), lambda name: None) == ("NXDOMAIN", [])


@pytest.mark.parametrize("kind", ["AAAA", "PTR", "HTTPS"])
def test_other_queries_before_a_connection_get_an_empty_answer(kind):
    assert ask(DNSRecord.question("a.example", kind), pytest.fail) == ("NOERROR", [])


@pytest.mark.parametrize("kind", ["TXT", "SRV", "MX", "NS", "ANY"])
def test_records_that_are_never_fetched_are_refused_and_do_not_seem_absent(kind):
    assert ask(DNSRecord.question("a.example", kind), pytest.fail) == ("REFUSED", [])


@pytest.mark.parametrize("label", [b"a\0b", b"a.b", b"a b", b"::1%x"])
def test_a_label_that_is_no_name_is_never_looked_up(label):
    query = DNSRecord(q=DNSQuestion(DNSLabel([label, b"example"])))
    assert ask(query, pytest.fail) == ("NXDOMAIN", [])


def test_what_is_not_one_question():
    assert ask(DNSRecord(), pytest.fail) == ("FORMERR", [])
    assert answer(answer(QUERY, lambda name: None), pytest.fail) is None
    assert answer(QUERY[:12] + b"\xc0\x0c\0\1\0\1", pytest.fail) is None  # It points to itself.
    assert answer(QUERY.replace(b"example", b"\xff" * 7), pytest.fail) is None


def test_the_table_forgets_the_least_used_and_does_not_reuse_its_address_at_once():
    table = NameTable(limit=2)
    a, b = table.address_of("a"), table.address_of("b")
    table.name_of(a)
    c = table.address_of("c")
    assert [table.name_of(address) for address in (a, b, c)] == ["a", None, "c"]


def test_a_name_in_use_keeps_its_address_when_the_range_wraps():
    table = NameTable(IPv4Network("198.18.0.0/29"), limit=3)
    kept = table.address_of("kept")
    for number in range(20):
        assert table.address_of(f"n{number}") != kept
        assert table.name_of(kept) == "kept"


edits = st.lists(st.tuples(st.integers(0, len(QUERY)), st.binary(min_size=1, max_size=4)))
extras = st.builds(
    lambda kind, data: b"\0" + kind.to_bytes(2) + bytes(6) + len(data).to_bytes(2) + data,
    st.integers(0, 66),
    st.binary(max_size=30),
)


@settings(max_examples=400)
@given(edits, extras | st.just(b""))
def test_fuzz_any_datagram_gets_a_reply_to_it_or_none(changes, extra):
    query = bytearray(QUERY[:11] + bytes([bool(extra)]) + QUERY[12:] + extra)
    for at, new in changes:
        query[at : at + len(new)] = new

    def address_of(name):
        assert name == canonical(name)
        return "198.18.0.2"

    reply = answer(bytes(query), address_of)
    assert reply is None or (reply[:2] == query[:2] and reply[2] & 0x80 and len(reply) <= 512)
