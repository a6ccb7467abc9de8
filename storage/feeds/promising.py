"""Finds the entries of another's log that this node can truly sign for."""

import sqlite3
from collections.abc import Container
from typing import NamedTuple

from ebt_node.storage.feeds import attachments, indexes, reading, receipts, trimming
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.receipts import Promise
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.keys import ids


class Scan(NamedTuple):
    """How far a log's blocks have been tried, so that each is decrypted once."""

    # It holds only while these stay: the arrival number of the first block, and the keys known.
    basis: tuple[int, int]
    # The next sequence to try, and the last run of entries before it that could be read.
    position: int
    readable: range = range(0)

    def with_readable(self, last: int) -> "Scan":
        first = self.readable.start if self.readable.stop == self.position else self.position
        return Scan(self.basis, last + 1, range(first, last + 1))


class Offer(NamedTuple):
    """What a receipt would say."""

    first: int
    last: int
    # Empty if it would say no more than the last one did.
    block: bytes
    # It could say more, but for an attachment that is not held.
    lacks_blob: bool


def scan(
    db: sqlite3.Connection, keyring: Keyring, log: str, earlier: Scan | None, budget: int
) -> tuple[Scan, int]:
    """Go on for about `budget` bytes. Returns what is left of that: above 0 only at the end."""
    head, signed = reading.head(db, log), _signed(db, keyring.own_id, log)
    start = next(reading.in_order(db, log, head.first), None)
    basis = start.arrival if start else 0, keyring.granted_by(db, ids.author_of(log)).size
    found = Scan(basis, head.first)
    if earlier is not None and earlier.basis == basis and earlier.position <= head.sequence + 1:
        found = earlier
    while budget > 0 and found.position <= head.sequence:
        if found.position in signed:
            found = found.with_readable(signed[-1])
            continue
        if (block := next(reading.in_order(db, log, found.position), None)) is None:
            raise reading.DamagedRecordError(log, found.position)
        payload = keyring.payload(db, log, block.body)
        budget -= max(len(block.body), len(payload))
        if payload:
            found = found.with_readable(block.last)
        else:
            found = found._replace(position=block.last + 1)
    return found, budget


def offer(
    db: sqlite3.Connection, own_id: str, log: str, readable: range, blobs: Container[bytes]
) -> Offer:
    """The part of `readable` before the first missing attachment."""
    signed = _signed(db, own_id, log)
    unchecked = signed.stop if readable.start in signed else readable.start
    incomplete = attachments.first_incomplete(db, log, unchecked, blobs)
    first, stop = readable.start, min(readable.stop, incomplete or readable.stop)
    is_more = first < stop and (stop, -first) > (signed.stop, -signed.start)
    block = trimming.cut_before(db, log, stop).id if is_more else b""
    return Offer(first, stop - 1, block, stop < readable.stop)


def promise_for(db: sqlite3.Connection, receipt: Receipt) -> Promise | None:
    """None if the ask or the entries have gone meanwhile, or if `keep` is to drop those."""
    log, (keep, size) = receipt.log, extent(db, receipt.log)
    is_held = reading.head(db, log).first <= receipt.first and receipts.is_on_chain(db, receipt)
    if keep or not is_held or not indexes.is_asked(db, log, receipt.reader):
        return None
    return Promise(receipt.first, receipt.last, reading.head(db, ids.author_of(log)).sequence, size)


def extent(db: sqlite3.Connection, log: str) -> tuple[int, int]:
    """The log's window, if it has one, and its bytes with those of its author's main feed."""
    query = "SELECT total(keep), total(bytes) FROM feeds WHERE key IN (?, ?)"
    keep, size = db.execute(query, (log, ids.author_of(log))).fetchone()
    return int(keep), int(size)


def _signed(db: sqlite3.Connection, own_id: str, log: str) -> range:
    """What our last receipt covers, unless a repair has since dropped its block."""
    receipt = receipts.of_reader(db, log, own_id)
    return receipt.entries if receipt and receipts.is_on_chain(db, receipt) else range(0)
