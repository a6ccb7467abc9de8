"""Joins the blobs held, the blobs wanted and the peers."""

import asyncio
import contextlib

from ebt_node.errors import NetworkError, NotFoundError, StorageError
from ebt_node.netproto.ssb.blobs import blob_id
from ebt_node.node.blobs.blob_store import Shelf
from ebt_node.node.blobs.exchange import Exchange, cut_short
from ebt_node.node.blobs.fetching import Downloads
from ebt_node.node.blobs.wants import Wants
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.peer import Peer
from ebt_node.node.waiting import Tasks, log

# Wants are drawn from the store again, and said again to every peer.
REPEAT_SECONDS = 6 * 3600.0
# After one peer has failed to supply a blob that is asked for, how long the others get to offer.
GRACE_SECONDS = 2.0
# The least time between two updates of the wants.
UPDATE_SECONDS = 0.1


class Blobs:
    def __init__(self, ledger: Ledger, shelf: Shelf) -> None:
        self._ledger = ledger
        self._shelf = shelf
        self._wants = Wants(ledger, shelf)
        self._downloads = Downloads()
        self._exchanges: dict[Peer, Exchange] = {}
        self._tasks = Tasks()
        self._closed = False
        self._wants.on_new = self._on_wanted
        shelf.on_added.append(self._on_added)

    def attach(self, peer: Peer) -> None:
        exchange = Exchange(peer, self._ledger, self._shelf, self._wants, self._downloads)
        self._exchanges[peer] = exchange
        staying = peer.tasks.spawn(asyncio.Event().wait())
        staying.add_done_callback(lambda _: self._exchanges.pop(peer).leave())
        if not self._tasks:
            self._tasks.spawn(self._keep_wants_current())
            self._tasks.spawn(self._repeat_wants())
        elif self._wants:
            exchange.tell_wants({})

    async def settle(self, peer: Peer) -> None:
        """Raises if either side lacks a blob that it wants and that the other has offered."""
        try:
            await self._settle(peer)
        except NetworkError:
            # A connection that crossed with this one may have taken its place.
            others = (one for one in self._exchanges if one.id == peer.id and one is not peer)
            if not peer.connection.closed or (successor := next(others, None)) is None:
                raise
            await self.settle(successor)

    async def fetch(self, digest: bytes, timeout: float) -> None:
        await self._shelf.load()
        wants, held = self._wants, self._shelf.sizes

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

    def warnings(self) -> list[str]:
        if self._downloads.complaint is None:
            return []
        no_room = self._shelf.shortage(self._shelf.settings.max_blob_bytes)
        return [f"not all blobs are fetched: {no_room}"] if no_room else []

    async def close(self) -> None:
        self._closed = True
        self._wants.changed.notify()
        await self._tasks.close()
        await self._shelf.close()

    async def _settle(self, peer: Peer) -> None:
        if peer in self._exchanges:
            await self._exchanges[peer].settle()
            return
        await self._wants.update()
        await self._shelf.load()
        if self._wants.own() or self._shelf.bytes:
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

    def _on_wanted(self, wants: dict[bytes, int]) -> None:
        for exchange in self._exchanges.values():
            exchange.tell_wants(wants)

    def _on_added(self, digest: bytes) -> None:
        for exchange in self._exchanges.values():
            exchange.tell_held(digest)
