"""Decides when each peer is dialled, and when a dial that failed is tried again.

A peer that the owner chose is kept: it is dialled again for as long as the node runs. A peer that
we only heard of is dialled once for each time that it is suggested, at a bounded rate, and only at
addresses that pass the address filter. Both wait out a `Backoff` between tries. A peer that is
connected through a room is still dialled at its direct addresses, in the same way.
"""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import EbtError, InvalidInputError, NetworkError, NotFoundError, StorageError
from ebt_node.netproto.addresses import Addresses, PeerAddress, direct_ones, parse_addresses
from ebt_node.netproto.ssb.room_address import TunnelAddress
from ebt_node.node.peers.address_book import AddressBook
from ebt_node.node.peers.address_filter import AddressFilter, HostAddress, Reach
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import Need, Peer
from ebt_node.node.runtime import RateLimit, Signal, Tasks, log, now

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 60.0
# For the direct addresses of a peer that is connected through a room.
MAX_DIRECT_DELAY_SECONDS = 300.0
# A connection that lasted this long, and twice the first delay, starts the backoff afresh.
STABLE_SECONDS = 10.0
# Others' words cause some dials, so the rate of those is bounded.
DIALS_PER_SECOND = 16
DIAL_BURST = 64
MAX_BACKOFFS = 10_000
_DIRECT_PEER = Need.FEEDS | Need.DIRECT

Suggestion = tuple[HostAddress, ...] | tuple[TunnelAddress, ...]


class Backoff:
    """When to dial again. Each failure doubles the wait, up to a limit."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._delay = first
        self._longest = longest
        self.retry_at = 0.0

    def ended(self, connected_at: float | None) -> None:
        """A dial has failed, or the connection that it made at that time has ended."""
        if connected_at is not None and now() - connected_at > max(STABLE_SECONDS, 2 * self._first):
            self._delay = self._first
        # The jitter keeps a hub's peers from all coming back in the same instant.
        self.retry_at = now() + self._delay * random.uniform(0.75, 1.25)
        self._delay = min(2 * self._delay, self._longest)


@dataclass(frozen=True, slots=True, eq=False)
class DiscoverySource:
    """Where suggestions come from, and how far they are trusted."""

    name: str
    # The most peers, connected or being dialled, that it accounts for.
    max_peers: int
    first_delay: float
    max_delay: float
    # The nearest kind of host that it may name. None if each host was vetted as it was heard.
    nearest: Reach | None = None


class DialScheduler:
    """Keeps the chosen peers connected, and dials suggested ones within limits."""

    def __init__(
        self,
        own_id: str,
        manager: ConnectionManager,
        book: AddressBook,
        address_filter: AddressFilter,
    ) -> None:
        self._own_id = own_id
        self._manager = manager
        self._book = book
        self._filter = address_filter
        self._tasks = Tasks()
        self._kept: dict[str, asyncio.Task[None]] = {}
        # Those that the owner has disconnected since the node started.
        self._dismissed: set[str] = set()
        # The suggestions that are being dialled or are connected. Each takes a slot of its source.
        self._suggested: set[Addresses] = set()
        self._slot_of_peer: dict[str, Addresses] = {}
        self._count_by_source: Counter[DiscoverySource] = Counter()
        self._slot_freed = Signal()
        self._backoffs: dict[Addresses, Backoff] = {}
        self._rate = RateLimit(DIALS_PER_SECOND, DIAL_BURST)
        # Why the last dial of a kept peer failed, while it is not connected.
        self.errors: dict[str, str] = {}

    # Peers that the owner chose.

    async def connect(self, addresses: Addresses) -> Peer:
        """Dial now, and if that works, keep the peer, also after a restart."""
        async with self._manager.connection_to(addresses, check=True) as peer:
            await peer.accepted_us()
            await self._book.add(addresses, worked=peer.address)
            self.keep(peer.id)
            return self._manager.peers.get(peer.id, peer)  # Its own dial may have crossed ours.

    async def remember(self, addresses: Addresses) -> None:
        """As `connect`, but a peer that is down is no error."""
        await self._book.add(addresses)
        self.keep(addresses[0].id, addresses)

    async def follow_config(self, connect: Sequence[str], in_file: Sequence[str]) -> None:
        """Keep the peers of the setting `connect`, and drop those that config.toml has dropped."""
        chosen, filed = _parse_all(connect), _parse_all(in_file)
        by_peer: dict[str, Addresses] = {}
        for address in chosen:
            by_peer[address.id] = (*by_peer.get(address.id, ()), address)
        dropped = await self._book.follow_config(filed, chosen)
        for text, peer_id in dropped.items():
            if peer_id in self._kept and peer_id not in self._book and peer_id not in by_peer:
                await self._dismiss(peer_id)
            elif (peer := self._manager.connected(peer_id)) and str(peer.address) == text:
                peer.connection.close()
        await asyncio.gather(*map(self.remember, by_peer.values()))
        for peer_id in filter(self._is_mere_room, dropped.values()):
            if (peer := self._manager.connected(peer_id)) is not None:
                peer.connection.close()

    def resume(self) -> None:
        """Keep every peer in the address book."""
        for peer_id in self._book:
            if peer_id not in self._kept:
                self.keep(peer_id)

    def keep(self, peer_id: str, first: Addresses = ()) -> None:
        """Stay connected until the node stops. `first` are tried before those in the book."""
        self._manager.protect(peer_id)
        self._stop_keeping(peer_id)
        self._dismissed.discard(peer_id)
        self._kept[peer_id] = self._tasks.spawn(self._stay_connected(peer_id, first))

    async def disconnect(self, names: Sequence[str]) -> None:
        """Hang up on the peer that has these ids, and stop dialling it."""
        tables = self._manager.peers, self._book, self._kept
        found = [name for name in names if any(name in table for table in tables)]
        if not found:
            raise NotFoundError(f"{names[0]} is neither connected nor being dialled; see `peers`")
        for peer_id in found:
            await self._dismiss(peer_id)  # First, since it needs no room on the disk.
            await self._book.remove(peer_id)

    # Peers that we only heard of.

    def is_missing(self, peer_id: str) -> bool:
        """Whether it has no connection at all. A tunnel would displace one to a room."""
        return peer_id != self._own_id and peer_id not in self._manager.peers

    def suggest(self, addresses: Suggestion, source: DiscoverySource) -> bool:
        """Dial a peer and stay while the connection lasts, if that is due. Says whether it was."""
        peer_id, backoff = addresses[0].id, self._backoffs.get(addresses)
        need = _DIRECT_PEER if direct_ones(addresses) else Need.NOTHING
        if (
            not self.has_slot_for(source)
            or addresses in self._suggested
            or (backoff is not None and backoff.retry_at > now())
            or peer_id == self._own_id
            or self._manager.connected(peer_id, need)
            or peer_id in self._dismissed
            or self._is_mere_room(peer_id)
            or self._manager.objection(peer_id, is_chosen=False)
        ):
            return False
        self._suggested.add(addresses)
        self._count_by_source[source] += 1
        self._tasks.spawn(self._seek(addresses, source))
        return True

    def has_slot_for(self, source: DiscoverySource) -> bool:
        return self._count_by_source[source] < source.max_peers

    async def until_slot_for(self, source: DiscoverySource) -> None:
        await self._slot_freed.until(lambda: self.has_slot_for(source))

    @asynccontextmanager
    async def visit(
        self,
        addresses: Sequence[HostAddress],
        nearest: Reach | None,
        *,
        in_passing: bool = False,
        need: Need = Need.FEEDS,
    ) -> AsyncIterator[Peer]:
        """A connection to a peer that others named, for a caller with its own plan of retries."""
        allowed: Addresses = tuple(addresses)
        if not self._manager.connected(addresses[0].id, need):
            if self._is_mere_room(addresses[0].id):
                raise NetworkError(f"{addresses[0].id} has been joined only as a room")
            await self._take_turn()
            allowed = await self._filter.resolve(addresses, nearest)
        async with self._manager.connection_to(
            allowed, is_chosen=False, in_passing=in_passing, need=need
        ) as peer:
            yield peer

    async def close(self) -> None:
        await self._tasks.close()

    def _is_mere_room(self, peer_id: str) -> bool:
        """The owner has said what that peer is for, and nobody else's word makes it more."""
        return peer_id in self._book and not self._book.is_listed_as_peer(peer_id)

    async def _stay_connected(self, peer_id: str, first: Addresses) -> None:
        manager, backoff = self._manager, Backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        while addresses := _in_order(first, self._book.addresses(peer_id)):
            need = Need.at(addresses)
            if manager.objection_for(peer_id, need) is not None:
                await manager.changed.until(lambda: not manager.objection_for(peer_id, need))  # noqa: B023
                backoff = Backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
            connected_at = None
            try:
                async with manager.connection_to(addresses) as peer:
                    connected_at = now()
                    self.errors.pop(peer_id, None)
                    await self._note_what_worked(peer, addresses)
                    await self._stay(peer_id, need, direct_ones(addresses))
            except EbtError as error:
                is_hopeless = isinstance(error, InvalidInputError)
                if self.errors.get(peer_id) != str(error):
                    log.warning("%s%s", error, "" if is_hopeless else " (will try again)")
                self.errors[peer_id] = str(error)
                if is_hopeless:
                    return
            backoff.ended(connected_at)
            await asyncio.sleep(backoff.retry_at - now())
        self.errors[peer_id] = "no transport of this node can dial its address"

    async def _stay(self, peer_id: str, need: Need, direct: Addresses) -> None:
        """While a connection meets the need. A tunnel gives way to a direct address that works."""
        manager, backoff = self._manager, Backoff(FIRST_DELAY_SECONDS, MAX_DIRECT_DELAY_SECONDS)
        best = need | Need.DIRECT if direct else need

        def lacks(wanted: Need) -> bool:
            return peer_id not in manager.peers or not manager.peers[peer_id].meets(wanted)

        while True:
            await manager.changed.until(partial(lacks, best))
            backoff.ended(None)  # To be in a tunnel is a direct dial's failure.
            if await manager.changed.within(backoff.retry_at - now(), partial(lacks, need)):
                return
            with suppress(EbtError):
                async with manager.connection_to(direct, need=best) as peer:
                    await self._note_what_worked(peer, direct)

    async def _note_what_worked(self, peer: Peer, addresses: Addresses) -> None:
        worked = peer.address
        if (
            worked in addresses
            and peer.id in self._book
            and self._book.best(peer.id) != str(worked)
        ):
            with suppress(StorageError):  # The order of the addresses only saves time.
                await self._book.promote(worked)

    def _stop_keeping(self, peer_id: str) -> None:
        self.errors.pop(peer_id, None)
        if (keeping := self._kept.pop(peer_id, None)) is not None:
            keeping.cancel()
            self._manager.unprotect(peer_id)

    async def _dismiss(self, peer_id: str) -> None:
        self._stop_keeping(peer_id)
        self._dismissed.add(peer_id)
        await self._manager.hang_up(peer_id)

    @asynccontextmanager
    async def _reach(self, addresses: Suggestion, nearest: Reach | None) -> AsyncIterator[Peer]:
        """A tunnel through a room that we attend names no host, so there is none to vet."""
        if hosts := [one for one in addresses if not isinstance(one, TunnelAddress)]:
            connecting = self.visit(hosts, nearest, need=_DIRECT_PEER)
        else:
            await self._take_turn()
            connecting = self._manager.connection_to(addresses, is_chosen=False)
        async with connecting as peer:
            yield peer

    async def _seek(self, addresses: Suggestion, source: DiscoverySource) -> None:
        connected_at, peers = None, self._manager.peers
        try:
            async with self._reach(addresses, source.nearest) as peer:
                connected_at = now()
                # Two of its addresses may have been suggested. It takes only one slot.
                if self._slot_of_peer.setdefault(peer.id, addresses) == addresses:
                    await self._manager.changed.until(lambda: peer.id not in peers)
                    del self._slot_of_peer[peer.id]
        except EbtError as error:
            log.debug("%s, known from %s, is not reached: %s", addresses[0].id, source.name, error)
        finally:
            backoff = self._backoffs.pop(addresses, Backoff(source.first_delay, source.max_delay))
            backoff.ended(connected_at)
            self._backoffs[addresses] = backoff
            if len(self._backoffs) > MAX_BACKOFFS:
                del self._backoffs[next(iter(self._backoffs))]
            self._suggested.remove(addresses)
            self._count_by_source[source] -= 1
            self._slot_freed.notify()

    async def _take_turn(self) -> None:
        if (wait := self._rate.take(self._rate.burst_seconds)) is None:
            raise NetworkError("too many dials are waiting")
        if wait:
            await asyncio.sleep(wait)


def _parse_all(texts: Sequence[str]) -> Addresses:
    return tuple(address for text in texts for address in parse_addresses(text))


def _in_order(first: Addresses, in_book: Sequence[PeerAddress]) -> Addresses:
    """Among those that come first too, the last that worked leads."""
    return tuple(dict.fromkeys([*(one for one in in_book if one in first), *first, *in_book]))
