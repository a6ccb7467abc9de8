"""What the membership protocol asks of its driver, and what it tells it."""

from dataclasses import dataclass

from ebt_node.netproto.episub.frames import MembershipFrame, Peer


@dataclass(slots=True)
class Send:
    """Send a frame to a connected peer."""

    peer: Peer
    frame: MembershipFrame


@dataclass(slots=True)
class Dial:
    """Connect, then report `peer_up`, or `peer_down` if the dial fails or is not made.

    The address is another peer's word, so dial it only if it names this peer's key.
    """

    peer: Peer
    address: str


@dataclass(slots=True)
class Release:
    """A connection that we dialled or claimed is no longer needed, or a dial has taken too long.

    Close it and report `peer_down`, unless something else wants it.
    """

    peer: Peer


@dataclass(slots=True)
class NeighborUp:
    """A connected peer has entered the active view. Nothing needs doing."""

    topic: str
    peer: Peer


@dataclass(slots=True)
class NeighborDown:
    """A peer has left the active view. Its connection may last a little longer."""

    topic: str
    peer: Peer


Effect = Send | Dial | Release | NeighborUp | NeighborDown
