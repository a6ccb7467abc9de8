"""Signed messages and blocks for the tests of the formats, sound or not."""

import json
import struct
import subprocess
from hashlib import sha256

from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_encrypt as aead_encrypt

from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import classic, encryption, logs
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from tests.support.npm import peer_folder

ANN = Identity.from_seed(bytes(range(32)))
BOB = Identity.from_seed(bytes(range(1, 33)))
SENSOR = ids.log_key(ANN.id, "sensor")
EPOCH = encryption.own_epoch(ANN, "sensor", bytes(range(100, 116)))


def posts(count, author=ANN, text="hello"):
    records = []
    for sequence in range(1, count + 1):
        content = {"type": "post", "text": f"{text} {sequence}"}
        previous = records[-1].id if records else None
        records.append(classic.create(author, previous, sequence, content, 1000 + sequence))
    return records


def signed_anyway(**fields):
    """A first message of Ann's with these fields, even if no peer should accept it."""
    value = {
        "previous": None,
        "sequence": 1,
        "author": ANN.id,
        "timestamp": 1,
        "hash": "sha256",
        "content": {"type": "post"},
    } | fields
    signature = ids.to_base64(ANN.sign(canonical.pretty(value))) + ".sig.ed25519"
    return canonical.compact(value | {"signature": signature})


def blocks(values, badly_signed=()):
    """A block for each value. The chain runs through the bad signatures, as an author's could."""
    bodies, previous = [], None
    for index, value in enumerate(values):
        body = logs.create_block(ANN, "sensor", previous, index + 1, [value], 1000).body
        bodies.append(body[:-64] + ANN.sign(b"other") if index in badly_signed else body)
        previous = logs.LOGS.parse(bodies[-1]).id
    return bodies


def private_block(plain, count, first=1, previous=bytes(32), epoch=EPOCH, nonce=bytes(range(24))):
    """A block of Ann's that encrypts these very bytes, made as the manual says."""
    clear = b"\1" + ANN.public_key + b"\6sensor"
    clear += struct.pack(">QIQ", first, count, 1700000000000) + previous
    clear += b"\xc1" + epoch.id + nonce + bytes(2)
    unsigned = clear + aead_encrypt(plain, clear, nonce, epoch.key)
    return unsigned + ANN.sign(b"ebt-node log block 1\n" + sha256(unsigned).digest())


def in_node(function, items):
    """The results of a JavaScript function on each item, with the SSB packages at hand."""
    script = (
        "const items = JSON.parse(require('fs').readFileSync(0, 'utf8'));"
        f"process.stdout.write(JSON.stringify(items.map({function})))"
    )
    done = subprocess.run(
        ["node", "-e", script],
        cwd=peer_folder("ssb"),
        input=json.dumps(items).encode(),
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)
