"""The parsers of private blocks and of grants."""

import json

import msgpack
import zstandard

from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import encryption, grants, logs
from tests.fuzz.target import target
from tests.support.signed import ANN, BOB, EPOCH, SENSOR, private_block

PACKED = msgpack.packb({"celsius": 21.5}) * 3
GRANT = grants.Grant(SENSOR, [BOB.id], [(EPOCH, 1)]).content(1)
REVOCATION = grants.Revocation(SENSOR, [BOB.id]).content(1)


@target(
    "logs",
    logs.create_block(ANN, "sensor", None, 1, ["a" * 200, 2], 1, EPOCH, blobs=[bytes(32)]).body,
    b"\0" + PACKED,
    b"\1" + zstandard.compress(PACKED) + bytes(3),
)
def private_entries(data):
    """As a block, and as what an author has encrypted, since it can encrypt anything."""
    for body in (private_block(data, 3), data):
        logs.LOGS.parse(body)
        assert len(logs.payload_of(body, EPOCH.key) or b"") <= encryption.MAX_PLAIN_BYTES
        for entry in logs.entries(body, EPOCH.key):
            entry.to_json()


@target("logs", json.dumps(GRANT), json.dumps(REVOCATION))
def grant(data):
    if (said := grants.read(canonical.loads(data), ANN.id, 1)) is not None:
        assert grants.read(said.content(1), ANN.id, 1) == said
