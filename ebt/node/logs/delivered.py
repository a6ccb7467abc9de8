"""Makes room on a relay whose disk is nearly full, or whose blobs have reached their budget.

A device's own trims leave replicas untouched, so without this a relay would fill up for good.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from ebt_node.node.feeds.known_receipts import ReceiptsStored
from ebt_node.node.logs.trimmer import Trimmer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import attachments, eviction, reading, receipts, roles
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.roles import Role


class Delivered:
    """Drops entries that all the asked readers have signed for.

    Both limits have a default, so only logs that this node cannot read are touched: its owner has
    no use for those but to pass them on.
    """

    def __init__(
        self,
        store: Store,
        keyring: Keyring,
        trimmer: Trimmer,
        is_short_of: Callable[[int], object],
        *,
        for_blobs: bool,
    ) -> None:
        """With `for_blobs`, it goes no further than a log's last attachment."""
        self._store = store
        self._keyring = keyring
        self._trimmer = trimmer
        self._is_short_of = is_short_of
        self._for_blobs = for_blobs
        # The logs that may have something to drop.
        self._candidates: set[str] = set()
        self._has_looked_at_store = False
        self._turn = asyncio.Lock()

    async def free_space(self, size: int) -> None:
        """For so many bytes, as far as it can."""
        if not self._is_short_of(size):
            return
        async with self._turn:
            if not self._has_looked_at_store:
                self._candidates.update(await self._store.read(receipts.logs_signed_for))
                self._has_looked_at_store = True
            while self._candidates and self._is_short_of(size):
                log = self._candidates.pop()
                try:
                    if await self._store.read(self._droppable, log):
                        await self._trimmer.drop(partial(self._droppable, log=log))
                except asyncio.CancelledError:  # The peer that needed the room has left.
                    self._candidates.add(log)
                    raise

    def on_receipts(self, event: ReceiptsStored) -> None:
        self._candidates.update(receipt.log for receipt in event.receipts)

    def _droppable(self, db: sqlite3.Connection, log: str) -> dict[str, int]:
        before = eviction.first_unreceipted(db, log)
        if self._for_blobs:
            ends = (last for last, _ in attachments.of_log(db, log))
            before = max(takewhile(lambda end: end < before, ends), default=0) + 1
        if before <= reading.head(db, log).first:
            return {}
        return {log: before} if roles.role(db, self._keyring, log) is Role.CARRIER else {}
