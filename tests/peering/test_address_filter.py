"""Addresses that peers name. Nothing here opens a socket or looks up a real name."""

import asyncio
import socket
from dataclasses import fields
from typing import get_args

import pytest

from ebt_node import NetworkError
from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.frames import Contact
from ebt_node.netproto.ssb.address import Address
from ebt_node.node.peers.address_filter import AddressFilter, Reach
from ebt_node.node.pubsub.dialling import vet_frame

KEY = bytes(32)
PEER = Address("", 1, KEY).id
LOCAL, PRIVATE, PUBLIC = "127.0.0.1", "10.1.2.3", "11.1.2.3"


def at(host, key=KEY):
    return str(Address(host, 8008, key))


@pytest.mark.parametrize(
    ("named", "speaker", "dialled"),
    [
        ("11.9.9.9", PUBLIC, "11.9.9.9"),
        ("11.9.9.9", LOCAL, "11.9.9.9"),
        ("10.9.9.9", PRIVATE, "10.9.9.9"),
        ("10.9.9.9", LOCAL, "10.9.9.9"),
        ("127.0.0.2", LOCAL, "127.0.0.2"),
        ("10.9.9.9", PUBLIC, None),
        ("100.64.0.1", PUBLIC, None),
        ("::ffff:10.9.9.9", PUBLIC, None),
        ("64:ff9b::10.9.9.9", PUBLIC, None),
        ("64:ff9b::11.9.9.9", PUBLIC, "64:ff9b::11.9.9.9"),
        ("64:ff9b::127.0.0.1", LOCAL, None),
        ("2002:a09:909::1", PUBLIC, None),
        ("fd00::1", PUBLIC, None),
        ("0.0.0.0", PUBLIC, PUBLIC),
        ("::", PRIVATE, PRIVATE),
        ("127.0.0.1", PUBLIC, PUBLIC),
        ("::ffff:127.0.0.1", PRIVATE, PRIVATE),
        ("169.254.0.7", LOCAL, None),
        ("fe80::1%eth0", PRIVATE, None),
        ("fe80::1", "fe80::1", "fe80::1"),
        ("224.0.0.1", LOCAL, None),
        ("255.255.255.255", LOCAL, None),
    ],
)
def test_a_peer_may_name_only_hosts_as_public_as_itself(named, speaker, dialled):
    assert AddressFilter().address(PEER, at(named), speaker) == (dialled and at(dialled))


def test_the_owner_may_let_public_peers_name_private_hosts_but_never_this_machine():
    address_filter = AddressFilter(dial_private=True)
    assert [address_filter.host(host, PUBLIC) for host in ("10.9.9.9", LOCAL)] == [
        "10.9.9.9",
        PUBLIC,
    ]


@pytest.mark.parametrize(
    "text", [at(PUBLIC, b"x" * 32), f"{at(PUBLIC)}:{'A' * 43}=", "nonsense", "", 7, None]
)
def test_an_address_must_be_plain_and_hold_the_peers_key(text):
    assert AddressFilter().address(PEER, text, PUBLIC) is None


@pytest.mark.parametrize("kind", get_args(frames.Frame), ids=lambda kind: kind.__name__)
def test_no_frame_carries_an_address_past_the_vetting(kind):
    contact = Contact(PEER, at("10.9.9.9"))
    by_type = {Contact: contact, tuple[Contact, ...]: (contact,), str | None: contact.address}
    values = {f.name: (PEER,) if f.name == "path" else by_type.get(f.type) for f in fields(kind)}
    assert "10.9.9.9" not in repr(vet_frame(AddressFilter(), kind(**values), PEER, PUBLIC))


@pytest.mark.parametrize(
    ("found", "speaker", "dialled"),
    [
        ([LOCAL, "11.9.9.9"], PUBLIC, "11.9.9.9"),
        (["10.9.9.9"], PRIVATE, "10.9.9.9"),
        (["10.9.9.9"], PUBLIC, None),
        ([LOCAL], PRIVATE, None),
        (["0.0.0.0"], LOCAL, None),
    ],
)
async def test_a_name_is_judged_by_what_it_resolves_to(monkeypatch, found, speaker, dialled):
    async def look_up(host, port, **_):
        return [(socket.AF_INET, 0, 0, "", (ip, port)) for ip in found]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    address_filter = AddressFilter()
    named = [Address(address_filter.host("pub.invalid", speaker), 8008, KEY)]
    if dialled:
        assert await address_filter.resolve(named, None) == (Address(dialled, 8008, KEY),)
    else:
        with pytest.raises(NetworkError, match="less public"):
            await address_filter.resolve(named, None)


@pytest.mark.parametrize(
    "host", [LOCAL, PRIVATE, "::ffff:127.0.0.1", "64:ff9b::10.9.9.9", "169.254.0.7", "224.0.0.1"]
)
async def test_a_source_that_is_trusted_only_with_public_hosts_gets_no_other(host):
    public = Address("64:ff9b::b09:909", 8008, KEY)
    named = [Address(host, 8008, KEY), public]
    assert await AddressFilter().resolve(named, Reach.PUBLIC) == (public,)


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.1", "192.168.1.2"])
def test_a_peer_with_no_host_as_in_a_tunnel_can_name_no_near_one(host):
    assert AddressFilter().host(host, "") is None
