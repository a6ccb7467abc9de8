"""Drops the fronts of logs from a running node, and gives the space back."""

import sqlite3
from collections.abc import Awaitable, Callable, Mapping

from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Dropped
from ebt_node.storage.db import vacuum
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import deletion
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.formats.records import Head

# Gives, for each log to trim, the sequence before which its entries go.
Choose = Callable[[sqlite3.Connection], Mapping[str, int]]


class Trimmer:
    """Trims any log, for good. Whoever calls it has decided that the entries may go."""

    def __init__(
        self,
        store: Store,
        committer: Committer,
        emit: Emit,
        delete_attachments: Callable[[], Awaitable[None]],
    ) -> None:
        self._store = store
        self._committer = committer
        self._emit = emit
        self._delete_attachments = delete_attachments

    async def drop(self, choose: Choose) -> dict[str, Head]:
        """`choose` runs in the same transaction. Returns the heads of the logs that it changed."""
        return await self.commit(lambda db: deletion.trim(db, choose(db)))

    async def commit(
        self, change: Callable[[sqlite3.Connection], list[Truncated]]
    ) -> dict[str, Head]:
        trimmed = await self._committer.submit(change, lambda logs: self._emit(Dropped(logs)))
        if trimmed:
            await self.release_space()
        return {one.feed: one.head for one in trimmed}

    async def finish_last_trim(self) -> None:
        """A process that is killed just after a trim has not given the space back."""
        if await self._store.read(vacuum.has_space_to_release):
            await self.release_space()

    async def release_space(self) -> None:
        await self._delete_attachments()
        while not await self._store.maintain(vacuum.release_space):
            pass
