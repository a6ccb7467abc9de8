"""Makes room on a relay whose blobs have reached their budget.

A device's own trims leave replicas untouched, so without this a relay would fill up for good.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import takewhile

from ebt_node.node.feeds.known_receipts import ReceiptsStored
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import attachments, eviction, reading
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats import logs

# Trims each log before the sequence that the function gives, and deletes the blobs that go.
Trim = Callable[[Callable[[sqlite3.Connection], Mapping[str, int]]], Awaitable[object]]


class Delivered:
    """Drops entries with attachments that all the asked readers have signed for.

    The budget has a default, so only logs that this node cannot read are touched: its owner has no
    use for those but to pass them on.
    """

    def __init__(self, blob_store: BlobStore, store: Store, keyring: Keyring, trim: Trim) -> None:
        self._blob_store = blob_store
        self._store = store
        self._keyring = keyring
        self._trim = trim
        # The logs that may have something to drop. None until room is first short.
        self._candidates: set[str] | None = None
        self._turn = asyncio.Lock()

    async def make_room(self, size: int) -> None:
        """For a blob of this size, as far as it can."""
        if not self._blob_store.shortage(size):
            return
        async with self._turn:
            if self._candidates is None:
                self._candidates = set()
                self._candidates.update(await self._store.read(attachments.logs_lacking, ()))
            while self._candidates and self._blob_store.shortage(size):
                log = self._candidates.pop()
                if await self._store.read(self._droppable, log):
                    await self._trim(partial(self._droppable, log=log))

    def on_receipts(self, event: ReceiptsStored) -> None:
        if self._candidates is not None:
            self._candidates.update(receipt.log for receipt in event.receipts)

    def _droppable(self, db: sqlite3.Connection, log: str) -> dict[str, int]:
        """Up to the last block with attachments that is receipted."""
        before = eviction.first_unreceipted(db, log)
        ends = (last for last, _ in attachments.of_log(db, log))
        last = max(takewhile(lambda end: end < before, ends), default=0)
        if not last or self._keyring.can_read(db, log):
            return {}
        is_private = logs.envelope_of(next(reading.in_order(db, log, last)).body) is not None
        return {log: last + 1} if is_private else {}
