"""The gossipsub router: floodsub's handling of messages, over a mesh and with gossip.

Scores and backoffs outlive a connection, so `Peer` must name the peer and not the connection.
"""

from collections.abc import Collection, Hashable, Sequence
from math import isfinite
from random import Random
from typing import TypeVar

from ebt_node.broadcast.floodsub import Floodsub
from ebt_node.broadcast.gossipsub.gossip import Gossip
from ebt_node.broadcast.gossipsub.mesh import Mesh
from ebt_node.broadcast.gossipsub.score import Scores
from ebt_node.broadcast.gossipsub.settings import VERSIONS, GossipSettings
from ebt_node.broadcast.intake import Arrival, Verdict
from ebt_node.broadcast.router import Connect, ConnectionInfo, Dial, TopicLinks, is_topic
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import Control, Protocol, Prune, Rpc, TopicMessage
from ebt_node.plumtree import Plumtree

Peer = TypeVar("Peer", bound=Hashable)

# How many strangers from peer exchange go to the driver in one heartbeat.
MAX_SUGGESTIONS = 32
_HEARTBEATS_PER_REDIAL = 30


class Gossipsub(Floodsub[Peer]):
    """Routes topics over a mesh of a few peers each, and repairs losses by gossip."""

    def __init__(
        self,
        random: Random,
        settings: GossipSettings | None = None,
        *,
        validate: bool = False,
        author: bytes | None = None,
        direct: Collection[Peer] = (),
    ) -> None:
        """`direct` peers are kept connected and get every message, outside mesh and scoring."""
        settings = self._settings = settings or GossipSettings()
        super().__init__(settings, validate=validate, author=author)
        self.protocols = VERSIONS[settings.version]
        self._random = random
        self._direct = dict.fromkeys(direct)
        self._tree: Plumtree[str, Peer, bytes] = Plumtree()
        self._scores: Scores[Peer] = Scores(settings.scoring)
        shared = (settings, random, self._tree, self._scores, self._outbox)
        self._mesh = Mesh(*shared, self._peers, self._topics)
        self._gossip = Gossip(*shared, self._intake, self._topics)
        self._graylist_threshold = settings.scoring.graylist_threshold
        self._heartbeats = 0
        self._next_heartbeat: float | None = None
        self._suggestions_left = MAX_SUGGESTIONS

    def peer_up(self, peer: Peer, connection: ConnectionInfo, now: float) -> None:
        super().peer_up(peer, connection, now)
        if self._settings.hardened and peer not in self._direct:
            self._scores.add(peer, connection.host, now)

    def greet(self, peer: Peer) -> None:
        super().greet(peer)
        for topic in self._topics:
            if peer in self._tree.eager(topic):
                self._outbox.graft(peer, topic)

    def peer_down(self, peer: Peer, now: float) -> None:
        if peer in self._peers:
            super().peer_down(peer, now)
            self._tree.remove_peer(peer)
            self._scores.remove(peer, now, suspect=self.backlog(peer) > 0)

    def receive(self, peer: Peer, frame: Rpc, now: float) -> None:
        if self._scores.values.get(peer, 0) < self._graylist_threshold:
            # Subscriptions are said once, and must still be known when the score has recovered.
            frame = Rpc(frame.subscriptions)
        elif frame.messages:
            if peer in self._gossip.promises_due:
                for topic in self._gossip.answered_topics(peer, frame.messages):
                    self._mesh.on_fetched(topic, peer, now)
                self._gossip.on_messages(peer, frame.messages)
            if self._scores.has_quotas:
                for message in frame.messages:
                    self._scores.copied(self._message_id(message), peer, now)
        Floodsub.receive(self, peer, frame, now)

    def handle_timer(self, now: float) -> None:
        period = self._settings.heartbeat
        if self._next_heartbeat is None:
            # A random phase keeps the nodes of a network from beating in step.
            self._next_heartbeat = now + period * (1 + self._random.random())
            self._dial_direct_peers()
        elif now >= self._next_heartbeat:
            self._next_heartbeat += period
            if self._next_heartbeat <= now:
                self._next_heartbeat = now + period
            self._heartbeat(now)

    def next_deadline(self) -> float:
        return self._next_heartbeat or 0.0

    def links(self, topic: str) -> TopicLinks[Peer]:
        eager = (*self._tree.eager(topic), *self._flood.eager(topic))
        return TopicLinks(eager, tuple(self._tree.lazy(topic)))

    def cached(self, id: bytes) -> TopicMessage | None:
        return self._gossip.cache.get(id)

    def score(self, peer: Peer) -> float:
        return self._scores.of(peer)

    def set_app_score(self, peer: Peer, score: float) -> None:
        """Set P5, the application's own opinion of a connected peer."""
        if not isfinite(score):
            raise InvalidInputError(f"the score is {score}; give a finite number")
        self._scores.set_app_score(peer, score)

    def _heartbeat(self, now: float) -> None:
        self._heartbeats += 1
        self._suggestions_left = MAX_SUGGESTIONS
        self._intake.expire(now)
        self._scores.refresh(now)
        # Gossip goes first: a peer about to be grafted has missed these messages too.
        self._gossip.heartbeat(now)
        self._mesh.heartbeat(self._heartbeats, now)
        if self._heartbeats % _HEARTBEATS_PER_REDIAL == 0:
            self._dial_direct_peers()

    def _dial_direct_peers(self) -> None:
        self._effects += [Dial(peer) for peer in self._direct if peer not in self._peers]

    def _is_flooded(self, peer: Peer) -> bool:
        return peer in self._direct or self._peers[peer].connection.protocol is Protocol.FLOODSUB

    def _link(self, topic: str, peer: Peer, now: float) -> None:
        if self._is_flooded(peer):
            super()._link(topic, peer, now)
        else:
            self._mesh.add(topic, peer, now)

    def _unlink(self, topic: str, peer: Peer, now: float) -> None:
        super()._unlink(topic, peer, now)
        self._mesh.remove(topic, peer, now)

    def _join(self, topic: str, now: float) -> None:
        self._mesh.join(topic, now)

    def _leave(self, topic: str, now: float) -> None:
        self._mesh.leave(topic, now)

    # Messages.

    def _publishing(
        self, topic: str, ids: list[bytes], messages: list[TopicMessage], now: float
    ) -> list[Peer]:
        for id, message in zip(ids, messages, strict=True):
            self._gossip.cache.put(id, message)
        settings = self._settings
        if settings.hardened and settings.flood_publish:
            peers = self.subscribers(topic)
        else:
            if topic not in self._topics:
                self._mesh.use_fanout(topic, now)
            peers = self.links(topic).eager
        return [p for p in peers if self._scores.of(p) >= settings.scoring.publish_threshold]

    def _relaying(self, topic: str, holders: Collection[Peer]) -> list[Peer]:
        peers = [peer for peer in self._tree.eager(topic) if peer not in holders]
        for peer in self._flood.eager(topic):
            trusted = self._scores.of(peer) >= self._settings.scoring.publish_threshold
            if trusted and peer not in holders:
                peers.append(peer)
        return peers

    def _topic_and_holders(self, arrival: Arrival[Peer]) -> tuple[str, tuple[Peer, ...]]:
        topic, holders = super()._topic_and_holders(arrival)
        return topic, holders + self._gossip.declined.peers.get(arrival.id, ())

    def _accept(self, arrivals: Sequence[Arrival[Peer]], now: float) -> None:
        scored = self._settings.hardened
        for arrival in arrivals:
            topic = arrival.message.topic
            self._gossip.cache.put(arrival.id, arrival.message)
            self._tree.arrived(topic, arrival.id)
            if scored:
                self._scores.delivered(topic, arrival.id, arrival.peer, arrival.also_from, now)
                self._mesh.alarms.delivered(topic, arrival.peer)
        if self.protocols[0] is Protocol.MESHSUB_1_2:
            self._send_idontwant(arrivals)
        super()._accept(arrivals, now)

    def _send_idontwant(self, arrivals: Sequence[Arrival[Peer]]) -> None:
        """Send IDONTWANT for large messages, ahead of the messages themselves.

        It waits for the verdict, or else a forgery could make our mesh withhold the original.
        """
        large: dict[tuple[str, Peer], list[bytes]] = {}
        for arrival in arrivals:
            if len(arrival.message.data) >= self._settings.idontwant_bytes:
                large.setdefault((arrival.message.topic, arrival.peer), []).append(arrival.id)
        for (topic, sender), ids in large.items():
            peers = [
                peer
                for peer in self._tree.eager(topic)
                if peer != sender and self._peers[peer].connection.protocol is Protocol.MESHSUB_1_2
            ]
            self._send(peers, self._outbox.idontwant_frames(ids))

    def _dropped(self, arrival: Arrival[Peer], verdict: Verdict) -> None:
        if verdict in (Verdict.REJECT, Verdict.FORGED):
            for peer in (arrival.peer, *arrival.also_from):
                self._scores.invalid(arrival.message.topic, peer)

    # Control.

    def _on_control(self, peer: Peer, control: Control, now: float) -> None:
        if self._peers[peer].connection.protocol is Protocol.FLOODSUB:
            return
        if control.ihave:
            self._gossip.on_ihave(peer, control.ihave, now)
        if control.iwant:
            messages = self._gossip.on_iwant(peer, control.iwant)
            for message in messages:
                self._mesh.alarms.served(message.topic, peer)
            self._send((peer,), self._outbox.message_frames(messages))
        for graft in control.graft:
            self._on_graft(peer, graft.topic, now)
        for prune in control.prune:
            self._on_prune(peer, prune, now)
        if control.idontwant and self.protocols[0] is Protocol.MESHSUB_1_2:
            self._gossip.on_idontwant(peer, control.idontwant)

    def _on_graft(self, peer: Peer, topic: str, now: float) -> None:
        if topic not in self._topics:
            # Version 1.1 is silent here, so that made-up topics cost us nothing.
            if not self._settings.hardened and is_topic(topic):
                self._mesh.refuse(topic, peer, now)
        elif peer in self._direct:
            self._mesh.refuse(topic, peer, now)
        # A GRAFT counts as a subscription, so that the link ends when the peer leaves.
        elif self._note_subscription(peer, topic, now):
            self._mesh.on_graft(topic, peer, now)

    def _on_prune(self, peer: Peer, prune: Prune, now: float) -> None:
        settings = self._settings
        if not self._mesh.on_prune(prune, peer, now) or not settings.hardened:
            return
        if self._scores.of(peer) >= settings.scoring.exchange_threshold:
            strangers = [
                info
                for info in prune.peers[: settings.peer_exchange]
                if info.id not in self._by_author and info.id != self._author
            ][: self._suggestions_left]
            self._suggestions_left -= len(strangers)
            self._effects += map(Connect, strangers)
