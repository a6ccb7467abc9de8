"""The table of a block's attachments: its vector in the manual, and what is not a table."""

import re
from hashlib import sha256

import msgpack
import pytest
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_decrypt as decrypt

from ebt_node.storage.formats import attachments, encryption, logs
from ebt_node.storage.formats.attachments import MARK, AttachedFile
from tests.storage.test_format_vectors import MANUAL
from tests.support.signed import ANN

HASH, KEY = bytes(range(32)), bytes(range(32, 64))
ROW = ["a.txt", 12, HASH, None, [HASH]]
EPOCH = encryption.own_epoch(ANN, "camera", bytes(16))


def table(*rows):
    return msgpack.packb(rows) + MARK


def block(value, trailer=b"", epoch=None, blobs=()):
    return logs.create_block(
        ANN, "camera", None, 1, [value], 0, epoch, blobs=blobs, trailer=trailer
    ).body


def test_the_vector_follows_the_manual_and_the_code():
    listing = re.search(r"```attachment\n(.*?)\n```", MANUAL, re.DOTALL)[1]
    *fields, id = (line.split()[-1] for line in listing.split("\n"))
    blobs, written = list(map(bytes.fromhex, fields[:2])), bytes.fromhex("".join(fields[2:]))
    pieces = [decrypt(blob, None, n.to_bytes(24), KEY) for n, blob in enumerate(blobs)]
    assert pieces == [b"hello, ", b"world"]
    assert [attachments.encrypt(KEY, n, piece) for n, piece in enumerate(pieces)] == blobs

    row = ["a.txt", 12, sha256(b"hello, world").digest(), KEY, [sha256(b).digest() for b in blobs]]
    assert written == table(row) == attachments.encode([AttachedFile(*row)])
    assert [file.id for file in attachments.decode(b"\xc0" + written, 1)] == [id]
    assert id.endswith("?file=" + sha256(msgpack.packb(row[1:])).hexdigest()[:32])


def test_a_value_that_ends_like_a_table_is_not_one():
    assert logs.blobs_of(block(1, table(ROW))) == [HASH]
    body = block(table(ROW))
    assert logs.blobs_of(body) == []
    assert [(one.value, one.attachments) for one in logs.entries(body, None)] == [(table(ROW), ())]


@pytest.mark.parametrize(
    "trailer",
    [
        MARK,
        b"\xc0" + table(ROW),
        table(ROW)[:-9] + MARK,
        table(ROW, ROW[:4]),
        table(["a", -1, HASH, None, [HASH]]),
        table(["a", True, HASH, None, [HASH]]),
        table(["a", 1, HASH, None, []]),
        table(["a", 1, HASH, None, [b"short"]]),
        table(["a", 1, HASH, KEY, [HASH]]),
        table(["a", attachments.MAX_BYTES + 1, HASH, None, [HASH]]),
        table(["a", 1, HASH, None, [HASH] * (attachments.MAX_PIECES + 1)]),
        table(*[ROW] * (attachments.MAX_FILES + 1)),
    ],
    ids=lambda trailer: sha256(trailer).hexdigest()[:6],
)
def test_a_malformed_table_reads_as_none(trailer):
    body = block("fine", trailer)
    assert [(one.value, one.attachments) for one in logs.entries(body, None)] == [("fine", ())]
    assert logs.blobs_of(body) == []


def test_a_private_table_counts_only_if_relays_are_told_of_its_blobs():
    trailer = table(["a", 1, HASH, KEY, [HASH]])
    for blobs, count in [([HASH], 1), ([], 0), ([KEY], 0)]:
        (entry,) = logs.entries(block(1, trailer, EPOCH, blobs), EPOCH.key)
        assert len(entry.attachments) == count
    assert logs.blobs_of(block(1, b"", EPOCH, [HASH] * (attachments.MAX_PIECES + 1))) == []


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("../../secret", ".._.._secret"),
        ("..", "_"),
        ("", "_"),
        ("C:\\a\n", "C__a_"),
        ("é" * 200, "é" * 127),
    ],
)
def test_a_name_is_never_a_path(name, shown):
    (entry,) = logs.entries(block(1, table([name, *ROW[1:]])), None)
    assert entry.attachments[0].name == shown
