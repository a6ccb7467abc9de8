"""Listens, dials, and keeps one connection to each peer."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.interfaces import dialable_hosts, is_every_interface, is_loopback
from ebt_node.netproto.ssb import ping, transport
from ebt_node.netproto.ssb.address import Address, parse_caps, parse_host_port
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.node.config.settings import DEFAULT_PORT, Config
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.peer import Peer, Service, Traffic
from ebt_node.node.peers.rivals import old_one_stays
from ebt_node.node.waiting import Tasks, log
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

PING_SECONDS = 60.0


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
        # Whether a peer that the allow list lacks is let in all the same, as one that was invited.
        self.is_member: Callable[[str], bool] = lambda _: False
        # Whether a key is an invite's. Its connections go to `reception`, whatever the allow list.
        self.is_guest: Callable[[str], bool] = lambda _: False
        self.reception: Callable[[Connection], object] = Connection.close
        # Where we listen.
        self.bound: tuple[str, int] | None = None
        # Where swarms are told to find us. If it names every interface, each member puts in the
        # host at which it sees us, which is right even behind a NAT.
        self.swarm_address: Address | None = None
        self._listener: transport.Listener | None = None
        self._dials: dict[Address, asyncio.Task[Peer | NetworkError]] = {}
        # How many callers wait for each of those.
        self._callers: Counter[asyncio.Task[Peer | NetworkError]] = Counter()
        self._dialling = Tasks()
        self._watchers: set[asyncio.Task[None]] = set()
        self._closed = False
        # Of the connections that have ended.
        self._past = Traffic()
        ledger.reactions.append(self._drop_unwelcome)

    @property
    def address(self) -> Address | None:
        """Where others can dial us. It follows the machine from one network to another."""
        return next(iter(self.addresses()), None)

    @property
    def admits_everyone(self) -> bool:
        """No allow list and no block is known, so no peer needs to be judged."""
        return self.allow is None and not self._ledger.ebt.holdings.blockers

    def addresses(self) -> list[Address]:
        """One for each of the machine's networks that we listen on, best first."""
        if self.bound is None or (given := self.swarm_address) is None:
            return []
        host = self.bound[0] if is_every_interface(given.host) else given.host
        return [replace(given, host=one) for one in dialable_hosts(host)]

    async def listen(self, place: str) -> None:
        host, port = parse_host_port(place, DEFAULT_PORT)
        self._listener = await transport.listen(
            host,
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
        self.swarm_address = Address(host, port or self._listener.port, self._identity.public_key)

    def warnings(self) -> list[str]:
        host = self.bound and self.bound[0]
        if host and is_every_interface(host) and is_loopback(dialable_hosts(host)[0]):
            return ["this machine is on no network, so only its own programs can dial this node"]
        return []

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
        self._callers[dialling] += 1
        try:
            await asyncio.wait([dialling])
        finally:
            # A caller that is cancelled harms no other, and the dial ends when the last has left.
            self._callers[dialling] -= 1
            if not self._callers[dialling]:
                del self._callers[dialling], self._dials[address]
                dialling.cancel()
        outcome = NetworkError("the node is closed") if dialling.cancelled() else dialling.result()
        if isinstance(outcome, NetworkError):
            raise outcome
        return outcome

    def register(self, peer: Peer) -> Peer:
        """Start to serve a new connection. Returns the one that stays, if the peer has two."""
        connection, rival = peer.connection, self.peers.get(peer.id)
        connection.start(peer.calls, peer.streams)
        watcher = asyncio.create_task(self._watch(peer))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        is_lower = self._identity.id < peer.id
        if self._closed or (
            rival and old_one_stays(rival.connection, rival.since, connection, is_lower)
        ):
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

    async def hang_up(self, peer: Peer) -> None:
        peer.connection.close()
        await self._ledger.changed.until(lambda: self.peers.get(peer.id) is not peer)

    def objection(self, peer_id: str) -> str | None:
        """Why we talk to no peer with this id."""
        if self._blocks(peer_id):
            return "you block it; unblock it first"
        if not (self.allow is None or peer_id in self.allow or self.is_member(peer_id)):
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
            return self.register(Peer(connection, address))
        except NetworkError as error:
            self._ledger.note_error(address.id, None, error)
            return error

    def _accept(self, connection: Connection) -> None:
        connection.share(self.budget)
        if self.is_guest(connection.remote_id):
            self.reception(connection)
        else:
            self.register(Peer(connection, None))

    def _admits(self, key: bytes) -> bool:
        peer_id = ids.feed_id(key)
        if self.is_guest(peer_id):
            return not self._blocks(peer_id)
        return self.objection(peer_id) is None

    def _blocks(self, peer_id: str) -> bool:
        return self._ledger.ebt.holdings.blocks(self._identity.id, peer_id)

    def _is_self(self, address: Address) -> bool:
        if self.bound is None or address.id != self._identity.id:
            return False
        local = ("localhost", "127.0.0.1", "::1", *dialable_hosts(self.bound[0]))
        is_local = address.host in local or is_every_interface(address.host)
        return address == self.address or (is_local and address.port == self.bound[1])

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

    def _drop_unwelcome(self) -> None:
        """Hang up on each peer that would not be let in now."""
        if self.admits_everyone:
            return
        blockers = self._ledger.ebt.holdings.blockers
        for peer in self.peers.values():
            key = peer.connection.remote_id
            if self.allow is not None or key in blockers or peer.alias in blockers:
                if self._blocks(key) or self._blocks(peer.id):
                    peer.connection.close(NetworkError("you block this peer"))
                elif self.objection(key) is not None:
                    peer.connection.close(NetworkError("it is not on the allow list"))
