"""The test vectors in the manual agree with its own rules, and with the code."""

import re
from hashlib import sha256
from pathlib import Path

from nacl.signing import SigningKey

from ebt_node.storage.formats import receipts
from ebt_node.storage.formats.logs import LOGS, create_block
from tests.support.signed import ANN, BOB, SENSOR

MANUAL = (Path(__file__).parents[2] / "docs/internals/formats.md").read_text("utf-8")


def vectors():
    for listing in re.findall(r"```hex\n(.*?)\n```", MANUAL, re.DOTALL):
        *fields, digest = (bytes.fromhex(line.split()[-1]) for line in listing.split("\n"))
        yield b"".join(fields), digest


def test_the_code_makes_and_accepts_the_vectors():
    first = create_block(ANN, "sensor", None, 1, [{"celsius": 21.5}, b"raw"], 1700000000000)
    second = create_block(ANN, "sensor", first.id, 3, ["end"], 1700000001000)
    assert list(vectors()) == [(first.body, first.id), (second.body, second.id)]
    assert LOGS.check(SENSOR, [body for body, _ in vectors()]).error is None


def test_the_vectors_follow_the_stated_formulas():
    prefix = re.search(r'ed25519\("(.*)\\n"', MANUAL)[1].encode() + b"\n"
    key = SigningKey(bytes(range(32)))
    for body, digest in vectors():
        assert key.sign(prefix + sha256(body[:-64]).digest()).signature == body[-64:]
        assert sha256(body).digest() == digest


def test_the_receipt_vector_follows_the_stated_formula_and_the_code():
    listing = re.search(r"```receipt\n(.*?)\n```", MANUAL, re.DOTALL)[1]
    body = b"".join(bytes.fromhex(line.split()[-1]) for line in listing.split("\n"))
    signed = SigningKey(bytes(range(1, 33))).sign(b"ebt-node receipt 1\n" + body[:-64])
    assert signed.signature == body[-64:]
    block = list(vectors())[1][1]
    assert receipts.create(BOB, SENSOR, 1, 3, block) == (SENSOR, BOB.id, 1, 3, block, body)
