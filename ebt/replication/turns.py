"""Cuts what a peer has sent into parts that the machine can take without holding up the loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from ebt_node.netproto.ebt.frames import Frame, Notes

NOTES_A_TURN = 500
# Any other frame counts as so many notes.
NOTES_A_RUN = 2
# A packet of this size may hold hundreds of notes.
LARGE_PACKET_BYTES = 32 << 10


def decoded(bodies: list[bytes], decode: Callable[[list[bytes]], list[Frame]]) -> Iterator[Frame]:
    """What follows a large packet is decoded only when it is asked for."""
    start = 0
    for end, body in enumerate(bodies, 1):
        if len(body) >= LARGE_PACKET_BYTES or end == len(bodies):
            yield from decode(bodies[start:end])
            start = end


def in_turns(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """A classic peer may send its whole clock in one frame, which becomes several."""
    turn: list[Frame] = []
    room = NOTES_A_TURN
    for frame in frames:
        if isinstance(frame, Notes):
            left, notes = len(frame.notes), iter(frame.notes.items())
            while left > room:
                yield [*turn, Notes(dict(islice(notes, room)), more=True)] if room else turn
                turn, left, room = [], left - room, NOTES_A_TURN
            room -= left
            turn.append(frame if left == len(frame.notes) else replace(frame, notes=dict(notes)))
            continue
        if room < NOTES_A_RUN:
            yield turn
            turn, room = [], NOTES_A_TURN
        room -= NOTES_A_RUN
        turn.append(frame)
    yield turn
