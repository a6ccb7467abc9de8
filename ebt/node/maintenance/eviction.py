"""Deletes feeds from a running node: those that the owner forgets, and those over the budget."""

import sqlite3
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import InvalidInputError, NotFoundError, StorageError
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Dropped, Evicted, Stored
from ebt_node.node.runtime import Signal, Tasks, log
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db import vacuum
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import deletion, eviction, reading
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.keys import ids


@dataclass(frozen=True, slots=True)
class Forgotten:
    """What `forget` deleted."""

    # The feed and the logs that were deleted, their messages and entries, and the bytes of those.
    feeds: list[str]
    messages: int
    bytes: int
    # It is still within the hops, or its log still matches a pattern, so it will be fetched again.
    wanted: bool
    # The blobs that went with them, and the bytes of those.
    blobs: int = 0
    blob_bytes: int = 0


class Eviction:
    """Keeps the records within `disk_budget`, by dropping the farthest feeds and no own one."""

    def __init__(
        self,
        budget: int,
        store: Store,
        committer: Committer,
        holdings: Holdings,
        until_chosen: Callable[[], Awaitable[None]],
        emit: Emit,
    ) -> None:
        """A `budget` of 0 is no limit. `until_chosen` waits until the wanted feeds are known."""
        self._budget = budget
        self._store = store
        self._committer = committer
        self._holdings = holdings
        self._until_chosen = until_chosen
        self._emit = emit
        self._tasks = Tasks()
        # Never less than the truth: it misses deletions until the next count.
        self._used = 0
        self._has_only_own_feeds = False
        self._is_evicting = False
        self._done = Signal()

    async def start(self) -> None:
        await self._readmit()
        if self._budget:
            self._used = await self._store.read(eviction.used)
            self._check()
            await self.settle()

    async def forget(self, key: str) -> Forgotten:
        """Delete a log, or a main feed with its logs, since it says whom their author blocks."""
        if ids.author_of(key) == self._holdings.own_id:
            raise InvalidInputError(
                "that is your own feed, and signing again from its start would fork it;"
                " name another"
            )
        feeds, messages, size = await self._committer.submit(
            partial(_forget, key=key), lambda gone: self._emit(Dropped(gone[0], forgotten=True))
        )
        await self._release_space()
        await self._readmit()
        return Forgotten(
            [truncated.feed for truncated in feeds], messages, size, key in self._holdings.wanted
        )

    def on_stored(self, event: Stored) -> None:
        for run in event.runs if self._budget else ():
            if run.added:
                self._used += sum([len(record.body) for record in run.added])
                self._has_only_own_feeds &= run.feed.startswith(self._holdings.own_id)
                self._check()

    async def settle(self) -> None:
        """Wait until what is over the budget now has gone."""
        await self._done.until(lambda: not self._is_evicting)

    async def close(self) -> None:
        await self.settle()
        await self._tasks.close()

    async def _readmit(self) -> None:
        if await self._store.read(eviction.priorities):
            readmit = partial(eviction.readmit, budget=self._budget)
            await self._committer.submit(readmit, lambda rest: self._emit(Evicted(rest)))

    def _is_over(self) -> bool:
        return self._used > self._budget and not self._has_only_own_feeds

    def _check(self) -> None:
        if self._is_over() and not self._is_evicting:
            self._is_evicting = True
            self._tasks.spawn(self._evict())

    async def _evict(self) -> None:
        try:
            while self._is_over():
                await self._until_chosen()
                own_id, wanted = self._holdings.own_id, self._holdings.wanted.copy()
                evict = partial(eviction.evict, budget=self._budget, own_id=own_id, wanted=wanted)
                if (await self._committer.submit(evict, self._report)).dropped:
                    await self._release_space()
        except StorageError as error:
            log.error("cannot keep to the disk budget: %s", error)
        finally:
            self._is_evicting = False
            self._done.notify()

    def _report(self, outcome: eviction.Evicted) -> None:
        self._used, self._has_only_own_feeds = outcome.used, outcome.only_own_left
        self._emit(Evicted(outcome.priorities))
        self._emit(Dropped(outcome.dropped))
        if outcome.dropped:
            feeds, farthest = len(outcome.dropped), outcome.dropped[0].feed
            log.warning("over the disk budget: dropped %d feeds, the first %s", feeds, farthest)

    async def _release_space(self) -> None:
        while not await self._store.maintain(vacuum.release_space):
            pass


def _forget(db: sqlite3.Connection, key: str) -> tuple[list[Truncated], int, int]:
    """Returns what was deleted, and the messages and bytes that went with them."""
    rows = db.execute(
        "SELECT key, bytes FROM feeds WHERE key BETWEEN ? AND ? AND (sequence > 0 OR requested)",
        ids.key_range(key) if ids.is_main_feed(key) else (key, key),
    )
    if not (sizes := dict(rows)):
        raise NotFoundError(f"nothing of {key} is held; see `ebt-node clock` for what is")
    messages = sum(reading.head(db, feed).messages for feed in sizes)
    return deletion.forget(db, sizes), messages, sum(sizes.values())
