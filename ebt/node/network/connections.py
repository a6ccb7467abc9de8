"""Listens, dials, and keeps one connection to each peer."""

import asyncio
import time
from collections.abc import Callable

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.ssb import ping, transport
from ebt_node.netproto.ssb.address import Address, parse_caps, parse_host_port
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.node.config import DEFAULT_PORT, Config
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.network.peer import Peer, Service, Traffic
from ebt_node.node.waiting import Tasks, log
from ebt_node.storage import ids
from ebt_node.storage.identity import Identity

PING_SECONDS = 60.0
# Two peers that dial each other within this time are taken to have crossed.
CROSSING_SECONDS = 5.0
_EVERY_INTERFACE = ("", "0.0.0.0", "::")


class Connections:
    def __init__(self, identity: Identity, config: Config, ledger: Ledger) -> None:
        self._identity = identity
        self._config = config
        self._ledger = ledger
        self.caps = parse_caps(config.caps)
        # The only peers that we talk to. None is everyone.
        self.allow = config.allow
        self.budget = Budget(config.limits.max_buffered_bytes)
        self.peers: dict[str, Peer] = {}
        self.services: list[Service] = []
        # Each may let in a key that the allow list lacks, such as that of an invite.
        self.guests: list[Callable[[str], bool]] = []
        # Takes over a visitor that is no peer, such as an invite's key, and then returns True.
        self.reception: Callable[[Connection], bool] = lambda _: False
        # Where we listen, and where others are told to find us.
        self.bound: tuple[str, int] | None = None
        self.address: Address | None = None
        self._listener: transport.Listener | None = None
        self._dials: dict[Address, asyncio.Task[Peer | NetworkError]] = {}
        self._dialling = Tasks()
        self._watchers: set[asyncio.Task[None]] = set()
        self._closed = False
        # Of the connections that have ended.
        self._past = Traffic()
        ledger.reactions.append(self._drop_blocked)

    async def listen(self, place: str) -> None:
        host, port = parse_host_port(place, DEFAULT_PORT)
        self._listener = await transport.listen(
            host or "0.0.0.0",
            port,
            self._identity.signing_key,
            self.caps,
            admit=self._admits,
            on_connection=self._accept,
            limits=self._config.limits,
        )
        self.bound = host, port = host, self._listener.port
        if self._config.external is not None:
            host, port = parse_host_port(self._config.external, port)
        self.address = Address(host or "0.0.0.0", port, self._identity.public_key)

    async def dial(self, address: Address) -> Peer:
        """The connection to that peer, made now if there is none."""
        peer = await self.dial_in_passing(address)
        peer.lasting.set()
        return peer

    async def dial_in_passing(self, address: Address) -> Peer:
        """As `dial`, but no clocks are exchanged until the peer's `lasting` is set."""
        if (peer := self.peers.get(address.id)) is not None and not peer.connection.closed:
            return peer
        if self._is_self(address):
            raise InvalidInputError("that is this node's own address; give another peer's")
        if (reason := self.objection(address.id)) is not None:
            raise NetworkError(f"will not connect to {address.id}: {reason}")
        if address not in self._dials:
            self._dials[address] = self._dialling.spawn(self._dial(address))
        dialling = self._dials[address]
        await asyncio.wait([dialling])  # Others may wait too, so one caller cannot cancel it.
        outcome = NetworkError("the node is closed") if dialling.cancelled() else dialling.result()
        if isinstance(outcome, NetworkError):
            raise outcome
        return outcome

    async def hang_up(self, peer: Peer) -> None:
        peer.connection.close()
        await self._ledger.changed.until(lambda: self.peers.get(peer.id) is not peer)

    def objection(self, peer_id: str) -> str | None:
        """Why we talk to no peer with this id."""
        if self._ledger.ebt.holdings.blocks(self._identity.id, peer_id):
            return "you block it; unblock it first"
        if self.allow is not None and peer_id not in self.allow:
            return "it is not on the allow list; add it there"
        return None

    def traffic(self) -> Traffic:
        """With all peers, since the node started."""
        return self._past.plus(*(peer.traffic() for peer in self.peers.values()))

    async def close(self) -> None:
        self._closed = True
        await self._dialling.close()
        for peer in self.peers.values():
            peer.connection.close()
        if self._listener is not None:
            await self._listener.close()
        if self._watchers:
            await asyncio.wait(self._watchers)

    async def _dial(self, address: Address) -> Peer | NetworkError:
        try:
            key, limits = self._identity.signing_key, self._config.limits
            connection = await transport.dial(address, key, self.caps, limits)
            connection.share(self.budget)
            return self._register(connection, address)
        except NetworkError as error:
            self._ledger.note_error(address.id, None, error)
            return error
        finally:
            del self._dials[address]

    def _accept(self, connection: Connection) -> None:
        connection.share(self.budget)
        if not self.reception(connection):
            self._register(connection, None)

    def _admits(self, key: bytes) -> bool:
        peer_id = ids.feed_id(key)
        return self.objection(peer_id) is None or any(admits(peer_id) for admits in self.guests)

    def _is_self(self, address: Address) -> bool:
        if self.address is None or self.bound is None or address.id != self._identity.id:
            return False
        local = (*_EVERY_INTERFACE, "localhost", "127.0.0.1", "::1", self.bound[0])
        return address == self.address or (address.host in local and address.port == self.bound[1])

    def _register(self, connection: Connection, address: Address | None) -> Peer:
        peer = Peer(connection, address)
        rival = self.peers.get(peer.id)
        connection.start(peer.calls, peer.streams)
        watcher = asyncio.create_task(self._watch(peer))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if self._closed or (rival is not None and self._outranks(rival, connection)):
            connection.close()
            return rival or peer
        if rival is not None:
            rival.connection.close()
        self.peers[peer.id] = peer
        log.info("connected to %s at %s", peer.id, connection.remote_host)
        peer.streams[ping.PING] = ping.answer_pings
        for service in self.services:
            service(peer)
        if connection.dialled:
            peer.tasks.spawn(ping.keep_alive(connection, PING_SECONDS))
        self._ledger.react()
        return peer

    def _outranks(self, old: Peer, new: Connection) -> bool:
        """A newer connection wins, since the old may be dead. If two cross, the lower id's does."""
        crossed = old.connection.dialled != new.dialled and not old.connection.closed
        if not crossed or time.time() - old.since > CROSSING_SECONDS:
            return False
        return old.connection.dialled == (self._identity.id < old.id)

    async def _watch(self, peer: Peer) -> None:
        connection = peer.connection
        await connection.wait_closed()
        await peer.tasks.close()
        self._past = self._past.plus(peer.traffic())
        if self.peers.get(peer.id) is peer:
            del self.peers[peer.id]
            log.info("disconnected from %s: %s", peer.id, connection.error or "goodbye")
            if connection.error is not None:
                self._ledger.note_error(peer.id, None, connection.error)
        self._ledger.react()

    def _drop_blocked(self) -> None:
        blockers = self._ledger.ebt.holdings.blockers
        for peer_id in self.peers.keys() & blockers.keys():
            if self._identity.id in blockers[peer_id]:
                self.peers[peer_id].connection.close(NetworkError("you block this peer"))
