"""Makes the SSB connections that membership asks for, and closes them once nobody wants them."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakSet

from ebt_node.errors import EbtError, NetworkError
from ebt_node.netproto.ssb.address import Address, parse_address
from ebt_node.node.config.pubsub_settings import TopicSettings
from ebt_node.node.parts import Parts
from ebt_node.node.peers.address_filter import Hearsay
from ebt_node.node.peers.peer import Peer
from ebt_node.node.waiting import Tasks, log

# Peers' frames cause these dials, so their rate is bounded.
DIALS_PER_SECOND = 16
DIAL_BURST = 64
# Most connections serve one ping or shuffle. One that outlives this many timeouts replicates feeds.
PROBATION_TIMEOUTS = 3

# Asked with a peer's id. True if it takes the connection over, and will release it in its turn.
Claimant = Callable[[str], bool]


class Dialler:
    def __init__(
        self, parts: Parts, hearsay: Hearsay, settings: TopicSettings, *, may_dial: bool
    ) -> None:
        self.claimants: list[Claimant] = []
        self._parts = parts
        self._hearsay = hearsay
        # The owner's own addresses, which need no vetting.
        self._chosen = settings.seeds
        self._probation = PROBATION_TIMEOUTS * settings.table.membership.timeout
        self._may_dial = may_dial
        self._tasks = Tasks()
        self._made: WeakSet[Peer] = WeakSet()
        # The peers that were released while a dial was under way, and one entry for each dial.
        self._unwanted: set[str] = set()
        self._pending: list[str] = []
        self._next_slot = 0.0
        # The last failure of each chosen address, so that the log says it once.
        self.errors: dict[Address, str] = {}

    def dial(self, text: str, done: Callable[[Peer | None], object]) -> None:
        """`done` gets the connected peer, or None. It is not called before this returns."""
        address = parse_address(text)
        self._unwanted.discard(address.id)
        self._pending.append(address.id)
        self._tasks.spawn(self._dial(address, done))

    def release(self, peer_id: str, by: Claimant | None = None) -> None:
        if peer_id in self._pending:
            self._unwanted.add(peer_id)
        peer = self._parts.connections.peers.get(peer_id)
        if peer is None or peer not in self._made or self._parts.redialler.is_wanted(peer_id):
            return
        if not any(claim(peer_id) for claim in self.claimants if claim != by):
            peer.connection.close()

    def refused(self, peer: Peer, cause: str) -> None:
        """The peer was reached, but does not speak the protocol."""
        if peer.address is not None and not peer.connection.closed:
            self._report(peer.address, cause)
        self.release(peer.id)

    async def take_turn(self) -> None:
        """Wait until one more dial on a peer's word is allowed."""
        if not self._may_dial:
            raise NetworkError("this node dials nobody by itself")
        now = self._parts.ledger.now()
        slot = max(self._next_slot, now - DIAL_BURST / DIALS_PER_SECOND)
        if slot > now + DIAL_BURST / DIALS_PER_SECOND:
            raise NetworkError("too many dials are waiting")
        self._next_slot = slot + 1 / DIALS_PER_SECOND
        if slot > now:
            await asyncio.sleep(slot - now)

    async def close(self) -> None:
        await self._tasks.close()

    async def _dial(self, address: Address, done: Callable[[Peer | None], object]) -> None:
        peer = None
        try:
            peer = await self._connect(address)
        except EbtError as error:
            self._report(address, str(error))
        self._pending.remove(address.id)
        if address.id not in self._unwanted:
            done(peer)
        elif address.id not in self._pending:
            self._unwanted.remove(address.id)
            self.release(address.id)

    async def _connect(self, address: Address) -> Peer:
        connections = self._parts.connections
        if not self._is_connected(address.id):
            await self.take_turn()
            if address not in self._chosen:
                address = replace(address, host=await self._hearsay.resolve(address.host))
        is_ours = not self._is_connected(address.id)
        peer = await connections.dial_in_passing(address)
        if is_ours and peer.connection.dialled:
            self._made.add(peer)
            peer.tasks.spawn(self._keep_if_it_lasts(peer))
        return peer

    async def _keep_if_it_lasts(self, peer: Peer) -> None:
        await asyncio.sleep(self._probation)
        peer.lasting.set()

    def _is_connected(self, peer_id: str) -> bool:
        peer = self._parts.connections.peers.get(peer_id)
        return peer is not None and not peer.connection.closed

    def _report(self, address: Address, cause: str) -> None:
        if address not in self._chosen:
            log.debug("%s", cause)
        elif self.errors.get(address) != cause:
            self.errors[address] = cause
            log.warning("cannot join through %s: %s (will try again)", address.id, cause)
