"""One named log: its latest values, who may read it, and whose receipts it waits for."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ebt_node.node.feeds import pages
from ebt_node.node.logs.listing import access_to
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import readers, reading, retention
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.retention import Rule
from ebt_node.storage.formats import logs
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from ebt_node.web.overview.arrivals import start_of_value

MAX_VALUES = 10
MAX_READERS = 50


@dataclass(frozen=True, slots=True)
class Value:
    """One entry in brief."""

    sequence: int
    # Milliseconds since 1970, as the author claims.
    timestamp: int
    # The start of its value as JSON, and the names of its attachments.
    text: str
    attachments: list[str]


@dataclass(frozen=True, slots=True)
class Awaited:
    """A reader that the author asks for receipts."""

    reader: str
    # The last entry that it has signed for, or 0, and how many of those held here come after.
    signed_to: int
    waiting: int


@dataclass(frozen=True, slots=True)
class LogView:
    """What this node knows of one log."""

    private: bool
    # Whether this node can read its latest entry.
    readable: bool
    # The sequences held. With none, `first` is one above `last`.
    first: int
    last: int
    # The latest that this node can read, newest first.
    values: list[Value]
    # The first of those whom it is shared with, and their number. Only the author knows them.
    readers: list[str] | None
    reader_count: int | None
    # Those furthest behind, of the readers whose receipts come to this node, and their number.
    receipts: list[Awaited]
    receipt_count: int
    # For an own log: the rule by which it is trimmed, if it has one.
    rule: Rule | None


async def view(
    store: Store, identity: Identity, keyring: Keyring, receipts: ReceiptExchange, log: str
) -> LogView:
    signed = sorted(receipts.signed_to(log).items(), key=lambda pair: (pair[1], pair[0]))

    def read(db: sqlite3.Connection) -> LogView:
        head, (private, readable) = reading.head(db, log), access_to(db, keyring, log)
        is_known = private and ids.author_of(log) == identity.id
        shared = sorted(readers.everyone(db, identity).get(log, ())) if is_known else None
        return LogView(
            private=private,
            readable=readable,
            first=head.first,
            last=head.sequence,
            values=list(islice(_newest_first(db, keyring, log), MAX_VALUES)),
            readers=None if shared is None else shared[:MAX_READERS],
            reader_count=None if shared is None else len(shared),
            receipts=[Awaited(*one, head.messages_after(one[1])) for one in signed[:MAX_READERS]],
            receipt_count=len(signed),
            rule=retention.rule_of(db, log),
        )

    return await store.read(read)


def _newest_first(db: sqlite3.Connection, keyring: Keyring, log: str) -> Iterator[Value]:
    page = pages.of_store(db, keyring, reading.page_backwards, log, MAX_SEQUENCE, MAX_VALUES)
    for block in page.records:
        if isinstance(block, pages.Open):
            for entry in logs.entries(block.body, block.key, reverse=True):
                names = [attachment.name for attachment in entry.attachments]
                yield Value(entry.sequence, entry.timestamp, start_of_value(entry.value), names)
