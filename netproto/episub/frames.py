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
    """A peer, with its address."""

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
    """Asks for `Topics`."""


@dataclass(slots=True)
class Topics:
    """The sender's address and topics: all of them on a new connection, then each change."""

    address: str | None
    joined: tuple[str, ...]
    left: tuple[str, ...] = ()


# Frames that find a topic's members, through nodes that need not be members.


@dataclass(slots=True)
class GetNodes:
    """A random walk that looks for a topic's members."""

    topic: str
    # The nodes that the walk has left, the seeker first. Answers go back along it.
    path: tuple[Peer, ...]
    ttl: int
    # The seeker's address, if it is a member that others can dial.
    address: str | None = None


@dataclass(slots=True)
class Nodes:
    """Some of a topic's members, on their way back to the seeker."""

    topic: str
    contacts: tuple[Contact, ...]
    # The nodes still to pass after the receiver, the seeker first.
    path: tuple[Peer, ...] = ()


# Frames between a topic's members.


@dataclass(slots=True)
class Join:
    """Asks for a neighbour. It is passed on until a member takes the joiner, or `ttl` runs out."""

    topic: str
    joiner: Contact
    ttl: int


@dataclass(slots=True)
class ForwardJoin:
    """Spreads word of a new member into passive views."""

    topic: str
    joiner: Contact
    ttl: int


class Intent(IntEnum):
    REQUEST = 0
    ACCEPT = 1
    UPDATE = 2


@dataclass(slots=True)
class Neighbor:
    """Asks for a link, grants one, or gives a neighbour news of the sender's view."""

    topic: str
    intent: Intent
    # The sender's active view.
    peers: tuple[Peer, ...]


@dataclass(slots=True)
class Disconnect:
    """Ends or refuses a link. The sender stays in the topic."""

    topic: str


@dataclass(slots=True)
class Leave:
    """Spreads word that `source` is not in the topic."""

    topic: str
    source: Peer
    ttl: int


@dataclass(slots=True)
class Shuffle:
    """A random walk that offers some of its origin's peers in exchange for others."""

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
    """Whole messages, sent down an eager link."""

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
    """Makes a link eager, and asks for these messages."""

    topic: str
    ids: Sequence[bytes] = ()


@dataclass(slots=True)
class Prune:
    """Makes a link lazy."""

    topic: str


@dataclass(slots=True)
class CatchUp:
    """Asks a new neighbour to announce what it got in the last so many milliseconds."""

    topic: str
    milliseconds: int


OverlayFrame = Join | ForwardJoin | Neighbor | Disconnect | Leave | Shuffle | ShuffleReply
MembershipFrame = Ping | Pong | GetTopics | Topics | GetNodes | Nodes | OverlayFrame
Frame = MembershipFrame | Gossip | IHave | Graft | Prune | CatchUp
