"""Nodes whose `max_frame_bytes` is far below the default."""

import pytest

from ebt_node import InvalidInputError
from tests.support.topics import heard, meshed, topics

SMALL = topics(max_data_bytes=2000, gossipsub={"max_frame_bytes": 2000})


async def test_the_frame_limit_is_checked_against_the_data_limit_that_was_set(nodes):
    with pytest.raises(InvalidInputError, match=r"max_data_bytes \(2,?001\) is above"):
        await nodes.start(settings=topics(max_data_bytes=2001, gossipsub={"max_frame_bytes": 2000}))


async def test_a_message_too_large_for_a_bridges_other_router_costs_no_other_message(nodes):
    bridge = await nodes.start(router="episub", settings=SMALL)
    sender = await nodes.start(router="episub")
    beyond = await nodes.start(router="gossipsub")
    async with bridge.subscribe("chat") as near, beyond.subscribe("chat") as far:
        await beyond.connect(bridge.address)
        await meshed(bridge)
        await sender.connect(bridge.address)
        for data in (bytes(2000), b"small"):
            await sender.broadcast("chat", data, min_peers=1)
        assert await heard(near, 2) == [bytes(2000), b"small"]
        assert await heard(far) == [b"small"]
