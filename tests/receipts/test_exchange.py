"""The exchange of receipts alone, with no socket and no store."""

import random

import pytest

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt import receipts as wire
from ebt_node.replication.core import Ebt
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.receipt_exchange import MAX_PULLS, ReceiptExchange
from ebt_node.replication.settings import Settings
from ebt_node.storage.formats import receipts
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from tests.support.signed import SENSOR

ONE, OTHER, *READERS = (Identity.from_seed(number.to_bytes(32)) for number in range(202))
ASKS = {(SENSOR, reader.id): True for reader in READERS}


def signed(reader, last):
    return receipts.create(reader, SENSOR, 1, last, bytes(32))


class Relay:
    def __init__(self, me, peer, held=(), asks=ASKS):
        ebt = Ebt(me.id, {}, Settings(), ids.author_of)
        ebt.want(SENSOR, 0)
        ebt.connect(peer.id, {}, 0, dialled=True, native=True)
        self.book = ReceiptBook(asks, held)
        self.exchange = ReceiptExchange(ebt, self.book, relays=True)
        self.link = self.exchange.connect(peer.id)
        self.offered = 0

    def hear(self, frame):
        if isinstance(frame, wire.Receipts):
            self.offered += len(frame.bodies)
            for receipt in (taken := self.exchange.offered(frame)):
                self.book.put(receipt)
            self.exchange.stored(taken, self.link.peer)
        else:
            self.exchange.on_control(self.link, frame)


def talk(one, other):
    while one.link.outbox or other.link.outbox:
        for sender, receiver in (one, other), (other, one):
            for frame in sender.exchange.take_frames(sender.link):
                receiver.hear(wire.decode(wire.encode(frame), ids.is_feed_key))


@pytest.mark.parametrize("differing", [0, 1, 20, 200])
def test_two_relays_agree_on_the_highest_and_send_only_what_differs(differing):
    dice, held = random.Random(differing), ([], [])
    for at, reader in enumerate(READERS):
        lasts = dice.sample([0, 1, 2], 2) if at < differing else (3, 3)
        for side, last in zip(held, lasts, strict=True):
            side += [signed(reader, last)] if last else []
    one, other = Relay(ONE, OTHER, held[0]), Relay(OTHER, ONE, held[1])
    talk(one, other)
    assert one.book.logs == other.book.logs == ReceiptBook(ASKS, held[0] + held[1]).logs
    assert max(one.offered, other.offered) <= differing
    assert one.link.has_pulled_all and other.link.has_pulled_all


def test_a_receipt_that_came_before_its_ask_is_pulled_once_that_is_known():
    receipt = signed(READERS[0], 1)
    ahead, behind = Relay(ONE, OTHER, [receipt]), Relay(OTHER, ONE, asks={})
    talk(ahead, behind)
    assert (behind.offered, behind.book.logs) == (1, {})
    behind.book.set_asks(ASKS)
    behind.exchange.on_news(SENSOR, [receipt.reader])
    talk(ahead, behind)
    assert behind.book.get(SENSOR, receipt.reader) == receipt


def test_a_peer_that_reads_nothing_is_owed_one_receipt_of_each_reader():
    relay = Relay(ONE, OTHER)
    relay.hear(wire.Hello(True))
    relay.exchange.take_frames(relay.link)
    relay.exchange.stored(signed(READERS[0], last) for last in range(1, 50))
    assert relay.exchange.take_frames(relay.link) == [wire.Receipts([signed(READERS[0], 49).body])]


def test_a_peer_may_have_only_so_many_pulls_open():
    relay = Relay(ONE, OTHER)
    with pytest.raises(ProtocolError, match="before its hello"):
        relay.hear(wire.Pull(None, 0, 0))
    relay.hear(wire.Hello(True))
    for number in range(MAX_PULLS):
        relay.hear(wire.Pull(f"{SENSOR}{number}", 0, 0))
    with pytest.raises(ProtocolError, match="pulls of receipts open"):
        relay.hear(wire.Pull(SENSOR, 0, 0))
