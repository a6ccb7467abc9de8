"""Keeps the book of asks and receipts in step with the store."""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ebt_node.node.events import Emit, Event
from ebt_node.node.feeds.events import Dropped, Stored
from ebt_node.replication.receipt_book import Asks, ReceiptBook
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import indexes, receipts
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.keys import ids


@dataclass(frozen=True, slots=True)
class ReceiptsStored(Event):
    """These receipts are on disk, and each is its reader's highest."""

    receipts: Sequence[Receipt]
    # The peer that sent them, or None if they were signed here.
    source: str | None


@dataclass(frozen=True, slots=True)
class ReceiptsCounted(Event):
    """More of these own logs may be vouched for."""

    logs: Collection[str]


@dataclass(frozen=True, slots=True)
class Asked(Event):
    """These logs' asks have changed, or the logs have begun to arrive."""

    # For each log, the readers whose receipts we could not take before.
    readers: Mapping[str, Collection[str]]


def load_book(db: sqlite3.Connection) -> ReceiptBook:
    return ReceiptBook(indexes.asks_of(db), receipts.highest(db))


class KnownReceipts:
    """Stores receipts, whoever signed them, and is the one writer of the book."""

    def __init__(self, own_id: str, book: ReceiptBook, committer: Committer, emit: Emit) -> None:
        self._own_id = own_id
        self._committer = committer
        self._emit = emit
        self._counting: asyncio.Future[None] | None = None
        self.book = book

    async def store(
        self, choose: Callable[[sqlite3.Connection], Sequence[Receipt]], source: str | None = None
    ) -> None:
        """`choose` gives receipts whose signatures are sound. It runs in the same transaction."""

        def put(db: sqlite3.Connection) -> list[Receipt]:
            asked = [one for one in choose(db) if indexes.is_asked(db, one.log, one.reader)]
            return [receipt for receipt in asked if receipts.put(db, receipt, self._own_id)]

        await self._committer.submit(put, partial(self._on_put, source))

    async def settle(self) -> None:
        """Wait until the receipts whose blocks have just come are counted."""
        if self._counting is not None and not self._counting.done():
            await asyncio.wait([self._counting])

    async def stop_carrying(self) -> None:
        """Delete the receipts that are neither by this node nor for it."""
        discard = partial(receipts.discard_carried, own_id=self._own_id)
        await self._committer.submit(discard, lambda _: self.book.drop_carried(self._own_id))

    def on_stored(self, event: Stored) -> None:
        news: dict[str, list[str]] = {}
        for run in event.runs:
            if asks := run.indexed.asks:
                self.book.set_asks(asks)
                for (log, reader), asked in asks.items():
                    news.setdefault(log, []).extend([reader] * asked)
            elif run.feed in self.book.logs and not event.signed_here:
                if run.skipped or (run.added and run.added[0].first <= run.head.first):
                    news[run.feed] = list(self.book.asked(run.feed))
                if run.feed.startswith(self._own_id):
                    self._count_waiting(run.feed)
        if news:
            self._emit(Asked(news))

    def on_dropped(self, event: Dropped) -> None:
        """A main feed takes its asks with it, and a log that is forgotten its receipts."""
        feeds = (one.feed for one in event.feeds if event.forgotten or ids.is_main_feed(one.feed))
        for author in set(map(ids.author_of, feeds)):
            if self.book.logs_of(author):
                loading = partial(_of_author, author=author)
                self._committer.submit_quietly(loading, partial(self._replace, author))

    def _on_put(self, source: str | None, new: list[Receipt]) -> None:
        for receipt in new:
            self.book.put(receipt)
        self._emit(ReceiptsStored(new, source))
        if own := {receipt.log for receipt in new if receipt.log.startswith(self._own_id)}:
            self._emit(ReceiptsCounted(own))

    def _count_waiting(self, log: str) -> None:
        count = partial(receipts.count_waiting, log=log)
        self._counting = self._committer.submit(count, lambda _: self._emit(ReceiptsCounted([log])))
        self._counting.add_done_callback(asyncio.Future.exception)

    def _replace(self, author: str, stored: tuple[Asks, list[Receipt]]) -> None:
        asks, highest = stored
        before = list(self.book.logs_of(author))
        self.book.clear(author)
        self.book.set_asks(asks)
        for receipt in highest:
            self.book.put(receipt)
        self._emit(Asked(dict.fromkeys(before, ())))


def _of_author(db: sqlite3.Connection, author: str) -> tuple[Asks, list[Receipt]]:
    asks = indexes.asks_of(db, author)
    return asks, [one for log in {log for log, _ in asks} for one in receipts.highest(db, log)]
