"""Dials on the word of others. The transport is a stand-in that notes them, and opens nothing."""

import asyncio
from itertools import pairwise

import pytest

from ebt_node import NetworkError
from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.node.peers import dial_scheduler
from ebt_node.node.peers.address_filter import AddressFilter, Reach
from ebt_node.node.peers.dial_scheduler import DialScheduler, DiscoverySource
from ebt_node.node.peers.manager import ConnectionManager
from tests.support.ssb_wire import pass_time, settle

RUMOUR = DiscoverySource(
    "a rumour", max_peers=1000, first_delay=10, max_delay=40, nearest=Reach.PRIVATE
)


def address(number, host="10.0.0.1"):
    return (Address(host, 8008, number.to_bytes(32)),)


class Unreachable:
    """A transport on which every dial fails, and a gater that blocks peer 7."""

    def __init__(self):
        self.dialled = []
        self.may_fail = asyncio.Event()
        self.may_fail.set()

    def can_dial(self, address):
        return True

    async def dial(self, address, turn):
        self.dialled.append(address)
        await self.may_fail.wait()
        raise NetworkError("nobody is there")

    async def close(self):
        pass

    def objection(self, key, *, is_vouched=True, is_chosen=False):
        return "you block it" if key == address(7)[0].id else None


@pytest.fixture
def network():
    return Unreachable()


@pytest.fixture
async def scheduler(network):
    own_id = address(0)[0].id
    manager = ConnectionManager(own_id, [network], network, TransportLimits(), lambda _: None)
    scheduler = DialScheduler(own_id, manager, {}, AddressFilter())
    yield scheduler
    await scheduler.close()
    await manager.close()


async def test_they_are_paced_and_their_queue_is_bounded(scheduler, network):
    burst, rate = dial_scheduler.DIAL_BURST, dial_scheduler.DIALS_PER_SECOND
    for number in range(10, 10 + 10 * burst):
        scheduler.suggest(address(number), RUMOUR)
    await settle()
    assert burst <= len(network.dialled) < 2 * burst
    await pass_time(60)
    assert 2 * burst <= len(network.dialled) < 2 * burst + 2 * rate


async def test_an_address_that_fails_is_left_alone_for_longer_each_time(scheduler, network):
    seconds = []
    for second in range(200):
        if scheduler.suggest(address(1), RUMOUR):
            seconds.append(second)
        await pass_time(1)
    waits = [later - earlier for earlier, later in pairwise(seconds)]
    for wait, delay in zip(waits[:4], (10, 20, 40, 40), strict=True):
        assert 0.75 * delay - 1 <= wait <= 1.25 * delay + 1


async def test_a_source_has_only_so_many_places(scheduler, network):
    network.may_fail.clear()
    source = DiscoverySource("a rumour", max_peers=2, first_delay=1, max_delay=1)
    taken = [scheduler.suggest(address(number), source) for number in (1, 1, 2, 3)]
    assert taken == [True, False, True, False]
    network.may_fail.set()
    await scheduler.until_slot_for(source)
    assert scheduler.suggest(address(3), source)


async def test_ourselves_a_blocked_peer_and_a_host_too_near_are_never_dialled(scheduler, network):
    for suggested in (address(0), address(7), address(1, "127.0.0.1"), address(2)):
        scheduler.suggest(suggested, RUMOUR)
    await settle()
    assert network.dialled == [*address(2)]
