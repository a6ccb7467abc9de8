"""Peer scores, P1 to P7.

A score is read for every frame, so it is a stored number. Rewards show at the next heartbeat, and
penalties at once.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Generic, TypeVar

from ebt_node.broadcast.gossipsub.settings import Scoring, TopicScoring

Peer = TypeVar("Peer", bound=Hashable)

MAX_RETAINED_SCORES = 10_000
# A counter that has decayed to this is zero.
_NEGLIGIBLE = 0.01


@dataclass(slots=True)
class TopicCounters:
    """What one peer has done in one topic, for P1 to P4."""

    grafted: float | None = None  # Since when the peer is in our mesh.
    first: float = 0
    delivered: float = 0  # First or nearly first, while in the mesh.
    failure: float = 0
    invalid: float = 0


_BLANK = TopicCounters()


@dataclass(slots=True)
class ScoreRecord:
    """All that one peer's score is computed from."""

    updated: float  # When the counters last decayed.
    site: str | None = None  # Its address, if that counts for P6.
    topics: dict[str, TopicCounters] = field(default_factory=dict)
    app: float = 0
    behaviour: float = 0


class Scores(Generic[Peer]):
    """Scores the peers that were added. Any other peer scores 0, whatever it does."""

    def __init__(self, settings: Scoring) -> None:
        self.values: dict[Peer, float] = {}  # Only those that are not 0.
        self.records: dict[Peer, ScoreRecord] = {}
        self.has_quotas = any(t.quota for t in (settings.default_topic, *settings.topics.values()))
        self._settings = settings
        self._departed: OrderedDict[Peer, ScoreRecord] = OrderedDict()
        self._sites: Counter[str | None] = Counter()
        # For P3, by id: the topic, until when a copy counts, and who has been credited.
        self._fresh: dict[bytes, tuple[str, float, list[Peer]]] = {}

    def of(self, peer: Peer) -> float:
        return self.values.get(peer, 0)

    def has_delivered(self, topic: str, peer: Peer) -> bool:
        """Whether the peer has lately been the first to bring a message, as P2 counts it."""
        return peer in self.records and self.records[peer].topics.get(topic, _BLANK).first > 0

    def add(self, peer: Peer, host: str | None, now: float) -> None:
        record = self._departed.pop(peer) if peer in self._departed else ScoreRecord(now)
        self.records[peer] = record
        record.site = _site(host, self._settings.colocation_exempt) if host else None
        self._sites[record.site] += 1
        self._decay(record, now)
        self._store(peer, record)

    def remove(self, peer: Peer, now: float, suspect: bool = False) -> None:
        """Keep what counts against a peer, so that reconnecting does not reset its score.

        `suspect` keeps even a clean record, for a peer whose messages still await a verdict.
        """
        record = self.records.pop(peer, None)
        if record is None:
            return
        self.values.pop(peer, None)
        self._sites[record.site] -= 1
        if not self._sites[record.site]:
            del self._sites[record.site]
        self._decay(record, now)
        for counters in record.topics.values():
            counters.first = counters.delivered = 0
        faults = any(counters.invalid or counters.failure for counters in record.topics.values())
        if suspect or faults or record.behaviour or record.app:
            if len(self._departed) >= MAX_RETAINED_SCORES:
                self._departed.popitem(last=False)
            self._departed[peer] = record

    def grafted(self, topic: str, peer: Peer, now: float) -> None:
        if counters := self._counters(topic, peer):
            counters.grafted = now

    def pruned(self, topic: str, peer: Peer, now: float) -> None:
        if counters := self._counters(topic, peer):
            counters.failure += _shortfall(counters, self._settings.of_topic(topic), now) ** 2
            counters.grafted = None

    def delivered(
        self, topic: str, id: bytes, peer: Peer, also_from: Iterable[Peer], now: float
    ) -> None:
        """A peer brought a valid message first, and others while it was being checked."""
        scoring = self._settings.of_topic(topic)
        if counters := self._counters(topic, peer):
            counters.first = min(counters.first + 1, scoring.first_cap)
        if scoring.quota:
            self._fresh[id] = topic, now + scoring.quota_window, []
            for sender in (peer, *also_from):
                self.copied(id, sender, now)

    def copied(self, id: bytes, peer: Peer, now: float) -> None:
        """A peer sent a copy of a message. It counts once, and only if it is prompt."""
        if id not in self._fresh:
            return
        topic, until, credited = self._fresh[id]
        if now > until or peer in credited:
            return
        credited.append(peer)
        counters = self._counters(topic, peer)
        if counters and counters.grafted is not None:
            cap = self._settings.of_topic(topic).quota_cap
            counters.delivered = min(counters.delivered + 1, cap)

    def invalid(self, topic: str, peer: Peer) -> None:
        """Penalise an invalid message, even if its sender left before it was validated."""
        if record := self.records.get(peer) or self._departed.get(peer):
            record.topics.setdefault(topic, TopicCounters()).invalid += 1
            self._store(peer, record)

    def misbehaved(self, peer: Peer, points: int = 1) -> None:
        if record := self.records.get(peer):
            record.behaviour += points
            self._store(peer, record)

    def set_app_score(self, peer: Peer, score: float) -> None:
        if record := self.records.get(peer):
            record.app = score
            self._store(peer, record)

    def refresh(self, now: float) -> None:
        for peer, record in self.records.items():
            if record.topics or record.behaviour or record.site:
                self._decay(record, now)
                self._store(peer, record)
            else:
                record.updated = now
        if self._fresh:
            self._fresh = {id: entry for id, entry in self._fresh.items() if entry[1] >= now}
        departed, oldest = self._departed, now - self._settings.retention
        while departed and next(iter(departed.values())).updated <= oldest:
            departed.popitem(last=False)

    def _counters(self, topic: str, peer: Peer) -> TopicCounters | None:
        record = self.records.get(peer)
        if record is None:
            return None
        if topic not in record.topics:
            record.topics[topic] = TopicCounters()
        return record.topics[topic]

    def _decay(self, record: ScoreRecord, now: float) -> None:
        elapsed, record.updated = now - record.updated, now

        def decayed(count: float, half_life: float) -> float:
            if count:
                count *= 0.5 ** (elapsed / half_life)
            return count if count > _NEGLIGIBLE else 0

        record.behaviour = decayed(record.behaviour, self._settings.behaviour_half_life)
        for topic, counters in list(record.topics.items()):
            if counters.first or counters.delivered or counters.failure or counters.invalid:
                scoring = self._settings.of_topic(topic)
                counters.first = decayed(counters.first, scoring.first_half_life)
                counters.delivered = decayed(counters.delivered, scoring.quota_half_life)
                counters.failure = decayed(counters.failure, scoring.failure_half_life)
                counters.invalid = decayed(counters.invalid, scoring.invalid_half_life)
            if counters.grafted is None and counters == _BLANK:
                del record.topics[topic]

    def _store(self, peer: Peer, record: ScoreRecord) -> None:
        settings = self._settings
        topics = sum(
            _topic_score(counters, settings.of_topic(topic), record.updated)
            for topic, counters in record.topics.items()
        )
        crowd = self._sites[record.site] - settings.colocation_allowance if record.site else 0
        misconduct = record.behaviour - settings.behaviour_allowance
        score = (
            min(topics, settings.topic_cap)
            + settings.app_weight * record.app
            + settings.colocation_weight * max(0, crowd) ** 2
            + settings.behaviour_weight * max(0, misconduct) ** 2
        )
        if score and peer in self.records:
            self.values[peer] = score
        else:
            self.values.pop(peer, None)


def _topic_score(counters: TopicCounters, scoring: TopicScoring, now: float) -> float:
    mesh_time = 0 if counters.grafted is None else max(0, now - counters.grafted)
    return scoring.weight * (
        scoring.mesh_time_weight * min(mesh_time, scoring.mesh_time_cap)
        + scoring.first_weight * counters.first
        + scoring.shortfall_weight * _shortfall(counters, scoring, now) ** 2
        + scoring.failure_weight * counters.failure
        + scoring.invalid_weight * counters.invalid**2
    )


def _shortfall(counters: TopicCounters, scoring: TopicScoring, now: float) -> float:
    if counters.grafted is None or now - counters.grafted < scoring.quota_grace:
        return 0
    return max(0, scoring.quota - counters.delivered)


@lru_cache(maxsize=1024)
def _site(host: str, exempt: tuple[str, ...]) -> str | None:
    """What peers in one place have in common: an IPv4 address, or the /64 of an IPv6 one."""
    try:
        address = ip_address(host)
    except ValueError:
        return host
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if any(address in ip_network(network) for network in exempt):
        return None
    return address.packed[:8].hex()
