"""Tells *outsiders*, the connected subscribers that are not neighbours, of the newest messages.

A node whose neighbours relay nothing cannot tell that from a quiet topic. This is how it finds out.
"""

from collections.abc import Callable, Sequence
from math import inf

from ebt_node.broadcast.episub.cache import Cache
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.membership.protocol import Membership
from ebt_node.netproto.episub.frames import Frame, IHave, Peer

ROUND_SECONDS = 1.0
# A few are enough: an outsider that needs one becomes a neighbour, and catches up.
MAX_IDS_TOLD = 32


class Outsiders:
    """Announces each topic's newest ids to its outsiders in turn, until all have heard."""

    def __init__(
        self,
        settings: EpisubSettings,
        membership: Membership,
        cache: Cache,
        send: Callable[[Sequence[Peer], Frame], None],
    ) -> None:
        self.due_at = inf
        self._settings = settings
        self._membership = membership
        self._cache = cache
        self._send = send
        # The topics with news that some outsider may not have been told.
        self._pending: dict[str, None] = {}
        # By topic: when each of the outsiders of its last round was last told.
        self._told: dict[str, dict[Peer, float]] = {}

    def on_news(self, topic: str, now: float) -> None:
        if self._settings.outsiders:
            self._pending[topic] = None
            self.due_at = min(self.due_at, now + ROUND_SECONDS)

    def forget(self, topic: str) -> None:
        self._pending.pop(topic, None)
        self._told.pop(topic, None)

    def round(self, now: float) -> None:
        self._pending = {topic: None for topic in self._pending if self._tell(topic, now)}
        self.due_at = now + ROUND_SECONDS if self._pending else inf

    def _tell(self, topic: str, now: float) -> bool:
        """True if some must wait for the next round."""
        newest, before = self._cache.since(topic, -inf, MAX_IDS_TOLD), self._told.get(topic, {})
        # Nobody is told of a message from before it subscribed.
        told = self._told[topic] = {
            peer: max(subscribed, before.get(peer, -inf))
            for peer, subscribed in self._membership.outsiders(topic).items()
        }
        behind = [peer for peer in told if newest and told[peer] < newest[-1].time]
        audiences: dict[float, list[Peer]] = {}
        for peer in self._choose(sorted(behind, key=told.__getitem__)):
            start = next(entry.time for entry in newest if entry.time > told[peer])
            audiences.setdefault(start, []).append(peer)
            told[peer] = now
        for start, peers in audiences.items():
            summaries = [(one.id, one.onward_hops) for one in newest if one.time >= start]
            self._send(peers, IHave(topic, summaries))
        return len(behind) > self._settings.outsiders

    def _choose(self, waiting: list[Peer]) -> list[Peer]:
        """Half of the turns are kept for peers that we chose, so no crowd can take them all."""
        turns = self._settings.outsiders
        chosen = [peer for peer in waiting if self._membership.is_chosen(peer)]
        return list(dict.fromkeys(chosen[: (turns + 1) // 2] + waiting))[:turns]
