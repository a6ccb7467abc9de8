"""Signs receipts for the logs whose authors ask this node."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ebt_node.node.feeds.events import AttachmentArrived, Dropped, Stored
from ebt_node.node.feeds.known_receipts import Asked, KnownReceipts
from ebt_node.node.feeds.worklist import Worklist
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import attachments, eviction, promising, reading, receipts
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.promising import Offer, Scan
from ebt_node.storage.formats import receipts as receipt_format
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# All that arrives within this time shares one commit, and one signature for each log.
PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 10.0
# One read decrypts about this much, so that other readers of the store get their turn.
SCAN_BYTES = 1 << 20
# What looking at a log is counted as, however little of it is new.
LOG_BYTES = 4096


class ReceiptSigner:
    """Signs only for what it can read and can keep. A log with no ask costs it one lookup."""

    def __init__(
        self,
        identity: Identity,
        known: KnownReceipts,
        keyring: Keyring,
        holdings: Holdings,
        store: Store,
        blob_store: BlobStore,
        disk_budget: int,
    ) -> None:
        self._identity = identity
        self._known = known
        self._book = known.book
        self._keyring = keyring
        self._holdings = holdings
        self._store = store
        self._blob_store = blob_store
        self._budget = disk_budget
        self._work = Worklist(self._sign, PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._scans: dict[str, Scan] = {}
        self._lacking_blobs: set[str] = set()
        # The bytes that promises protect, once they have been counted.
        self._promised: int | None = None

    def start(self) -> None:
        self.review(self._book.logs_asked_of(self._identity.id))

    def review(self, logs: Iterable[str]) -> None:
        self._work.add(filter(self._is_owed, logs))

    async def settle(self) -> None:
        """Wait until all that is held at this moment has been signed for, if it can be."""
        self.review(self._lacking_blobs)  # News of a blob may still be on its way.
        await self._work.settle()

    async def close(self) -> None:
        await self._work.close()

    def on_stored(self, event: Stored) -> None:
        """A private message may bring the key to blocks that are held already."""
        for run in event.runs if self._book.logs_asked_of(self._identity.id) else ():
            logs = self._book.logs_of(run.feed)
            may_grant = logs and any(record.content is None for record in run.added)
            self.review(logs if may_grant else [run.feed])

    def on_asked(self, event: Asked) -> None:
        self.review(event.readers)

    def on_attachment(self, event: AttachmentArrived) -> None:
        self.review([event.log])

    def on_dropped(self, event: Dropped) -> None:
        """What is forgotten may leave room for other promises."""
        if event.forgotten:
            self._promised = None
            for gone in event.feeds:
                self._scans.pop(gone.feed, None)
                self._lacking_blobs.discard(gone.feed)
            self.start()

    def _is_owed(self, log: str) -> bool:
        """Whether we are asked, and hold more than our receipt says."""
        own_id, holdings = self._identity.id, self._holdings
        if own_id not in self._book.asked(log) or (head := holdings.heads.get(log)) is None:
            return False
        author = ids.author_of(log)
        if author == own_id or log in holdings.windows or holdings.is_shunned(author):
            return False
        signed = self._book.get(log, own_id)
        return signed is None or signed.last < head.sequence or signed.first > head.first

    async def _sign(self, logs: list[str]) -> None:
        if await self._store.read(attachments.is_in_use):
            await self._blob_store.load()
        waiting, offers = deque(logs), dict[str, Offer]()
        while waiting:
            offers |= await self._store.read(self._scan_some, waiting)
        self._lacking_blobs -= set(logs)
        self._lacking_blobs |= {log for log, offer in offers.items() if offer.lacks_blob}
        if news := {log: offer for log, offer in offers.items() if offer.block}:
            await self._promise(news)

    def _scan_some(self, db: sqlite3.Connection, waiting: deque[str]) -> dict[str, Offer]:
        """Takes each log that it has finished off the queue."""
        offers, left, held = {}, SCAN_BYTES, self._blob_store.sizes
        while waiting and left > 0:
            log = waiting[0]
            # A damaged log holds up no other. `verify` reports it, and a repair has it fetched.
            with suppress(reading.DamagedRecordError):
                scan, left = promising.scan(db, self._keyring, log, self._scans.get(log), left)
                self._scans[log] = scan
                if left <= 0:
                    break
                offers[log] = promising.offer(db, self._identity.id, log, scan.readable, held)
            waiting.popleft()
            left -= LOG_BYTES
        return offers

    async def _promise(self, offers: Mapping[str, Offer]) -> None:
        me, before = self._identity, self._promised
        total = before

        def sign(db: sqlite3.Connection) -> list[Receipt]:
            nonlocal total
            total = receipts.promised_bytes(db) if before is None else before
            limit, signed = eviction.space_for_promises(db, self._budget, me.id), []
            for log, offer in offers.items():
                receipt = receipt_format.create(me, log, offer.first, offer.last, offer.block)
                made, earlier = promising.promise_for(db, receipt), receipts.promise_of(db, log)
                growth = made.bytes - (earlier.bytes if earlier else 0) if made else 0
                if made is not None and total + growth <= limit:
                    receipts.promise(db, log, made)
                    signed.append(receipt)
                    total += growth
            return signed

        await self._known.store(sign)
        if self._promised == before:
            self._promised = total
