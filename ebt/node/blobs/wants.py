"""The missing blobs that are attached, named by near feeds, asked for, or wanted by peers."""

import asyncio
import hashlib
import heapq
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from ebt_node.netproto.ssb.blobs import FARTHEST_WANT
from ebt_node.node.blobs.attached_wants import AttachedWants
from ebt_node.node.runtime import Signal, count_down
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import indexes
from ebt_node.storage.feeds.writing import Appended

# Old feeds name many blobs that nobody has any more. Past the limit, they take turns.
MAX_NAMED = 20_000
MAX_RELAYED = 5_000
# On the wire, a positive number is the size of a blob held. A negative one is a want, made that
# many hops away.
OWN_WANT = -1
# An attachment travels with its log, so no peer is to pass the want on, and carry it without that.
ATTACHED_WANT = FARTHEST_WANT


class Wants:
    """Knows which blobs to ask peers for, and calls `on_new` with each that joins them."""

    def __init__(
        self,
        blob_store: BlobStore,
        store: Store,
        holdings: Holdings,
        graph: FollowGraph,
        hops: int,
        on_new: Callable[[dict[bytes, int]], object],
    ) -> None:
        """The blobs that feeds within `hops` name are wanted."""
        self._blob_store = blob_store
        self._store = store
        self._holdings = holdings
        self._graph = graph
        self._hops = hops
        self._on_new = on_new
        # Oldest first.
        self._named: dict[bytes, None] = {}
        self._asked: Counter[bytes] = Counter()
        self.attached = AttachedWants(blob_store, store, holdings)
        # Goes up whenever attachments that had been waiting for room join the wants.
        self.draws = 0
        # The number that we pass each on with, and how many peers want it.
        self.relayed: dict[bytes, int] = {}
        self._relayers: Counter[bytes] = Counter()
        # Why the last try at a blob that is being asked for failed.
        self.failures: dict[bytes, str] = {}
        self.changed = Signal()

        # Set when `update` may have something to do.
        self.stale = asyncio.Event()
        self._updating = asyncio.Lock()
        # The feeds whose stored messages have been looked through; None before the first update.
        self._near: set[str] | None = None
        self._fresh: dict[bytes, None] = {}
        # The feeds that have come near, or ceased to be, since the last update.
        self._moved: set[str] = set()

    def __contains__(self, digest: bytes) -> bool:
        return self.is_own(digest) or digest in self.relayed

    def __bool__(self) -> bool:
        return bool(self._named or self._asked or self.attached or self.relayed)

    def is_own(self, digest: bytes) -> bool:
        return digest in self._named or digest in self._asked or digest in self.attached

    def own(self) -> list[bytes]:
        return list(dict.fromkeys([*self._asked, *self.attached, *reversed(self._named)]))

    def number(self, digest: bytes) -> int:
        """What one of our own wants is told with."""
        return OWN_WANT if digest in self._named or digest in self._asked else ATTACHED_WANT

    def fingerprint(self) -> bytes:
        return hashlib.sha256(b"".join(sorted(self.own()))).digest()

    @contextmanager
    def asking(self, digest: bytes) -> Iterator[None]:
        self._asked[digest] += 1
        self._on_new({digest: OWN_WANT})
        try:
            yield
        finally:
            count_down(self._asked, digest)
            if digest not in self._asked:
                self.failures.pop(digest, None)

    def failed(self, digest: bytes, cause: str) -> None:
        if digest in self._asked:
            self.failures[digest] = cause
            self.changed.notify()

    def relay(self, digest: bytes, number: int) -> bool:
        """Want a blob for a peer, until `release`. False if it is not taken on."""
        if digest in self.relayed:
            self._relayers[digest] += 1
        elif digest in self or len(self.relayed) >= MAX_RELAYED:
            return False
        else:
            self.relayed[digest], self._relayers[digest] = number, 1
            self._on_new({digest: number})
        return True

    def release(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            count_down(self._relayers, digest)
            if digest not in self._relayers:
                self.relayed.pop(digest, None)

    def start_over(self) -> None:
        self._near = None
        self.attached.start_over()

    async def update(self) -> None:
        """Take in what has been stored, and who is followed now."""
        async with self._updating:
            self.stale.clear()
            if self._near is None or self._moved:
                await self._review_feeds()
            if self._fresh:
                await self._blob_store.load()
                fresh, self._fresh = self._fresh, {}
                await self._blob_store.keep(fresh.keys() & self._blob_store.carried.keys())
                self._add(fresh)
            await self._update_attached()

    def on_stored(self, run: Appended) -> None:
        if run.attached:
            self.attached.on_stored(run.feed, run.attached)
            self.stale.set()
        if not run.indexed.blobs or self._near is None or not self._is_near(run.feed):
            return
        if len(self._fresh) < MAX_NAMED:
            self._fresh |= dict.fromkeys(run.indexed.blobs)
            self.stale.set()

    def on_reviewed(self, authors: Collection[str]) -> None:
        self.attached.review_blocks(authors)
        if self._near is not None:
            self._moved.update(one for one in authors if self._is_near(one) != (one in self._near))
        self.stale.set()

    def on_unattached(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self.attached.discard(digest)

    def on_held(self, digest: bytes) -> None:
        if self.attached.on_held(digest):
            self.stale.set()
        self._named.pop(digest, None)
        self.relayed.pop(digest, None)
        self.changed.notify()

    async def _update_attached(self) -> None:
        if new := await self.attached.draw():
            self.draws += 1
        new += await self.attached.take_in()
        if new:
            self._on_new({digest: self.number(digest) for digest in new if digest in self.attached})

    async def _review_feeds(self) -> None:
        """Only a feed that named blobs and is near no more makes us look at all the others."""
        moved, self._moved = self._moved, set()
        feeds, afresh = set(filter(self._is_near, moved)), self._near is None
        if self._near is not None:
            self._near |= feeds
            self._near -= (gone := moved - feeds)
            if gone and (self._named or self._fresh):
                afresh = await self._store.read(partial(_names_any, feeds=gone))
        if afresh:
            feeds = set(filter(self._is_near, self._graph.distances))
            self._near = set(feeds)
            self._fresh = {}  # The store has them too, and their authors may be near no more.
        found: list[bytes] = []
        names_any = bool(feeds) and await self._store.read(partial(_names_any, feeds=feeds))
        if names_any:
            await self._blob_store.load()
            found = await self._store.read(_sample_missing, feeds, self._blob_store.sizes)
            if carried := set(self._blob_store.carried):
                await self._blob_store.keep(await self._store.read(_named_among, feeds, carried))
        if afresh:
            self._named = {digest: None for digest in found if digest in self._named}
        self._add(found)

    def _add(self, digests: Iterable[bytes]) -> None:
        held = self._blob_store.sizes
        new = {
            digest: OWN_WANT
            for digest in digests
            if digest not in held and digest not in self._named
        }
        self._named |= dict.fromkeys(new)
        if len(self._named) > MAX_NAMED:
            self._named = dict.fromkeys(list(self._named)[-MAX_NAMED:])
            new = {digest: OWN_WANT for digest in new if digest in self._named}
        if new:
            self._on_new(new)

    def _is_near(self, feed: str) -> bool:
        is_shunned = self._holdings.is_shunned(feed)
        return 0 <= self._graph.distances.get(feed, -1) <= self._hops and not is_shunned


def _names_any(db: sqlite3.Connection, feeds: Collection[str]) -> bool:
    return any(indexes.blobs_named_by(db, feeds))


def _named_among(db: sqlite3.Connection, feeds: Collection[str], these: set[bytes]) -> set[bytes]:
    return these.intersection(indexes.blobs_named_by(db, feeds))


def _sample_missing(
    db: sqlite3.Connection, feeds: Collection[str], held: Collection[bytes]
) -> list[bytes]:
    missing = (digest for digest in indexes.blobs_named_by(db, feeds) if digest not in held)
    shuffle = int.from_bytes(os.urandom(32))
    return heapq.nsmallest(MAX_NAMED, missing, key=lambda digest: int.from_bytes(digest) ^ shuffle)
