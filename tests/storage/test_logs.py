import struct

import msgpack
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.formats import logs, values
from ebt_node.storage.formats.logs import LOGS, UnsealedError
from ebt_node.storage.formats.messages import Entry
from ebt_node.storage.formats.registry import decode, format_of
from ebt_node.storage.formats.values import UNDECODABLE
from ebt_node.storage.keys import ids
from tests.support.signed import ANN, BOB, SENSOR, blocks

BODIES = blocks(range(6))
HEADER_AT = 34 + len("sensor")
OVERHEAD = len(BODIES[0]) - 1


def block_of(entries):
    return logs.create_block(ANN, "sensor", None, 1, entries, 1000)


def raw_block(payload, count=1, first=1, timestamp=0, previous=bytes(32)):
    header = struct.pack(">QIQ32s", first, count, timestamp, previous)
    return BODIES[0][:HEADER_AT] + header + payload + bytes(64)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def bodies_of(records):
    return [record.body for record in records]


@pytest.fixture
def verified(monkeypatch):
    """The signatures that were checked."""
    calls, verifies = [], logs.verifies
    monkeypatch.setattr(logs, "verifies", lambda *args: calls.append(args) or verifies(*args))
    return calls


def values_in(body):
    return [entry.value for entry in decode(SENSOR, body, 0)]


def test_a_block_holds_a_range_of_entries():
    first = block_of([{"celsius": 21.5}, b"raw"])
    second = logs.create_block(ANN, "sensor", first.id, 3, [None], 2000)
    assert (first.feed, first.first, first.last, first.sealed) == (SENSOR, 1, 2, True)
    assert next(decode(SENSOR, first.body, 0)).timestamp == LOGS.timestamp(first.body) == 1000
    assert values_in(first.body) == [{"celsius": 21.5}, b"raw"]
    assert list(decode(SENSOR, second.body, 0)) == [Entry(ANN.id, "sensor", 3, 2000, None)]
    checked = format_of(SENSOR).check(SENSOR, [first.body, second.body])
    assert checked == ([first._replace(sealed=False), second], None)


def test_an_honest_run_costs_one_signature_a_window(verified):
    bodies = blocks([bytes(100_000)] * 30)
    records, error = LOGS.check(SENSOR, bodies[2:])
    assert bodies_of(records) == bodies[2:] and error is None
    assert [record.first for record in records if record.sealed] == [13, 24, 30]
    assert len(verified) == 3


@pytest.mark.parametrize(
    ("run", "kept"),
    [
        ([*BODIES[:3], BODIES[4], BODIES[3]], 3),
        ([*BODIES[:3], BODIES[2]], 3),
        ([*BODIES[:3], BODIES[3][:-1], *BODIES[4:]], 3),
        ([*BODIES[:3], BODIES[3][:-65] + b"\x09" + BODIES[3][-64:], *BODIES[4:]], 3),
        ([*BODIES[:3], blocks("abcd")[3]], 3),
        ([*BODIES[:5], BODIES[5][:-1] + b"\xff"], 5),
        ([logs.create_block(BOB, "sensor", None, 1, [0], 0).body], 0),
        ([logs.create_block(ANN, "sensors", None, 1, [0], 0).body], 0),
    ],
    ids=["reordered", "repeated", "cut", "altered", "forked", "forged", "author", "name"],
)
def test_a_bad_run_keeps_only_its_authentic_start(run, kept):
    records, error = LOGS.check(SENSOR, run)
    assert bodies_of(records) == BODIES[:kept]
    assert isinstance(error, InvalidMessageError)
    assert not records or records[-1].sealed


def test_a_run_that_ends_on_a_bad_signature_may_be_sealed_by_what_follows():
    bodies = blocks(range(4), badly_signed={1, 2})
    records, error = LOGS.check(SENSOR, bodies[:3])
    assert len(records) == 1 and isinstance(error, UnsealedError)
    records, error = LOGS.check(SENSOR, bodies[1:])
    assert [record.sealed for record in records] == [False, False, True] and error is None
    assert [LOGS.is_signed(body) for body in bodies] == [True, False, False, True]


@pytest.mark.parametrize(("excess", "valid"), [(0, 2), (1, 0)])
def test_a_signature_reaches_back_exactly_one_window(excess, valid):
    bodies = blocks([bytes(logs.SEAL_WINDOW - OVERHEAD - 5 + excess), 0], badly_signed={0})
    assert len(bodies[0]) == logs.SEAL_WINDOW + excess
    assert len(LOGS.check(SENSOR, bodies).records) == valid
    assert isinstance(LOGS.check(SENSOR, bodies[:1]).error, UnsealedError) == bool(valid)


@given(st.lists(st.tuples(st.integers(0, 600), st.booleans()), max_size=12), st.integers(1, 5))
def test_validity_follows_the_rule_wherever_runs_end(shape, step):
    window = 800
    bad = {index for index, (_, good) in enumerate(shape) if not good}
    bodies = blocks([bytes(size) for size, _ in shape], bad)
    valid = [
        any(
            later not in bad and sum(map(len, bodies[index:later])) <= window
            for later in range(index, len(bodies))
        )
        for index in range(len(bodies))
    ]
    expected = bodies[: [*valid, False].index(False)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "SEAL_WINDOW", window)
        assert bodies_of(LOGS.check(SENSOR, bodies).records) == expected
        held = []
        for end in range(step, len(bodies) + step, step):
            records, error = LOGS.check(SENSOR, bodies[len(held) : end])
            held += records
            if error and not isinstance(error, UnsealedError):
                break
    assert bodies_of(held) == expected
    assert not any(record.sealed and record.first - 1 in bad for record in held)


def test_no_signature_is_tried_twice_or_past_the_first_unsigned_window(verified, monkeypatch):
    monkeypatch.setattr(logs, "SEAL_WINDOW", 10 * len(BODIES[0]))
    records, error = LOGS.check(SENSOR, blocks([0] * 100, badly_signed=range(3, 100)))
    assert len(records) == 3 and type(error) is InvalidMessageError
    assert len(verified) == len(set(verified)) == 12


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\x02" + BODIES[0][1:],
        BODIES[0].replace(b"sensor", b"sens\xffr"),
        BODIES[0].replace(b"sensor", b"sens\nr"),
        raw_block(b""),
        raw_block(b"\0", count=0),
        raw_block(b"\0", count=2),
        raw_block(bytes(200_000), count=logs.MAX_BLOCK_ENTRIES + 1),
        raw_block(bytes(logs.MAX_BLOCK_BYTES - OVERHEAD + 1)),
        raw_block(b"\0", first=2),
        raw_block(b"\0", previous=b"x" * 32),
        raw_block(b"\0", first=0, previous=b"x" * 32),
        raw_block(b"\0", first=2**53, previous=b"x" * 32),
        raw_block(b"\0", timestamp=2**53),
    ],
    ids=range(14),
)
def test_a_malformed_block_gives_our_error(body):
    for read in (LOGS.parse, LOGS.verify, lambda body: list(decode(SENSOR, body, 0))):
        with pytest.raises(InvalidMessageError):
            read(body)
    assert not LOGS.is_signed(body)
    assert LOGS.check(SENSOR, [body]).records == []


def test_each_limit_allows_its_own_size():
    largest = bytes(values.MAX_ENTRY_BYTES - 5)
    full = [largest] * 3 + [largest[OVERHEAD:]]
    assert len(block_of(full).body) == logs.MAX_BLOCK_BYTES
    for entries in (full, [0] * logs.MAX_BLOCK_ENTRIES, [nested(values.MAX_ENTRY_NESTING)]):
        assert values_in(block_of(entries).body) == entries
    with pytest.raises(InvalidInputError, match="in parts"):
        block_of([*full, 0])


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([], "1 to"),
        ([0] * (logs.MAX_BLOCK_ENTRIES + 1), "1 to"),
        ([0, bytes(values.MAX_ENTRY_BYTES - 4)], "over the limit"),
        ([nested(values.MAX_ENTRY_NESTING + 1)], "nested"),
        ([0, {1, 2}], "msgpack cannot"),
        ([2**64], "msgpack cannot"),
        (["\ud800"], "msgpack cannot"),
        ([{(1, 2): 3}], "msgpack cannot"),
    ],
)
def test_one_bad_value_refuses_the_batch(entries, cause):
    with pytest.raises(InvalidInputError, match=cause):
        block_of(entries)


def test_batches_are_cut_by_size_and_by_count():
    entries = [bytes(1021)] * 300
    assert [len(batch) for batch in logs.batches(entries)] == [128, 128, 44]
    assert [len(batch) for batch in logs.batches([0] * 10_001)] == [10_000, 1]
    assert list(logs.batches([])) == []


@pytest.mark.parametrize(
    ("second", "third"),
    [
        (b"\xa1\xff", 3),
        (b"\x81\x90\x00", 3),
        (b"\xd4\xff\x00", 3),
        (b"\x91" * 65 + b"\0", 3),
        (b"\x91" * 5000 + b"\0", UNDECODABLE),
        (b"\xc1", UNDECODABLE),
        (b"\xdd\xff\xff\xff\xff", UNDECODABLE),
    ],
    ids=["utf8", "key", "time", "deep", "deeper", "reserved", "length"],
)
def test_an_undecodable_entry_keeps_its_place(second, third):
    body = raw_block(b"\x01" + second + b"\x03", count=3)
    assert values_in(body) == [1, UNDECODABLE, third]


@given(st.binary(min_size=3, max_size=40))
def test_any_payload_reads_as_its_count_of_entries_with_a_json_form(payload):
    entries = list(decode(SENSOR, raw_block(payload, count=3), 0))
    assert [orjson.loads(orjson.dumps(e.to_json()))["sequence"] for e in entries] == [1, 2, 3]


@pytest.mark.parametrize(
    ("value", "form"),
    [
        ({"a": [1, 2.5, None]}, {"a": [1, 2.5, None]}),
        ([b"hi"], [{"$bytes": "aGk="}]),
        (float("-inf"), {"$float": "-inf"}),
        ({1: "a"}, {"$map": [[1, "a"]]}),
        ({"$bytes": "aGk="}, {"$map": [["$bytes", "aGk="]]}),
        (msgpack.ExtType(5, b"hi"), {"$ext": [5, "aGk="]}),
        (msgpack.Timestamp(-1, 2), {"$time": [-1, 2]}),
        (UNDECODABLE, {"$undecodable": True}),
    ],
)
def test_every_value_has_a_json_form_that_reads_back(value, form):
    entry = Entry(ANN.id, "sensor", 1, 2, value)
    expected = {"author": ANN.id, "log": "sensor", "sequence": 1, "timestamp": 2, "value": form}
    assert entry.to_json() == expected
    assert Entry.from_json(expected) == entry


@pytest.mark.parametrize(
    "form", [{"$bytes": "!"}, {"$bytes": 1}, {"$map": [1]}, {"$ext": [999, ""]}]
)
def test_a_malformed_json_form_is_refused(form):
    with pytest.raises(InvalidInputError, match="JSON form"):
        values.from_json(form)


def test_a_key_of_the_wrong_kind_is_an_error_and_not_an_exception():
    assert LOGS.check(ANN.id, BODIES).error
    assert format_of(ANN.id).check(ids.log_key(ANN.id, "x"), BODIES).error
