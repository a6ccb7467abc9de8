import base64

import pytest

from ebt_node.errors import InvalidInputError
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.box import MAX_RECIPIENTS, seal, unseal
from ebt_node.storage.keys.identity import Identity
from tests.support.signed import ANN, BOB, in_node

CONTENT = {"type": "post", "text": "psst 🌱"}
READERS = [Identity.from_seed(bytes([n]) * 32) for n in range(MAX_RECIPIENTS)]
READER_IDS = [reader.id for reader in READERS]


def test_only_recipients_can_read():
    boxed = seal(CONTENT, READER_IDS * 2)
    assert [unseal(reader, boxed) for reader in READERS] == [CONTENT] * MAX_RECIPIENTS
    assert unseal(BOB, boxed) is None
    assert classic.create(ANN, None, 1, boxed, 1).content is None


@pytest.mark.parametrize(
    ("recipients", "cause"),
    [
        ([], "1 to 7"),
        ([*READER_IDS, BOB.id], "1 to 7"),
        (["bob"], "not a feed id"),
        ([ids.feed_id(bytes(32))], "not a real key"),
    ],
)
def test_bad_recipients_are_refused(recipients, cause):
    with pytest.raises(InvalidInputError, match=cause):
        seal(CONTENT, recipients)


def test_a_damaged_box_reads_as_none():
    data = base64.b64decode(seal(CONTENT, [BOB.id]).removesuffix(".box"))
    damaged = [data[:end] for end in range(len(data))] + [bytes(200)]
    damaged += [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    boxes = [ids.to_base64(box) + ".box" for box in damaged] + ["é.box", "aGk=.box2"]
    assert [unseal(BOB, box) for box in boxes] == [None] * len(boxes)


@pytest.mark.interop
def test_boxes_cross_with_ssb_keys():
    ours = seal(CONTENT, READER_IDS)
    results = in_node(
        "([seed, boxed, content, readers]) => { const k = require('ssb-keys');"
        "const keys = k.generate('ed25519', Buffer.from(seed, 'hex'));"
        "return [k.unbox(boxed, keys), k.box(content, readers)] }",
        [[reader.seed.hex(), ours, CONTENT, READER_IDS] for reader in READERS],
    )
    for reader, (opened, theirs) in zip(READERS, results, strict=True):
        assert opened == CONTENT
        assert unseal(reader, theirs) == CONTENT
