"""The seam between the connection manager and the ways of reaching a peer."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ebt_node.netproto import addresses
from ebt_node.netproto.addresses import AddressParser, PeerAddress
from ebt_node.netproto.sockets import Turn
from ebt_node.node.peers.peer import Peer
from ebt_node.node.peers.ssb import Upgrader

# A transport that sees this raises InvalidInputError, so that the dial is not tried again.
OWN_ADDRESS = "that is this node's own address; give another peer's"


class Transport(Protocol):
    """Makes authenticated connections. It keeps no table of peers, and never retries."""

    def can_dial(self, address: PeerAddress) -> bool: ...

    async def dial(self, address: PeerAddress, turn: Turn) -> Peer:
        """Raises NetworkError within its own time limit. If cancelled, it leaves nothing open.

        It awaits `turn` before it proves who we are. The upgrader does all of that.
        """

    async def listen(self, accept: Callable[[Peer], None]) -> None:
        """Pass each peer that dials us to `accept`. Does nothing if it is not set to listen."""

    def addresses(self) -> Sequence[PeerAddress]:
        """Where others can dial us, best first."""

    async def close(self) -> None:
        """Stop listening."""


TransportFactory = Callable[[Upgrader], Transport]

# Those beyond TCP and libp2p.
REGISTERED: list[TransportFactory] = []


def register_transport(factory: TransportFactory, parse: AddressParser) -> Callable[[], None]:
    """Give each node that opens from now on one more transport. Returns what undoes that."""
    REGISTERED.append(factory)
    addresses.PARSERS.append(parse)

    def unregister() -> None:
        REGISTERED.remove(factory)
        addresses.PARSERS.remove(parse)

    return unregister
