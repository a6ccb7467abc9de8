"""A node's connections, which all its topics share: dialling, pinging and letting go.

A connection is needed while a topic holds it, while a ping is out, and for `timeout` after a frame.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil, inf
from random import Random

from ebt_node.membership.effects import Dial, Effect, Release, Send
from ebt_node.membership.settings import MembershipSettings
from ebt_node.membership.timers import Timers
from ebt_node.netproto.episub.frames import Contact, GetTopics, MembershipFrame, Peer, Ping

# Other nodes' frames make us dial, so both the dials and what waits on them are bounded.
MAX_DIALS = 64
MAX_DIALS_PER_SECOND = 64
MAX_WAITING_FRAMES = 256
PING_ATTEMPTS = 2


@dataclass(slots=True)
class ConnectionState:
    """What the membership protocol knows of one connected peer."""

    # Where the peer can be dialled, by its own word once it has spoken.
    address: str | None
    # Whether it is ours to release: we dialled it, or claimed it.
    owned: bool
    used_at: float
    # Our node dialled it for its own reasons, and not on another peer's word.
    chosen: bool = False
    # Since when we have known it to be in each topic.
    topics: dict[str, float] = field(default_factory=dict)
    # How many topics have the peer as a neighbour.
    holds: int = 0
    heard_at: float = -inf
    # It left our pings unanswered. Until it speaks again, it counts as being in no topic.
    silent: bool = False
    # The pings that are out: when each nonce was sent.
    pings: dict[int, float] = field(default_factory=dict)
    # The topics that wait for the round trip.
    measuring: dict[str, None] = field(default_factory=dict)
    # Which topic last had us ask for the peer's topics, and when.
    topics_asked: tuple[str, float] = ("", -inf)


@dataclass(slots=True)
class _Dialling:
    """A dial under way, and what is to be sent once it succeeds."""

    address: str
    waiting: list[MembershipFrame] = field(default_factory=list)
    measuring: dict[str, None] = field(default_factory=dict)


class ConnectionPool:
    """Dials, pings and releases connections for all topics, and collects the effects."""

    def __init__(self, me: Contact, settings: MembershipSettings, random: Random) -> None:
        self.me = me
        self.settings = settings
        self.random = random
        # The time of the event being handled, and its effects so far.
        self.now = 0.0
        self.effects: list[Effect] = []
        # A moment on the grid of the rounds that topics share. None until there are two topics.
        self.grid_origin: float | None = None
        self.up: dict[Peer, ConnectionState] = {}
        self.timers: Timers[Peer] = Timers()
        self._dialling: dict[Peer, _Dialling] = {}
        self._dials_left = 0
        self._dials_renewed_at = -inf

    def contact(self, peer: Peer) -> Contact:
        return Contact(peer, self.up[peer].address)

    def subscribers(self, topic: str) -> list[Peer]:
        return [peer for peer, connection in self.up.items() if topic in connection.topics]

    def claim(self, peer: Peer) -> bool:
        connection = self.up.get(peer)
        if connection is None or not (
            connection.holds or self.now < connection.used_at + self.settings.timeout
        ):
            return False
        connection.owned = True
        self._check_after(peer, self.now)
        return True

    def send(self, peer: Peer, frame: MembershipFrame) -> None:
        """Send a frame if the peer is connected."""
        connection = self.up.get(peer)
        if connection is not None:
            connection.used_at = self.now
            self.effects.append(Send(peer, frame))

    def tell_all(self, frame: MembershipFrame) -> None:
        """Send news over every connection, without making any of them needed."""
        self.effects.extend(Send(peer, frame) for peer in self.up)

    def connect(self, contact: Contact) -> bool:
        """Dial unless connected. False if the peer is out of reach."""
        peer, address = contact
        if peer in self.up or peer in self._dialling:
            return True
        if address is None or peer == self.me.peer or not self._may_dial():
            return False
        self._dialling[peer] = _Dialling(address)
        self.effects.append(Dial(peer, address))
        self.timers.wake_by(peer, self.now + PING_ATTEMPTS * self.settings.timeout)
        return True

    def reach(self, contact: Contact, frame: MembershipFrame) -> bool:
        """Send a frame, dialling first if need be. False if the peer is out of reach."""
        if contact.peer in self.up:
            self.send(contact.peer, frame)
            return True
        if not self.connect(contact):
            return False
        waiting = self._dialling[contact.peer].waiting
        if len(waiting) >= MAX_WAITING_FRAMES:
            return False
        waiting.append(frame)
        return True

    def ask_topics(self, peer: Peer, topic: str) -> None:
        """Have a connected peer list its topics. The answer serves our other topics too."""
        if (connection := self.up.get(peer)) is not None:
            asker, asked_at = connection.topics_asked
            if asker == topic or self.now >= asked_at + self.settings.max_interval:
                connection.topics_asked = topic, self.now
                self.send(peer, GetTopics())

    def measure(self, contact: Contact, topic: str) -> bool:
        """Take a round trip for a topic, dialling if need be. False if the peer is out of reach."""
        connection = self.up.get(contact.peer)
        if connection is None:
            if not self.connect(contact):
                return False
            self._dialling[contact.peer].measuring[topic] = None
            return True
        connection.measuring[topic] = None
        if not connection.pings:
            self._ping(contact.peer, connection)
        return True

    def keep_alive(self, peer: Peer, topic: str) -> None:
        """Ping a connected peer, unless it has spoken lately."""
        connection = self.up[peer]
        if not connection.pings and self.now - connection.heard_at > self.settings.max_interval / 2:
            connection.measuring[topic] = None
            self._ping(peer, connection)

    def ponged(self, peer: Peer, connection: ConnectionState, nonce: int) -> float | None:
        """The round trip that a PONG completes, if it answers a ping of ours."""
        sent_at = connection.pings.get(nonce)
        if sent_at is None:
            return None
        connection.pings.clear()
        if connection.holds or not connection.owned:
            self.timers.cancel(peer)
        return self.now - sent_at

    def hold(self, peer: Peer) -> None:
        self.up[peer].holds += 1

    def let_go(self, peer: Peer) -> None:
        connection = self.up.get(peer)
        if connection is not None:
            connection.holds -= 1
            connection.used_at = self.now
            if connection.owned:
                self._check_after(peer, self.now)

    def opened(self, peer: Peer, greeting: MembershipFrame, *, outbound: bool) -> None:
        dialling = self._dialling.pop(peer, None)
        address = dialling.address if dialling else None
        connection = self.up[peer] = ConnectionState(
            address, owned=dialling is not None, used_at=self.now, chosen=outbound and not dialling
        )
        self.timers.cancel(peer)
        self.send(peer, greeting)
        if dialling is not None:
            self._check_after(peer, self.now)
            for frame in dialling.waiting:
                self.send(peer, frame)
            if dialling.measuring:
                connection.measuring = dialling.measuring
                self._ping(peer, connection)

    def closed(self, peer: Peer) -> ConnectionState | None:
        connection = self.up.pop(peer, None)
        if connection is not None:
            self.timers.cancel(peer)
        return connection

    def abandon_dial(self, peer: Peer) -> bool:
        """True if the peer was being dialled."""
        if self._dialling.pop(peer, None) is None:
            return False
        self.timers.cancel(peer)
        return True

    def expire(self) -> Iterator[Peer]:
        """Release idle connections. Yields the peers that did not answer a dial or pings."""
        for peer in self.timers.due(self.now):
            connection = self.up.get(peer)
            if connection is None:
                del self._dialling[peer]
                self.effects.append(Release(peer))
                yield peer
            elif not connection.pings:
                self._release_if_idle(peer, connection)
            elif self.now < (last := max(connection.pings.values())) + self.settings.timeout:
                self._check_after(peer, last)
            elif len(connection.pings) < PING_ATTEMPTS:
                self._ping(peer, connection)
            else:
                connection.pings.clear()
                connection.measuring.clear()
                connection.topics.clear()
                connection.topics_asked = "", -inf
                connection.silent = True
                self._check_after(peer, self.now)
                yield peer

    def _may_dial(self) -> bool:
        if self.now >= self._dials_renewed_at + 1:
            self._dials_left, self._dials_renewed_at = MAX_DIALS_PER_SECOND, self.now
        if not self._dials_left or len(self._dialling) >= MAX_DIALS:
            return False
        self._dials_left -= 1
        return True

    def _release_if_idle(self, peer: Peer, connection: ConnectionState) -> None:
        if connection.holds or not connection.owned:
            return
        if self.now < connection.used_at + self.settings.timeout:
            self._check_after(peer, connection.used_at)
        else:
            connection.owned = False
            self.effects.append(Release(peer))

    def _ping(self, peer: Peer, connection: ConnectionState) -> None:
        # A nonce that cannot be guessed, so that no peer can answer early and seem near.
        nonce = self.random.getrandbits(32)
        connection.pings[nonce] = self.now
        self.send(peer, Ping(nonce))
        self._check_after(peer, self.now)

    def _check_after(self, peer: Peer, start: float) -> None:
        # Rounded up, so that one wake-up serves many connections.
        timeout = self.settings.timeout
        grain = timeout / 4
        self.timers.wake_by(peer, max(ceil(start / grain) * grain, start) + timeout)
