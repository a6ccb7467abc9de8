"""One connected peer, whichever transport carries it."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple, Protocol

from ebt_node.errors import NetworkError
from ebt_node.netproto.addresses import Addresses, PeerAddress, is_only_room
from ebt_node.netproto.budget import Budget
from ebt_node.node.events import Emit, Event
from ebt_node.node.runtime import Tasks, Work, log, now


class Connection(Protocol):
    """What the connection manager needs of an authenticated connection."""

    remote_id: str
    remote_host: str
    dialled: bool

    @property
    def bytes_in(self) -> int: ...

    @property
    def bytes_out(self) -> int: ...

    @property
    def undelivered_bytes(self) -> int: ...

    @property
    def closed(self) -> bool: ...

    @property
    def paused(self) -> bool:
        """We have stopped reading from it, so its silence shows nothing."""

    @property
    def error(self) -> NetworkError | None: ...

    def share(self, budget: Budget) -> None: ...

    def metered(self, work: Work) -> Work:
        """The same coroutine, charged to this connection's share of the CPU."""

    def close(self, error: NetworkError | None = None) -> None: ...

    def abort(self, error: NetworkError) -> None: ...

    async def wait_closed(self) -> None: ...


class Need(Flag):
    """What a caller needs of a connection."""

    NOTHING = 0
    # It is not only for tunnels.
    FEEDS = auto()
    # It is not inside a tunnel, so it can carry some.
    DIRECT = auto()

    @classmethod
    def at(cls, addresses: Addresses) -> "Need":
        return cls.DIRECT if is_only_room(addresses) else cls.FEEDS


class Traffic(NamedTuple):
    """Messages and log entries, and TCP bytes, in each direction."""

    received: int = 0
    sent: int = 0
    bytes_in: int = 0
    bytes_out: int = 0

    def plus(self, *others: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(self, *others, strict=True)))


@dataclass(frozen=True, slots=True)
class PeerFailed(Event):
    """Something went wrong with a peer: with one feed, or with the connection if `feed` is None."""

    peer_id: str
    feed: str | None
    cause: str


class Peer(ABC):
    """A connection, with what the node's services keep for as long as it lasts."""

    connection: Connection

    def __init__(self, address: PeerAddress | None, key: str, *, is_vouched: bool) -> None:
        # Where we dialled it; None if it dialled us.
        self.address = address
        self.id = self.connection.remote_id
        # The name under which it is blocked or allowed.
        self.key = key
        # It has shown that it knows the network key.
        self.is_vouched = is_vouched
        # The owner gave its address.
        self.is_chosen = False
        # The id of the room whose tunnel carries it. None if it is direct.
        self.through_room: str | None = None
        # The end that dialled wants only a room, so no feeds cross this connection.
        self.only_tunnels = False
        # We dialled it for that, and the gater would not let it in for anything more.
        self.is_outsider = False
        # It is a room that has been found to have no way to replicate.
        self.is_feedless = False
        # When it connected: in seconds since 1970, and by the loop's clock.
        self.since, self.connected_at = time.time(), now()
        # Charged to the connection's share of the CPU, and cancelled when it ends.
        self.tasks = Tasks(self.connection.metered)
        # Set unless we dialled it only in passing, as for a swarm's ping.
        self.may_replicate = asyncio.Event()
        # Messages that we stored from it, and that we sent it.
        self.received = self.sent = 0
        # Why it does not replicate, or has no topics, though it is connected.
        self.error: str | None = None
        # A probe has gone unanswered. The connection will be dropped unless that changes.
        self.is_unresponsive = False

    @property
    def carries_feeds(self) -> bool:
        return not (self.only_tunnels or self.is_feedless)

    def meets(self, need: Need) -> bool:
        if Need.FEEDS in need and self.only_tunnels:
            return False
        return Need.DIRECT not in need or self.through_room is None

    def traffic(self) -> Traffic:
        connection = self.connection
        return Traffic(self.received, self.sent, connection.bytes_in, connection.bytes_out)

    def drop(self, error: Exception) -> None:
        """Hang up because of a fault, and log it."""
        log.warning("dropping %s: %s", self.id, error)
        self.connection.close(NetworkError(str(error)))

    @abstractmethod
    def start(self, emit: Emit) -> None:
        """It has been let in. Tell the services."""

    @abstractmethod
    def stop(self, emit: Emit) -> None:
        """Its connection has ended. Tell the services."""

    @abstractmethod
    def has_higher_id_than(self, own_id: str) -> bool:
        """Compared as the peer itself compares them, when two dials cross."""

    @abstractmethod
    def probe(self) -> None:
        """Send something that makes a live peer answer."""

    def leave_to_tcp(self, seconds: float) -> bool:
        """If it never answers a probe, have TCP end the link after so long without a sign."""
        return False

    async def accepted_us(self) -> None:  # noqa: B027
        """Raises NetworkError if the peer that we dialled has refused us after the handshake."""
