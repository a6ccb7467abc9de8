"""Keeps the records within `disk_budget`, by dropping the farthest feeds and never an own one."""

from functools import partial

from ebt_node.errors import StorageError
from ebt_node.node.maintenance import forget
from ebt_node.node.parts import Parts
from ebt_node.node.waiting import Tasks, log
from ebt_node.storage.db.writing import Appended
from ebt_node.storage.repair import eviction


class Budget:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._ledger = parts.ledger
        self._limit = parts.config.disk_budget
        self._tasks = Tasks()
        # Never less than the truth: it misses deletions until the next count.
        self._used = 0
        self._is_bare = False
        self._is_shedding = False

    async def start(self) -> None:
        store = self._parts.store
        self._ledger.interests.set_shed(await store.read(eviction.priorities))
        if not store.writable:
            return
        await self.readmit()
        if self._limit:
            self._used = await store.read(eviction.used)
            self._ledger.on_stored.append(self._on_stored)
            self._check()
            await self.settle()

    async def readmit(self) -> None:
        """Call this when there may be more room."""
        if self._ledger.interests.shed:
            readmit = partial(eviction.readmit, budget=self._limit)
            await self._ledger.committer.submit(readmit, self._ledger.interests.set_shed)
            self._ledger.react()

    async def settle(self) -> None:
        await self._ledger.changed.until(lambda: not self._is_shedding)

    async def close(self) -> None:
        await self.settle()
        await self._tasks.close()

    def _on_stored(self, appended: Appended) -> None:
        self._used += sum([len(record.body) for record in appended.added])
        self._is_bare &= appended.feed.startswith(self._ledger.own_id)
        self._check()

    def _check(self) -> None:
        if self._used > self._limit and not (self._is_bare or self._is_shedding):
            self._is_shedding = True
            self._tasks.spawn(self._shed())

    async def _shed(self) -> None:
        try:
            while self._used > self._limit and not self._is_bare:
                wanted = dict(self._ledger.ebt.holdings.wanted)
                shed = partial(
                    eviction.shed, budget=self._limit, own_id=self._ledger.own_id, wanted=wanted
                )
                if (await self._ledger.committer.submit(shed, self._announce)).cuts:
                    await forget.release_space(self._parts)
        except StorageError as error:
            log.error("cannot keep to the disk budget: %s", error)
        finally:
            self._is_shedding = False
            self._ledger.changed.notify()

    def _announce(self, shed: eviction.Shed) -> None:
        self._used, self._is_bare = shed.used, shed.is_bare
        self._ledger.interests.set_shed(shed.priorities)
        forget.announce(self._parts, shed.cuts)
        if shed.cuts:
            feeds, farthest = len(shed.cuts), shed.cuts[0].feed
            log.warning("over the disk budget: dropped %d feeds, the first %s", feeds, farthest)
        self._ledger.react()
