"""Version 3 of `ebt.replicate`, as every SSB peer speaks it: one JSON value a packet."""

import sys
from collections.abc import Callable, Iterable

import orjson

from ebt_node.errors import ProtocolError, RemoteError
from ebt_node.netproto.ebt.frames import MAX_NUMBER, Frame, Note, Notes, Run
from ebt_node.netproto.ssb.muxrpc import has_too_many_items

METHOD = "ebt.replicate"
ARGUMENTS = {"version": 3, "format": "classic"}


def check_arguments(arguments: list[object]) -> None:
    options = arguments[0] if arguments and isinstance(arguments[0], dict) else {}
    if options.get("version") != 3:
        raise RemoteError("expected ebt.replicate({version: 3})")
    if options.get("format", "classic") != "classic":
        raise RemoteError("ebt.replicate carries only the classic format")


def encode_note(note: Note | None) -> int:
    return -1 if note is None else note.sequence * 2 + (not note.eager)


def decode_note(value: object) -> Note | None:
    """Anything but a whole number from 0 up declines the feed, as it does in JavaScript."""
    # isinstance would let True through.
    if type(value) is not int or not 0 <= value // 2 <= MAX_NUMBER:
        return None
    return Note(value // 2, value % 2 == 0)


def decode_notes(value: object, is_feed: Callable[[object], bool]) -> Notes:
    if not isinstance(value, dict):
        raise ProtocolError("the peer sent something that is neither a message nor notes")
    clock = value["clock"] if isinstance(value.get("clock"), dict) else value
    return Notes({feed: decode_note(note) for feed, note in clock.items() if is_feed(feed)})


class ClassicCodec:
    """Turns frames into the JSON packets of `ebt.replicate`, and back."""

    def __init__(
        self, is_feed: Callable[[object], bool], peek: Callable[[bytes], tuple[str, int] | None]
    ) -> None:
        """`peek` gives a packet's author and sequence, or None if it is not a message."""
        self._is_feed = is_feed
        self._peek = peek

    def encode(self, frame: Frame) -> list[bytes]:
        if isinstance(frame, Run):
            return frame.bodies
        assert isinstance(frame, Notes), "a classic link is given no other frame"
        return [orjson.dumps({feed: encode_note(note) for feed, note in frame.notes.items()})]

    def decode(self, packets: Iterable[bytes]) -> list[Frame]:
        """Gathers consecutive messages of a feed into one run, though feeds come interleaved."""
        frames: list[Frame] = []
        # Each feed's open run: its first sequence, and the bodies so far.
        runs: dict[str, tuple[int, list[bytes]]] = {}

        def close(feed: str) -> None:
            first, bodies = runs.pop(feed)
            frames.append(Run(sys.intern(feed), first, first + len(bodies) - 1, bodies))

        for packet in packets:
            if has_too_many_items(packet):
                frames.append(Notes({}))
                continue
            position = self._peek(packet)
            if position is None:
                for feed in list(runs):
                    close(feed)
                frames.append(self._notes(packet))
                continue
            feed, sequence = position
            run = runs.get(feed)
            if run is not None and run[0] + len(run[1]) == sequence:
                run[1].append(packet)
                continue
            if run is not None:
                close(feed)
            runs[feed] = (sequence, [packet])
        for feed in list(runs):
            close(feed)
        return frames

    def _notes(self, packet: bytes) -> Notes:
        try:
            notes = decode_notes(orjson.loads(packet), self._is_feed).notes
        except (orjson.JSONDecodeError, ProtocolError):
            # A message too broken to name its feed. It costs only itself.
            return Notes({})
        return Notes({sys.intern(feed): note for feed, note in notes.items()})
