"""Asks readers for receipts of own logs, and waits for those."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.node.feeds.known_receipts import ReceiptsCounted
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.logs.receipt_reports import ReceiptReports
from ebt_node.node.runtime import Signal, count_down, now_ms
from ebt_node.node.runtime import log as logger
from ebt_node.node.wording import listed
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import indexes, receipts, signing
from ebt_node.storage.feeds.sharing import MAX_READERS
from ebt_node.storage.feeds.signing import Signed
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# One message has room for this many.
READERS_A_MESSAGE = 100


class Asks:
    """An ask is a public message on the main feed, written only when the set asked changes."""

    def __init__(
        self,
        identity: Identity,
        book: ReceiptBook,
        publisher: Publisher,
        store: Store,
        reports: ReceiptReports,
    ) -> None:
        self._identity = identity
        self._book = book
        self._publisher = publisher
        self._store = store
        self._reports = reports
        # The pairs of a log and a reader that some `held_by` waits for.
        self._awaited: Counter[tuple[str, str]] = Counter()
        # How often each log's receipts have changed.
        self._counts: Counter[str] = Counter()
        self._counted = Signal()

    def check(self, readers: Sequence[str]) -> None:
        if self._identity.id in readers:
            raise InvalidInputError("a receipt comes from another node; leave your own feed out")
        if len(readers) > MAX_READERS:
            raise InvalidInputError(f"at most {MAX_READERS:,} feeds can be named; name fewer")

    async def ask(self, log: str, readers: Sequence[str]) -> None:
        await self._change(log, dict.fromkeys(readers, True))

    async def withdraw(self, log: str, readers: Sequence[str]) -> None:
        idle = (reader for reader in readers if (log, reader) not in self._awaited)
        await self._change(log, dict.fromkeys(idle, False))

    async def wait(
        self, log: str, sequence: int, readers: Sequence[str], timeout: float | None
    ) -> None:
        """Until each reader has signed for that entry."""
        if not (ids.is_log(log) and log.startswith(self._identity.id)):
            raise InvalidInputError(
                "receipts are for the entries of your own logs; leave `by` out for any other"
            )
        if not readers:
            raise InvalidInputError("`by` names no feed; name one, or leave it out")
        self.check(readers)
        pairs = [(log, reader) for reader in readers]
        self._awaited.update(pairs)
        try:
            await self.ask(log, readers)
            await self._until_signed(log, sequence, readers, timeout)
        finally:
            for pair in pairs:
                count_down(self._awaited, pair)

    def on_counted(self, event: ReceiptsCounted) -> None:
        self._counts.update(event.logs)
        self._counted.notify()

    async def _until_signed(
        self, log: str, sequence: int, readers: Sequence[str], timeout: float | None
    ) -> None:
        count = self._counts[log]
        missing = await self._store.read(_lacking, log, sequence, readers)
        causes = await self._store.read(self._reports.never_to_come, log, missing)
        for cause in causes:
            logger.warning("%s", cause)
        try:
            async with asyncio.timeout(timeout):
                while missing:
                    await self._counted.until(partial(self._has_news, log, count))
                    count = self._counts[log]
                    missing = await self._store.read(_lacking, log, sequence, missing)
        except TimeoutError:
            cure = causes[0] if causes else "a reader must fetch the log, and then meet its relays"
            raise NetworkError(
                f"no receipt for entry {sequence} of {ids.split_key(log)[1]!r} has come from"
                f" {listed(missing)}; {cure}"
            ) from None

    def _has_news(self, log: str, count: int) -> bool:
        return self._counts[log] != count

    async def _change(self, log: str, wanted: Mapping[str, bool]) -> None:
        asked, me = self._book.asked(log), self._identity
        if any((reader in asked) != is_wanted for reader, is_wanted in wanted.items()):
            await self._publisher.sign(me.id, lambda db: _publish(db, me, log, wanted))


def _publish(db: sqlite3.Connection, me: Identity, log: str, wanted: Mapping[str, bool]) -> Signed:
    asked = set(indexes.asked(db, log))
    changes = [(reader, on) for reader, on in wanted.items() if (reader in asked) != on]
    head = {"type": indexes.RECEIPT_ASK, "name": ids.split_key(log)[1]}
    starts = range(0, len(changes), READERS_A_MESSAGE)
    contents = [head | {"readers": dict(changes[at : at + READERS_A_MESSAGE])} for at in starts]
    return signing.publish(db, me, contents, now_ms())


def _lacking(db: sqlite3.Connection, log: str, sequence: int, readers: Sequence[str]) -> list[str]:
    return [reader for reader in readers if sequence not in receipts.counted_of(db, log, reader)]
