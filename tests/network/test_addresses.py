"""The classifier and the guard, which dial nothing."""

from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execbroker.network.addresses import GuardedAddress, Kind, classify, guard

CLASSES = {
    Kind.LOOPBACK: "127.0.0.1 127.255.0.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 ::ffff:0:7f00:1 ::7f00:1"
    " 64:ff9b::7f00:1 64:ff9b:1::7f00:1 2002:7f00:1:: 2001:0:808:808::80ff:fffe ::ffff:0.0.0.0",
    Kind.METADATA: "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::254 64:ff9b::a9fe:a9fe",
    Kind.LINK_LOCAL: "169.254.0.1 fe80::1 fe80::1%lo febf::1",
    Kind.MULTICAST: "224.0.0.1 239.255.255.250 255.255.255.255 ff02::1",
    Kind.RESERVED: "0.1.2.3 ::2 100::1",
    Kind.PRIVATE: "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 198.18.0.2 fd12::1",
    Kind.PUBLIC: "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1 64:ff9b::808:808 2002:808:808::",
}


@pytest.mark.parametrize("kind", CLASSES)
def test_classes(kind):
    addresses = CLASSES[kind].split()
    assert {address: classify(address) for address in addresses} == dict.fromkeys(addresses, kind)


@given(st.ip_addresses(v=4).filter(lambda address: int(address) > 1))
def test_wrapping_an_address_in_ipv6_keeps_its_class(address):
    six_to_four = IPv6Address(b"\x20\x02" + address.packed + bytes(10))
    for wrapped in (f"::ffff:{address}", f"64:ff9b::{address}", f"::{address}", str(six_to_four)):
        assert classify(wrapped) is classify(str(address))


@pytest.mark.parametrize("text", ["127.1", "2130706433", "0x7f.0.0.1", "a.example", ""])
def test_what_is_no_address_has_no_class(text):
    with pytest.raises(ValueError):
        classify(text)


def guarded(*resolved, host="a.example", exact=True, named=(), own=()):
    return guard(host, resolved, exact=exact, named=named.__contains__, is_own=own.__contains__)


@pytest.mark.parametrize("kind", [k for k in CLASSES if k not in (Kind.PUBLIC, Kind.PRIVATE)])
def test_a_guarded_address_needs_a_rule_that_names_it(kind):
    for address in CLASSES[kind].split():
        with pytest.raises(GuardedAddress, match=f"resolves to {address}, {kind.value}"):
            guarded(address)
        assert guarded(address, named=[address]) == [address]


def test_a_private_address_is_for_an_exact_name():
    assert guarded("10.0.0.1") == ["10.0.0.1"]
    with pytest.raises(GuardedAddress, match=r"private address.*the exact name"):
        guarded("10.0.0.1", exact=False)


@pytest.mark.parametrize("address", ["10.0.0.1", "8.8.8.8", "::ffff:10.0.0.1"])
def test_the_machines_own_address_is_refused(address):
    with pytest.raises(GuardedAddress, match="of this machine"):
        guarded(address, own=["10.0.0.1", "8.8.8.8"])


def test_only_localhost_itself_names_loopback():
    assert guarded("127.0.0.1", "169.254.0.1", host="localhost") == ["127.0.0.1"]
    with pytest.raises(GuardedAddress):
        guarded("127.0.0.1", host="a.localhost")


def test_a_mixed_answer_keeps_only_what_passes():
    assert guarded("::1", "8.8.8.8", "10.0.0.1", "8.8.8.8", exact=False) == ["8.8.8.8"]
    with pytest.raises(GuardedAddress, match="has no address"):
        guarded()
