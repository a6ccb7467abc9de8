import gzip
import io
import json
import struct
import tracemalloc
from collections import defaultdict

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError
from ebt_node.storage.archive.ndjson import (
    Found,
    Unreadable,
    archive_line,
    parse_line,
    read_archive,
    read_records,
)
from ebt_node.storage.encoding import bipf
from ebt_node.storage.encoding.json_stream import MAX_RECORD_BYTES
from ebt_node.storage.formats.classic import CLASSIC
from tests.fuzz.target import Trickle
from tests.support.public_data import public_file
from tests.support.signed import ANN, SENSOR, blocks, posts

RECORDS = posts(4, text='é🌱\u2028 "}]{[\\')
BODIES = [record.body for record in RECORDS]
LINES = [archive_line(ANN.id, body, 7) for body in BODIES]
CLEAN = b"".join(LINES)
WRAPPED = [json.loads(line) for line in LINES]
PRETTY = [json.dumps(record, indent=2).encode() + b"\n" for record in WRAPPED]


def read(data):
    return list(read_archive(io.BytesIO(data)))


def outline(items):
    """The sequence of each message, and minus the line of each fault."""
    return [item.first if isinstance(item, Found) else -item.line for item in items]


def flume(records):
    log = b""
    for data in records:
        log += struct.pack(
            f">I{len(data)}sII", len(data), data, len(data), len(log) + len(data) + 12
        )
    return log


def to_bipf(value):
    if isinstance(value, dict):
        kind, data = 5, b"".join(to_bipf(key) + to_bipf(item) for key, item in value.items())
    elif isinstance(value, str):
        kind, data = 0, value.encode()
    else:
        kind, data = (6, b"") if value is None else (3, struct.pack("<d", value))
    tag = len(data) << 3 | kind
    return bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7]) + data


def db2_block(records):
    return b"".join(struct.pack("<H", len(data)) + data for data in records).ljust(65536, b"\0")


BIPF = [to_bipf(record) for record in WRAPPED]
SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN[:-1],
    "bom and crlf": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "joined files": b"".join(b"\xef\xbb\xbf" + line for line in LINES),
    "blank lines": b"\n \t\n" + CLEAN.replace(b"\n", b" \n\n  "),
    "one line": CLEAN.replace(b"\n", b""),
    "bare": b"\n".join(BODIES),
    "pretty": b"".join(PRETTY),
    "array": json.dumps(WRAPPED).encode(),
    "pretty array": json.dumps(WRAPPED, indent="\t").encode(),
    "unindented array": json.dumps(WRAPPED, indent=0).encode(),
    "array of lines": b"[\n" + b",\n".join(BODIES) + b"\n]\n",
    "comma first": b"[ " + b"\n, ".join(BODIES) + b"\n]\n",
    "gzip members": b"".join(map(gzip.compress, LINES)),
    "gzip of utf-16": gzip.compress(CLEAN.decode().encode("utf-16")),
    "flume": flume(line.strip() for line in LINES),
    "db2": db2_block(BIPF[:2]) + db2_block(BIPF[2:]),
} | {name: CLEAN.decode().encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")}


def test_messages_and_blocks_round_trip(tmp_path):
    block = blocks("ab")[1]
    path = tmp_path / "archive"
    path.write_bytes(LINES[0] + archive_line(SENSOR, block, 7))
    expected = [Found(1, ANN.id, 1, BODIES[0], RECORDS[0].id), Found(2, SENSOR, 2, block, None)]
    assert list(read_archive(path)) == expected
    assert list(map(parse_line, path.read_bytes().split(b"\n"), (1, 2, 3))) == [*expected, None]
    assert list(WRAPPED[0]) == ["key", "value", "timestamp"] and WRAPPED[0]["timestamp"] == 7


@pytest.mark.parametrize("step", [7, 65536])
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_messages(name, step):
    data = SAVED[name]
    rest = (data[at : at + step] for at in range(step + 12, len(data), step))
    items = read_archive(Trickle([data[: step + 12], *rest]))
    assert [getattr(item, "body", item) for item in items] == BODIES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[1][:50], "not JSON"),
        (b'{"key":"x","value":{', "not JSON"),
        (LINES[1].strip().replace("é".encode(), b"\xe9"), "UTF-8"),
        (LINES[1].strip().replace(b'"key":"%', b'"key":"'), "not a message id"),
        (b"exported on Monday", "not JSON"),
        (b"\0" * 100, "not JSON"),
        (b"42", "not a signed message"),
        (b'{"type":"post"}', "not a signed message"),
        (b'{"block":"!"}', "base64"),
        (b'{"block":"aGk="}', "not a block"),
        (archive_line(SENSOR, blocks("a")[0], 7).strip().replace(b"/sensor", b"/x"), '"feed"'),
        (b'{"a":' * 100_000, "nested"),
        (b'{"a":"' + b"x" * MAX_RECORD_BYTES + b'"}', "over the limit"),
    ],
    ids=range(13),
)
def test_a_bad_line_costs_only_itself(line, cause):
    items = read(LINES[0] + (line + b"\n") * 2 + LINES[2] + LINES[3])
    assert outline(items) == [1, -2, -3, 3, 4]
    assert cause in items[1].cause and cause in parse_line(line).cause


def test_a_record_may_be_as_long_as_the_limit():
    def padded(size):
        return BODIES[0][:-1].ljust(size - 1) + b"}\n"

    assert outline(read(padded(MAX_RECORD_BYTES) + padded(MAX_RECORD_BYTES + 1))) == [1, -2]


@pytest.mark.parametrize(
    "damaged", [PRETTY[1].replace(b'"hash"', b'"hash'), PRETTY[1][:200] + b"\n"]
)
def test_a_damaged_pretty_record_costs_only_itself(damaged):
    items = read(PRETTY[0] + damaged + PRETTY[2] + PRETTY[3])
    assert outline(items) == [1, -PRETTY[0].count(b"\n") - 1, 3, 4]
    assert items[2].line == (PRETTY[0] + damaged).count(b"\n") + 1


def test_a_bad_item_of_an_array_costs_only_itself():
    assert outline(read(b"[%b,null,{oops},%b]" % (BODIES[0], BODIES[1]))) == [1, -1, -1, 2]


@pytest.mark.parametrize("name", ["array", "pretty", "gzip members", "utf-16", "flume"])
def test_a_cut_file_gives_what_it_has_and_then_says_so(name):
    items = read(SAVED[name][:-151])
    assert outline(items)[:3] == [1, 2, 3]
    assert {type(item) for item in items[3:]} == {Unreadable}


def test_a_cut_that_loses_no_whole_record_is_still_reported():
    assert "never closed" in read(SAVED["array"][:-1])[4].cause
    assert "cut short" in read(gzip.compress(CLEAN)[:-4])[4].cause
    assert "damaged" in read(gzip.compress(CLEAN)[:-8] + bytes(8))[4].cause


def test_a_file_that_cannot_be_read_at_all_raises(tmp_path):
    with pytest.raises(InvalidInputError, match="No such file"):
        list(read_archive(tmp_path / "missing"))
    with pytest.raises(InvalidInputError, match="zip file"):
        read(b"PK\x03\x04" + CLEAN)
    assert read(b"") == read(b"[]") == []


def test_memory_does_not_follow_the_length_of_a_line():
    array = io.BytesIO(b"[" + b",".join([BODIES[0][:-1].ljust(20_000) + b"}"] * 300) + b"]")
    tracemalloc.start()
    count = sum(isinstance(item, Found) for item in read_archive(array))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 300 and peak < 1_000_000


def test_deleted_and_foreign_records_of_ssb_logs_are_skipped():
    foreign = to_bipf({"value": {"author": "ssb:feed/buttwoo-v1/x"}})
    items = read(db2_block([bytes(300), BIPF[1], foreign, BIPF[3]]))
    assert [(item.line, item.first) for item in items] == [(2, 2), (4, 4)]
    items = read(flume([bytes(300), LINES[1], bytes(9), LINES[3]]))
    assert [(item.line, item.first) for item in items] == [(2, 2), (4, 4)]


def test_damage_in_a_db2_log_is_reported_and_later_blocks_are_read():
    overrun = db2_block(BIPF[:1])[: len(BIPF[0]) + 2].ljust(65536, b"\xff")
    assert outline(read(overrun + db2_block([b"\xff", BIPF[3]]))) == [1, -2, -3, 4]
    for cut in (0, 100):
        assert outline(read(db2_block(BIPF)[: len(BIPF[0]) + 2 + cut])) == [1, -2]


def test_bipf_atoms_read_as_json_would_have_them():
    assert bipf.decode(bytes.fromhex("64 06 0e00 0e01 0e02 22feffffff")) == [
        None,
        False,
        True,
        None,
        -2,
    ]
    assert bipf.decode(bytes.fromhex("25 0861 0e02")) == {}


@given(st.sampled_from(list(SAVED)), st.integers(0, 1500), st.binary(max_size=4), st.integers(0, 9))
def test_damage_anywhere_never_raises(name, at, junk, lost):
    assume(at or len(junk) < 4)  # Else it may be the mark of a zip file, which is refused.
    data = SAVED[name][:at] + junk + SAVED[name][at + lost :]
    items = read_records(io.BytesIO(data))
    assert all(isinstance(item, Found) or item.cause.isprintable() for item in items)


@pytest.mark.parametrize(
    ("name", "count"),
    [("tricky.ndjson", 44), ("planetary-test-feeds.ndjson", 79), ("sample-300.ndjson", 300)],
)
def test_real_feeds_verify_with_their_ids(name, count):
    feeds = defaultdict(list)
    for found in read_archive(public_file(name)):
        feeds[found.feed].append(found)
    assert sum(map(len, feeds.values())) == count
    for feed, held in feeds.items():
        records, error = CLASSIC.check(feed, [found.body for found in held])
        assert error is None
        assert [record.id for record in records] == [found.claimed_id for found in held]


@pytest.mark.parametrize("name", ["sample-300.log.offset", "sample-300.log.bipf"])
def test_real_ssb_logs_hold_the_same_messages_as_their_ndjson(name):
    expected = list(read_archive(public_file("sample-300.ndjson")))
    assert list(read_archive(public_file(name))) == expected
