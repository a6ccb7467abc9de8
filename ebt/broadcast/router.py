"""The interface of every topic router, and the effects that it asks of its driver.

A driver reports one or more events, carries out `take_effects()` in order, and sets its one timer
to `next_deadline()`. Times are seconds on any clock that never goes back.

A router made with `validate=True` holds each new message back and emits `Validate`. The driver
checks the signature and asks the application, for as long as that takes, and then calls
`validated`. Until then the message is not seen, cached, announced or forwarded. Duplicates never
reach the driver. Without `validate`, as in the simulator, messages are accepted on arrival.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from ebt_node.broadcast.intake import Arrival, Intake, Verdict
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import (
    MAX_DATA_BYTES,
    MAX_TOPIC_BYTES,
    PeerInfo,
    Protocol,
    TopicMessage,
)

Peer = TypeVar("Peer", bound=Hashable)
Frame = TypeVar("Frame")


@dataclass(frozen=True, slots=True)
class ConnectionInfo:
    """What a driver knows of a connection."""

    protocol: Protocol
    outbound: bool = False  # We dialled it.
    host: str | None = None  # The IP address, if peers that share one are to score lower.
    info: PeerInfo | None = None  # The peer's id as an author, and its record for peer exchange.


@dataclass(frozen=True, slots=True)
class TopicLinks(Generic[Peer]):
    """The peers that are sent a topic's messages, and those that only hear of them."""

    eager: tuple[Peer, ...]
    lazy: tuple[Peer, ...]


@dataclass(slots=True)
class Send(Generic[Peer, Frame]):
    """Send the same frame to each peer, so that it is encoded once."""

    peers: Sequence[Peer]
    frame: Frame


@dataclass(slots=True)
class Deliver(Generic[Peer]):
    """Hand accepted messages of subscribed topics to the application."""

    messages: Sequence[TopicMessage]
    peer: Peer | None  # The neighbour that brought them, or None for our own.


@dataclass(slots=True)
class Validate(Generic[Peer]):
    """Validate each of these, and report every one to `Router.validated`."""

    arrivals: Sequence[Arrival[Peer]]


@dataclass(slots=True)
class Dial(Generic[Peer]):
    """Connect, unless connected already. The outcome is `peer_up` or `peer_down`."""

    peer: Peer


@dataclass(slots=True)
class Hangup(Generic[Peer]):
    """The router has no more use for the connection. Frames sent before this still go out."""

    peer: Peer


@dataclass(slots=True)
class Connect:
    """A peer suggests this stranger. The driver may check its record and dial it."""

    info: PeerInfo


Effect: TypeAlias = (
    Send[Peer, Frame] | Deliver[Peer] | Validate[Peer] | Dial[Peer] | Hangup[Peer] | Connect
)


class Router(ABC, Generic[Peer, Frame]):
    """Decides which peers get each topic message. It does no I/O and reads no clock."""

    # What it speaks, best first.
    protocols: tuple[Protocol, ...]

    def __init__(self, seen_ttl: float, validate: bool) -> None:
        self._intake: Intake[Peer] = Intake(seen_ttl, validate)
        self._effects: list[Effect[Peer, Frame]] = []

    # Events.

    @abstractmethod
    def peer_up(self, peer: Peer, connection: ConnectionInfo, now: float) -> None: ...

    @abstractmethod
    def peer_down(self, peer: Peer, now: float) -> None:
        """A connection ended, or a `Dial` failed."""

    @abstractmethod
    def subscribe(self, topic: str, now: float) -> None: ...

    @abstractmethod
    def unsubscribe(self, topic: str, now: float) -> None: ...

    @abstractmethod
    def publish(self, messages: Sequence[TopicMessage], now: float) -> None:
        """Send our own messages, signed already. If one is too large, all are refused."""

    @abstractmethod
    def receive(self, peer: Peer, frame: Frame, now: float) -> None: ...

    @abstractmethod
    def validated(self, verdicts: Iterable[tuple[Arrival[Peer], Verdict]], now: float) -> None:
        """Answer `Validate`, in any order and grouping. Messages go on in the order given."""

    @abstractmethod
    def handle_timer(self, now: float) -> None:
        """Do whatever is due. An early call does no harm."""

    # Output.

    def take_effects(self) -> Sequence[Effect[Peer, Frame]]:
        effects = self._effects
        if not effects:
            return ()
        self._effects = []
        return effects

    @abstractmethod
    def next_deadline(self) -> float | None: ...

    # Views.

    @abstractmethod
    def topics(self) -> Collection[str]:
        """The topics that we subscribe to."""

    @abstractmethod
    def links(self, topic: str) -> TopicLinks[Peer]: ...

    def subscribers(self, topic: str) -> Collection[Peer]:
        """The connected peers that are known to subscribe."""
        links = self.links(topic)
        return links.eager + links.lazy

    def backlog(self, peer: Peer) -> int:
        """The bytes from a peer that await a verdict.

        Past `MAX_BACKLOG_BYTES_PER_PEER` its messages are dropped, so stop reading well before.
        """
        return self._intake.backlog(peer)


def check_topic(topic: str) -> None:
    """Refuse a topic that peers would drop."""
    try:
        size = len(topic.encode())
    except UnicodeEncodeError:
        raise InvalidInputError("the topic is not valid Unicode; choose another name") from None
    if not 0 < size <= MAX_TOPIC_BYTES:
        raise InvalidInputError(
            f"the topic has {size:,} bytes; give it a name of 1 to {MAX_TOPIC_BYTES} bytes"
        )


def is_topic(topic: str) -> bool:
    """Whether to heed a topic that a peer names."""
    try:
        check_topic(topic)
    except InvalidInputError:
        return False
    return True


def check_message(message: TopicMessage, max_data_bytes: int = MAX_DATA_BYTES) -> None:
    """Refuse a message of our own that peers would drop."""
    check_topic(message.topic)
    if len(message.data) > max_data_bytes:
        raise InvalidInputError(
            f"the message has {len(message.data):,} bytes and the limit is {max_data_bytes:,};"
            " send it in smaller parts"
        )
