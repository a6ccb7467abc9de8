"""Receipts, the frames that carry them, and asks."""

import json

from ebt_node.netproto.ebt import receipts as wire
from ebt_node.replication.core import Ebt
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.replication.settings import Settings
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import indexes
from ebt_node.storage.formats import receipts
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from tests.fuzz.target import target
from tests.support.signed import ANN, BOB, SENSOR

READERS = [Identity.from_seed(bytes([number]) * 32) for number in range(3)]
HELD = [receipts.create(reader, SENSOR, 1, 2, bytes(32)) for reader in READERS]
NEWER = receipts.create(READERS[0], SENSOR, 1, 5, bytes(32))
FRAMES = [
    wire.Hello(True),
    wire.Pull(SENSOR, 2, 7),
    wire.Buckets(None, [1, 2]),
    wire.Have(None, 2, [1], [3, 5]),
    wire.Done(None),
    wire.Receipts([NEWER.body, HELD[1].body]),
    wire.Settle(1),
    wire.Settled(1),
]
ASK = {"type": indexes.RECEIPT_ASK, "name": "sensor", "readers": {BOB.id: True, ANN.id: False}}


@target("logs", *map(wire.encode, FRAMES))
def receipt_frame(data):
    """It reaches an exchange that has a pull open in each direction."""
    frame = wire.decode(data, ids.is_feed_key)
    ebt = Ebt(ANN.id, {}, Settings(), ids.author_of)
    ebt.want(SENSOR, 0)
    ebt.connect(BOB.id, {}, 0, dialled=True, native=True)
    book = ReceiptBook({(SENSOR, reader.id): True for reader in READERS}, HELD)
    exchange = ReceiptExchange(ebt, book, relays=True)
    link = exchange.connect(BOB.id)
    exchange.on_control(link, wire.Hello(True))
    exchange.on_control(link, wire.Pull(None, 1, 1))
    if isinstance(frame, wire.Receipts):
        for receipt in exchange.offered(frame):
            assert receipt.log == SENSOR and receipt.last >= receipt.first >= 1
            assert len(receipts.claim_of(receipt)[0]) == 32
    elif frame is not None and not isinstance(frame, wire.Settle):
        exchange.on_control(link, frame)
    for answer in exchange.take_frames(link):
        assert wire.decode(wire.encode(answer), ids.is_feed_key) == answer


@target("logs", json.dumps(ASK))
def receipt_ask(data):
    if isinstance(content := canonical.loads(data), dict):
        record = Record(ANN.id, 1, 1, bytes(32), None, data, True, content)
        for log, reader in indexes.read([record]).asks:
            assert ids.is_feed_key(log) and ids.author_of(log) == ANN.id and ids.is_feed_id(reader)
