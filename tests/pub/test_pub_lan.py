"""LAN discovery. Whatever broadcasts runs in network namespaces of the test's own."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.netproto.ssb import lan as wire
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.storage.keys import ids
from tests.support.commands import eventually
from tests.support.namespaces import Lan
from tests.support.pub import LegacyPeer
from tests.support.signed import ANN, BOB

ADDRESS = Address("127.0.0.1", 8008, ANN.public_key)


@pytest.fixture
def lan():
    with Lan() as network:
        yield network


def serve_on(homes, lan, name, host, *flags):
    home = homes(name)
    home.prefix = lan.host(host)
    return home.serve("--listen", "0.0.0.0:0", *flags)


def connected_to(served):
    return {peer["id"] for peer in served.home.json("peers") if peer["connected"]}


def test_an_announcement_is_read_back_unless_forged_or_of_another_network():
    genuine = dict(wire.encode(ADDRESS, ANN.signing_key, MAIN_NETWORK))
    assert [wire.decode(*sent, MAIN_NETWORK) for sent in genuine.items()] == [ADDRESS] * 2
    forged = dict(wire.encode(ADDRESS, BOB.signing_key, MAIN_NETWORK))[wire.SIGNED_PORT]
    assert wire.decode(wire.SIGNED_PORT, forged, MAIN_NETWORK) is None
    assert wire.decode(wire.SIGNED_PORT, genuine[wire.SIGNED_PORT], bytes(32)) is None
    with_seed = f"{ADDRESS}:{ids.to_base64(bytes(32))}".encode()
    assert wire.decode(wire.PLAIN_PORT, with_seed, MAIN_NETWORK) is None
    several = f"ws://localhost~shs:x;{replace(ADDRESS, port=9)}".encode()
    assert wire.decode(wire.PLAIN_PORT, several, MAIN_NETWORK).port == 9


@given(st.sampled_from([wire.PLAIN_PORT, wire.SIGNED_PORT]), st.binary(max_size=200))
def test_noise_is_ignored(port, datagram):
    assert wire.decode(port, datagram, MAIN_NETWORK) is None


@pytest.mark.slow
def test_nodes_find_each_other_only_when_asked_to(lan, homes):
    quiet = serve_on(homes, lan, "quiet", "10.9.0.3")
    ann = serve_on(homes, lan, "ann", "10.9.0.1", "--lan")
    bob = serve_on(homes, lan, "bob", "10.9.0.2", "--lan")
    ann.home.run("publish", "hello, neighbour")
    bob.home.run("follow", ann.id)
    eventually(lambda: ann.id in bob.home.one("clock"))
    assert (connected_to(ann), connected_to(quiet)) == ({bob.id}, set())


@pytest.mark.interop
async def test_ssb_lan_and_a_node_find_each_other(lan, homes, tmp_path):
    ann = serve_on(homes, lan, "ann", "10.9.0.1", "--lan")
    async with LegacyPeer(tmp_path / "js", "--lan", "10.9.0.2", prefix=lan.host("10.9.0.2")) as js:
        assert await js.call("lan_discover") == {"signed": ann.address, "plain": ann.address}
        await asyncio.to_thread(eventually, lambda: js.id in connected_to(ann))
