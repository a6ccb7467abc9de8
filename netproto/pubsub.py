"""The frames of floodsub and gossipsub, whatever link carries them.

They are not frozen, because that triples the cost of making one. A frame may be shared by many
peers all the same, so nobody changes one once it is made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import sha256

MAX_TOPIC_BYTES = 256
MAX_MESSAGE_ID_BYTES = 256
MAX_DATA_BYTES = 1 << 20
# Room for the largest message with its topic, author, signature and an RSA key.
MAX_FRAME_BYTES = MAX_DATA_BYTES + 8192
# At most this much goes to a field's tag and length, in protobuf or in msgpack.
FIELD_BYTES = 5

# What other implementations read in one frame by default. Past it, they end the stream.
GO_FRAME_BYTES = 1 << 20
RUST_FRAME_BYTES = 64 << 10
RUST_CONTROL_BYTES = 16 << 10  # Subscriptions count as control.
RUST_FRAME_MESSAGES = 500
# rust-libp2p measures its whole read buffer, which may hold the start of the next frame too.
BATCH_BYTES = RUST_FRAME_BYTES - (16 << 10)


class Protocol(StrEnum):
    """What a peer speaks. The values are libp2p's protocol ids; episub has none there."""

    FLOODSUB = "/floodsub/1.0.0"
    MESHSUB_1_0 = "/meshsub/1.0.0"
    MESHSUB_1_1 = "/meshsub/1.1.0"
    MESHSUB_1_2 = "/meshsub/1.2.0"
    EPISUB = "/ebt-node/episub/1.0.0"


@dataclass(slots=True)
class TopicMessage:
    """libp2p's `Message`. A field is None when it is absent, which is not the same as empty."""

    topic: str
    data: bytes
    author: bytes | None = None  # A binary peer id.
    seqno: bytes | None = None
    signature: bytes | None = None
    key: bytes | None = None
    # The encoding as received. A relay copies it, since unknown fields are signed too.
    raw: bytes | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        """An upper bound on the bytes that it takes in a frame."""
        if self.raw is not None:
            return len(self.raw) + FIELD_BYTES
        size = len(self.data) + len(self.topic.encode()) + 7 * FIELD_BYTES
        for part in (self.author, self.seqno, self.signature, self.key):
            if part:
                size += len(part)
        return size


@dataclass(slots=True)
class Subscription:
    """The sender joins or leaves a topic."""

    topic: str
    subscribe: bool = True


@dataclass(slots=True)
class IHave:
    """Announces recent messages by their ids."""

    topic: str
    ids: Sequence[bytes]


@dataclass(slots=True)
class IWant:
    """Asks for announced messages."""

    ids: Sequence[bytes]


@dataclass(slots=True)
class IDontWant:
    """The sender has these messages already."""

    ids: Sequence[bytes]


@dataclass(slots=True)
class Graft:
    """The sender has added the receiver to its mesh."""

    topic: str


@dataclass(slots=True)
class PeerInfo:
    """A peer that a PRUNE suggests in the sender's place."""

    id: bytes  # A binary peer id.
    record: bytes | None = None  # Its signed addresses, which a router passes on unread.


@dataclass(slots=True)
class Prune:
    """The sender has removed the receiver from its mesh."""

    topic: str
    peers: Sequence[PeerInfo] = ()
    backoff: int | None = None  # Seconds.


@dataclass(slots=True)
class Control:
    """The part of an RPC that only gossipsub reads."""

    ihave: Sequence[IHave] = ()
    iwant: Sequence[IWant] = ()
    graft: Sequence[Graft] = ()
    prune: Sequence[Prune] = ()
    idontwant: Sequence[IDontWant] = ()


@dataclass(slots=True)
class Rpc:
    """One frame of pubsub."""

    subscriptions: Sequence[Subscription] = ()
    messages: Sequence[TopicMessage] = ()
    control: Control | None = None


MessageIdFunction = Callable[[TopicMessage], bytes]


def content_id(message: TopicMessage) -> bytes:
    """The id of an unsigned message: the hash of its data."""
    return sha256(message.data).digest()


def spec_id(message: TopicMessage) -> bytes:
    """Author and seqno, as in the specification and in Go."""
    if message.author is None or message.seqno is None:
        return content_id(message)
    return message.author + message.seqno


def js_id(message: TopicMessage) -> bytes:
    """Public key and seqno, as in js-libp2p."""
    if message.author is None or message.seqno is None:
        return content_id(message)
    # A short key is its own peer id, after two bytes of multihash header.
    holds_key = message.author.startswith(b"\0")
    return (message.author[2:] if holds_key else message.key or message.author) + message.seqno


MESSAGE_IDS: dict[str, MessageIdFunction] = {"spec": spec_id, "js": js_id, "content": content_id}
