"""The blobs that the logs held have attached, and that this node lacks.

Only so many are wanted at once, so that no author fills our memory or crowds out the others. The
rest stay in the store's index, and are drawn from it as the wanted ones arrive.
"""

import heapq
import random
import sqlite3
from collections.abc import Collection, Container, Iterable, Iterator

from ebt_node.replication.holdings import Holdings
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import attachments
from ebt_node.storage.keys import ids

MAX_OF_AN_AUTHOR = 2_000
MAX_WANTED = 20_000


class AttachedWants:
    """A set of hashes. Past a limit, the oldest give way to the newest."""

    def __init__(self, blob_store: BlobStore, store: Store, holdings: Holdings) -> None:
        self._blob_store = blob_store
        self._store = store
        self._holdings = holdings
        # Both are oldest first. A blob may be attached by several authors.
        self._authors_of: dict[bytes, set[str]] = {}
        self._of_author: dict[str, dict[bytes, None]] = {}
        # Authors with missing blobs that are not wanted now: for want of room, or for a block.
        self._waiting: dict[str, None] = {}
        self._blocked: set[str] = set()
        # By author, the blobs of new blocks. None until the first draw, which reads the store.
        self._fresh: dict[str, list[bytes]] | None = None
        self._is_loaded = self._is_due = False
        # How many wanted blobs have come since the last draw.
        self._arrived = 0

    def __contains__(self, digest: object) -> bool:
        return digest in self._authors_of

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._authors_of)

    def __len__(self) -> int:
        return len(self._authors_of)

    def on_stored(self, log: str, digests: Iterable[bytes]) -> None:
        if self._fresh is not None:
            self._fresh.setdefault(ids.author_of(log), []).extend(digests)

    async def take_in(self) -> list[bytes]:
        """Want the blobs of the blocks stored since the last call. Gives the new ones."""
        fresh, self._fresh, new = self._fresh or {}, {}, []
        for author, digests in fresh.items():
            await self._blob_store.load()
            await self._blob_store.keep(self._blob_store.carried.keys() & digests)
            # A window may have dropped their blocks already.
            new += self._add(author, await self._store.read(_attached_among, digests))
        return new

    def discard(self, digest: bytes) -> None:
        for author in list(self._authors_of.get(digest, ())):
            self._remove(digest, author)

    def on_held(self, digest: bytes) -> bool:
        """True if so many have come that it is time to `draw`."""
        self._arrived += digest in self
        self.discard(digest)
        if self._arrived >= MAX_OF_AN_AUTHOR // 2:
            self.make_due()
        return self._is_due

    def make_due(self) -> None:
        """Have the next `draw` fill the room that has been left since the last."""
        self._is_due |= bool(self._arrived and self._waiting)

    def review_blocks(self, authors: Iterable[str]) -> None:
        for author in authors:
            is_shunned = self._holdings.is_shunned(author)
            if is_shunned and author in self._of_author:
                self._blocked.add(author)
                for digest in list(self._of_author[author]):
                    self._remove(digest, author)
            elif not is_shunned and author in self._blocked:
                self._blocked.remove(author)
                self._waiting[author] = None
                self._is_due = True

    def start_over(self) -> None:
        """Let those that have been waiting take the place of those that nobody has."""
        self._is_loaded = False

    async def draw(self) -> list[bytes]:
        """Take missing blobs from the store while there is room, if that is due. Gives the new."""
        held = self._blob_store.sizes
        if not self._is_loaded:
            self._fresh, authors = {}, list[str]()
            if await self._store.read(attachments.is_in_use):
                await self._blob_store.load()
                carried = list(self._blob_store.carried)
                await self._blob_store.keep(await self._store.read(_attached_among, carried))
                logs = await self._store.read(attachments.logs_lacking, held)
                authors = list(set(map(ids.author_of, logs)))
            self._waiting = dict.fromkeys(random.sample(authors, len(authors)))
            self._authors_of, self._of_author = {}, {}
            self._is_loaded = self._is_due = True
        if not self._is_due:
            return []
        self._is_due, self._arrived, new = False, 0, []
        for author in list(self._waiting):
            if len(self) >= MAX_WANTED:
                break
            wanted = self._of_author.get(author, ())
            places = min(MAX_OF_AN_AUTHOR - len(wanted), MAX_WANTED - len(self))
            found = await self._store.read(
                _missing, self._holdings.feeds_of(author), held, set(wanted)
            )
            del self._waiting[author]
            if len(found) > places:
                self._waiting[author] = None
            new += self._add(author, found[:places])
        return new

    def _add(self, author: str, digests: Iterable[bytes]) -> list[bytes]:
        """Returns those that were not wanted before. The blob store must be loaded."""
        if self._holdings.is_shunned(author):
            self._blocked.add(author)
            return []
        new = []
        for digest in digests:
            if digest in self._blob_store.sizes:
                continue
            if digest not in self:
                new.append(digest)
            self._authors_of.setdefault(digest, set()).add(author)
            (its_own := self._of_author.setdefault(author, {}))[digest] = None
            if len(its_own) > MAX_OF_AN_AUTHOR:
                self._postpone(next(iter(its_own)), [author])
            if len(self) > MAX_WANTED:
                self._postpone(oldest := next(iter(self)), list(self._authors_of[oldest]))
        return [digest for digest in new if digest in self]

    def _postpone(self, digest: bytes, authors: Collection[str]) -> None:
        for author in authors:
            self._remove(digest, author)
            self._waiting[author] = None

    def _remove(self, digest: bytes, author: str) -> None:
        del self._of_author[author][digest]
        if not self._of_author[author]:
            del self._of_author[author]
        self._authors_of[digest].remove(author)
        if not self._authors_of[digest]:
            del self._authors_of[digest]


def _attached_among(db: sqlite3.Connection, digests: Iterable[bytes]) -> list[bytes]:
    return [digest for digest in digests if attachments.is_attached(db, digest)]


def _missing(
    db: sqlite3.Connection, logs: Iterable[str], held: Container[bytes], wanted: Container[bytes]
) -> list[bytes]:
    """A random choice of them, one more than can be wanted."""
    attached = (digest for log in logs for _, digest in attachments.of_log(db, log))
    missing = (digest for digest in attached if digest not in held and digest not in wanted)
    return heapq.nsmallest(MAX_OF_AN_AUTHOR + 1, missing, key=lambda _: random.random())
