"""Episub's frames: those that keep the views of a topic, and those that broadcast over them.

As with gossipsub's frames, nobody changes one once it is made.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from ebt_node.netproto.pubsub import TopicMessage

# A feed id on the wire, and a node's number in the simulator.
Peer: TypeAlias = Any

MAX_PEER_BYTES = 128
MAX_ADDRESS_BYTES = 384
MAX_TTL = 32
MAX_HOPS = 65_535
# The most peers that one frame may name.
MAX_PEERS_LISTED = 256


class Contact(NamedTuple):
    peer: Peer
    # Where others can dial the peer. None behind NAT.
    address: str | None


# Frames about a connection, whichever topics use it.


@dataclass(slots=True)
class Ping:
    nonce: int


@dataclass(slots=True)
class Pong:
    nonce: int


@dataclass(slots=True)
class GetTopics:
    pass


@dataclass(slots=True)
class Topics:
    """The sender's address and topics: all of them on a new connection, then each change."""

    address: str | None
    joined: tuple[str, ...]
    left: tuple[str, ...] = ()


# Frames that find a topic's members, through nodes that need not be members.


@dataclass(slots=True)
class GetNodes:
    topic: str
    # The nodes that the walk has left, the seeker first. Answers go back along it.
    path: tuple[Peer, ...]
    ttl: int
    # The seeker's address, if it is a member that others can dial.
    address: str | None = None


@dataclass(slots=True)
class Nodes:
    topic: str
    contacts: tuple[Contact, ...]
    # The nodes still to pass after the receiver, the seeker first.
    path: tuple[Peer, ...] = ()


# Frames between a topic's members.


@dataclass(slots=True)
class Join:
    topic: str
    joiner: Contact
    ttl: int


@dataclass(slots=True)
class ForwardJoin:
    topic: str
    joiner: Contact
    ttl: int


class Intent(IntEnum):
    REQUEST = 0
    ACCEPT = 1
    UPDATE = 2


@dataclass(slots=True)
class Neighbor:
    topic: str
    intent: Intent
    # The sender's active view.
    peers: tuple[Peer, ...]


@dataclass(slots=True)
class Disconnect:
    topic: str


@dataclass(slots=True)
class Leave:
    topic: str
    source: Peer
    ttl: int


@dataclass(slots=True)
class Shuffle:
    topic: str
    origin: Contact
    contacts: tuple[Contact, ...]
    ttl: int


@dataclass(slots=True)
class ShuffleReply:
    topic: str
    contacts: tuple[Contact, ...]


# Frames that broadcast. `hops` counts the links crossed once the receiver has the message.


@dataclass(slots=True)
class Gossip:
    topic: str
    messages: Sequence[TopicMessage]
    hops: int


@dataclass(slots=True)
class IHave:
    """Each message's id and hops. With none, a sender outside the topic introduces itself."""

    topic: str
    summaries: Sequence[tuple[bytes, int]]


@dataclass(slots=True)
class Graft:
    topic: str
    ids: Sequence[bytes] = ()


@dataclass(slots=True)
class Prune:
    topic: str


@dataclass(slots=True)
class CatchUp:
    """Asks a new neighbour to announce what it got in the last so many milliseconds."""

    topic: str
    milliseconds: int


OverlayFrame = Join | ForwardJoin | Neighbor | Disconnect | Leave | Shuffle | ShuffleReply
MembershipFrame = Ping | Pong | GetTopics | Topics | GetNodes | Nodes | OverlayFrame
Frame = MembershipFrame | Gossip | IHave | Graft | Prune | CatchUp
