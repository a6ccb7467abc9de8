"""Dials those attendants of our rooms whose feeds we fetch."""

import asyncio
from collections.abc import Callable, Mapping

from ebt_node.netproto.ssb.room_address import TunnelAddress
from ebt_node.node.peers.dial_scheduler import DialScheduler, DiscoverySource
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Pace, at_most
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.keys import ids

FIRST_DELAY_SECONDS = 1.0
MAX_DELAY_SECONDS = 300.0
# It looks this often for dials that have become due, and no more often than that for any news.
LOOK_SECONDS = 2.0
REST_SECONDS = 0.1


class AttendantDialler:
    """Suggests them to the dial scheduler, those nearest in the follow graph first."""

    def __init__(self, holdings: Holdings, scheduler: DialScheduler, most: int) -> None:
        self._holdings = holdings
        self._scheduler = scheduler
        self._source = DiscoverySource("a room", most, FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self, attendants: Callable[[], Mapping[SsbPeer, set[str]]]) -> None:
        """Runs for ever."""
        while True:
            await self._scheduler.until_slot_for(self._source)
            self._news.clear()
            await self._suggest(by_room := attendants())
            await asyncio.sleep(REST_SECONDS)
            await at_most(LOOK_SECONDS if by_room else None, self._news.wait())

    async def _suggest(self, by_room: Mapping[SsbPeer, set[str]]) -> None:
        holdings, pace = self._holdings, Pace()
        rooms_of: dict[str, list[bytes]] = {}
        for room, there in by_room.items():
            for feed in list(there):
                if feed in holdings.wanted and self._scheduler.is_missing(feed):
                    rooms_of.setdefault(feed, []).append(room.connection.remote_key)
                if pace.is_due():
                    await pace.pause()
        for feed in holdings.by_priority(rooms_of):
            if not self._scheduler.has_slot_for(self._source):
                return
            key = ids.public_key(feed)
            tunnels = tuple(TunnelAddress(room, key) for room in rooms_of[feed])
            self._scheduler.suggest(tunnels, self._source)
            if pace.is_due():
                await pace.pause()
