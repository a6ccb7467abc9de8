"""Downloads the blobs that one peer offers, and keeps those whose hash is right."""

import asyncio
from collections.abc import Callable

from ebt_node.errors import NetworkError, ProtocolError, RemoteError, StorageError
from ebt_node.netproto.ssb import blobs
from ebt_node.node.network.peer import Peer
from ebt_node.node.pub.blobs.shelf import Shelf, digest_of
from ebt_node.node.pub.blobs.wants import Wants
from ebt_node.node.waiting import Signal, log

# A blob is in memory until its hash is known. Strangers, who may stall on purpose, get half.
MAX_DOWNLOADS = 16
MAX_DOWNLOADS_A_PEER = 4
STALL_SECONDS = 15.0
DOWNLOAD_SECONDS = 300.0
# After this many stalls and wrong blobs, a peer's offers are ignored until it connects again.
MAX_FAULTS = 8


class Downloads:
    """Those under way with all peers. No blob comes from two at once."""

    def __init__(self) -> None:
        self.running: set[bytes] = set()
        self.changed = Signal()
        # The last reason logged for not keeping a blob, which is often the same for thousands.
        self.complaint: str | None = None


class Fetcher:
    def __init__(
        self,
        peer: Peer,
        shelf: Shelf,
        wants: Wants,
        downloads: Downloads,
        on_stored: Callable[[bytes], object],
        is_known: Callable[[], bool],
    ) -> None:
        self._peer = peer
        self._shelf = shelf
        self._wants = wants
        self._downloads = downloads
        self._on_stored = on_stored
        self._is_known = is_known
        self._offers: dict[bytes, None] = {}
        self._workers = 0
        self._faults = 0
        # The peer has offered a blob that we want and did not get.
        self.missed = False

    @property
    def idle(self) -> bool:
        return not self._workers

    def offer(self, digest: bytes, size: int = 1) -> None:
        """`size` is the least that the blob is said to have."""
        if digest not in self._wants or digest in self._shelf.sizes:
            return
        if self._faults >= MAX_FAULTS:
            self.missed = True
        elif objection := self._shelf.objection(size):
            self._decline(digest, objection)
        else:
            self._offers[digest] = None
            if self._workers < MAX_DOWNLOADS_A_PEER:
                self._workers += 1
                self._peer.tasks.spawn(self._work())

    async def _work(self) -> None:
        downloads = self._downloads
        try:
            while True:
                await downloads.changed.until(lambda: not self._offers or self._next())
                if (digest := self._next()) is None:
                    return
                del self._offers[digest]
                if digest in self._wants and digest not in self._shelf.sizes:
                    downloads.running.add(digest)
                    try:
                        await self._fetch(digest)
                    finally:
                        downloads.running.discard(digest)
                        downloads.changed.notify()
        finally:
            self._workers -= 1
            downloads.changed.notify()

    def _next(self) -> bytes | None:
        running = self._downloads.running
        if len(running) >= (MAX_DOWNLOADS if self._is_known() else MAX_DOWNLOADS // 2):
            return None
        return next((digest for digest in self._offers if digest not in running), None)

    async def _fetch(self, digest: bytes) -> None:
        try:
            data = await self._download(digest)
            await self._shelf.put(digest, data, within_limits=True)
        except StorageError as error:
            self._decline(digest, str(error))
        except NetworkError as error:
            self.missed = True
            self._wants.failed(digest, str(error))
            if isinstance(error, ProtocolError):
                log.warning(
                    "not keeping %s from %s: %s", blobs.blob_id(digest), self._peer.id, error
                )
                self._faults += 1
                if self._faults >= MAX_FAULTS:
                    self._offers.clear()
        else:
            self._on_stored(digest)

    async def _download(self, digest: bytes) -> bytes:
        request = {"key": blobs.blob_id(digest), "max": self._shelf.settings.max_blob_bytes}
        stream, data = self._peer.connection.open(blobs.GET, request, kind="source"), bytearray()
        try:
            async with asyncio.timeout(DOWNLOAD_SECONDS):
                while packets := await asyncio.wait_for(stream.receive(), STALL_SECONDS):
                    self._peer.steps += 1
                    for packet in packets:
                        if objection := self._shelf.objection(len(data) + len(packet.body)):
                            raise StorageError(objection)
                        data += packet.body
        except TimeoutError:
            raise ProtocolError("the peer was too slow to send it") from None
        finally:
            stream.end()
        if await digest_of(data) == digest:
            return bytes(data)
        if self._peer.connection.closed:
            raise RemoteError("the peer hung up while it was sending it")
        raise ProtocolError("what the peer sent has the wrong hash")

    def _decline(self, digest: bytes, cause: str) -> None:
        self.missed = True
        self._wants.failed(digest, cause)
        if cause != self._downloads.complaint:
            self._downloads.complaint = cause
            log.warning("not fetching the blob %s: %s", blobs.blob_id(digest), cause)
