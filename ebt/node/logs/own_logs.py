"""Writes to the own logs, and chooses their readers."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from ebt_node.errors import InvalidInputError
from ebt_node.node.arguments import whole_number
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.runtime import now_ms
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import appending, sharing
from ebt_node.storage.feeds.appending import Batch
from ebt_node.storage.feeds.signing import Signed
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats import logs
from ebt_node.storage.formats.attachments import AttachedFile
from ebt_node.storage.formats.messages import Entry
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# Is told whether to encrypt, and keeps the files that it gives only if a block has them by its end.
StoreFiles = Callable[[bool], AbstractAsyncContextManager[Sequence[AttachedFile]]]


class OwnLogs:
    """Does `append`, `share` and `unshare`."""

    def __init__(
        self,
        identity: Identity,
        store: Store,
        committer: Committer,
        publisher: Publisher,
        default_readers: Sequence[str],
    ) -> None:
        self._identity = identity
        self._store = store
        self._committer = committer
        self._publisher = publisher
        self.default_readers = default_readers
        # Whether each log that has been appended to is public, which never changes.
        self._is_public: dict[str, bool] = {}

    async def append(self, batch: Batch) -> Entry:
        me, log = self._identity, ids.log_key(self._identity.id, batch.name)
        if batch.expect is not None:
            whole_number("expect", batch.expect)
        if (is_public := self._is_public.get(log)) is None:
            is_public = await self._store.read(sharing.is_log_public, log)
        signed = await self._publisher.sign(
            log,
            lambda db: appending.append(db, me, batch, self.default_readers, now_ms()),
            force=batch.force,
            # What is missing of the main feed may revoke a reader.
            with_main=not is_public,
        )
        if batch.expect is None:
            last = signed.outcomes[-1].head.sequence
        else:
            last = batch.expect + len(batch.values) - 1
        block, timestamp = signed.bodies[0]
        if block and log not in self._is_public:
            self._is_public[log] = logs.envelope_of(block) is None
        if not (block and batch.files):
            return Entry(me.id, batch.name, last, timestamp, batch.values[-1])
        # After a retry, these are the files of the first try.
        attached = tuple([file.describe() for file in appending.files_in(me, batch.name, block)])
        return Entry(me.id, batch.name, last, timestamp, batch.values[-1], attached)

    async def append_with(self, batch: Batch, store_files: StoreFiles) -> Entry:
        """As `append`, with attachments, which are on disk before their entry is."""
        me = self._identity
        is_public = await self._committer.submit(lambda db: appending.will_be_public(db, me, batch))
        async with store_files(not is_public) as files:
            return await self.append(batch._replace(files=files))

    async def share(self, name: str, feeds: Sequence[str], *, from_now: bool, force: bool) -> None:
        me, log, defaults = self._identity, self._key(name, feeds), self.default_readers
        await self._sign(
            lambda db: sharing.share(
                db, me, log, feeds, now_ms(), from_now=from_now, defaults=defaults
            ),
            force,
        )

    async def unshare(self, name: str, feeds: Sequence[str], *, force: bool) -> None:
        me, log, defaults = self._identity, self._key(name, feeds), self.default_readers
        if me.id in feeds:
            raise InvalidInputError("you can always read your own log; give another's id")
        await self._sign(
            lambda db: sharing.unshare(db, me, log, feeds, now_ms(), defaults=defaults), force
        )

    def _key(self, name: str, feeds: Sequence[str]) -> str:
        if not feeds:
            raise InvalidInputError("no reader is named; give at least one feed id")
        return ids.log_key(self._identity.id, name)

    async def _sign(
        self, change: Callable[[sqlite3.Connection], list[Appended]], force: bool
    ) -> None:
        await self._publisher.sign(self._identity.id, lambda db: Signed(change(db)), force=force)
