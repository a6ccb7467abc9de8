"""Episub's broadcast: a policy over the eager/lazy engine, on the links that membership gives it.

A payload goes down eager links and its id, on the next tick, down lazy ones. A duplicate prunes the
link that brought it. An id whose payload stays missing grafts the link that announced it.

A visitor, which sends to a topic that it is not in, keeps one eager link and a few lazy ones. The
members keep none to it, so their tree never depends on it.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import floor, inf
from random import Random

from ebt_node.broadcast.episub.cache import Cache, Cached
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.broadcast.intake import Intake
from ebt_node.netproto.episub.frames import (
    MAX_HOPS,
    CatchUp,
    Frame,
    Gossip,
    Graft,
    IHave,
    Peer,
    Prune,
)
from ebt_node.plumtree import Missing, Plumtree

MAX_MISSING = 200_000
MAX_MISSING_PER_PEER = 20_000
MAX_CATCH_UP_IDS = 4096
# What one link gets of a 10 Mbit/s line that all of a node's neighbours share.
_SLOW_LINK_BYTES_PER_SECOND = 160_000

# A neighbour's rank as an announcer is its hops. Other peers come next, and last those asked.
_UNLINKED = MAX_HOPS + 1
_ASKED = MAX_HOPS + 2


class Tree:
    """Pushes messages down eager links, announces them down lazy ones, and mends the tree."""

    def __init__(
        self,
        settings: EpisubSettings,
        intake: Intake[Peer],
        random: Random,
        send: Callable[[Sequence[Peer], Frame], None],
    ) -> None:
        self.engine: Plumtree[str, Peer, bytes] = Plumtree()
        self.cache = Cache(settings.cache_ttl)
        # When we subscribed to each topic.
        self.subscribed: dict[str, float] = {}
        # The bytes of data in the latest message of each of those.
        self._sizes: dict[str, int] = {}
        self._settings = settings
        self._intake = intake
        self._random = random
        self._send = send
        self._phase = random.uniform(0, settings.tick)
        # Announcements for the next tick. Their audience is fixed when the payload goes out, since
        # a link that turned eager in between would get neither.
        self._unannounced: dict[tuple[str, tuple[Peer, ...]], list[tuple[bytes, int]]] = {}
        self._announce_at = inf
        # How many missing messages each peer has announced.
        self._announced_by: dict[Peer, int] = {}
        # New links, each of which may ask once what it has missed.
        self._fresh: set[tuple[str, Peer]] = set()

    def unsubscribe(self, topic: str) -> None:
        self.subscribed.pop(topic, None)
        self._sizes.pop(topic, None)

    def next_deadline(self) -> float:
        graft_at = self.engine.next_deadline()
        return self._announce_at if graft_at is None else min(graft_at, self._announce_at)

    def tick(self, now: float) -> None:
        if self._announce_at <= now:
            for (topic, peers), summaries in self._unannounced.items():
                self._send(peers, IHave(topic, summaries))
            self._unannounced = {}
            self._announce_at = inf
        self._graft_for_the_overdue(now)

    # Links.

    def neighbor_up(self, topic: str, peer: Peer, now: float) -> None:
        self._fresh.add((topic, peer))
        if topic in self.subscribed:
            self.engine.graft(topic, peer)
            self._ask_to_catch_up(topic, peer, now)
        else:
            self.engine.add(topic, peer)
            self._send((peer,), IHave(topic, ()))

    def neighbor_down(self, topic: str, peer: Peer) -> None:
        self._fresh.discard((topic, peer))
        was_eager = self.engine.remove(topic, peer)
        if was_eager and self._settings.eager_repair and topic in self.subscribed:
            for other in [*self.engine.lazy(topic)]:
                self._graft(topic, other)

    def peer_down(self, peer: Peer) -> None:
        if self._announced_by.pop(peer, 0):
            self.engine.remove_peer(peer)

    def on_prune(self, peer: Peer, prune: Prune) -> None:
        self.engine.prune(prune.topic, peer)

    def on_graft(self, peer: Peer, graft: Graft) -> None:
        topic, attempts = graft.topic, self._settings.graft_attempts
        if peer in self.engine.lazy(topic):
            self.engine.graft(topic, peer)
        entries = [
            entry
            for entry in map(self.cache.by_id.get, graft.ids)
            if entry and entry.message.topic == topic and entry.may_resend(peer, attempts)
        ]
        for hops, run in groupby(entries, key=lambda entry: entry.onward_hops):
            self._send((peer,), Gossip(topic, [entry.message for entry in run], hops))

    def prune(self, topic: str, peer: Peer) -> None:
        """Ask a neighbour for announcements only. Said again if need be, as it may not know."""
        if self.engine.prune(topic, peer) or peer in self.engine.lazy(topic):
            self._send((peer,), Prune(topic))

    def _graft(self, topic: str, peer: Peer, ids: Sequence[bytes] = ()) -> None:
        if peer in self.engine.lazy(topic):
            self.engine.graft(topic, peer)
        self._send((peer,), Graft(topic, ids))

    # Payloads.

    def spread(self, topic: str, run: Sequence[Cached], now: float) -> None:
        """Pass on new messages that came from one peer with one hop count, or from us."""
        engine, parent, hops = self.engine, run[0].parent, run[0].onward_hops
        if topic not in self.subscribed:
            engine.shrink(topic, 1, self._random)
            engine.grow(topic, 1, self._random)
        else:
            self._sizes[topic] = len(run[-1].message.data)
            if parent in engine.lazy(topic):
                engine.graft(topic, parent)
        if eager := [peer for peer in engine.eager(topic) if peer != parent]:
            self._send(eager, Gossip(topic, [entry.message for entry in run], hops))
        if lazy := tuple(engine.lazy(topic)):
            batch = self._unannounced.setdefault((topic, lazy), [])
            batch += [(entry.id, hops) for entry in run]
            if self._announce_at == inf:
                self._announce_at = self._tick_after(now, 1)
        for entry in run:
            self.cache.add(entry)
            if missing := self._stop_waiting(topic, entry.id):
                nearest = min(missing.announcers, key=missing.announcers.__getitem__)
                self._shorten(topic, entry, nearest, missing.announcers[nearest])

    def _shorten(self, topic: str, entry: Cached, announcer: Peer, hops: float) -> None:
        """Swap the link that brought a message for a lazy one, if that saves enough hops."""
        if (
            entry.hops - hops > self._settings.hop_threshold
            and announcer in self.engine.lazy(topic)
            and entry.parent in self.engine.eager(topic)
        ):
            self._graft(topic, announcer)
            self.prune(topic, entry.parent)

    # Announcements.

    def on_ihave(self, peer: Peer, ihave: IHave, now: float) -> None:
        topic = ihave.topic
        if topic not in self.subscribed:
            return
        if not ihave.summaries:
            self._ask_to_catch_up(topic, peer, now)
        # Batching delays an announcement by up to a tick. One that trails its message by more came
        # by a slower path, and a swap to that would only be undone by the next repair.
        prompt = now - self._settings.tick
        for id, hops in ihave.summaries:
            entry = self.cache.by_id.get(id)
            if entry is None:
                if id not in self._intake.seen:
                    self._await(topic, id, peer, hops, now)
            elif entry.hops > hops and entry.time >= prompt and entry.message.topic == topic:
                self._shorten(topic, entry, peer, hops)

    def on_catch_up(self, peer: Peer, request: CatchUp, now: float) -> None:
        topic = request.topic
        if (topic, peer) in self._fresh:
            self._fresh.remove((topic, peer))
            recent = self.cache.since(topic, now - request.milliseconds / 1000, MAX_CATCH_UP_IDS)
            if summaries := [(entry.id, entry.onward_hops) for entry in recent]:
                self._send((peer,), IHave(topic, summaries))

    def was_asked(self, topic: str, id: bytes, peer: Peer) -> bool:
        missing = self.engine.missing(topic, id)
        return missing is not None and missing.announcers.get(peer) == _ASKED

    def _stop_waiting(self, topic: str, id: bytes) -> Missing[Peer] | None:
        missing = self.engine.arrived(topic, id)
        for peer in missing.announcers if missing else ():
            if left := self._announced_by.pop(peer) - 1:
                self._announced_by[peer] = left
        return missing

    def _ask_to_catch_up(self, topic: str, peer: Peer, now: float) -> None:
        seconds = min(now - self.subscribed[topic], self._settings.cache_ttl)
        self._send((peer,), CatchUp(topic, int(seconds * 1000)))

    def _await(self, topic: str, id: bytes, peer: Peer, hops: int, now: float) -> None:
        engine, settings = self.engine, self._settings
        missing = engine.missing(topic, id)
        count = self._announced_by.get(peer, 0)
        if count >= MAX_MISSING_PER_PEER or len(engine.all_missing()) >= MAX_MISSING:
            return
        if missing is not None and peer in missing.announcers:
            return
        ticks, rank = settings.graft_ticks, hops
        if peer not in engine.lazy(topic) and peer not in engine.eager(topic):
            # A visitor announces at the source, so the payload still has the whole tree to cross.
            # An outsider is the last resort.
            ticks, rank = ticks + 2 * settings.retry_ticks, _UNLINKED
        self._announced_by[peer] = count + 1
        deadline = self._tick_after(now, ticks)
        missing = engine.announce(topic, id, peer, deadline, rank)
        if not missing.attempts and deadline < (missing.deadline or inf):
            engine.wait_until(topic, id, deadline)

    def _graft_for_the_overdue(self, now: float) -> None:
        wanted: dict[tuple[str, Peer], list[bytes]] = {}
        for topic, id in self.engine.overdue(now):
            peer = self._whom_to_ask(topic, id, self._tick_after(now, self._retry_ticks(topic, id)))
            if peer is not None:
                wanted.setdefault((topic, peer), []).append(id)
        for (topic, peer), ids in wanted.items():
            self._graft(topic, peer, ids)

    def _retry_ticks(self, topic: str, id: bytes) -> int:
        """A large answer is long on its way, and each further copy asked for would slow it.

        The topic's latest message stands for its size. Silent announcers must not outlast the
        caches, so each gets at most its share of half of `cache_ttl`.
        """
        settings, missing = self._settings, self.engine.missing(topic, id)
        size = self._sizes.get(topic, 0)
        share = settings.cache_ttl / 2 / (len(missing.announcers) if missing else 1)
        seconds = min(size / _SLOW_LINK_BYTES_PER_SECOND, share)
        return max(settings.retry_ticks, int(seconds / settings.tick))

    def _whom_to_ask(self, topic: str, id: bytes, retry_at: float) -> Peer | None:
        engine = self.engine
        missing = engine.missing(topic, id)
        if (
            missing is None
            or topic not in self.subscribed
            or id in self._intake.seen
            or missing.attempts >= self._settings.graft_attempts * len(missing.announcers)
        ):
            self._stop_waiting(topic, id)
            return None
        if self._intake.is_waiting(id):
            # It has come and awaits validation. If it is forged, we must still ask.
            engine.wait_until(topic, id, retry_at)
            return None
        peer = engine.next_announcer(topic, id)
        engine.announce(topic, id, peer, retry_at, rank=_ASKED)
        return peer

    def _tick_after(self, now: float, ticks: int) -> float:
        tick = self._settings.tick
        # The small addition keeps a tick's own time from rounding down into the tick before.
        return self._phase + (floor((now - self._phase) / tick + 1e-3) + ticks) * tick
