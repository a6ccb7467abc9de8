"""Downloads the blobs that one peer offers, and keeps those whose hash is right."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ebt_node.errors import EbtError, NetworkError, ProtocolError, RemoteError, StorageError
from ebt_node.netproto.ssb import blobs
from ebt_node.node.blobs.wants import Wants
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Signal, log, now
from ebt_node.storage.blobs.blob_store import BlobStore, digest_of

# A blob is in memory until its hash is known. Strangers, who may stall on purpose, get half.
MAX_DOWNLOADS = 16
MAX_DOWNLOADS_A_PEER = 4
STALL_SECONDS = 15.0
DOWNLOAD_SECONDS = 300.0
# After this many stalls and wrong blobs, a peer's offers are ignored until it connects again.
MAX_FAULTS = 8
# The wait before a blob that found no room is tried again. It doubles each time.
FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 30.0


class Downloads:
    """Those under way with all peers. No blob comes from two at once."""

    def __init__(self, free_space: Callable[[int], Awaitable[None]]) -> None:
        # Frees what it can for a blob of that size which this node wants itself.
        self.free_space = free_space
        self.running: set[bytes] = set()
        self.changed = Signal()
        # The last reason logged for not keeping a blob, which is often the same for thousands.
        self.complaint: str | None = None


@dataclass(slots=True)
class Offer:
    """A peer has said that it holds a blob that we want."""

    size: int | None = None
    # Why the last try failed.
    error: EbtError | None = None


class _NotToBeHadError(EbtError):
    """The blob is too large, or the peer lacks it after all. No retry would bring it."""


class Fetcher:
    """Downloads the blobs that one peer has offered."""

    def __init__(
        self,
        peer: SsbPeer,
        blob_store: BlobStore,
        wants: Wants,
        downloads: Downloads,
        on_stored: Callable[[bytes], object],
        is_known: Callable[[], bool],
    ) -> None:
        self._peer = peer
        self._blob_store = blob_store
        self._wants = wants
        self._downloads = downloads
        self._on_stored = on_stored
        self._is_known = is_known
        self._queue: dict[bytes, Offer] = {}
        # The offers of blobs that this node wants for itself, until each has been fetched.
        self._due: dict[bytes, Offer] = {}
        # How many blobs have come from this peer.
        self.fetched = 0
        self._workers = 0
        self._faults = 0
        self._retrying: asyncio.Task[None] | None = None

    def offer(self, digest: bytes, size: int | None = None) -> None:
        if digest not in self._wants or digest in self._blob_store.sizes:
            return
        offer = self._due.get(digest) or self._queue.get(digest) or Offer()
        offer.size = size or offer.size
        if self._wants.is_own(digest):
            self._due[digest] = offer
        if self._faults < MAX_FAULTS:
            self._queue[digest] = offer
            self._start_worker()

    def retry(self) -> None:
        for digest, offer in self._still_due().items():
            if offer.error is not None:
                self.offer(digest)

    async def finish(self) -> None:
        await self._downloads.changed.until(lambda: not self._workers)

    def failure(self) -> tuple[bytes, EbtError] | None:
        """After `finish`: a blob that the peer offered and that we still want, and the cause."""
        for digest, offer in self._still_due().items():
            if offer.error is not None:
                return digest, offer.error
            if self._peer.connection.closed:
                return digest, NetworkError("the connection was lost on the way")
            if self._faults >= MAX_FAULTS:
                return digest, NetworkError("the peer has stalled or sent wrong blobs too often")
        return None

    def _still_due(self) -> dict[bytes, Offer]:
        wants, held = self._wants, self._blob_store.sizes
        self._due = {k: v for k, v in self._due.items() if wants.is_own(k) and k not in held}
        return self._due

    def _start_worker(self) -> None:
        is_needed = self._queue and self._workers < MAX_DOWNLOADS_A_PEER
        if is_needed and not self._peer.connection.closed:
            self._workers += 1
            self._peer.tasks.spawn(self._work()).add_done_callback(self._on_worker_done)

    async def _work(self) -> None:
        downloads = self._downloads
        while True:
            await downloads.changed.until(lambda: not self._queue or self._next())
            if (digest := self._next()) is None:
                return
            downloads.running.add(digest)
            try:
                await self._try(digest, self._queue.pop(digest))
            finally:
                downloads.running.discard(digest)
                downloads.changed.notify()

    def _on_worker_done(self, _: object) -> None:
        """Count a worker out here, since one that is cancelled early runs no `finally`."""
        self._workers -= 1
        self._start_worker()  # An offer may have come since it found the queue empty.
        self._downloads.changed.notify()

    def _next(self) -> bytes | None:
        running = self._downloads.running
        if len(running) >= (MAX_DOWNLOADS if self._is_known() else MAX_DOWNLOADS // 2):
            return None
        return next((digest for digest in self._queue if digest not in running), None)

    async def _try(self, digest: bytes, offer: Offer) -> None:
        offer.error = None
        try:
            await self._fetch(digest, offer)
        except EbtError as error:
            self._wants.failed(digest, str(error))
            self._complain(digest, error)
            if not isinstance(error, _NotToBeHadError):
                offer.error = type(error)(str(error))  # Its traceback would hold the blob's bytes.
            if isinstance(error, StorageError) and digest in self._due and self._retrying is None:
                self._retrying = self._peer.tasks.spawn(self._retry_until_there_is_space())
        if offer.error is None:
            self._due.pop(digest, None)

    async def _fetch(self, digest: bytes, offer: Offer) -> None:
        wants, blob_store = self._wants, self._blob_store
        await wants.update()  # Whoever named it may have been blocked just now.
        if digest not in wants or digest in blob_store.sizes:
            return
        carried = not wants.is_own(digest)
        if offer.size is None and blob_store.shortage(blob_store.max_blob_bytes, carried=carried):
            offer.size = await self._ask_size(digest)
        self._check_size(offer.size or 1)
        if not carried:
            await self._downloads.free_space(offer.size or 1)
        if shortage := blob_store.shortage(offer.size or 1, carried=carried):
            raise StorageError(shortage)
        data = await self._download(digest)
        offer.size = len(data)
        if not carried:
            await self._downloads.free_space(len(data))
        if digest in wants:
            await blob_store.put_fetched(digest, data, carried=not wants.is_own(digest))
            self.fetched += 1
            self._on_stored(digest)

    async def _ask_size(self, digest: bytes) -> int | None:
        """JavaScript peers refuse the call, but give the size with their offer."""
        with contextlib.suppress(RemoteError):
            size = await ask(self._peer, blobs.SIZE, blobs.blob_id(digest))
            return size if type(size) is int and size > 0 else None
        return None

    def _check_size(self, size: int) -> None:
        if not self._blob_store.budget:
            raise _NotToBeHadError("no blobs are fetched; raise pub.blob_budget")
        if size > (largest := self._blob_store.max_blob_bytes):
            raise _NotToBeHadError(f"it is larger than {largest} bytes; raise pub.max_blob_bytes")

    async def _download(self, digest: bytes) -> bytes:
        largest = self._blob_store.max_blob_bytes
        request = {"key": blobs.blob_id(digest), "max": largest}
        stream, data = self._peer.connection.open(blobs.GET, request, kind="source"), bytearray()
        try:
            async with asyncio.timeout(DOWNLOAD_SECONDS), asyncio.timeout(STALL_SECONDS) as stall:
                while packets := await stream.receive():
                    stall.reschedule(now() + STALL_SECONDS)
                    self._peer.progress_count += 1
                    for packet in packets:
                        self._check_size(len(data) + len(packet.body))
                        data += packet.body
        except TimeoutError:
            raise ProtocolError("the peer was too slow to send it") from None
        except RemoteError as error:
            if blobs.WRONG_LENGTH in str(error):
                self._check_size(largest + 1)
            if await ask(self._peer, blobs.HAS, request["key"]) is False:
                raise _NotToBeHadError("the peer does not hold it after all") from None
            raise
        finally:
            stream.end()
        if await digest_of(data) == digest:
            return bytes(data)
        if self._peer.connection.closed:
            raise RemoteError("the peer hung up while it was sending it")
        raise ProtocolError("what the peer sent has the wrong hash")

    async def _retry_until_there_is_space(self) -> None:
        delay = FIRST_RETRY_SECONDS
        while True:
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_RETRY_SECONDS)
            due = self._still_due().items()
            waiting = {k: v.size or 1 for k, v in due if isinstance(v.error, StorageError)}
            if not waiting:
                self._retrying = None
                return
            await self._downloads.free_space(min(waiting.values()))
            if self._blob_store.shortage(min(waiting.values())) is None:
                for digest in waiting:
                    self.offer(digest)

    def _complain(self, digest: bytes, error: EbtError) -> None:
        name = blobs.blob_id(digest)
        if isinstance(error, ProtocolError):
            log.warning("not keeping %s from %s: %s", name, self._peer.id, error)
            self._faults += 1
            if self._faults >= MAX_FAULTS:
                self._queue.clear()
        elif not isinstance(error, NetworkError) and str(error) != self._downloads.complaint:
            self._downloads.complaint = str(error)
            log.warning("not fetching the blob %s: %s", name, error)


async def ask(peer: SsbPeer, method: str, *arguments: object) -> object:
    """A call about blobs, which a peer has to answer in time."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await peer.connection.call(method, *arguments)
    except TimeoutError:
        raise NetworkError(f"the peer did not answer {method} in {STALL_SECONDS:g} s") from None
