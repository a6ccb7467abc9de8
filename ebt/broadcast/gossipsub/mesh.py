"""Gossipsub's choice of eager links: GRAFT, PRUNE and their upkeep.

A topic's eager links are its mesh if we subscribe to it, and otherwise its fanout, of which the
peers are not told. Under version 1.0 no peer is scored, so each test of a score passes.

The protocol has no acknowledgements, so a GRAFT that crosses an unsubscribe and a resubscribe can
leave a link that only one end takes for eager. Gossip covers the other direction.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from itertools import islice
from math import inf
from random import Random
from statistics import median
from typing import Generic, TypeVar

from ebt_node.broadcast.floodsub import Neighbour
from ebt_node.broadcast.gossipsub.alarm import Alarms
from ebt_node.broadcast.gossipsub.backoff import Backoffs
from ebt_node.broadcast.gossipsub.score import Scores
from ebt_node.broadcast.gossipsub.settings import MAX_BACKOFF_SECONDS, GossipSettings
from ebt_node.broadcast.outbox import Outbox
from ebt_node.netproto.pubsub import PeerInfo, Protocol, Prune
from ebt_node.plumtree import Plumtree

Peer = TypeVar("Peer", bound=Hashable)

# A GRAFT this soon after our PRUNE costs two points instead of one.
_GRAFT_FLOOD_SECONDS = 10
_HEARTBEATS_PER_SWEEP = 15


class Mesh(Generic[Peer]):
    """Keeps each topic's mesh or fanout at its size, by grafting and pruning peers."""

    def __init__(
        self,
        settings: GossipSettings,
        random: Random,
        tree: Plumtree[str, Peer, bytes],
        scores: Scores[Peer],
        outbox: Outbox[Peer],
        peers: Mapping[Peer, Neighbour],
        topics: Collection[str],
    ) -> None:
        self._settings = settings
        self._random = random
        self._tree = tree
        self._scores = scores
        self._outbox = outbox
        self._peers = peers
        self._topics = topics
        self._backoffs: Backoffs[Peer] = Backoffs()
        self.alarms = Alarms(settings, tree, scores, self._backoffs, self._is_outbound)
        self._last_published: dict[str, float] = {}  # For each topic with a fanout.
        self._openings: dict[str, int] = {}  # What the last opportunistic graft left unfilled.
        # The peer's backoff began later than ours, by the time that the PRUNE took.
        self._slack = 2 * settings.heartbeat

    def add(self, topic: str, peer: Peer, now: float) -> None:
        """A peer has subscribed."""
        settings = self._settings
        self._tree.add(topic, peer)
        thin = topic in self._topics and len(self._tree.eager(topic)) < settings.d_low
        if thin and settings.hardened and settings.graft_at_once:
            self._grow(topic, settings.d_low, now, lambda other: other == peer)

    def remove(self, topic: str, peer: Peer, now: float) -> None:
        if self._tree.remove(topic, peer) and topic in self._topics:
            self._scores.pruned(topic, peer, now)

    def join(self, topic: str, now: float) -> None:
        self._last_published.pop(topic, None)
        for peer in list(self._tree.eager(topic)):
            if self._may_graft(topic, peer, now):
                self._tell_grafted(topic, peer, now)
            else:
                self._tree.prune(topic, peer)
        self._grow(topic, self._settings.d, now)

    def leave(self, topic: str, now: float) -> None:
        self._openings.pop(topic, None)
        self.alarms.forget(topic)
        for peer in self._tree.shrink(topic, 0, self._random):
            self._tell_pruned(topic, peer, now, self._settings.unsubscribe_backoff)

    def use_fanout(self, topic: str, now: float) -> None:
        """We publish to a topic without subscribing."""
        self._last_published[topic] = now
        self._fill_fanout(topic)

    def on_graft(self, topic: str, peer: Peer, now: float) -> None:
        """A GRAFT from a lazy or eager link of a topic that we subscribe to."""
        if peer in self._tree.eager(topic):
            return
        age = self._backoffs.age(topic, peer, now)
        if age is not None:
            if self._knows_backoff(peer):
                self._scores.misbehaved(peer, 2 if age < _GRAFT_FLOOD_SECONDS else 1)
            self.refuse(topic, peer, now)
        elif self._scores.of(peer) < 0:
            self.refuse(topic, peer, now)
        elif self._settings.hardened and not self._admit(topic, peer):
            self.refuse(topic, peer, now, suggest=True)
        elif self._tree.graft(topic, peer):
            self._scores.grafted(topic, peer, now)

    def on_prune(self, prune: Prune, peer: Peer, now: float) -> bool:
        """False if the topic is none of ours."""
        topic, settings = prune.topic, self._settings
        # A PRUNE that crossed our own, as we left the topic, still binds us if we come back.
        if topic not in self._topics and self._backoffs.age(topic, peer, now) is None:
            return False
        if topic in self._topics and self._tree.prune(topic, peer):
            self._scores.pruned(topic, peer, now)
        if settings.hardened:
            seconds = min(prune.backoff or settings.prune_backoff, MAX_BACKOFF_SECONDS)
            self._backoffs.start(topic, peer, seconds, now)
        return True

    def on_fetched(self, topic: str, peer: Peer, now: float) -> None:
        """A peer's answer to our IWANT has brought news."""
        if self._settings.hardened and self._settings.alarm_misses and topic in self._topics:
            self.alarms.fetched(topic, peer, now)

    def refuse(
        self, topic: str, peer: Peer, now: float, backoff: int | None = None, suggest: bool = False
    ) -> None:
        """Send a PRUNE. With `suggest`, it names other peers to try."""
        prune = Prune(topic)
        if self._settings.hardened:
            backoff = backoff or self._settings.prune_backoff
            self._backoffs.start(topic, peer, backoff, now)
            if self._knows_backoff(peer):
                prune = Prune(topic, self._suggestions(topic, peer) if suggest else (), backoff)
        self._outbox.prune(peer, prune)

    def heartbeat(self, count: int, now: float) -> None:
        is_opportunistic = count % self._settings.opportunistic_heartbeats == 0
        # Beside episub, most topics have no link here, and so nothing to graft or prune.
        linked = set(self._tree.keys())
        for topic in self._topics if linked or is_opportunistic else ():
            if topic in linked or is_opportunistic:
                self._maintain(topic, count, now)
        for topic, published in list(self._last_published.items()):
            if now - published > self._settings.fanout_ttl:
                del self._last_published[topic]
                self._tree.shrink(topic, 0, self._random)
            else:
                self._fill_fanout(topic)
        if count % _HEARTBEATS_PER_SWEEP == 0:
            self._backoffs.expire(now - self._slack)

    def _maintain(self, topic: str, count: int, now: float) -> None:
        settings, tree = self._settings, self._tree
        for peer in [peer for peer in tree.eager(topic) if self._scores.of(peer) < 0]:
            tree.prune(topic, peer)
            self._tell_pruned(topic, peer, now)
        if self.alarms.review(topic, now):
            self._replace_suspects(topic, now)
        # In a siege, grafts at random would be refused, and would put every link in backoff.
        if len(tree.eager(topic)) < settings.d_low and not self.alarms.is_besieged(topic):
            self._grow(topic, settings.d, now)
        elif len(tree.eager(topic)) > settings.d_high:
            keep = self._survivors(topic) if settings.hardened else ()
            for peer in tree.shrink(topic, settings.d, self._random, keep):
                self._tell_pruned(topic, peer, now, suggest=True)
        if settings.hardened:
            mesh = tree.eager(topic)
            lacking = settings.d_out - sum(map(self._is_outbound, mesh))
            if lacking > 0 and self._can_risk_refusal(topic, now):
                self._grow(topic, len(mesh) + lacking, now, self._is_outbound)
            if count % settings.opportunistic_heartbeats == 0:
                self._graft_better_peers(topic, now)

    def _replace_suspects(self, topic: str, now: float) -> None:
        """Graft peers that have brought messages, and prune suspects to make way for them."""
        settings, tree, alarms = self._settings, self._tree, self.alarms
        suspects = alarms.suspects(topic)

        def is_sure(peer: Peer) -> bool:
            """It dialled us, so even a full mesh of its own will take us."""
            return not (self._is_outbound(peer) or alarms.is_stranger(topic, peer))

        dependants = alarms.strangers_in_mesh(topic) if alarms.is_besieged(topic) else 0
        self._grow(topic, settings.d + max(len(suspects), dependants), now, is_sure)
        if not alarms.is_besieged(topic):
            suspects = suspects[: max(0, len(tree.eager(topic)) - settings.d_high)]
        for peer in suspects:
            tree.prune(topic, peer)
            self._tell_pruned(topic, peer, now, suggest=True)

    def _can_risk_refusal(self, topic: str, now: float) -> bool:
        """Whether to graft for the outbound quota, which full meshes refuse with a backoff.

        Until our mesh has proved itself, and in an alarm, half of the peers that we dialled are
        kept free of backoffs, so that they can graft us when their alarm is raised.
        """
        mesh = self._tree.eager(topic)
        proven = any(self._scores.has_delivered(topic, peer) for peer in mesh)
        if not self._settings.alarm_misses or (proven and not self.alarms.is_raised(topic)):
            return True
        dialled = list(filter(self._is_outbound, (*mesh, *self._tree.lazy(topic))))
        barred = sum(self._backoffs.age(topic, peer, now) is not None for peer in dialled)
        return 2 * barred <= len(dialled)

    def _survivors(self, topic: str) -> list[Peer]:
        """Who stays in a crowded mesh: the quota of outbound peers, the best, and any others."""
        settings, mesh = self._settings, list(self._tree.eager(topic))
        self._random.shuffle(mesh)
        best = sorted(mesh, key=self._scores.of, reverse=True)
        outbound = [peer for peer in best if self._is_outbound(peer)]
        ranked = outbound[: settings.d_out] + best[: settings.d_score] + mesh
        return list(dict.fromkeys(ranked))[: settings.d]

    def _graft_better_peers(self, topic: str, now: float) -> None:
        bar = self._score_to_beat(topic)
        size = len(self._tree.eager(topic)) + self._settings.opportunistic_peers
        if bar < inf:
            self._grow(topic, size, now, lambda peer: self._scores.of(peer) > bar)
        self._openings[topic] = size - len(self._tree.eager(topic))

    def _admit(self, topic: str, peer: Peer) -> bool:
        """Whether the mesh takes a peer that grafts it.

        A full one takes a peer that we dialled, or a better one for a suspect's place or for an
        opening. One that we keep refusing is always in backoff, so we could never graft it.
        """
        if self.alarms.shuts_out(topic, peer):
            return False
        if len(self._tree.eager(topic)) < self._settings.d_high or self._is_outbound(peer):
            return True
        if self.alarms.suspects(topic) and not self.alarms.is_stranger(topic, peer):
            return True
        if self._openings.get(topic) and self._scores.of(peer) > self._score_to_beat(topic):
            self._openings[topic] -= 1
            return True
        return False

    def _score_to_beat(self, topic: str) -> float:
        """The mesh's median score if that is poor, else a score that no peer can beat."""
        mesh = self._tree.eager(topic)
        middle = median(map(self._scores.of, mesh)) if len(mesh) > 1 else inf
        return middle if middle < self._settings.scoring.opportunistic_threshold else inf

    def _fill_fanout(self, topic: str) -> None:
        floor, score = self._settings.scoring.publish_threshold, self._scores.of
        for peer in [peer for peer in self._tree.eager(topic) if score(peer) < floor]:
            self._tree.prune(topic, peer)
        if len(self._tree.eager(topic)) < self._settings.d:
            self._tree.grow(topic, self._settings.d, self._random, lambda p: score(p) >= floor)

    def _grow(
        self, topic: str, size: int, now: float, wanted: Callable[[Peer], bool] | None = None
    ) -> None:
        if not self._tree.lazy(topic):
            return

        def eligible(peer: Peer) -> bool:
            return (wanted is None or wanted(peer)) and self._may_graft(topic, peer, now)

        for peer in self._tree.grow(topic, size, self._random, eligible):
            self._tell_grafted(topic, peer, now)

    def _may_graft(self, topic: str, peer: Peer, now: float) -> bool:
        return (
            self._scores.of(peer) >= 0
            and self._backoffs.age(topic, peer, now, self._slack) is None
            and not self.alarms.shuts_out(topic, peer)
        )

    def _tell_grafted(self, topic: str, peer: Peer, now: float) -> None:
        self._scores.grafted(topic, peer, now)
        self._outbox.graft(peer, topic)

    def _tell_pruned(
        self, topic: str, peer: Peer, now: float, backoff: int | None = None, suggest: bool = False
    ) -> None:
        self._scores.pruned(topic, peer, now)
        self.refuse(topic, peer, now, backoff, suggest)

    def _suggestions(self, topic: str, pruned: Peer) -> list[PeerInfo]:
        subscribers = [*self._tree.eager(topic), *self._tree.lazy(topic)]
        # A slice from a random start is far cheaper than a sample, and a Sybil can ask often.
        start = self._random.randrange(len(subscribers) or 1)
        run = subscribers[start:] + subscribers[:start]
        infos = (
            self._peers[p].connection.info for p in run if p != pruned and self._scores.of(p) >= 0
        )
        return list(islice(filter(None, infos), self._settings.peer_exchange))

    def _is_outbound(self, peer: Peer) -> bool:
        return self._peers[peer].connection.outbound

    def _knows_backoff(self, peer: Peer) -> bool:
        return self._peers[peer].connection.protocol in (Protocol.MESHSUB_1_1, Protocol.MESHSUB_1_2)
