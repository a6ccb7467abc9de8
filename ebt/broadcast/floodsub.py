"""Floodsub: every new message goes to every subscriber. Gossipsub and randomsub build on it."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from random import Random
from typing import TypeVar

from ebt_node.broadcast.intake import Arrival, Verdict
from ebt_node.broadcast.outbox import Outbox
from ebt_node.broadcast.router import (
    ConnectionInfo,
    Deliver,
    Effect,
    Router,
    Send,
    TopicLinks,
    Validate,
    check_message,
    check_topic,
    is_topic,
)
from ebt_node.checks import check_order, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import (
    MAX_DATA_BYTES,
    MAX_FRAME_BYTES,
    MAX_MESSAGE_ID_BYTES,
    Control,
    MessageIdFunction,
    Protocol,
    Rpc,
    Subscription,
    TopicMessage,
    spec_id,
)
from ebt_node.plumtree import Plumtree

Peer = TypeVar("Peer", bound=Hashable)

MAX_TOPICS_PER_PEER = 1024
# A frame of this size still holds the longest topic with the longest id.
MIN_FRAME_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class FloodSettings:
    """What floodsub and the routers that build on it have in common."""

    message_id: MessageIdFunction = spec_id
    seen_ttl: float = 120
    max_data_bytes: int = MAX_DATA_BYTES
    max_frame_bytes: int = MAX_FRAME_BYTES

    def __post_init__(self) -> None:
        check_range(self, "seen_ttl", low=0.001)
        check_range(self, "max_data_bytes", low=1)
        check_range(self, "max_frame_bytes", low=MIN_FRAME_BYTES)
        check_order(self, "max_data_bytes", "max_frame_bytes")


@dataclass(slots=True)
class Neighbour:
    """A connected peer, and the topics that it subscribes to."""

    connection: ConnectionInfo
    # Only for the limit on a peer's topics. Routing reads the subscribers from `Plumtree`.
    topics: set[str] = field(default_factory=set)


class Floodsub(Router[Peer, Rpc]):
    """Tracks who subscribes to what, and forwards each new message to every subscriber."""

    protocols: tuple[Protocol, ...] = (Protocol.FLOODSUB,)

    def __init__(
        self,
        settings: FloodSettings | None = None,
        *,
        validate: bool = False,
        author: bytes | None = None,
    ) -> None:
        """`author` is our own peer id. Messages that come back under it are dropped."""
        settings = settings or FloodSettings()
        super().__init__(settings.seen_ttl, validate)
        self._message_id = settings.message_id
        self._max_data_bytes = settings.max_data_bytes
        self._author = author
        self._topics: dict[str, None] = {}
        self._peers: dict[Peer, Neighbour] = {}
        self._by_author: dict[bytes | None, Peer] = {}
        # The subscribers that get every message. All of these links are eager.
        self._flood: Plumtree[str, Peer, bytes] = Plumtree()
        self._outbox: Outbox[Peer] = Outbox(settings.max_frame_bytes)

    def peer_up(self, peer: Peer, connection: ConnectionInfo, now: float) -> None:
        self.peer_down(peer, now)
        self._peers[peer] = Neighbour(connection)
        if connection.info:
            self._by_author[connection.info.id] = peer
        self.greet(peer)

    def greet(self, peer: Peer) -> None:
        """Send a peer our subscriptions. Go forgets them when a stream ends, so repeat it then."""
        self._send((peer,), self._outbox.subscription_frames(map(Subscription, self._topics)))

    def peer_down(self, peer: Peer, now: float) -> None:
        neighbour = self._peers.pop(peer, None)
        if neighbour is None:
            return
        for topic in sorted(neighbour.topics):
            self._unlink(topic, peer, now)
        if neighbour.connection.info and self._by_author.get(neighbour.connection.info.id) == peer:
            del self._by_author[neighbour.connection.info.id]
        self._outbox.queued.pop(peer, None)

    def subscribe(self, topic: str, now: float) -> None:
        check_topic(topic)
        if topic in self._topics:
            return
        if len(self._topics) >= MAX_TOPICS_PER_PEER:
            raise InvalidInputError(
                f"a node can subscribe to {MAX_TOPICS_PER_PEER:,} topics; leave one first"
            )
        self._topics[topic] = None
        # The PRUNEs of a leave go first, or peers would graft us again before they heard them.
        self._effects = self._outbox.flush(self._effects)
        self._send(list(self._peers), [Rpc([Subscription(topic)])])
        self._join(topic, now)

    def unsubscribe(self, topic: str, now: float) -> None:
        if topic in self._topics:
            del self._topics[topic]
            self._send(list(self._peers), [Rpc([Subscription(topic, subscribe=False)])])
            self._leave(topic, now)

    def publish(self, messages: Sequence[TopicMessage], now: float) -> None:
        for message in messages:
            self._check_own(message)
        for topic, run in groupby(messages, lambda message: message.topic):
            ids, fresh = [], []
            for message in run:
                id = self._message_id(message)
                if self._intake.mark_seen(id, now):
                    ids.append(id)
                    fresh.append(message)
            if fresh:
                targets = self._publishing(topic, ids, fresh, now)
                self._send(targets, self._outbox.message_frames(fresh))
                if topic in self._topics:
                    self._effects.append(Deliver(fresh, None))

    def receive(self, peer: Peer, frame: Rpc, now: float) -> None:
        if peer not in self._peers:
            return
        for change in frame.subscriptions:
            if change.subscribe:
                self._note_subscription(peer, change.topic, now)
            elif change.topic in self._peers[peer].topics:
                self._peers[peer].topics.remove(change.topic)
                self._unlink(change.topic, peer, now)
        if frame.messages:
            self._on_messages(peer, frame.messages, now)
        if frame.control:
            self._on_control(peer, frame.control, now)

    def validated(self, verdicts: Iterable[tuple[Arrival[Peer], Verdict]], now: float) -> None:
        accepted = []
        for arrival, verdict in verdicts:
            if not self._intake.settle(arrival, verdict, now):
                self._dropped(arrival, verdict)
            elif arrival.message.topic in self._topics:
                accepted.append(arrival)
        self._accept(accepted, now)

    def handle_timer(self, now: float) -> None:
        self._intake.expire(now)

    def take_effects(self) -> Sequence[Effect[Peer, Rpc]]:
        if self._outbox.queued:
            self._effects = self._outbox.flush(self._effects)
        return Router.take_effects(self)

    def next_deadline(self) -> float | None:
        return self._intake.next_expiry()

    def topics(self) -> Collection[str]:
        return self._topics.keys()

    def links(self, topic: str) -> TopicLinks[Peer]:
        return TopicLinks(tuple(self._flood.eager(topic)), ())

    def cached(self, id: bytes) -> TopicMessage | None:
        """A message that we may announce."""
        return None

    def _check_own(self, message: TopicMessage) -> None:
        check_message(message, self._max_data_bytes)
        if message.size > self._outbox.max_message_bytes:
            raise InvalidInputError(
                f"the signed message takes {message.size:,} bytes and max_frame_bytes leaves"
                f" {self._outbox.max_message_bytes:,}; send it in smaller parts"
            )

    def _note_subscription(self, peer: Peer, topic: str, now: float) -> bool:
        """False if the subscription is past a limit, and so ignored."""
        topics = self._peers[peer].topics
        if topic in topics:
            return True
        if len(topics) >= MAX_TOPICS_PER_PEER or not is_topic(topic):
            return False
        topics.add(topic)
        self._link(topic, peer, now)
        return True

    def _on_messages(self, peer: Peer, messages: Sequence[TopicMessage], now: float) -> None:
        intake, arrivals = self._intake, []
        for message in messages:
            id = self._message_id(message)
            if id in intake.seen or not self._is_wanted(id, message):
                continue
            if arrival := intake.admit(id, message, peer, now):
                arrivals.append(arrival)
        if arrivals and intake.validate:
            self._effects.append(Validate(arrivals))
        elif arrivals:
            self._accept(arrivals, now)

    def _is_wanted(self, id: bytes, message: TopicMessage) -> bool:
        return (
            message.topic in self._topics
            and len(message.data) <= self._max_data_bytes
            and message.size <= self._outbox.max_message_bytes
            and len(id) <= MAX_MESSAGE_ID_BYTES
            and (self._author is None or message.author != self._author)
        )

    def _accept(self, arrivals: Sequence[Arrival[Peer]], now: float) -> None:
        """Forward and deliver. Messages that take the same way share a frame."""
        for (topic, holders), run in groupby(arrivals, self._topic_and_holders):
            messages = [arrival.message for arrival in run]
            self._send(self._relaying(topic, holders), self._outbox.message_frames(messages))
            self._effects.append(Deliver(messages, holders[0]))

    def _topic_and_holders(self, arrival: Arrival[Peer]) -> tuple[str, tuple[Peer, ...]]:
        """The topic, and the peers known to hold the message, its sender first."""
        holders = (arrival.peer, *arrival.also_from)
        if arrival.message.author in self._by_author:
            holders += (self._by_author[arrival.message.author],)
        return arrival.message.topic, holders

    def _send(self, peers: Sequence[Peer], frames: Iterable[Rpc]) -> None:
        if peers:
            for frame in frames:
                self._effects.append(Send(peers, frame))

    # The routing policy, which other routers replace.

    def _link(self, topic: str, peer: Peer, now: float) -> None:
        self._flood.graft(topic, peer)

    def _unlink(self, topic: str, peer: Peer, now: float) -> None:
        self._flood.remove(topic, peer)

    def _publishing(
        self, topic: str, ids: list[bytes], messages: list[TopicMessage], now: float
    ) -> list[Peer]:
        """Who gets these messages of our own."""
        return self._relaying(topic, ())

    def _relaying(self, topic: str, holders: Collection[Peer]) -> list[Peer]:
        """Who gets a message that we pass on."""
        return [peer for peer in self._flood.eager(topic) if peer not in holders]

    def _join(self, topic: str, now: float) -> None:
        """We have subscribed."""

    def _leave(self, topic: str, now: float) -> None:
        """We have unsubscribed."""

    def _dropped(self, arrival: Arrival[Peer], verdict: Verdict) -> None:
        """A message that waited for its verdict goes no further."""

    def _on_control(self, peer: Peer, control: Control, now: float) -> None:
        """Handle an RPC's control messages. Floodsub ignores them."""


class Randomsub(Floodsub[Peer]):
    """Sends each message to `d` subscribers picked afresh. It exists for comparison."""

    def __init__(
        self,
        random: Random,
        d: int = 6,
        settings: FloodSettings | None = None,
        *,
        validate: bool = False,
        author: bytes | None = None,
    ) -> None:
        super().__init__(settings, validate=validate, author=author)
        self._random = random
        self._d = d

    def _relaying(self, topic: str, holders: Collection[Peer]) -> list[Peer]:
        peers = super()._relaying(topic, holders)
        return self._random.sample(peers, min(self._d, len(peers)))
