"""The format of a private block and of a grant."""

import hashlib
import re
import tracemalloc
from pathlib import Path

import msgpack
import pytest
import zstandard

from ebt_node import InvalidInputError
from ebt_node.storage.formats import encryption, grants, logs
from ebt_node.storage.formats.values import UNDECODABLE
from tests.support.signed import ANN, BOB, EPOCH, SENSOR, private_block

MANUAL = (Path(__file__).parents[2] / "docs/internals/formats.md").read_text("utf-8")


def block(values, **options):
    return logs.create_block(ANN, "sensor", None, 1, values, 1000, EPOCH, **options).body


def values_of(body, key=EPOCH.key):
    return [entry.value for entry in logs.entries(body, key)]


def vectors():
    for listing in re.findall(r"```private\n(.*?)\n```", MANUAL, re.DOTALL):
        rows = re.findall(r"^(\S.{11}) (\w+(?:\n +\w+)*)", listing, re.MULTILINE)
        yield {name.strip(): bytes.fromhex(digits) for name, digits in rows}


def test_the_vectors_follow_the_stated_formulas_and_the_code_reads_them():
    found = list(vectors())
    for vector in found:
        key = hashlib.blake2b(
            b"sensor",
            digest_size=32,
            key=ANN.seed,
            salt=vector["epoch"],
            person=b"ebt-node log key",
        ).digest()
        assert key == vector["key"] == EPOCH.key
    plain, compressed = (
        private_block(one["plain text"], n) for one, n in zip(found, (2, 50), strict=True)
    )
    for body, vector in zip((plain, compressed), found, strict=True):
        assert body[:-64].endswith(
            vector["epoch"] + vector["nonce"] + bytes(2) + vector["ciphertext"]
        )
        assert logs.LOGS.verify(body).id == vector["id"]
    assert values_of(plain) == [{"celsius": 21.5}, b"raw"]
    assert values_of(compressed) == ["again"] * 50


@pytest.mark.parametrize("values", [[1], ["secret " * 500], [0] * 100_000, [b"", None, {"a": []}]])
def test_a_block_is_valid_and_opens_with_its_key_alone(values):
    body = block(values)
    assert logs.LOGS.check(SENSOR, [body]).error is None
    assert b"secret" not in body
    assert values_of(body) == values
    assert values_of(body, None) == values_of(body, bytes(32)) == [UNDECODABLE] * len(values)


def test_one_batch_never_encrypts_the_same_way_twice():
    assert logs.envelope_of(block([1])).nonce != logs.envelope_of(block([1])).nonce


def test_keys_differ_by_author_log_and_epoch():
    others = [(BOB, "sensor", EPOCH.id), (ANN, "sensors", EPOCH.id), (ANN, "sensor", bytes(16))]
    assert len({EPOCH.key, *(encryption.own_epoch(*other).key for other in others)}) == 4


def test_every_byte_before_the_signature_is_authenticated():
    body = block([7], blobs=[bytes(32)])
    assert logs.envelope_of(body).blobs == [bytes(32)]
    marker = body.index(b"\xc1" + EPOCH.id)
    for at in set(range(len(body) - 64)) - {33, marker, marker + 41, marker + 42}:
        changed = body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :]
        assert logs.payload_of(changed, EPOCH.key) is None, at


BOMB = zstandard.compress(bytes(encryption.MAX_PLAIN_BYTES + 1))
UNSIZED = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(64 << 20))
# It claims 256 bytes, and holds 64 MiB.
LIAR = UNSIZED[:4] + b"\x40" + UNSIZED[5:6] + b"\0\0" + UNSIZED[6:]


@pytest.mark.parametrize(
    "plain",
    [b"\1" + BOMB, b"\1" + UNSIZED, b"\1" + LIAR, b"\1junk", b"\1", b"\2\1\2"],
    ids=range(6),
)
def test_what_cannot_be_expanded_within_the_limit_is_undecodable_and_takes_no_memory(plain):
    body = private_block(plain, 2)
    tracemalloc.start()
    try:
        assert values_of(body) == [UNDECODABLE] * 2
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_a_batch_that_compresses_well_is_still_held_to_the_limit():
    with pytest.raises(InvalidInputError, match="append it in parts"):
        block([bytes(1_000_000)] * 5)


def test_telemetry_takes_under_a_third_of_its_plain_size():
    readings = [
        {"device": "pump-17", "at": 1700000000 + n, "celsius": 20 + n * 37 % 100 / 10, "ok": True}
        for n in range(1000)
    ]
    assert len(block(readings)) < sum(len(msgpack.packb(one)) for one in readings) / 3


def test_a_grant_counts_only_in_the_place_that_it_names():
    grant = grants.Grant(SENSOR, [BOB.id], [(EPOCH, 4)])
    assert grants.read(grant.content(7), ANN.id, 7) == grant
    assert grants.read(grant.content(7), ANN.id, 8) is None
    assert grants.read(grant.content(7), BOB.id, 7) is None
