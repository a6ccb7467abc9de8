"""`pub` messages as a source of addresses. Every host here is this machine's loopback."""

import logging

import pytest

from ebt_node.node.discovery import pubs
from ebt_node.node.node import services_of
from tests.support.nodes import eventually, is_connected
from tests.support.signed import ANN


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(pubs, "LOOK_SECONDS", 0.01)


def naming(pub, **changes):
    address = {"host": "127.0.0.1", "port": services_of(pub).tcp.addresses()[0].port, "key": pub.id}
    return {"type": "pub", "address": address | changes}


async def test_sound_addresses_of_fetched_feeds_are_listed_and_not_dialled(nodes):
    ann, friend, near, far, blocked = await nodes.several(5)
    malformed = [{"host": "a b"}, {"host": "x~shs:y"}, {"host": 5}, {"port": 0}, {"port": "1"}]
    await friend.publish_many([naming(far), naming(near), naming(blocked), naming(ann)])
    await ann.follow(friend.id)
    await ann.block(blocked.id)
    await ann.publish(naming(near))
    await ann.sync(friend.address)
    for changes in [*malformed, {"key": "x"}]:
        await ann.publish(naming(near, **{"key": ANN.id} | changes))
        listed = [(pub.address, pub.named_by, pub.hops) for pub in await ann.pubs()]
        assert listed == [(near.address, 2, 0), (far.address, 1, 1)]
    await ann.unfollow(friend.id)
    assert [pub.id for pub in await ann.pubs()] == [near.id]
    assert await ann.peers() == await near.peers() == []


async def test_when_turned_on_it_keeps_so_many_connected_and_replaces_one_that_goes(nodes):
    pubs = await nodes.several(3)
    ann = await nodes.start(settings={"pub": {"dial_pubs": 2, "private_pubs": True}})
    await ann.publish_many(map(naming, pubs))
    await eventually(lambda: sum(is_connected(ann, pub) for pub in pubs) == 2)
    spare, leaving, staying = sorted(pubs, key=lambda pub: is_connected(ann, pub))
    assert await spare.peers() == []
    await nodes.stop(leaving)
    await eventually(lambda: is_connected(ann, spare) and is_connected(ann, staying))


async def test_a_private_address_is_not_dialled_unless_that_is_allowed_too(nodes, caplog):
    caplog.set_level(logging.DEBUG, "ebt_node")
    pub, ann = await nodes.start(), await nodes.start(settings={"pub": {"dial_pubs": 1}})
    await ann.publish(naming(pub))
    await eventually(lambda: "less public" in caplog.text)
    assert services_of(pub).manager.traffic().bytes_in == 0
