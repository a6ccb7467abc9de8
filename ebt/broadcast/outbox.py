"""Packs what a router has to say into frames under a size limit.

Control waits until the driver takes the effects, and then rides on a frame of messages to the
same peer, if there is one with room. Only a frame that is one large message can pass the limits of
another implementation.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ebt_node.broadcast.router import Effect, Send
from ebt_node.netproto.pubsub import (
    BATCH_BYTES,
    FIELD_BYTES,
    RUST_CONTROL_BYTES,
    RUST_FRAME_MESSAGES,
    Control,
    Graft,
    IDontWant,
    IHave,
    IWant,
    Prune,
    Rpc,
    Subscription,
    TopicMessage,
)

Peer = TypeVar("Peer", bound=Hashable)
Part = TypeVar("Part")
Note = IHave | IWant | Graft | Prune

# What a frame takes besides its parts.
ENVELOPE_BYTES = 4 * FIELD_BYTES
# A message counts for at least this much, which bounds the number in a frame.
_MIN_MESSAGE_BYTES = BATCH_BYTES // RUST_FRAME_MESSAGES + 1


@dataclass(slots=True)
class _Queued:
    """The control that waits to go to one peer."""

    # One for each topic, since a frame does not say whether its GRAFT or its PRUNE came last.
    mesh: dict[str, Graft | Prune] = field(default_factory=dict)
    gossip: list[tuple[Note, int]] = field(default_factory=list)  # With their sizes.


class Outbox(Generic[Peer]):
    """Collects a router's control messages, and adds them to its frames for each peer."""

    def __init__(self, max_frame_bytes: int) -> None:
        # For a message that has a frame to itself.
        self.max_message_bytes = max_frame_bytes - ENVELOPE_BYTES
        self._max_batch_bytes = min(max_frame_bytes, BATCH_BYTES) - ENVELOPE_BYTES
        self._max_control_bytes = min(max_frame_bytes, RUST_CONTROL_BYTES) - ENVELOPE_BYTES
        self.queued: dict[Peer, _Queued] = {}

    def message_frames(self, messages: Sequence[TopicMessage]) -> list[Rpc]:
        if len(messages) == 1:
            return [Rpc((), messages)]
        return [Rpc((), run) for run in pack(messages, _message_size, self._max_batch_bytes)]

    def subscription_frames(self, changes: Iterable[Subscription]) -> list[Rpc]:
        runs = pack(changes, lambda change: _topic_size(change.topic), self._max_control_bytes)
        return [Rpc(run) for run in runs]

    def idontwant_frames(self, ids: Sequence[bytes]) -> list[Rpc]:
        return [Rpc(control=Control(idontwant=[IDontWant(run)])) for run, _ in self._runs(ids, "")]

    def graft(self, peer: Peer, topic: str) -> None:
        self._queue(peer).mesh[topic] = Graft(topic)

    def prune(self, peer: Peer, prune: Prune) -> None:
        while prune.peers and _mesh_note_size(prune) > self._max_control_bytes:
            prune = Prune(prune.topic, prune.peers[:-1], prune.backoff)
        self._queue(peer).mesh[prune.topic] = prune

    def ihave(self, peers: Iterable[Peer], topic: str, ids: Sequence[bytes]) -> None:
        notes = [(IHave(topic, run), size) for run, size in self._runs(ids, topic)]
        for peer in peers:
            self._queue(peer).gossip += notes

    def iwant(self, peer: Peer, ids: Sequence[bytes]) -> None:
        self._queue(peer).gossip += [(IWant(run), size) for run, size in self._runs(ids, "")]

    def flush(self, effects: list[Effect[Peer, Rpc]]) -> list[Effect[Peer, Rpc]]:
        """These effects, with all queued control added."""
        waiting = self._take_controls()
        # A GRAFT that overtook our own UNSUBSCRIBE would be undone by it.
        start = max((at + 1 for at, e in enumerate(effects) if _subscribes(e)), default=0)
        merged = effects[:start]
        for effect in effects[start:]:
            if isinstance(effect, Send) and effect.frame.messages:
                merged += self._piggyback(effect, waiting)
            else:
                merged.append(effect)
        audiences: dict[int, list[Peer]] = {}
        for peer, controls in waiting.items():
            for control, _ in controls:
                peers = audiences.setdefault(id(control), [])
                if not peers:
                    merged.append(Send(peers, Rpc((), (), control)))
                peers.append(peer)
        return merged

    def _take_controls(self) -> dict[Peer, list[tuple[Control, int]]]:
        """Peers that are to hear the very same notes share their frames."""
        made: dict[tuple[int, ...], list[tuple[Control, int]]] = {}
        waiting = {}
        for peer, queued in self.queued.items():
            notes = (*map(id, queued.mesh.values()), *map(id, queued.gossip))
            if notes not in made:
                made[notes] = self._controls(queued)
            waiting[peer] = made[notes].copy()
        self.queued = {}
        return waiting

    def _piggyback(
        self, send: Send[Peer, Rpc], waiting: dict[Peer, list[tuple[Control, int]]]
    ) -> Iterator[Send[Peer, Rpc]]:
        messages = send.frame.messages
        room = self._max_batch_bytes - sum(map(_message_size, messages))
        plain = []
        for peer in send.peers:
            controls = waiting.get(peer)
            if controls and controls[0][1] <= room:
                yield Send((peer,), Rpc((), messages, controls.pop(0)[0]))
            else:
                plain.append(peer)
        if plain:
            yield Send(plain, send.frame)

    def _queue(self, peer: Peer) -> _Queued:
        queued = self.queued.get(peer)
        if queued is None:
            queued = self.queued[peer] = _Queued()
        return queued

    def _runs(self, ids: Sequence[bytes], topic: str) -> list[tuple[list[bytes], int]]:
        """The ids in runs that each fit a frame, with the size of the note that holds the run."""
        header = _topic_size(topic)
        runs = pack(ids, _id_size, self._max_control_bytes - header)
        return [(run, header + sum(map(_id_size, run))) for run in runs]

    def _controls(self, queued: _Queued) -> list[tuple[Control, int]]:
        notes = [(note, _mesh_note_size(note)) for note in queued.mesh.values()] + queued.gossip
        return [
            _control(run) for run in pack(notes, lambda sized: sized[1], self._max_control_bytes)
        ]


def pack(parts: Iterable[Part], size: Callable[[Part], int], room: int) -> Iterator[list[Part]]:
    """Split parts, in order, into runs whose sizes add up to at most `room`."""
    run: list[Part] = []
    left = room
    for part in parts:
        needed = size(part)
        if needed > left and run:
            yield run
            run, left = [], room
        run.append(part)
        left -= needed
    if run:
        yield run


def _subscribes(effect: Effect[Peer, Rpc]) -> bool:
    return isinstance(effect, Send) and bool(effect.frame.subscriptions)


def _control(notes: Iterable[tuple[Note, int]]) -> tuple[Control, int]:
    ihave, iwant, graft, prune = [], [], [], []
    total = 0
    for note, size in notes:
        total += size
        if isinstance(note, IHave):
            ihave.append(note)
        elif isinstance(note, IWant):
            iwant.append(note)
        elif isinstance(note, Graft):
            graft.append(note)
        elif isinstance(note, Prune):
            prune.append(note)
    return Control(ihave, iwant, graft, prune), total


def _message_size(message: TopicMessage) -> int:
    return max(message.size, _MIN_MESSAGE_BYTES)


def _id_size(id: bytes) -> int:
    return len(id) + FIELD_BYTES


def _topic_size(topic: str) -> int:
    return len(topic.encode()) + 3 * FIELD_BYTES


def _mesh_note_size(note: Graft | Prune) -> int:
    size = _topic_size(note.topic)
    if isinstance(note, Prune):
        size += 2 * FIELD_BYTES
        size += sum(len(p.id) + len(p.record or b"") + 3 * FIELD_BYTES for p in note.peers)
    return size
