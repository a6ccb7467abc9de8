"""Checking, explaining and mending what a node holds."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from ebt_node.errors import StorageError
from ebt_node.node.api.base import FilePath, path_of
from ebt_node.node.api.pub import Pub
from ebt_node.node.config.audience import Audience
from ebt_node.node.maintenance import backups, explain, forget, verify
from ebt_node.node.maintenance.backups import Backup
from ebt_node.node.maintenance.disk_budget import Budget
from ebt_node.node.maintenance.explain import Explanation
from ebt_node.node.maintenance.forget import Forgotten
from ebt_node.node.maintenance.forks import Fork, describe
from ebt_node.node.maintenance.restore import Restore, Restored
from ebt_node.node.maintenance.verify import Verification
from ebt_node.node.parts import Parts
from ebt_node.storage.blobs.blob_files import BlobFolder, BlobsInMemory
from ebt_node.storage.db import forks
from ebt_node.storage.keys.identity import read_secret

OnProgress = Callable[[int, int], object] | None


class Care(Pub):
    async def explain(self, feed: str, *, log: str | None = None) -> Explanation:
        """Why a feed, or one of its logs, is or is not arriving, with a reason for each peer."""
        return await explain.explain(self._parts, self._feed_key(feed, log))

    async def forks(self) -> list[Fork]:
        """The feeds and logs whose author has signed two histories, each with the proof."""
        return [describe(proof) for proof in await self._parts.store.read(forks.proofs)]

    async def verify(self, *, repair: bool = False, on_progress: OnProgress = None) -> Verification:
        """Check the file, every checksum, signature, chain, head and index in it, and every blob.

        `repair` drops what is damaged, so that it is fetched again. This works on a node that is
        not open too, and only then can it rebuild a file that SQLite calls corrupt.
        """
        if self._stack is not None or self._home is None or (repair and self._readonly):
            parts = self._writer if repair else self._parts
            checking = verify.verify_open(parts, self._shelf, repair, on_progress)
            return await self._errands.run(checking)
        return await verify.verify_closed(self._home, repair, self._wait, on_progress)

    async def backup(self, file: FilePath, *, on_progress: OnProgress = None) -> Backup:
        """Copy the store, the blobs and the settings to one file, while the node goes on.

        The secret is not in it. It replaces an older backup of this node, and refuses a path that
        holds anything which could not be made again.
        """
        parts, path = self._parts, path_of(file)
        blobs = BlobFolder(parts.home.blobs) if parts.home else await self._blobs_in_memory()
        return await self._errands.run(backups.backup(parts, blobs, path, on_progress))

    async def restore(
        self, file: FilePath, *, repair: bool = False, on_progress: OnProgress = None
    ) -> Restored:
        """Verify a backup and put it back, before the node is opened. Publishing is held.

        The present store is set aside. With `repair`, the sound part of a damaged backup is taken.
        """
        if self._stack is not None or self._home is None or self._readonly:
            raise StorageError("restore needs a home, and a node that is not open or read-only")
        secret = None if self._secret is None else read_secret(self._secret)
        present = Audience.of(self._load_settings())
        restore = Restore(self._home, path_of(file), secret, repair, present)
        return await restore.run(self._wait, on_progress)

    async def forget(self, feed: str, *, log: str | None = None) -> Forgotten:
        """Delete a feed with its logs, or one log, free the space, and end any request for it."""
        forgotten = await forget.forget(self._writer, self._feed_key(feed, log))
        await self._budget.readmit()
        return forgotten

    async def _blobs_in_memory(self) -> BlobsInMemory:
        held = BlobsInMemory()
        for digest in list(self._shelf.sizes):
            if data := await self._shelf.read(digest, 0, -1):
                held.write(digest, data)
        return held

    async def _install(self, parts: Parts, stack: AsyncExitStack) -> None:
        await super()._install(parts, stack)
        self._budget = Budget(parts)
        stack.push_async_callback(self._budget.close)
        await self._budget.start()
