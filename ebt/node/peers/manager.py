"""The one table of connections, for every transport.

The rules that it keeps:
- A peer has at most one connection. Both ends choose the same one of two, and prefer a direct one.
- A connection that we dialled lasts only while someone protects it, so none can be leaked.
- No connection outlasts an objection of the gater, or the silence of its peer.

It never dials by itself. The dial scheduler decides when to try again.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from ebt_node.config.settings import parse_key_name
from ebt_node.errors import NetworkError
from ebt_node.netproto.addresses import Addresses, PeerAddress, direct_ones, tunnels_last
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.sockets import Turn
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.node.events import Emit, Event
from ebt_node.node.peers import liveness
from ebt_node.node.peers.dial import Dial
from ebt_node.node.peers.gater import Gater
from ebt_node.node.peers.peer import Need, Peer, PeerFailed, Traffic
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.peers.transport import Transport
from ebt_node.node.runtime import Signal, Tasks, at_most, count_down, log, now
from ebt_node.storage.keys import ids

# Two peers that dial each other within this time are taken to have crossed.
CROSSING_SECONDS = 5.0
# How long a connection that the owner is about to use gets to show that it is alive.
CHECK_SECONDS = 2.0
# How long a node that closes keeps its rooms, for the goodbyes in their tunnels.
GOODBYE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class GuestArrived(Event):
    """Someone has connected with an invite's key. The handler must `register` or close it."""

    peer: SsbPeer


@dataclass(frozen=True, slots=True)
class StrangerArrived(Event):
    """Someone who is no member has connected to our room. The handler must close it in time."""

    peer: SsbPeer


class ConnectionManager:
    """Listens, dials, and keeps one live connection to each peer that the gater lets in."""

    def __init__(
        self,
        own_id: str,
        transports: Sequence[Transport],
        gater: Gater,
        limits: TransportLimits,
        emit: Emit,
    ) -> None:
        self._own_id = own_id
        self._transports = list(transports)
        self._gater = gater
        self._limits = limits
        self._emit = emit
        self._dials: dict[str, Dial] = {}
        self._protected: Counter[str] = Counter()
        self._tasks = Tasks()
        # One for each connection that has not been released, whether or not it is in the table.
        self._watchers = Tasks()
        self._closed = False
        self._past_traffic = Traffic()
        self.budget = Budget(limits.max_buffered_bytes)
        self.peers: dict[str, Peer] = {}
        # Fires when a peer comes or goes, and when the gater's answers may have changed.
        self.changed = Signal()
        # Takes whoever dials in with our own key, and must `register` or close it.
        self.on_own_key: Callable[[SsbPeer], object] = self.register

    def add_transport(self, transport: Transport) -> None:
        """For one that needs the manager itself, as tunnels do. Call it before `listen`."""
        self._transports.append(transport)

    def transport_for(self, address: PeerAddress) -> Transport:
        for transport in self._transports:
            if transport.can_dial(address):
                return transport
        raise NetworkError(f"no transport of this node can dial {address}")

    async def listen(self) -> None:
        self._tasks.spawn(liveness.drop_silent_peers(self.peers, self._limits.silent_seconds))
        for transport in self._transports:
            await transport.listen(self._accept)

    def ssb_addresses(self) -> list[str]:
        """Where SSB peers can dial us, best first."""
        every = (address for transport in self._transports for address in transport.addresses())
        return [str(address) for address in every if ids.is_feed_id(address.id)]

    def connected(self, peer_id: str, need: Need = Need.FEEDS) -> Peer | None:
        peer = self.peers.get(peer_id)
        return peer if peer and not peer.connection.closed and peer.meets(need) else None

    def objection(self, peer_id: str, *, is_chosen: bool = True) -> str | None:
        """Why we would not dial this peer. It is chosen if the owner gave its address."""
        key, is_vouched = parse_key_name(peer_id), ids.is_feed_id(peer_id)
        return self._gater.objection(key, is_vouched=is_vouched, is_chosen=is_chosen)

    def objection_for(self, peer_id: str, need: Need, *, is_chosen: bool = True) -> str | None:
        """The same for a connection that may be only for tunnels."""
        if Need.FEEDS in need:
            return self.objection(peer_id, is_chosen=is_chosen)
        return self._gater.objection_to_room(peer_id)

    def traffic(self) -> Traffic:
        """With all SSB peers, since the node started."""
        ssb_peers = (peer for peer in self.peers.values() if isinstance(peer, SsbPeer))
        return self._past_traffic.plus(*map(Peer.traffic, ssb_peers))

    def warnings(self) -> list[str]:
        most = self._limits.max_connections
        ssb_peers = (peer for peer in self.peers.values() if isinstance(peer, SsbPeer))
        if sum(not peer.connection.dialled for peer in ssb_peers) < most:
            return []
        return [
            f"{most:,} peers have dialled in, so more are refused; raise limits.max_connections"
        ]

    @asynccontextmanager
    async def connection_to(
        self,
        addresses: Addresses,
        *,
        is_chosen: bool = True,
        in_passing: bool = False,
        check: bool = False,
        need: Need | None = None,
    ) -> AsyncIterator[Peer]:
        """The connection to a peer, dialled now if there is none, and protected meanwhile.

        One that is made `in_passing` exchanges no clocks until `may_replicate` is set. With
        `check`, a connection that is there already must show that it is alive, or is replaced.
        `need` is by default what the addresses are for.
        """
        peer_id, need = addresses[0].id, need or Need.at(addresses)
        is_chosen &= Need.FEEDS in need
        dial = partial(self._dial, tunnels_last(addresses), need, is_chosen)
        async with self.protecting(peer_id):
            peer = self.connected(peer_id, need)
            if peer is None or (check and not await self._is_alive(peer)):
                peer = await self._tasks.run(dial(instead_of=peer))
            if not peer.meets(need):  # The dial was shared with a caller that has other needs.
                peer = await self._tasks.run(dial(instead_of=None))
            if not peer.meets(need):
                raise NetworkError(f"another connection with {peer_id} came between; try again")
            peer.is_chosen |= is_chosen
            if not in_passing and Need.FEEDS in need:
                peer.may_replicate.set()
            yield peer

    @asynccontextmanager
    async def protecting(self, peer_id: str) -> AsyncIterator[None]:
        """As `protect`, for a block. If that was the last protection, it waits for the hang-up."""
        self.protect(peer_id)
        try:
            yield
        finally:
            if (ended := self.unprotect(peer_id)) is not None:
                await self.changed.until(lambda: self.peers.get(peer_id) is not ended)

    @asynccontextmanager
    async def unmanaged_connection(self, addresses: Addresses) -> AsyncIterator[Peer]:
        """A connection that is in no table and serves nothing, as for redeeming an invite."""
        self._check_may_dial(addresses[0].id, Need.at(addresses), is_chosen=True)
        made: list[Peer] = []

        async def attempt(address: PeerAddress, turn: Turn) -> Peer:
            made.append(await self.transport_for(address).dial(address, turn))
            return made[-1]

        try:
            yield await self._tasks.run(Dial(self._tasks).reach(tunnels_last(addresses), attempt))
        finally:
            for peer in made:
                peer.connection.close()
            for peer in made:
                await peer.connection.wait_closed()

    def protect(self, peer_id: str) -> None:
        """Keep the connections that we dial to this peer, until `unprotect`. Calls are counted."""
        self._protected[peer_id] += 1

    def unprotect(self, peer_id: str) -> Peer | None:
        """Returns the peer, if this hangs up on it. One that dialled us is left alone."""
        count_down(self._protected, peer_id)
        peer = self.peers.get(peer_id)
        if peer is None or peer_id in self._protected or not peer.connection.dialled:
            return None
        peer.connection.close()
        return peer

    async def hang_up(self, peer_id: str) -> None:
        if (peer := self.peers.get(peer_id)) is not None:
            peer.connection.close()
            await self.changed.until(lambda: self.peers.get(peer_id) is not peer)

    def register(self, peer: Peer) -> Peer:
        """Serve a new connection. Returns the one that stays, if the peer has two."""
        connection, rival = peer.connection, self.connected(peer.id, Need.NOTHING)
        connection.share(self.budget)
        is_unwanted = self._closed or (connection.dialled and peer.id not in self._protected)
        stays = not (is_unwanted or (rival and self._old_one_stays(rival, peer)))
        self._watchers.spawn(self._watch(peer, is_served=stays))
        if not stays:
            connection.close()
            return rival or peer
        if rival is not None:
            rival.connection.close()
            if rival.may_replicate.is_set():
                peer.may_replicate.set()
        self.peers[peer.id] = peer
        place = connection.remote_host or "no host"
        way = f"through the room {peer.through_room}" if peer.through_room else f"at {place}"
        log.info("connected to %s %s", peer.id, way)
        peer.start(self._emit)
        self._hang_up_if_unwelcome(peer)  # It may have been blocked during the handshake.
        self._notify(peer.id)
        return peer

    def mark_only_tunnels(self, peer: Peer) -> None:
        """A peer that dialled us has said so. Whoever wants its feeds must dial it."""
        peer.only_tunnels = True
        self._notify(peer.id)

    def enforce_gater(self, _: Event) -> None:
        """Hang up on each peer that would not be let in now."""
        for peer in self.peers.values():
            self._hang_up_if_unwelcome(peer)
        self.changed.notify()

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        tunnelled = [peer.connection for peer in self.peers.values() if peer.through_room]
        for connection in tunnelled:
            connection.close()
        await at_most(GOODBYE_SECONDS, asyncio.gather(*(one.wait_closed() for one in tunnelled)))
        for peer in self.peers.values():
            peer.connection.close()
        for transport in self._transports:
            await transport.close()
        while self._watchers:
            await self._watchers.wait()

    def _accept(self, peer: Peer) -> None:
        peer.connection.share(self.budget)
        if not isinstance(peer, SsbPeer):
            self.register(peer)
        elif peer.key == self._own_id:
            self.on_own_key(peer)
        elif self._gater.is_invite(peer.key):
            self._emit(GuestArrived(peer))
        elif self._gater.is_stranger(peer.key):
            self._emit(StrangerArrived(peer))
        else:
            self.register(peer)

    async def _is_alive(self, peer: Peer) -> bool:
        # While the peer could take a new connection for a crossing one, it might keep the old.
        # Its end of the old one opened later than ours, hence the second more.
        until = peer.connected_at + CROSSING_SECONDS + 1
        crossing = 0 if peer.connection.dialled else until - now()
        return await liveness.shows_life_within(peer, max(CHECK_SECONDS, crossing))

    async def _dial(
        self, addresses: Addresses, need: Need, is_chosen: bool, instead_of: Peer | None
    ) -> Peer:
        peer_id = addresses[0].id
        self._check_may_dial(peer_id, need, is_chosen=is_chosen)
        present = self.connected(peer_id, Need.NOTHING)
        if present and present.only_tunnels and not (addresses := direct_ones(addresses)):
            raise NetworkError(
                f"one of {peer_id} and this node is the other's room, so they cannot meet in a"
                " tunnel; `connect` to the room's plain address"
            )
        heard = instead_of and instead_of.connection.bytes_in

        def existing() -> Peer | None:
            """The connection that failed its check may yet answer, on a slow link."""
            peer = self.connected(peer_id, need)
            return (
                None if peer and peer is instead_of and peer.connection.bytes_in == heard else peer
            )

        async def attempt(address: PeerAddress, turn: Turn) -> Peer:
            peer = await self.transport_for(address).dial(address, turn)
            peer.is_chosen |= is_chosen
            if Need.FEEDS not in need:
                peer.only_tunnels = True
                peer.is_outsider = self.objection(peer_id, is_chosen=False) is not None
            if instead_of is not None:
                instead_of.connection.abort(NetworkError("it did not answer, and was replaced"))
            return self.register(peer)

        dial = self._dials.setdefault(peer_id, Dial(self._tasks, existing))
        try:
            return await dial.reach(addresses, attempt)
        except NetworkError as error:
            self._emit(PeerFailed(peer_id, None, str(error)))
            raise
        finally:
            if dial.is_idle:
                del self._dials[peer_id]

    def _check_may_dial(self, peer_id: str, need: Need, *, is_chosen: bool) -> None:
        if (reason := self.objection_for(peer_id, need, is_chosen=is_chosen)) is not None:
            raise NetworkError(f"will not connect to {peer_id}: {reason}")

    def _old_one_stays(self, old: Peer, new: Peer) -> bool:
        """A newer connection wins, since the old may be dead.

        If two cross, one that is inside a tunnel or only for tunnels gives way. Otherwise the
        lower id's wins. No tunnel ever replaces a room's link, which would be dialled again.
        """
        if old.only_tunnels and new.through_room is not None:
            return True
        if now() - old.connected_at > CROSSING_SECONDS:
            return False
        if (old.through_room is None) != (new.through_room is None):
            return old.through_room is None
        if old.connection.dialled == new.connection.dialled or old.only_tunnels > new.only_tunnels:
            return False
        return old.connection.dialled == new.has_higher_id_than(self._own_id)

    def _hang_up_if_unwelcome(self, peer: Peer) -> None:
        if peer.is_outsider:
            reason = self._gater.objection_to_room(peer.key)
        else:
            reason = self._gater.objection(
                peer.key, is_vouched=peer.is_vouched, is_chosen=peer.is_chosen
            )
        if reason is None and isinstance(peer, SsbPeer) and peer.id != peer.key:
            reason = self._gater.objection(peer.id)  # A guest goes by an id of its own.
        if reason is not None:
            peer.connection.abort(NetworkError(reason))  # A goodbye would follow what is queued.

    def _notify(self, peer_id: str) -> None:
        self.changed.notify()
        if (dial := self._dials.get(peer_id)) is not None:
            dial.changed.notify()

    async def _watch(self, peer: Peer, *, is_served: bool) -> None:
        connection = peer.connection
        await connection.wait_closed()
        await peer.tasks.close()
        if isinstance(peer, SsbPeer):
            self._past_traffic = self._past_traffic.plus(peer.traffic())
        if self.peers.get(peer.id) is peer:
            del self.peers[peer.id]
            log.info("disconnected from %s: %s", peer.id, connection.error or "goodbye")
            if connection.error is not None:
                self._emit(PeerFailed(peer.id, None, str(connection.error)))
        self._notify(peer.id)
        if is_served:
            peer.stop(self._emit)
