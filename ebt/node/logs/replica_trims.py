"""Obeys `trim --everywhere`: drops what authors have trimmed, as their messages arrive."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import StorageError
from ebt_node.node.feeds.events import Stored
from ebt_node.node.logs.trimmer import Trimmer
from ebt_node.node.runtime import Tasks, log
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import reading, receiving, signed_trims
from ebt_node.storage.feeds.signed_trims import Honours
from ebt_node.storage.keys import ids


@dataclass(frozen=True, slots=True)
class TrimPolicy:
    """Whose trims this node obeys."""

    holdings: Holdings
    despite_receipts: bool

    def honours(self, db: sqlite3.Connection, log: str) -> bool:
        holdings, author = self.holdings, ids.author_of(log)
        if holdings.is_blocked(author) or author in holdings.members.revoked:
            return False
        return self.despite_receipts or receiving.honours_by_default(db, log)


class ReplicaTrims:
    """Drops the entries that are held when a trim comes. `receiving` refuses those that follow."""

    def __init__(self, own_id: str, store: Store, trimmer: Trimmer, honours: Honours) -> None:
        self._own_id = own_id
        self._store = store
        self._trimmer = trimmer
        self._honours = honours
        self._tasks = Tasks()

    async def start(self) -> None:
        """A crash, a load by the pipeline or a change of the settings may have left some undone."""
        if logs := await self._store.read(signed_trims.not_yet_applied):
            await self._apply(logs)

    def on_stored(self, event: Stored) -> None:
        logs = {signed.trim.log for run in event.runs for signed in run.indexed.trims}
        if logs and not event.signed_here:
            self._tasks.spawn(self._apply(logs))

    async def settle(self) -> None:
        """Wait until the trims that have been stored so far are carried out."""
        await self._tasks.wait()

    async def close(self) -> None:
        await self.settle()
        await self._tasks.close()

    async def _apply(self, logs: Iterable[str]) -> None:
        try:
            await self._trimmer.drop(partial(self._choose, logs=logs))
        except StorageError as error:
            log.error("cannot drop entries that their author has trimmed: %s", error)

    def _choose(self, db: sqlite3.Connection, logs: Iterable[str]) -> dict[str, int]:
        befores = {}
        for key in logs:
            signed = signed_trims.of_log(db, key)
            if signed is not None and self._honours(db, key):
                # An own log may be the only copy, so a trim that does not fit it drops nothing.
                is_own = ids.author_of(key) == self._own_id
                with suppress(reading.DamagedRecordError):
                    befores[key] = signed_trims.held_before(db, signed, only_proved=is_own)
        return befores
