"""The three encodings of EBT's frames. Malformed input raises ProtocolError, or is left out."""

import contextlib
import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import ProtocolError, RemoteError
from ebt_node.netproto.ebt import classic, plain
from ebt_node.netproto.ebt.frames import MAX_NUMBER, Digest, Frame, Level, Note, Notes, Probe, Run
from ebt_node.netproto.ebt.native import MAX_ITEMS, NativeCodec
from ebt_node.storage.formats.classic import peek
from ebt_node.storage.keys import ids

ANN, BOB = (f"@{letter * 42}A=.ed25519" for letter in "AB")
CLASSIC = classic.ClassicCodec(ids.is_feed_id, peek)
NATIVE = NativeCodec(ids.is_feed_key)

FRAMES = [
    Notes({}),
    Notes({ANN: Note(MAX_NUMBER, True), BOB: None, f"{ANN}/log": Note(0, None)}, more=True),
    Run(ANN, 3, 4, [b"three", b"four"]),
    Digest(2, (0, 2**64 - 1)),
    Probe(0),
    Level(7),
]
WORDS = ("clock", "author", "sequence", "content", "notes", "feed", "first", "messages", "digest")
keys = st.sampled_from((ANN, "feeds", "probe", "level", *WORDS))
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.integers(-(2**63), 2**64 - 1) | st.floats(),
    lambda inner: st.lists(inner | keys, max_size=6) | st.dictionaries(keys, inner | keys),
    max_leaves=10,
)


def message(author, sequence):
    return json.dumps({"author": author, "sequence": sequence, "content": {"type": "x"}}).encode()


def classic_notes(value):
    (frame,) = CLASSIC.decode([json.dumps(value).encode()])
    return frame.notes


def native_frames(*fields):
    return NATIVE.decode([msgpack.packb(fields)])


@pytest.mark.parametrize(
    ("number", "note"),
    [
        (-1, None),
        (0, Note(0, True)),
        (1, Note(0, False)),
        (24, Note(12, True)),
        (25, Note(12, False)),
        (2**31, Note(2**30, True)),
        (2 * MAX_NUMBER + 1, Note(MAX_NUMBER, False)),
    ],
)
def test_a_classic_note_is_twice_the_sequence_and_one_more_if_lazy(number, note):
    assert CLASSIC.encode(Notes({ANN: note})) == [f'{{"{ANN}":{number}}}'.encode()]
    assert classic_notes({ANN: number}) == classic_notes({"clock": {ANN: number}}) == {ANN: note}


@pytest.mark.parametrize("value", [-2, 1.5, "2", True, None, [], {}, 2 * MAX_NUMBER + 2])
def test_any_other_classic_note_declines(value):
    assert classic_notes({ANN: value}) == {ANN: None}


def test_malformed_ids_and_logs_are_left_out_of_classic_notes():
    assert classic_notes({"@short.ed25519": 2, f"{ANN}/log": 2, BOB: 2}) == {BOB: Note(1, True)}


def test_interleaved_classic_messages_become_runs_and_never_pass_notes():
    a1, a2, a3, a9, b1 = *(message(ANN, n) for n in (1, 2, 3, 9)), message(BOB, 1)
    assert CLASSIC.decode([a1, b1, a2, b"{}", a3, a9]) == [
        Run(ANN, 1, 2, [a1, a2]),
        Run(BOB, 1, 1, [b1]),
        Notes({}),
        Run(ANN, 3, 3, [a3]),
        Run(ANN, 9, 9, [a9]),
    ]
    assert CLASSIC.encode(Run(ANN, 1, 2, [a1, a2])) == [a1, a2]


@pytest.mark.parametrize("packet", [b"", b"\xff", b"[]", b"7", b"[" * 100_000, message(ANN, 0)])
def test_a_broken_classic_packet_costs_only_itself(packet):
    good = message(ANN, 1)
    assert CLASSIC.decode([packet, good]) == [Notes({}), Run(ANN, 1, 1, [good])]


@pytest.mark.parametrize(
    "arguments", [[], [3], [{"version": 1}], [{"version": "3"}], [{"version": 3, "format": "x"}]]
)
def test_other_versions_and_formats_are_refused(arguments):
    classic.check_arguments([{"version": 3}])
    with pytest.raises(RemoteError, match=r"ebt\.replicate"):
        classic.check_arguments(arguments)


@pytest.mark.parametrize("frame", [*FRAMES, Notes({ANN: Note(9, False, b"8 bytes.", 5, 3)})])
def test_native_frames_come_back_the_same(frame):
    assert NATIVE.decode(NATIVE.encode(frame)) == [frame]


def test_the_native_layout_is_the_documented_one():
    frames = [Notes({ANN: Note(9, None, b"id", 5, 3), BOB: None}), *FRAMES[2:]]
    assert [msgpack.unpackb(*NATIVE.encode(frame)) for frame in frames] == [
        [0, {ANN: [9, None, b"id", 5, 3], BOB: None}, False],
        [1, ANN, 3, 4, [b"three", b"four"]],
        [2, 2, [0, 2**64 - 1]],
        [3, 0],
        [4, 7],
    ]


def test_later_kinds_and_fields_are_skipped():
    assert native_frames(5, "anything") == []
    assert native_frames(3, 1, "more") == [Probe(1)]
    notes = {ANN: [1, True, b"", 1, 0, "more"], "another kind of id": 0}
    assert native_frames(0, notes, False, "more") == [Notes({ANN: Note(1, True)})]


@pytest.mark.parametrize(
    "fields",
    [
        (),
        (True, ANN, 1, 1, [b""]),
        (0, [], False),
        (0, {ANN: 2}, False),
        (0, {ANN: [-1, True, b"", 1, 0]}, False),
        (0, {ANN: [1, 1, b"", 1, 0]}, False),
        (1, "ann", 1, 1, [b""]),
        (1, ANN, 0, 1, [b""]),
        (1, ANN, 2, 1, [b""]),
        (1, ANN, 1, MAX_NUMBER + 1, [b""]),
        (1, ANN, 1, 1, []),
        (1, ANN, 1, 1, ["text"]),
        (2, 1, []),
        (3, 1.0),
        (4,),
        (9, msgpack.ExtType(1, b"x")),
        (9, [[[]] * MAX_ITEMS] * 2),
    ],
    ids=lambda fields: f"{fields!r:.60}",
)
def test_malformed_native_frames_are_refused(fields):
    with pytest.raises(ProtocolError):
        native_frames(*fields)


def test_the_longest_native_array():
    assert len(native_frames(2, 0, [0] * MAX_ITEMS)[0].buckets) == MAX_ITEMS
    with pytest.raises(ProtocolError):
        native_frames(2, 0, [0] * (MAX_ITEMS + 1))


@pytest.mark.parametrize("packet", [b"", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\0"])
def test_what_is_not_msgpack_is_refused(packet):
    with pytest.raises(ProtocolError, match="not valid msgpack"):
        NATIVE.decode([packet])


@pytest.mark.parametrize("frame", [*FRAMES[:2], Run("ann", 1, 2, [{"a": 1}, None]), *FRAMES[3:]])
def test_plain_frames_survive_json_with_floats_for_numbers(frame):
    text = json.dumps(plain.encode(frame))
    assert plain.decode(json.loads(text, parse_int=lambda digits: int(float(digits)))) == frame


@pytest.mark.parametrize(
    "value",
    [
        None,
        {},
        {"feed": "a", "first": 0, "messages": [1]},
        {"feed": "a", "first": 1, "messages": []},
        {"feed": "a", "first": 1, "messages": "text"},
        {"feed": "a", "first": MAX_NUMBER, "messages": [1, 2]},
        {"feed": "\ud800", "first": 1, "messages": [1]},
        {"notes": {"a": 2}},
        {"digest": ["not hex"], "feeds": 1},
        {"digest": [1], "feeds": 1},
        {"probe": True},
    ],
)
def test_malformed_plain_frames_are_refused(value):
    with pytest.raises(ProtocolError):
        plain.decode(value)


def test_a_level_names_gaps_between_ebt_nodes():
    level = Level(7, (f"{ANN}/log",), (BOB,))
    assert NATIVE.decode(NATIVE.encode(level)) == [level]
    assert native_frames(4, 7, ["no feed", 5], []) == [Level(7)]


def frames_or_none(decode, *arguments):
    with contextlib.suppress(ProtocolError):
        return decode(*arguments)


@given(st.integers(0, 4), st.lists(values, max_size=4), values)
def test_values_of_any_shape_give_frames_or_our_error(kind, fields, value):
    decoded = [
        *CLASSIC.decode([json.dumps(value).encode()]),
        *(frames_or_none(native_frames, kind, *fields) or ()),
        frames_or_none(plain.decode, value),
    ]
    assert all(isinstance(frame, Frame | None) for frame in decoded)


def test_any_one_changed_or_missing_byte_gives_a_sound_frame_or_our_error():
    notes = json.dumps({ANN: 2}).encode()
    packets = [(NATIVE, *NATIVE.encode(frame)) for frame in FRAMES]
    for codec, packet in [*packets, (CLASSIC, notes), (CLASSIC, message(ANN, 1))]:
        for at in range(len(packet)):
            for byte in (b"", *(bytes([value]) for value in range(0, 256, 3))):
                changed = packet[:at] + byte + packet[at + 1 :]
                for frame in frames_or_none(codec.decode, [changed]) or ():
                    assert codec.decode(codec.encode(frame)) == [frame]
