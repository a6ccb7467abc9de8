"""A node's topics: its routers, its subscriptions, and the streams beneath them."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import ConnectionInfo, check_message, check_topic
from ebt_node.config.pubsub_settings import TopicSettings
from ebt_node.errors import InvalidInputError, InvalidMessageError, NetworkError, StorageError
from ebt_node.netproto.episub.frames import Contact
from ebt_node.netproto.libp2p.signing import Policy, Signer
from ebt_node.netproto.pubsub import PeerInfo, Protocol, TopicMessage
from ebt_node.node.arguments import bytes_or_text, check_timeout, check_validator, whole_number
from ebt_node.node.peers.address_filter import AddressFilter
from ebt_node.node.peers.dial_scheduler import DialScheduler
from ebt_node.node.peers.libp2p import Libp2pConnected
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.ssb import SsbConnected
from ebt_node.node.pubsub.dialling import MemberDialler
from ebt_node.node.pubsub.driver import RouterDriver, TopicCounters
from ebt_node.node.pubsub.libp2p import Libp2pTopics
from ebt_node.node.pubsub.peer_exchange import follow_suggestion
from ebt_node.node.pubsub.routers import EpisubDriver, RpcDriver
from ebt_node.node.pubsub.ssb import SsbTopics
from ebt_node.node.pubsub.subscriptions import Subscribers, Subscription, TopicInfo, Validator
from ebt_node.node.pubsub.swarm import Swarm
from ebt_node.node.pubsub.validation import Report, ValidationQueue, Validators
from ebt_node.node.pubsub.wires import Wire
from ebt_node.node.runtime import Signal, Tasks
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.keys.identity import Identity
from ebt_node.storage.keys.verifiers import Verifiers

# A loop of broadcasts lets the rest of the node run after this many.
BROADCASTS_PER_TURN = 32
# While it waits for subscribers, a broadcast renews its search this often.
SEEK_SECONDS = 5.0


class PubSub:
    """Subscribes and broadcasts for apps, over one router or two."""

    def __init__(
        self,
        identity: Identity,
        settings: TopicSettings,
        holdings: Holdings,
        verifiers: Verifiers,
        manager: ConnectionManager,
        scheduler: DialScheduler,
        address_filter: AddressFilter,
        own_address: Callable[[], str | None],
        *,
        may_dial: bool,
    ) -> None:
        table = settings.table
        self.settings = settings
        self.changed = Signal()
        self.counters = TopicCounters()
        self.blockers: Mapping[str, Collection[str]] = holdings.blockers
        self.revoked: Collection[str] = holdings.members.revoked
        self._own_id = identity.id
        self._own_address = own_address
        self._verifiers = verifiers
        self._scheduler = scheduler
        self._filter = address_filter
        self._may_dial = may_dial
        self._signer = Signer(identity.signing_key, time.time_ns(), Policy(table.signing))
        self._subscribers = Subscribers()
        self._validators = Validators(holdings, self._subscribers, table.validator_seconds)
        self._tasks = Tasks()
        self._online = asyncio.Event()
        self._closed = False
        self.dialler = MemberDialler(
            manager, scheduler, address_filter, settings, self._is_claimed, may_dial=may_dial
        )
        self.rpc = RpcDriver(settings, self._signer.peer_id, self, self._on_suggestion)
        # The last one is that of the chosen router.
        self.drivers: list[RouterDriver[Any]] = [self.rpc]
        self.swarm = Swarm(identity.id, manager, self.dialler, settings, may_join=may_dial)
        self._ssb = SsbTopics(manager, address_filter, own_address, self._protocols, self._serve)
        self._libp2p = Libp2pTopics(manager, self.rpc, adapts_ids=table.adapts_ids)

    def start(self) -> None:
        """Call this once the node listens, since membership gives its address out."""
        me = Contact(self._own_id, self._own_address())
        if self.settings.router == "episub":
            self.drivers.append(EpisubDriver(self.settings, me, self, self.dialler))
        for topic in self.settings.table.relay:
            self._subscribe(topic)
        self._online.set()
        self.swarm.start(me)
        for addresses in self.settings.direct if self._may_dial else ():
            self._scheduler.keep(addresses[0].id, addresses)

    async def close(self) -> None:
        self._closed = True
        self._subscribers.close()
        for topic in list(self.rpc.router.topics()):
            self._unsubscribe(topic)
        await self.swarm.close()
        await self.dialler.close()
        await self._libp2p.close()
        await self._tasks.close()
        for driver in self.drivers:
            await driver.close()
        self.changed.notify()

    def warnings(self) -> list[str]:
        return self.swarm.warnings()

    def on_ssb_connected(self, event: SsbConnected) -> None:
        self._ssb.on_connected(event)
        self.swarm.on_connected(event)

    def on_libp2p_connected(self, event: Libp2pConnected) -> None:
        self._libp2p.on_connected(event)

    def rate_peer(self, names: Sequence[str], score: float) -> None:
        self.rpc.rate(names, score)

    # Subscriptions.

    def subscribe(self, topic: str, validator: Validator | None, buffer: int) -> Subscription:
        check_validator(validator)
        return Subscription(self, _topic(topic), validator, whole_number("buffer", buffer))

    def enter(self, subscription: Subscription) -> None:
        self._check_open()
        if subscription.topic not in self.rpc.router.topics():
            self._subscribe(subscription.topic)
        self._subscribers.add(subscription)

    def exit(self, subscription: Subscription) -> None:
        topic = subscription.topic
        self._subscribers.remove(subscription)
        if topic not in self._subscribers.topics and topic not in self.settings.table.relay:
            self._unsubscribe(topic)

    def describe(self) -> list[TopicInfo]:
        described = []
        for topic in self.rpc.router.topics():
            links = [driver.router.links(topic) for driver in self.drivers]
            eager = [peer for one in links for peer in one.eager]
            lazy = [peer for one in links for peer in one.lazy]
            count = len(self._subscribers.topics.get(topic, ()))
            described.append(TopicInfo(topic, count, eager, lazy))
        return described

    def _subscribe(self, topic: str) -> None:
        for driver in self.drivers:
            driver.subscribe(topic)

    def _unsubscribe(self, topic: str) -> None:
        for driver in self.drivers:
            driver.unsubscribe(topic)

    # Messages.

    async def broadcast(
        self, topic: str, data: bytes | str, min_peers: int, timeout: float | None
    ) -> int:
        if timeout is not None:
            check_timeout(timeout)
        whole_number("min_peers", min_peers, 0)
        topic, data = _topic(topic), _payload(data)
        # Yield before sending. Afterwards, a subscriber could leave before it is counted.
        if (self.counters.broadcast + 1) % BROADCASTS_PER_TURN == 0:
            await asyncio.sleep(0)
        self._check_open()
        check_message(TopicMessage(topic, data), self.settings.table.max_data_bytes)
        if min_peers and self._count_audience(topic) < min_peers:
            await self._await_audience(topic, min_peers, timeout)
        message = self._signer.sign(topic, data)
        if self._validators.has_any(topic):
            await self._validate_own(message)
        wires: list[Wire] = []
        for driver in self.drivers:
            published = driver.publish([message])
            wires += published.wires
        if published.delivered:
            self._subscribers.deliver(published.delivered)
        for wire in wires:
            if wire.outbox.should_wait():
                await wire.outbox.wait()
        self.counters.broadcast += 1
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

    def new_validation(self, report: Report) -> ValidationQueue:
        policy = Policy(self.settings.table.signing)
        return ValidationQueue(self._verifiers, policy, self._validators, report)

    def on_accepted(self, messages: Sequence[TopicMessage], source: object) -> None:
        """A node with two routers hands each one's messages to the other."""
        self.counters.accepted += len(messages)
        for driver in self.drivers:
            if driver is not source:
                driver.pass_on(messages)
        self._subscribers.deliver(messages)

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("the node is closed; use it inside `async with Node(...)`")

    # Links.

    async def _protocols(self, peer_id: str) -> list[Protocol]:
        await self._online.wait()
        # Only gossipsub knows of direct peers.
        is_direct = any(addresses[0].id == peer_id for addresses in self.settings.direct)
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
        self._tasks.spawn(wire.metered(chosen.serve(wire, link)))

    def _on_suggestion(self, info: PeerInfo, speaker: Wire) -> None:
        if self._may_dial and not self._closed:
            follow_suggestion(self._scheduler, self._filter, info, speaker)

    def _is_claimed(self, peer_id: str, by: object) -> bool:
        members: list[Swarm | EpisubDriver] = [
            self.swarm,
            *(one for one in self.drivers if isinstance(one, EpisubDriver)),
        ]
        return any(member.claim(peer_id) for member in members if member is not by)


def _topic(topic: object) -> str:
    if not isinstance(topic, str):
        raise InvalidInputError(f"the topic must be text, not {type(topic).__name__}")
    check_topic(topic)
    return topic


def _payload(data: object) -> bytes:
    data = bytes_or_text(data)
    if isinstance(data, bytes):
        return data
    try:
        return data.encode()
    except UnicodeEncodeError:
        raise InvalidInputError("the text is not valid Unicode; send it as bytes") from None
