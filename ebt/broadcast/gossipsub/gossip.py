"""Gossipsub's lazy side: IHAVE, IWANT, IDONTWANT, and the promises that an IHAVE makes.

The engine holds each missing message with its announcers. An announcer's rank is `_UNASKED`, or,
once we have sent it an IWANT, the time at which its promise is broken.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import islice
from math import ceil
from random import Random
from typing import Generic, TypeVar

from ebt_node.broadcast.gossipsub.cache import Declined, MessageCache
from ebt_node.broadcast.gossipsub.score import Scores
from ebt_node.broadcast.gossipsub.settings import GossipSettings
from ebt_node.broadcast.intake import Intake
from ebt_node.broadcast.outbox import Outbox
from ebt_node.netproto.libp2p.signing import rust_id
from ebt_node.netproto.pubsub import (
    MAX_MESSAGE_ID_BYTES,
    IDontWant,
    IHave,
    IWant,
    TopicMessage,
    js_id,
    spec_id,
)
from ebt_node.plumtree import Plumtree

Peer = TypeVar("Peer", bound=Hashable)

# For one peer and one heartbeat.
MAX_ANNOUNCED_IDS = 5000
MAX_DECLINED_IDS = 1000

MAX_MISSING_IDS = 100_000
# How many peers are asked for one message at a time. Later announcers wait for their turn.
MAX_PARALLEL_REQUESTS = 3
_UNASKED = float("-inf")


class Gossip(Generic[Peer]):
    """Announces recent messages outside the mesh, and asks for those that we have missed."""

    def __init__(
        self,
        settings: GossipSettings,
        random: Random,
        tree: Plumtree[str, Peer, bytes],
        scores: Scores[Peer],
        outbox: Outbox[Peer],
        intake: Intake[Peer],
        topics: Collection[str],
    ) -> None:
        self.cache: MessageCache[Peer] = MessageCache(settings.cache_windows)
        self.declined: Declined[Peer] = Declined(settings.cache_windows)
        # The peers that we have asked lately, and when their last promise falls due.
        self.promises_due: dict[Peer, float] = {}
        self._settings = settings
        self._random = random
        self._tree = tree
        self._scores = scores
        self._outbox = outbox
        self._intake = intake
        self._topics = topics
        # How much of its limits each peer has used in this heartbeat.
        self._announced: Counter[Peer] = Counter()
        self._declines: Counter[Peer] = Counter()

    def on_ihave(self, peer: Peer, notes: Sequence[IHave], now: float) -> None:
        seen, wanted = self._intake.seen, []
        for note in notes:
            unseen = [id for id in note.ids if id not in seen]
            if unseen and note.topic in self._topics and self._is_trusted(peer):
                unseen = list(dict.fromkeys(unseen))[: MAX_ANNOUNCED_IDS - self._announced[peer]]
                self._announced[peer] += len(unseen)
                wanted += [id for id in unseen if self._note_missing(note.topic, id, peer, now)]
        if wanted:
            self._ask(peer, wanted, now)

    def on_iwant(self, peer: Peer, notes: Sequence[IWant]) -> list[TopicMessage]:
        if not self._is_trusted(peer):
            return []
        ids = dict.fromkeys(id for note in notes for id in note.ids)
        return [message for id in ids if (message := self.cache.answer(id, peer))]

    def on_idontwant(self, peer: Peer, notes: Sequence[IDontWant]) -> None:
        ids = (id for note in notes for id in note.ids if len(id) <= MAX_MESSAGE_ID_BYTES)
        allowed = list(islice(ids, MAX_DECLINED_IDS - self._declines[peer]))
        self._declines[peer] += len(allowed)
        self.declined.add(peer, allowed)

    def answered_topics(self, peer: Peer, messages: Iterable[TopicMessage]) -> Collection[str]:
        """The topics in which these messages answer our IWANT, and are the first copies."""
        topics: dict[str, None] = {}
        for message in messages:
            id = self._settings.message_id(message)
            missing = self._tree.missing(message.topic, id)
            if missing and peer in missing.announcers and not self._intake.is_waiting(id):
                topics[message.topic] = None
        return topics

    def on_messages(self, peer: Peer, messages: Iterable[TopicMessage]) -> None:
        """A peer that sends a message has kept its promise, even if it names messages otherwise."""
        for message in messages:
            for message_id in (self._settings.message_id, spec_id, js_id, rust_id):
                self._tree.retract(message.topic, message_id(message), peer)

    def heartbeat(self, now: float) -> None:
        self._chase_promises(now)
        for topic, ids in self.cache.recent(self._settings.gossip_windows).items():
            if len(ids) > MAX_ANNOUNCED_IDS:
                ids = self._random.sample(ids, MAX_ANNOUNCED_IDS)
            if audience := self._audience(topic):
                self._outbox.ihave(audience, topic, ids)
        self.cache.shift()
        self.declined.shift()
        self._announced.clear()
        self._declines.clear()

    def _audience(self, topic: str) -> list[Peer]:
        settings, tree = self._settings, self._tree
        if settings.hardened:
            # Taking turns, a third of the peers in each of three windows reaches every one.
            trusted = sum(map(self._is_trusted, tree.lazy(topic)))
            size = max(settings.d_lazy, ceil(settings.gossip_factor * trusted))
            return tree.rotate(topic, size, self._is_trusted)
        # Version 1.0 draws from all subscribers, and only then leaves out the mesh.
        mesh = tree.eager(topic)
        peers = [*mesh, *tree.lazy(topic)]
        drawn = self._random.sample(peers, min(settings.d_lazy, len(peers)))
        return [peer for peer in drawn if peer not in mesh]

    def _note_missing(self, topic: str, id: bytes, peer: Peer, now: float) -> bool:
        """Record an announcement. True if the peer is to be asked now."""
        tree, due = self._tree, now + self._settings.promise_timeout
        if len(id) > MAX_MESSAGE_ID_BYTES:
            return False
        missing, waiting = tree.missing(topic, id), self._intake.is_waiting(id)
        if missing is None and len(tree.all_missing()) >= MAX_MISSING_IDS:
            return not waiting  # Ask untracked, or liars could fill the table and end repair.
        ranks = missing.announcers if missing else {}
        if ranks.get(peer, _UNASKED) != _UNASKED:
            return not waiting  # Our IWANT may have been lost. The first deadline stands.
        asked = sum(rank != _UNASKED for rank in ranks.values())
        ask = asked < MAX_PARALLEL_REQUESTS and not waiting
        tree.announce(topic, id, peer, due, due if ask else _UNASKED)
        return ask

    def _chase_promises(self, now: float) -> None:
        """Blame those who did not send what they announced, and ask others in their place."""
        tree, due = self._tree, now + self._settings.promise_timeout
        liars: dict[Peer, None] = {}
        requests: dict[Peer, list[bytes]] = {}
        for topic, id in tree.overdue(now):
            if topic not in self._topics or id in self._intake.seen:
                tree.arrived(topic, id)
                continue
            if not self._intake.is_waiting(id):
                liars |= dict.fromkeys(self._retract_broken(topic, id, now))
                for peer in self._next_to_ask(topic, id):
                    tree.announce(topic, id, peer, due, due)
                    requests.setdefault(peer, []).append(id)
            tree.wait_until(topic, id, due)
        for peer in liars:
            self._scores.misbehaved(peer)
        for peer, ids in requests.items():
            self._ask(peer, ids, now)
        self.promises_due = {
            peer: until for peer, until in self.promises_due.items() if until > now
        }

    def _ask(self, peer: Peer, ids: Sequence[bytes], now: float) -> None:
        self.promises_due[peer] = now + self._settings.promise_timeout
        self._outbox.iwant(peer, ids)

    def _retract_broken(self, topic: str, id: bytes, now: float) -> list[Peer]:
        broken = [peer for peer, rank in self._ranks(topic, id) if _UNASKED < rank <= now]
        for peer in broken:
            self._tree.retract(topic, id, peer)
        return broken

    def _next_to_ask(self, topic: str, id: bytes) -> list[Peer]:
        asked = [peer for peer, rank in self._ranks(topic, id) if rank != _UNASKED]
        already = len(asked)
        while len(asked) < MAX_PARALLEL_REQUESTS:
            peer = self._tree.next_announcer(topic, id, besides=asked)
            if peer is None:
                break
            asked.append(peer)
        return asked[already:]

    def _ranks(self, topic: str, id: bytes) -> Iterable[tuple[Peer, float]]:
        missing = self._tree.missing(topic, id)
        return missing.announcers.items() if missing else ()

    def _is_trusted(self, peer: Peer) -> bool:
        return self._scores.values.get(peer, 0) >= self._settings.scoring.gossip_threshold
