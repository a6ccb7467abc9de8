"""The pubs that `pub` messages name, and the dialling of them if the operator asks for that."""

import asyncio
from dataclasses import dataclass

from ebt_node.config.settings import PubSettings
from ebt_node.errors import InvalidInputError
from ebt_node.netproto import sockets
from ebt_node.netproto.ssb.address import Address, parse_address
from ebt_node.node.feeds.events import Stored
from ebt_node.node.peers.address_filter import Reach
from ebt_node.node.peers.dial_scheduler import DialScheduler, DiscoverySource
from ebt_node.node.runtime import at_most
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import indexes
from ebt_node.storage.keys import ids

LOOK_SECONDS = 10.0
# Most pubs that old feeds name are gone, so an address that fails is left alone for long.
FIRST_DELAY_SECONDS = 30.0
MAX_DELAY_SECONDS = 6 * 3600.0


@dataclass(frozen=True, slots=True)
class KnownPub:
    """An address that a `pub` message gives."""

    id: str
    address: str
    # How many of the feeds that we fetch give this address, and the hops to the nearest of them.
    named_by: int
    hops: int


class PubDirectory:
    """Lists the pubs that fetched feeds name, and suggests them to the dial scheduler."""

    def __init__(self, store: Store, holdings: Holdings, settings: PubSettings) -> None:
        self._store = store
        self._holdings = holdings
        self._source = _source(settings)
        # Set when there may be a new pub to dial.
        self._news = asyncio.Event()

    def set_settings(self, settings: PubSettings) -> None:
        if not self._source.max_peers:
            self._source = _source(settings)
            self._news.set()

    def on_stored(self, event: Stored) -> None:
        """Only the feed of `members_of` cuts the wait short, since each look reads every pub."""
        feed = self._holdings.members.feed
        if feed and any(run.feed == feed and run.indexed.pubs for run in event.runs):
            self._news.set()

    async def known(self) -> list[KnownPub]:
        """Those named nearest come first, and then those named most."""
        holdings, hops = self._holdings, dict[Address, list[int]]()
        for pub in await self._store.read(indexes.pubs):
            is_ruled_out = pub.id == holdings.own_id or holdings.is_shunned(pub.id)
            if pub.author in holdings.wanted and not is_ruled_out:
                address = Address(pub.host, pub.port, ids.public_key(pub.id))
                hops.setdefault(address, []).append(holdings.wanted[pub.author])
        sound = filter(_is_sound, hops)
        pubs = [KnownPub(at.id, str(at), len(hops[at]), min(hops[at])) for at in sound]
        return sorted(pubs, key=lambda pub: (pub.hops, -pub.named_by, pub.address))

    async def keep_connected(self, scheduler: DialScheduler) -> None:
        """Runs for ever."""
        while not self._source.max_peers:
            await self._news.wait()
            self._news.clear()
        while True:
            await scheduler.until_slot_for(self._source)
            self._news.clear()
            addresses = (parse_address(pub.address) for pub in await self.known())
            if not any(scheduler.suggest((address,), self._source) for address in addresses):
                await at_most(LOOK_SECONDS, self._news.wait())


def _source(settings: PubSettings) -> DiscoverySource:
    """By default, a feed cannot steer us into the operator's own network."""
    nearest = Reach.MACHINE if settings.private_pubs else Reach.PUBLIC
    return DiscoverySource(
        "a feed", settings.dial_pubs, FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS, nearest
    )


def _is_sound(address: Address) -> bool:
    """The host is an author's text, and may be one that we cannot dial."""
    try:
        return parse_address(str(address)) == address and not sockets.is_onion(address.host)
    except InvalidInputError:
        return False
