"""Joins the blobs held, the blobs wanted and the peers."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ebt_node.config.settings import PubSettings
from ebt_node.errors import InvalidInputError, NetworkError, NotFoundError, StorageError
from ebt_node.netproto.ssb.blobs import blob_id, parse_blob_id
from ebt_node.node.arguments import blob_bytes
from ebt_node.node.blobs.exchange import Exchange, cut_short
from ebt_node.node.blobs.fetching import Downloads
from ebt_node.node.blobs.survey import Surveyor
from ebt_node.node.blobs.wants import Wants
from ebt_node.node.events import Event
from ebt_node.node.feeds.events import AuthorsReviewed, Stored
from ebt_node.node.peers.ssb import SsbConnected, SsbDisconnected, SsbPeer
from ebt_node.node.runtime import Tasks, log
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.blobs.blob_store import BlobStore, digest_of
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store

# Wants are drawn from the store again, and said again to every peer.
REPEAT_SECONDS = 6 * 3600.0
# After one peer has failed to supply a blob that is asked for, how long the others get to offer.
GRACE_SECONDS = 2.0
# The least time between two updates of the wants.
UPDATE_SECONDS = 0.1
# How often a peer that is supplying blobs is asked for the attachments that are still missing.
ASK_AGAIN_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class BlobAdded(Event):
    """A blob is on disk, by whatever way it came."""

    digest: bytes


class Blobs:
    """Adds, gets and removes blobs for the owner, and runs an exchange with each peer."""

    def __init__(
        self,
        blob_store: BlobStore,
        settings: PubSettings,
        store: Store,
        committer: Committer,
        holdings: Holdings,
        graph: FollowGraph,
        free_space: Callable[[int], Awaitable[None]],
    ) -> None:
        self._blob_store = blob_store
        self._is_writable = store.writable
        self._wants = wants = Wants(
            blob_store, store, holdings, graph, settings.blob_hops, self._tell
        )
        self._downloads = Downloads(free_space)
        self._new_exchange = partial(
            Exchange,
            blob_store=blob_store,
            wants=wants,
            downloads=self._downloads,
            fetched_feeds=holdings.wanted,
            new_surveyor=partial(
                Surveyor, blob_store=blob_store, wants=wants, store=store, committer=committer
            ),
            relays_wants=settings.relay_wants,
        )
        self._exchanges: dict[SsbPeer, Exchange] = {}
        self._tasks = Tasks()
        self._closed = False

    async def add(self, data: bytes) -> str:
        data, largest = blob_bytes(data), self._blob_store.max_blob_bytes
        if len(data) > largest:
            raise InvalidInputError(
                f"the blob is larger than {largest} bytes; make it smaller,"
                " or raise pub.max_blob_bytes here and at your peers"
            )
        digest = await digest_of(data)
        await self._blob_store.put(digest, data)
        return blob_id(digest)

    async def get(self, id: str, timeout: float) -> bytes:
        """With a `timeout` of 0, no peer is asked."""
        digest = parse_blob_id(id)
        data = await self._blob_store.read_whole(digest, remove_if_damaged=self._is_writable)
        if data is None and timeout:
            await self._fetch(digest, timeout)
            data = await self._blob_store.read_whole(digest, remove_if_damaged=True)
        if data is None:
            raise NotFoundError(
                f"{blob_id(digest)} is not held; ask again while connected to a peer that has it"
            )
        if self._is_writable:
            await self._blob_store.keep([digest])
        return data

    async def want(self, digest: bytes) -> None:
        """Wait until a blob is held, for however long, and read none of it."""
        await self._blob_store.load()
        if digest not in self._blob_store.sizes:
            await self._fetch(digest, math.inf)
        await self._blob_store.keep([digest])

    async def remove(self, id: str) -> None:
        digest = parse_blob_id(id)
        if await self._blob_store.read(digest, 0, 0) is None:
            raise NotFoundError(f"{blob_id(digest)} is not held, so there is nothing to remove")
        await self._blob_store.remove(digest, on_request=True)

    def on_connected(self, event: SsbConnected) -> None:
        exchange = self._exchanges[event.peer] = self._new_exchange(event.peer)
        if not self._tasks:  # The wants are not worked out until a peer connects.
            self._tasks.spawn(self._keep_wants_current())
            self._tasks.spawn(self._repeat_wants())
            self._tasks.spawn(self._ask_for_attachments())
        if self._wants:
            exchange.tell_wants({})

    def on_disconnected(self, event: SsbDisconnected) -> None:
        self._exchanges.pop(event.peer).leave()

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            self._wants.on_stored(run)

    def on_reviewed(self, event: AuthorsReviewed) -> None:
        self._wants.on_reviewed(event.authors)

    def on_unattached(self, digests: Iterable[bytes]) -> None:
        self._wants.on_unattached(digests)

    def on_added(self, event: BlobAdded) -> None:
        self._wants.on_held(event.digest)
        for exchange in self._exchanges.values():
            exchange.tell_held(event.digest)

    async def settle(self, peer: SsbPeer) -> None:
        """Raises if either side lacks a blob that it wants and that the other has offered."""
        try:
            await self._settle(peer)
        except NetworkError:
            # A connection that crossed with this one may have taken its place.
            others = (one for one in self._exchanges if one.id == peer.id and one is not peer)
            if not peer.connection.closed or (successor := next(others, None)) is None:
                raise
            await self.settle(successor)

    def warnings(self) -> list[str]:
        if self._downloads.complaint is None:
            return []
        shortage = self._blob_store.shortage(self._blob_store.max_blob_bytes)
        return [f"not all blobs are fetched: {shortage}"] if shortage else []

    async def close(self) -> None:
        self._closed = True
        self._wants.changed.notify()
        await self._tasks.close()
        await self._blob_store.close()

    async def _fetch(self, digest: bytes, timeout: float) -> None:
        await self._blob_store.load()
        wants, held = self._wants, self._blob_store.sizes

        def is_over() -> bool:
            return digest in held or self._closed

        with wants.asking(digest):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await wants.changed.until(lambda: is_over() or digest in wants.failures)
                    while not await wants.changed.within(GRACE_SECONDS, is_over):
                        if digest not in self._downloads.running:
                            break
            if digest in held:
                return
            if self._closed:
                raise StorageError(f"{blob_id(digest)} was not fetched: the node is closed")
            late = f"no peer supplied it in {timeout:g} s; connect to one that has it"
            cause = wants.failures.get(digest, late)
            raise NotFoundError(f"{blob_id(digest)} was not fetched: {cause}")

    async def _settle(self, peer: SsbPeer) -> None:
        if peer in self._exchanges:
            await self._exchanges[peer].settle()
            return
        await self._wants.update()
        await self._blob_store.load()
        if self._wants.own() or self._blob_store.bytes:
            raise cut_short(peer)

    async def _keep_wants_current(self) -> None:
        while True:
            try:
                await self._wants.update()
            except StorageError as error:
                log.warning("blobs are not being fetched: %s", error)
            await asyncio.sleep(UPDATE_SECONDS)
            await self._wants.stale.wait()

    async def _repeat_wants(self) -> None:
        while True:
            await asyncio.sleep(REPEAT_SECONDS)
            self._wants.start_over()
            with contextlib.suppress(StorageError):
                await self._wants.update()
            for exchange in self._exchanges.values():
                exchange.repeat_wants()

    async def _ask_for_attachments(self) -> None:
        while True:
            await asyncio.sleep(ASK_AGAIN_SECONDS)
            self._wants.attached.make_due()
            self._wants.stale.set()
            for exchange in self._exchanges.values() if self._wants.attached else ():
                exchange.ask_again()

    def _tell(self, wants: dict[bytes, int]) -> None:
        for exchange in self._exchanges.values():
            exchange.tell_wants(wants)
