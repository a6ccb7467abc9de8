"""What the node holds, and all that must learn of it when that changes."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

from ebt_node.node.config import Config
from ebt_node.node.feeds import interests
from ebt_node.node.feeds.committer import Committer
from ebt_node.node.feeds.recent import Recent
from ebt_node.node.waiting import Signal
from ebt_node.replication.core import Ebt
from ebt_node.storage import forks, ids, peers, reading
from ebt_node.storage.records import Head
from ebt_node.storage.store import Store
from ebt_node.storage.verifiers import Verifiers
from ebt_node.storage.writing import Appended


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Ledger:
    def __init__(
        self,
        own_id: str,
        store: Store,
        config: Config,
        heads: dict[str, Head],
        stored: interests.Remembered,
    ) -> None:
        self.own_id = own_id
        self.store = store
        self.now = asyncio.get_running_loop().time
        self.committer = Committer(store)
        self.ebt = Ebt(own_id, heads, config.replication, ids.author_of)
        self.interests = interests.Interests(self.ebt, stored, config.hops, config.logs, self.now)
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
        self.splits: dict[str, int] = {}
        self.appends = 0
        self.closed = False
        self.recent = Recent()

    @classmethod
    async def open(cls, own_id: str, store: Store, config: Config) -> Self:
        def load(db: sqlite3.Connection) -> tuple[dict[str, Head], interests.Remembered]:
            return reading.heads(db), interests.remembered(db)

        loaded, splits = await store.read(load), await store.read(forks.splits)
        ledger = cls(own_id, store, config, *loaded)
        ledger.splits = splits
        return ledger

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
                self.interests.heard(appended.feed, appended.said)
                self.ebt.stored(appended.feed, appended.head, now)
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
