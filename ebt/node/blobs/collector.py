"""Deletes the blobs that nothing held names: after a trim, with `forget`, and on `blob gc`."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from ebt_node.errors import StorageError
from ebt_node.netproto.ssb.blobs import blob_id
from ebt_node.node.feeds.events import Committed, Stored
from ebt_node.node.runtime import Tasks, count_down, log
from ebt_node.storage.blobs.blob_files import Hold
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store, to_the_end
from ebt_node.storage.feeds import attachments, indexes, mentions, reading
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# How many blobs are judged in one commit, and how many records are read at once.
BATCH = 500
# The least time between two looks for blobs that were released.
SWEEP_SECONDS = 0.2

Result = TypeVar("Result")
Reason = Literal["added", "attached", "named", "carried", "unused"]


@dataclass(frozen=True, slots=True)
class BlobInfo:
    """A blob that is held, and why."""

    id: str
    size: int
    # `blob gc` deletes those that are "carried" for a peer, or "unused".
    reason: Reason


@dataclass(frozen=True, slots=True)
class Collected:
    """How many blobs were deleted, and their bytes."""

    blobs: int
    bytes: int


class Collector:
    """Says why each blob is held, and deletes those that have no reason left."""

    def __init__(
        self,
        blob_store: BlobStore,
        store: Store,
        committer: Committer,
        identity: Identity,
        keyring: Keyring,
        on_unattached: Callable[[Collection[bytes]], object],
    ) -> None:
        """`on_unattached` hears of the blobs that no block has any more, before they go."""
        self._blob_store = blob_store
        self._store = store
        self._committer = committer
        self._mentions_in = partial(mentions.blobs_in, identity=identity, keyring=keyring)
        self._on_unattached = on_unattached
        # The blobs of appends that are under way.
        self._pinned: Counter[bytes] = Counter()
        self._sweeping = asyncio.Lock()
        # A store with no attachments is never looked at.
        self._is_in_use = False
        self._may_have_released = asyncio.Event()
        self._tasks = Tasks()

    async def start(self) -> None:
        """Finish what an upgrade or a crash has left."""
        if not await self._store.read(attachments.is_complete):
            await self._committer.submit(attachments.catch_up)
        if await self._store.read(attachments.is_in_use):
            self._begin_sweeping()

    async def listing(self) -> list[BlobInfo]:
        """Sorted by id."""
        sizes, holds = await self._blob_store.inventory()
        reasons = await self._reasons(holds)
        found = [
            BlobInfo(blob_id(digest), size, reasons.get(digest, "added"))
            for digest, size in sizes.items()
        ]
        return sorted(found, key=lambda blob: blob.id)

    async def collect(self, *, dry_run: bool) -> Collected:
        sizes, holds = await self._blob_store.inventory()
        unused = _unused(await self._reasons(holds))
        if dry_run:
            return Collected(len(unused), sum(sizes[digest] for digest in unused))
        return await self._delete(unused)

    async def after(
        self, forget: Callable[[], Awaitable[Result]], key: str
    ) -> tuple[Result, Collected]:
        """Call `forget`, which deletes a feed or a log, and then delete the blobs that it named."""
        async with self._sweeping:
            _, holds = await self._blob_store.inventory()
            named = await self._named_by(key) if holds else set()
            result = await forget()
            reasons = await self._reasons({one: holds[one] for one in named & holds.keys()})
            collected = await self._delete(_unused(reasons))
            await self._sweep(spare=reasons)
        return result, collected

    async def pin(self, digest: bytes) -> None:
        """Before an append writes a blob. Unless a block has it by `unpin`, or a crash, it goes."""
        self._pinned[digest] += 1
        self._begin_sweeping()
        await self._committer.submit(partial(attachments.add_released, digests=[digest]))

    async def unpin(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            count_down(self._pinned, digest)
        await self.sweep()

    async def sweep(self) -> None:
        """Delete the released blobs, but for those that a block or a public message still has."""
        if self._is_in_use:
            try:
                async with self._sweeping:
                    await self._sweep()
            except StorageError as error:
                log.warning("the attachments of trimmed entries are not deleted yet: %s", error)

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if run.attached:
                self._begin_sweeping()

    def on_committed(self, _: Committed) -> None:
        self._may_have_released.set()

    async def close(self) -> None:
        await self._tasks.close()
        await self.sweep()

    def _begin_sweeping(self) -> None:
        if not self._is_in_use:
            self._is_in_use = True
            self._tasks.spawn(self._keep_sweeping())

    async def _keep_sweeping(self) -> None:
        while True:
            self._may_have_released.clear()
            await self.sweep()
            await asyncio.sleep(SWEEP_SECONDS)
            await self._may_have_released.wait()

    async def _sweep(self, spare: Container[bytes] = ()) -> None:
        after = 0
        while page := await self._store.read(attachments.released, after, BATCH):
            after = max(page)
            rows = {row: digest for row, digest in page.items() if digest not in self._pinned}
            if unattached := await self._store.read(_unattached, rows.values()):
                self._on_unattached(unattached)
                await self._delete([digest for digest in unattached if digest not in spare])
            # One that was pinned meanwhile keeps its row, for its append may fail.
            if done := [row for row, digest in rows.items() if digest not in self._pinned]:
                await self._committer.submit(partial(attachments.remove_released, rows=done))

    async def _delete(self, digests: Sequence[bytes]) -> Collected:
        sizes: list[int] = []
        for at in range(0, len(digests), BATCH):
            sizes += await to_the_end(self._delete_batch(digests[at : at + BATCH]))
        return Collected(len(sizes), sum(sizes))

    async def _delete_batch(self, digests: Sequence[bytes]) -> list[int]:
        async with self._blob_store.collecting() as (discard, sizes):
            unpinned = [digest for digest in digests if digest not in self._pinned]
            # The last check is a commit's. So a block that is stored before it keeps its blob, and
            # one that is stored after it finds the blob missing, and has it fetched.
            await self._committer.submit(partial(_unindexed, digests=unpinned), discard)
        return sizes

    async def _reasons(self, holds: Mapping[bytes, Hold]) -> dict[bytes, Reason]:
        reasons = await self._store.read(_indexed_reasons, holds)
        if unused := set(_unused(reasons)):
            after = 0
            while unused and (
                page := await self._store.read(reading.page_of_arrivals, after, BATCH)
            ):
                after = page[-1].arrival
                named = unused & await self._store.read(self._mentions_in, page)
                reasons.update(dict.fromkeys(named, "named"))
                unused -= named
        return reasons

    async def _named_by(self, key: str) -> set[bytes]:
        """The blobs that a log, or a main feed and its logs, name in any way."""
        named = await self._store.read(lambda db: set(indexes.blobs_named_by(db, [key])))
        for feed in await self._store.read(reading.heads):
            if key in (feed, ids.author_of(feed)):
                named |= await self._store.read(_attached_to, feed)
                start = 1
                while page := await self._store.read(reading.page, feed, start, BATCH):
                    start = page[-1].last + 1
                    named |= await self._store.read(self._mentions_in, page)
        return named


def _unused(reasons: Mapping[bytes, Reason]) -> list[bytes]:
    return [digest for digest, reason in reasons.items() if reason in ("carried", "unused")]


def _indexed_reasons(db: sqlite3.Connection, holds: Mapping[bytes, Hold]) -> dict[bytes, Reason]:
    def reason(digest: bytes) -> Reason:
        if attachments.is_attached(db, digest):
            return "attached"
        if indexes.is_blob_named(db, digest):
            return "named"
        return "carried" if holds[digest] is Hold.CARRIED else "unused"

    return {digest: reason(digest) for digest in holds}


def _attached_to(db: sqlite3.Connection, log: str) -> set[bytes]:
    return {digest for _, digest in attachments.of_log(db, log)}


def _unattached(db: sqlite3.Connection, digests: Iterable[bytes]) -> list[bytes]:
    return [digest for digest in digests if not attachments.is_attached(db, digest)]


def _unindexed(db: sqlite3.Connection, digests: Iterable[bytes]) -> list[bytes]:
    return [one for one in _unattached(db, digests) if not indexes.is_blob_named(db, one)]
