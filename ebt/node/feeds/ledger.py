"""What the node holds, and all that must learn of it when that changes."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, Self

from ebt_node.node.config.settings import Config
from ebt_node.node.feeds import scheduler, withholding
from ebt_node.node.feeds.own_contacts import MAX_UNINDEXED, OwnContacts
from ebt_node.node.feeds.recent import Recent
from ebt_node.node.waiting import Signal
from ebt_node.replication.core import Ebt
from ebt_node.storage.db import forks, imported, peers, private_contacts, reading
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.db.writing import Appended
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from ebt_node.storage.keys.verifiers import Verifiers


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Loaded(NamedTuple):
    """What a node reads from its store as it starts."""

    heads: dict[str, Head]
    remembered: scheduler.Remembered
    private_edges: dict[str, int]
    # Own messages that were looked through for those, since they lie beyond their index.
    unindexed: int
    imported: set[str]
    splits: dict[str, int]
    data_version: int


def _load(db: sqlite3.Connection, identity: Identity) -> Loaded:
    return Loaded(
        heads=reading.heads(db),
        remembered=scheduler.remembered(db),
        private_edges=private_contacts.edges(db, identity),
        unindexed=reading.head(db, identity.id).sequence - private_contacts.indexed_to(db),
        imported=imported.load(db),
        splits=forks.splits(db),
        data_version=reading.data_version(db),
    )


class Ledger:
    def __init__(self, identity: Identity, store: Store, config: Config, loaded: Loaded) -> None:
        self.own_id = identity.id
        self.store = store
        self.now = asyncio.get_running_loop().time
        self.committer = Committer(store)
        self.ebt = Ebt(self.own_id, loaded.heads, config.replication, ids.author_of)
        self.withholding = withholding.Withholding(
            self.ebt, loaded.imported, self.committer, self.now
        )
        public_edges = loaded.remembered.edges.get(self.own_id, {})
        own_contacts = OwnContacts(identity, public_edges, loaded.private_edges, self.committer)
        if store.writable and loaded.unindexed > (0 if loaded.private_edges else MAX_UNINDEXED):
            own_contacts.update_index()
        self.interests = scheduler.Interests(
            self.ebt,
            loaded.remembered,
            own_contacts,
            self.withholding,
            config.hops,
            config.logs,
            self.now,
        )
        # A read-only node learns of no commit after this one.
        self.data_version = loaded.data_version
        self.verifiers = Verifiers()
        # Fires after anything that the replicator, or a reader, may care about.
        self.changed = Signal()
        # Called first, in this order, whenever `changed` fires.
        self.reactions: list[Callable[[], object]] = []
        # Called for each run that was committed and that we did not sign here.
        self.on_received: list[Callable[[Appended], object]] = []
        # Called after those, for each run that was committed, whoever signed it.
        self.on_stored: list[Callable[[Appended], object]] = []
        # Where each forked feed is known to differ.
        self.splits = loaded.splits
        self.appends = 0
        self.closed = False
        self.recent = Recent()

    @classmethod
    async def open(cls, identity: Identity, store: Store, config: Config) -> Self:
        return cls(identity, store, config, await store.read(_load, identity))

    async def close(self) -> None:
        await self.committer.close()
        self.verifiers.shutdown(cancel_futures=True)
        self.closed = True
        self.changed.notify()

    def announce(self, outcomes: Iterable[Appended], *, signed_here: bool = False) -> None:
        """Make committed runs known. Nothing is announced, sent or shown before this."""
        now = self.now()
        for appended in outcomes:
            if appended.added:
                self.appends += 1
                self.recent.remember(appended)
                self.interests.heard(appended)
                self.ebt.stored(appended.feed, appended.head, now)
                if appended.imported:
                    self.withholding.on_imported(ids.author_of(appended.feed))
            if not signed_here:
                for listener in self.on_received:
                    listener(appended)
            for listener in self.on_stored if appended.added else ():
                listener(appended)
            if (fork := appended.fork) is not None:
                self.splits[fork.feed] = min(
                    fork.sequence, self.splits.get(fork.feed, fork.sequence)
                )
        self.react()

    def cut(self, feed: str, head: Head) -> None:
        """Part or all of a feed was deleted."""
        self.recent.drop(feed)
        self.ebt.stored(feed, head, self.now())

    def note_error(self, peer: str, feed: str | None, error: object) -> None:
        """Kept for `explain`. With no feed, the error is the connection's."""
        note = partial(peers.note_error, peer=peer, feed=feed, error=str(error), at=time.time())
        self.committer.submit(note).add_done_callback(asyncio.Future.exception)

    def react(self) -> None:
        for reaction in self.reactions:
            reaction()
        self.changed.notify()
