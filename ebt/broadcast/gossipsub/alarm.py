"""Notices a full mesh that brings nothing, without knowing the topic's rate.

The evidence is messages that had to be fetched by IWANT, so a quiet topic gives none. Any peer
can make such evidence, by offering messages of its own. So it counts only from a peer that we
dialled, which can have a full mesh cut anyway with one GRAFT; or else while we are refused by the
peers that we dialled, and have none of them in the mesh.

A *stranger* is a peer that dialled us and has not lately been the first to bring a message. An
alarm acts against strangers only, and changes no score. An honest leaf is a stranger too, but
shows by its own IWANTs that it depends on us, and may then have a place that nobody better needs.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ebt_node.broadcast.gossipsub.backoff import Backoffs
from ebt_node.broadcast.gossipsub.score import Scores
from ebt_node.broadcast.gossipsub.settings import GossipSettings
from ebt_node.plumtree import Plumtree

Peer = TypeVar("Peer", bound=Hashable)

# With fewer, shutting strangers out gains little, and they may be a hub's honest leaves.
_SOUND_PEERS_FOR_SIEGE = 2


@dataclass(slots=True)
class _Alarm(Generic[Peer]):
    # The strangers that were in the mesh when it failed, and still are. The oldest is first.
    suspects: list[Peer]
    until: float
    # We have better peers, and a meshful of strangers waits to get in.
    besieged: bool = False
    # The peers that have fetched a message from us since it was raised.
    dependants: set[Peer] = field(default_factory=set)


class Alarms(Generic[Peer]):
    """Says which topics' meshes have failed, and which peers are to give way."""

    def __init__(
        self,
        settings: GossipSettings,
        tree: Plumtree[str, Peer, bytes],
        scores: Scores[Peer],
        backoffs: Backoffs[Peer],
        is_outbound: Callable[[Peer], bool],
    ) -> None:
        self._settings = settings
        self._tree = tree
        self._scores = scores
        self._backoffs = backoffs
        self._is_outbound = is_outbound
        # Both are by topic, and only for those that we subscribe to.
        self._misses: dict[str, int] = {}
        self._raised: dict[str, _Alarm[Peer]] = {}

    def fetched(self, topic: str, peer: Peer, now: float) -> None:
        """A peer has answered an IWANT before anyone else sent the message."""
        settings, mesh = self._settings, self._tree.eager(topic)
        if peer in mesh or not (self._is_outbound(peer) or self._is_refused(topic, now)):
            return
        # A count that has begun goes on, though the mesh is cut in the meantime.
        if topic not in self._misses and len(mesh) < settings.d_high:
            return
        self._misses[topic] = self._misses.get(topic, 0) + 1
        if self._misses[topic] == settings.alarm_misses:
            del self._misses[topic]
            strangers = [other for other in mesh if self.is_stranger(topic, other)]
            alarm = self._raised.setdefault(topic, _Alarm([], now))
            alarm.suspects, alarm.until = strangers, now + settings.prune_backoff

    def served(self, topic: str, peer: Peer) -> None:
        """We have answered a peer's IWANT."""
        if topic in self._raised:
            self._raised[topic].dependants.add(peer)

    def delivered(self, topic: str, peer: Peer) -> None:
        """A peer was the first to bring a valid message."""
        if topic in self._misses and peer in self._tree.eager(topic):
            del self._misses[topic]

    def forget(self, topic: str) -> None:
        self._misses.pop(topic, None)
        self._raised.pop(topic, None)

    def review(self, topic: str, now: float) -> bool:
        """True if the topic's alarm goes on. It outlasts a crowd of strangers by one backoff."""
        alarm = self._raised.get(topic)
        if alarm is None:
            return False
        alarm.dependants &= {*self._tree.eager(topic), *self._tree.lazy(topic)}
        waiting = sum(
            self._backoffs.age(topic, peer, now) is not None and self.is_stranger(topic, peer)
            for peer in self._tree.lazy(topic)
        )
        sound = len(self._tree.eager(topic)) - self.strangers_in_mesh(topic)
        alarm.besieged &= sound > 0
        if waiting >= self._settings.d_high:
            alarm.until = now + self._settings.prune_backoff
            alarm.besieged |= sound >= _SOUND_PEERS_FOR_SIEGE
        elif now >= alarm.until:
            del self._raised[topic]
        return topic in self._raised

    def suspects(self, topic: str) -> list[Peer]:
        """The mesh peers that are to give way, in that order."""
        alarm, mesh = self._raised.get(topic), self._tree.eager(topic)
        if alarm is None:
            return []
        alarm.suspects = [p for p in alarm.suspects if p in mesh and self.is_stranger(topic, p)]
        return alarm.suspects

    def is_raised(self, topic: str) -> bool:
        return topic in self._raised

    def is_besieged(self, topic: str) -> bool:
        return topic in self._raised and self._raised[topic].besieged

    def shuts_out(self, topic: str, peer: Peer) -> bool:
        """In a siege, the only strangers in the mesh are up to `d` that depend on us."""
        if not (self.is_besieged(topic) and self.is_stranger(topic, peer)):
            return False
        is_dependant = peer in self._raised[topic].dependants
        return not is_dependant or self.strangers_in_mesh(topic) >= self._settings.d

    def strangers_in_mesh(self, topic: str) -> int:
        return sum(self.is_stranger(topic, peer) for peer in self._tree.eager(topic))

    def is_stranger(self, topic: str, peer: Peer) -> bool:
        return not (self._is_outbound(peer) or self._scores.has_delivered(topic, peer))

    def _is_refused(self, topic: str, now: float) -> bool:
        """The mesh has no peer that we dialled, though we have tried some."""
        return not any(map(self._is_outbound, self._tree.eager(topic))) and any(
            self._is_outbound(peer) and self._backoffs.age(topic, peer, now) is not None
            for peer in self._tree.lazy(topic)
        )
