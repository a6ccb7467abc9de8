"""A node's membership of all its topics: the one class that a driver talks to.

The episub router has one of its own. For a swarm, drive another, on a stream of its own:

1. Make `Membership(Contact(feed_id, address), Random())`, with None for the address if the node
   does not listen. Call `join(SWARM, now, seeds)`; the first node of a swarm has no seeds.
2. Report with `peer_up` every connection that accepts the stream, whoever opened it, and with
   `peer_down` its end. In between, pass its frames to `receive`.
   `ebt_node.netproto.episub.codec` turns frames into packets and back.
3. After any call, carry out `take_effects()` in order, and set one timer to call `handle_timer`
   at `next_deadline()`. `ebt_node.membership.effects` says what each effect asks for.
4. To stop, call `leave(SWARM, now)` and send its frames before closing the connections.

`active(SWARM)` are the connections worth replicating over. The others last a few seconds, for a
ping or a shuffle. Times are seconds on any clock that never goes back.
"""

from collections.abc import Collection, Iterable
from itertools import islice
from math import inf
from random import Random

from ebt_node.errors import InvalidInputError
from ebt_node.membership.connection_pool import ConnectionPool, ConnectionState
from ebt_node.membership.discovery import WIDE_SEARCH, Discovery
from ebt_node.membership.effects import Effect
from ebt_node.membership.overlay import Overlay, Visit
from ebt_node.membership.settings import MembershipSettings
from ebt_node.membership.timers import Timers
from ebt_node.netproto.episub.frames import (
    MAX_ADDRESS_BYTES,
    Contact,
    Disconnect,
    Frame,
    GetNodes,
    GetTopics,
    Leave,
    Nodes,
    OverlayFrame,
    Peer,
    Ping,
    Pong,
    Topics,
)
from ebt_node.netproto.pubsub import MAX_TOPIC_BYTES

# The topic whose neighbours are a node's connections in a swarm.
SWARM = "ebt-node/swarm"
# For this node, and as many again that it only sends to; and for each peer.
MAX_TOPICS = 1024
MAX_SEEDS = 64
# Any more that are due wait for the next call, so that the rest of the node gets a turn.
MAX_ROUNDS_AT_ONCE = 64


class Membership:
    """Chooses a node's neighbours in each topic, and says whom to dial and to let go."""

    def __init__(
        self, me: Contact, random: Random, settings: MembershipSettings | None = None
    ) -> None:
        if me.address is not None:
            _check_size("address", me.address, MAX_ADDRESS_BYTES)
        self._pool = ConnectionPool(me, settings or MembershipSettings(), random)
        self._discovery = Discovery(self._pool)
        self._overlays: dict[str, Overlay] = {}
        self._visits: dict[str, Visit] = {}
        self._rounds: Timers[str] = Timers()
        self._forget_seekers_at = inf

    # Questions.

    def active(self, topic: str) -> Collection[Peer]:
        """The neighbours in a topic, or the members linked for a visit to it."""
        part = self._overlays.get(topic) or self._visits.get(topic)
        return part.views.active.keys() if part else ()

    def passive(self, topic: str) -> Collection[Peer]:
        overlay = self._overlays.get(topic)
        return overlay.views.passive.keys() if overlay else ()

    def subscribers(self, topic: str) -> list[Peer]:
        """The connected peers that are in a topic."""
        return self._pool.subscribers(topic)

    def outsiders(self, topic: str) -> dict[Peer, float]:
        """Those of the subscribers that are not neighbours, and since when each is in the topic."""
        active, up = self.active(topic), self._pool.up
        return {p: up[p].topics[topic] for p in self.subscribers(topic) if p not in active}

    def is_chosen(self, peer: Peer) -> bool:
        """Whether the node dialled a connected peer without this protocol asking for it."""
        return self._pool.up[peer].chosen

    def take_effects(self) -> list[Effect]:
        effects, self._pool.effects = self._pool.effects, []
        return effects

    def next_deadline(self) -> float | None:
        pool_due = self._pool.timers.earliest
        deadline = min(pool_due, self._rounds.earliest, self._forget_seekers_at)
        return None if deadline == inf else deadline

    # Commands.

    def join(self, topic: str, now: float, seeds: Iterable[Contact] = ()) -> None:
        """Become a member, through the peers connected and any `seeds`. Call again to add seeds."""
        self._pool.now = now
        overlay = self._overlays.get(topic)
        added = {seed.peer: seed for seed in seeds if seed.peer != self._pool.me.peer}
        if len(added | (overlay.seeds if overlay else {})) > MAX_SEEDS:
            raise InvalidInputError(f"more than {MAX_SEEDS} addresses to join through: give fewer")
        if overlay is None:
            _check_topic(topic, self._overlays)
            self._end_visit(topic)
            self._share_rounds()
            overlay = self._overlays[topic] = Overlay(topic, self._pool, self._discovery)
            self._pool.tell_all(Topics(self._pool.me.address, (topic,)))
            overlay.start()
        overlay.seeds.update(added)
        overlay.search(added.values(), 0)
        self._rounds.wake_by(topic, overlay.schedule.hurry())

    def leave(self, topic: str, now: float) -> None:
        self._pool.now = now
        overlay = self._overlays.pop(topic, None)
        if overlay is not None:
            overlay.neighbors.leave()
            self._rounds.cancel(topic)
            self._pool.tell_all(Topics(self._pool.me.address, (), (topic,)))

    def visit(self, topic: str, now: float) -> None:
        """Keep links to some members for `visit_ttl`, so as to send to a topic without joining."""
        if topic in self._overlays:
            return
        self._pool.now = now
        is_new = topic not in self._visits
        if is_new:
            _check_topic(topic, self._visits)
            self._share_rounds()
            self._visits[topic] = Visit(topic, self._pool, self._discovery)
        visit = self._visits[topic]
        visit.ends_at = now + self._pool.settings.visit_ttl
        if is_new:
            self._rounds.wake_by(topic, visit.round())
        elif not visit.views.active:
            self._rounds.wake_by(topic, visit.schedule.hurry())

    def befriend(self, topic: str, peer: Peer, now: float) -> None:
        """Insist on a link to a connected member, which had a message that no neighbour sent."""
        self._pool.now = now
        connection = self._pool.up.get(peer)
        if connection and topic in connection.topics and (overlay := self._overlays.get(topic)):
            overlay.neighbors.befriend(peer)

    def claim(self, peer: Peer, now: float) -> bool:
        """Take over a connection that its opener is done with, if it is in use here.

        If so, the answer is True and a `Release` will follow.
        """
        self._pool.now = now
        return self._pool.claim(peer)

    # Events.

    def peer_up(self, peer: Peer, now: float, *, outbound: bool = False) -> None:
        pool = self._pool
        if peer == pool.me.peer:
            return
        if peer in pool.up:
            # A new connection in place of the old: the peer may have restarted and forgotten us.
            self.peer_down(peer, now)
        pool.now = now
        is_first = not pool.up
        pool.opened(peer, self._topics(), outbound=outbound)
        for overlay in self._overlays.values():
            overlay.neighbors.connected(peer)
        if is_first:
            for topic in (*self._overlays, *self._visits):
                if not self.active(topic) and not self._is_seed(topic, peer):
                    self._discovery.search(topic, WIDE_SEARCH, as_member=topic in self._overlays)

    def peer_down(self, peer: Peer, now: float) -> None:
        """A connection ended, or a `Dial` failed."""
        self._pool.now = now
        connection = self._pool.closed(peer)
        if connection is not None:
            self._lose(peer, failed=bool(connection.pings))
        elif self._pool.abandon_dial(peer):
            self._lose(peer, failed=True)

    def handle_timer(self, now: float) -> None:
        """Do whatever is due. An early call does no harm."""
        self._pool.now = now
        for peer in self._pool.expire():
            self._lose(peer, failed=True)
        for topic in islice(self._rounds.due(now), MAX_ROUNDS_AT_ONCE):
            if topic in self._visits and self._visits[topic].ends_at <= now:
                self._end_visit(topic)
            else:
                part = self._overlays.get(topic) or self._visits[topic]
                self._rounds.wake_by(topic, part.round())
        if self._forget_seekers_at <= now:
            wait = self._pool.settings.max_interval if self._discovery.expire() else inf
            self._forget_seekers_at = now + wait

    def heard_from(self, peer: Peer, now: float) -> bool:
        """Note a sign of life outside this protocol, which saves a ping. False if not connected."""
        connection = self._pool.up.get(peer)
        if connection is None:
            return False
        connection.heard_at = now
        return True

    def relayed(self, topic: str, peer: Peer, now: float) -> None:
        """Note that a peer was the first to bring a message, which a neighbour is kept for."""
        if (overlay := self._overlays.get(topic)) and (member := overlay.views.active.get(peer)):
            member.relayed_at = now

    def receive(self, peer: Peer, frame: Frame, now: float) -> None:
        pool = self._pool
        connection = pool.up.get(peer)
        if connection is None:
            return
        pool.now = now
        connection.used_at = connection.heard_at = now
        if connection.silent:
            connection.silent = False
            pool.send(peer, GetTopics())
        match frame:
            case Topics():
                self._on_topics(peer, connection, frame)
            case Ping():
                pool.send(peer, Pong(frame.nonce))
            case Pong():
                self._on_pong(peer, connection, frame)
            case GetTopics():
                pool.send(peer, self._topics())
            case GetNodes():
                self._on_get_nodes(peer, frame)
            case Nodes():
                self._on_nodes(frame)
            case _ if isinstance(frame, OverlayFrame):
                self._on_overlay_frame(peer, frame)

    def _on_topics(self, peer: Peer, connection: ConnectionState, frame: Topics) -> None:
        connection.address = frame.address
        for topic in frame.left:
            connection.topics.pop(topic, None)
            if overlay := self._overlays.get(topic):
                if overlay.neighbors.forget(peer):
                    self._hurry_if_starved(overlay)
            elif visit := self._visits.get(topic):
                self._drop_from_visit(visit, peer)
        for topic in frame.joined:
            if topic not in connection.topics and len(connection.topics) >= MAX_TOPICS:
                continue
            connection.topics.setdefault(topic, self._pool.now)
            if overlay := self._overlays.get(topic):
                if member := overlay.views.find(peer):
                    member.contact = Contact(peer, frame.address)
                overlay.learn([Contact(peer, frame.address)])
            elif visit := self._visits.get(topic):
                visit.refill()

    def _on_pong(self, peer: Peer, connection: ConnectionState, pong: Pong) -> None:
        rtt = self._pool.ponged(peer, connection, pong.nonce)
        if rtt is None:
            return
        topics, connection.measuring = connection.measuring, {}
        for topic in topics:
            if overlay := self._overlays.get(topic):
                if topic not in connection.topics:
                    overlay.views.passive.pop(peer, None)
                overlay.neighbors.measured(peer, rtt)

    def _on_get_nodes(self, peer: Peer, query: GetNodes) -> None:
        pool = self._pool
        if not query.path or query.path[-1] != peer or pool.me.peer in query.path:
            return
        if overlay := self._overlays.get(query.topic):
            overlay.answer(query)
            return
        self._discovery.relay(query)
        if query.address:
            expiry = pool.now + pool.settings.visit_ttl
            self._forget_seekers_at = min(self._forget_seekers_at, expiry)
            if visit := self._visits.get(query.topic):
                visit.learn([Contact(query.path[0], query.address)])

    def _on_nodes(self, nodes: Nodes) -> None:
        if nodes.path:
            self._discovery.pass_back(nodes)
        elif part := self._overlays.get(nodes.topic) or self._visits.get(nodes.topic):
            part.learn(nodes.contacts)

    def _on_overlay_frame(self, peer: Peer, frame: OverlayFrame) -> None:
        overlay = self._overlays.get(frame.topic)
        if overlay is not None:
            neighbors = len(overlay.views.active)
            overlay.receive(peer, frame)
            if len(overlay.views.active) < neighbors:
                self._hurry_if_starved(overlay)
        elif not isinstance(frame, Leave | Disconnect):
            self._pool.send(peer, Leave(frame.topic, self._pool.me.peer, 0))

    def _lose(self, peer: Peer, *, failed: bool) -> None:
        for overlay in self._overlays.values():
            was_neighbor = peer in overlay.views.active
            if failed:
                overlay.neighbors.failed(peer)
            else:
                overlay.neighbors.disconnected(peer)
            if was_neighbor:
                self._hurry_if_starved(overlay)
        for visit in self._visits.values():
            self._drop_from_visit(visit, peer)

    def _drop_from_visit(self, visit: Visit, peer: Peer) -> None:
        if peer in visit.views.active:
            visit.views.deactivate(peer)
            visit.refill()
            self._hurry_if_starved(visit)

    def _hurry_if_starved(self, part: Overlay | Visit) -> None:
        if part.views.is_starved():
            self._rounds.wake_by(part.views.topic, part.schedule.hurry())

    def _end_visit(self, topic: str) -> None:
        visit = self._visits.pop(topic, None)
        if visit is not None:
            visit.end()
            self._rounds.cancel(topic)

    def _share_rounds(self) -> None:
        """Call this as a topic is added. Nodes that start together do not keep in step."""
        pool = self._pool
        if pool.grid_origin is None and (self._overlays or self._visits):
            pool.grid_origin = pool.now + pool.random.uniform(0, pool.settings.max_interval)

    def _is_seed(self, topic: str, peer: Peer) -> bool:
        return topic in self._overlays and peer in self._overlays[topic].seeds

    def _topics(self) -> Topics:
        return Topics(self._pool.me.address, tuple(self._overlays))


def _check_topic(topic: str, held: Collection[str]) -> None:
    _check_size("topic", topic, MAX_TOPIC_BYTES)
    if len(held) >= MAX_TOPICS:
        raise InvalidInputError(f"this node is at its limit of {MAX_TOPICS} topics: leave some")


def _check_size(what: str, text: str, limit: int) -> None:
    size = len(text.encode(errors="replace"))
    if not 0 < size <= limit:
        raise InvalidInputError(f"the {what} has {size} bytes: give one of 1 to {limit}")
