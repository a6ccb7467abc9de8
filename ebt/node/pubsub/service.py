"""A node's topics: its routers, its subscriptions, and the transports beneath them."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import ConnectionInfo, check_message
from ebt_node.errors import InvalidMessageError, NetworkError, StorageError
from ebt_node.netproto.episub.frames import Contact
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.signing import Policy, Signer
from ebt_node.netproto.pubsub import PeerInfo, Protocol, TopicMessage
from ebt_node.node.config.pubsub_settings import topic_settings
from ebt_node.node.parts import Parts
from ebt_node.node.peers.address_filter import Hearsay
from ebt_node.node.pubsub.dialling import Dialler
from ebt_node.node.pubsub.driver import Driver, Hooks, Tally
from ebt_node.node.pubsub.libp2p import Libp2pConnections
from ebt_node.node.pubsub.peer_exchange import Exchange
from ebt_node.node.pubsub.routers import EpisubDriver, RpcDriver
from ebt_node.node.pubsub.ssb import SsbTopics
from ebt_node.node.pubsub.subscriptions import Audience, Subscription, TopicInfo
from ebt_node.node.pubsub.swarm import Swarm
from ebt_node.node.pubsub.validation import Judge, Validators
from ebt_node.node.pubsub.wires import Wire
from ebt_node.node.waiting import Signal, Tasks

# A loop of broadcasts lets the rest of the node run after this many.
BROADCASTS_PER_TURN = 32
# While it waits for subscribers, a broadcast renews its search this often.
SEEK_SECONDS = 5.0


class Hub:
    def __init__(self, parts: Parts, *, may_dial: bool) -> None:
        settings = self.settings = topic_settings(parts.config)
        table, connections = settings.table, parts.connections
        self.changed = Signal()
        self.tally = Tally()
        self._parts = parts
        self._may_dial = may_dial
        self._signer = Signer(parts.identity.signing_key, time.time_ns(), Policy(table.signing))
        self._audience = Audience()
        self._validators = Validators(parts.ledger, self._audience, table.validator_seconds)
        self._hearsay = Hearsay(dial_private=table.dial_private)
        self._tasks = Tasks()
        self._online = asyncio.Event()
        self._closed = False
        new_judge = partial(Judge, parts.ledger, Policy(table.signing), self._validators)
        blockers = parts.ledger.ebt.holdings.blockers
        self._hooks = Hooks(new_judge, self._on_accepted, self.changed, self.tally, blockers)
        self.rpc = RpcDriver(settings, self._signer.peer_id, self._hooks, self._on_suggestion)
        # The last one is that of the chosen router.
        self.drivers: list[Driver[Any]] = [self.rpc]
        self.dialler = Dialler(parts, self._hearsay, settings, may_dial=may_dial)
        self.libp2p = Libp2pConnections(parts, table, self.rpc)
        self.swarm = Swarm(parts, settings, self.dialler, self._hearsay, may_join=may_dial)
        self._exchange = Exchange(connections, self.libp2p, self.dialler, self._hearsay)
        ssb = SsbTopics(connections, self._hearsay, self._protocols, self._serve)
        connections.services += [ssb.attach, self.swarm.attach]

    async def start(self) -> None:
        """Call this once the node listens, since membership gives its address out."""
        address = self._parts.connections.swarm_address
        me = Contact(self._parts.identity.id, None if address is None else str(address))
        if self.settings.router == "episub":
            episub = EpisubDriver(self.settings, me, self._hooks, self.dialler, self._hearsay)
            self.drivers.append(episub)
        for topic in self.settings.table.relay:
            self._subscribe(topic)
        self._online.set()
        self.swarm.start(me)
        if self._may_dial:
            for peer in self.settings.direct:
                if isinstance(peer, Multiaddr):
                    self.libp2p.redialler.keep(peer)
                else:
                    self._parts.redialler.keep(peer)
            await self.libp2p.redialler.resume()

    async def close(self) -> None:
        self._closed = True
        self._audience.close()
        await self._exchange.close()
        await self.dialler.close()
        for topic in list(self.rpc.router.topics()):
            self._unsubscribe(topic)
        await self.swarm.close()
        await self.libp2p.close()
        await self._tasks.close()
        for driver in self.drivers:
            await driver.close()
        self.changed.notify()

    # Subscriptions.

    def enter(self, subscription: Subscription) -> None:
        self._check_open()
        if subscription.topic not in self.rpc.router.topics():
            self._subscribe(subscription.topic)
        self._audience.add(subscription)

    def exit(self, subscription: Subscription) -> None:
        topic = subscription.topic
        self._audience.remove(subscription)
        if topic not in self._audience.topics and topic not in self.settings.table.relay:
            self._unsubscribe(topic)

    def describe(self) -> list[TopicInfo]:
        described = []
        for topic in self.rpc.router.topics():
            links = [driver.router.links(topic) for driver in self.drivers]
            eager = [peer for one in links for peer in one.eager]
            lazy = [peer for one in links for peer in one.lazy]
            count = len(self._audience.topics.get(topic, ()))
            described.append(TopicInfo(topic, count, eager, lazy))
        return described

    def _subscribe(self, topic: str) -> None:
        for driver in self.drivers:
            driver.router.subscribe(topic, driver.now())
            driver.act()

    def _unsubscribe(self, topic: str) -> None:
        for driver in self.drivers:
            driver.router.unsubscribe(topic, driver.now())
            driver.act()

    # Messages.

    async def broadcast(
        self, topic: str, data: bytes, min_peers: int, timeout: float | None
    ) -> int:
        # Not afterwards, when a subscriber could leave before the caller has counted it.
        if (self.tally.broadcast + 1) % BROADCASTS_PER_TURN == 0:
            await asyncio.sleep(0)
        self._check_open()
        check_message(TopicMessage(topic, data), self.settings.table.max_data_bytes)
        if min_peers and self._count_audience(topic) < min_peers:
            await self._await_audience(topic, min_peers, timeout)
        message = self._signer.sign(topic, data)
        if self._validators.watch(topic):
            await self._validate_own(message)
        wires: list[Wire] = []
        for driver in self.drivers:
            published = driver.publish([message])
            wires += published.wires
        if published.delivered:
            self._audience.deliver(published.delivered)
        for wire in wires:
            if wire.outbox.should_wait():
                await wire.outbox.wait()
        self.tally.broadcast += 1
        return len(wires)

    async def _validate_own(self, message: TopicMessage) -> None:
        """Peers with the same validator would hold a rejected message against us."""
        (verdict,) = await self._validators.ask([message])
        self._check_open()
        if verdict is not Verdict.ACCEPT:
            raise InvalidMessageError(
                f"the validator of {message.topic!r} did not accept the message; it was not sent"
            )

    async def _await_audience(self, topic: str, wanted: int, timeout: float | None) -> None:
        def is_over() -> bool:
            return self._closed or self._count_audience(topic) >= wanted

        try:
            async with asyncio.timeout(timeout):
                while not is_over():
                    self.drivers[-1].seek(topic)
                    await self.changed.within(SEEK_SECONDS, is_over)
        except TimeoutError:
            raise NetworkError(
                f"{self._count_audience(topic)} of {wanted} subscribers to {topic!r} were found in"
                f" {timeout:g} s, so nothing was sent; connect to more, or ask for fewer"
            ) from None
        self._check_open()

    def _count_audience(self, topic: str) -> int:
        return sum(len(driver.audience(topic)) for driver in self.drivers)

    def _on_accepted(self, messages: Sequence[TopicMessage], source: object) -> None:
        """A node with two routers hands each one's messages to the other."""
        self.tally.accepted += len(messages)
        for driver in self.drivers:
            if driver is not source:
                driver.pass_on(messages)
        self._audience.deliver(messages)

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("the node is closed; use it inside `async with Node(...)`")

    # Links.

    async def _protocols(self, peer_id: str) -> list[Protocol]:
        await self._online.wait()
        # Only gossipsub knows of direct peers.
        is_direct = any(address.id == peer_id for address in self.settings.direct)
        drivers = [self.rpc] if is_direct else self.drivers[::-1]
        return [protocol for driver in drivers for protocol in driver.router.protocols]

    def _serve(self, wire: Wire, link: ConnectionInfo) -> None:
        """In a task of ours, so that what a peer sent just before it left is still read."""
        if self._closed:
            wire.channel.close()
            return
        chosen = next(one for one in self.drivers if link.protocol in one.router.protocols)
        for driver in self.drivers:
            if driver is not chosen and wire.peer in driver.wires:
                driver.wires[wire.peer].channel.close()
        self._tasks.spawn(chosen.serve(wire, link))

    def _on_suggestion(self, info: PeerInfo, speaker: Wire) -> None:
        self._exchange.consider(info, speaker)
