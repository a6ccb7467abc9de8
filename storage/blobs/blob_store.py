"""The blobs that this node holds. All disk work runs on a thread."""

import asyncio
import hashlib
import logging
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import ParamSpec, TypeVar

from ebt_node.errors import StorageError
from ebt_node.storage.blobs.blob_files import BlobFiles, BlobsInMemory, Hold

log = logging.getLogger("ebt_node")

# Every peer is taken to hold this one, since a size of 0 cannot be announced.
EMPTY_BLOB = hashlib.sha256().digest()
# The budget counts bytes, but a blob of one byte costs a file and memory too.
MAX_CARRIED = 20_000
# So the budget also allows only one blob for every so many bytes, if that is more than the above.
BUDGET_BYTES_A_BLOB = 4096

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class BlobStore:
    """Counts the blobs held, and keeps those that are fetched within a budget.

    A blob that only a peer wanted is carried: it gives way to any that this node wants.
    """

    def __init__(
        self,
        files: BlobFiles,
        max_blob_bytes: int,
        budget: int,
        spare_bytes: Callable[[], int] = lambda: sys.maxsize,
        on_added: Callable[[bytes], object] = lambda _: None,
    ) -> None:
        self.max_blob_bytes = max_blob_bytes
        self.budget = budget
        self._on_added = on_added
        self._files = files
        self._spare_bytes = spare_bytes
        self._changing = asyncio.Lock()
        self._loaded = False
        self.closed = False
        # These are complete only after `load`, which a node that meets no blob never pays for.
        self.sizes: dict[bytes, int] = {EMPTY_BLOB: 0}
        self.bytes = 0
        self._sum = 0
        # Oldest first, with their sizes.
        self.carried: dict[bytes, int] = {}
        self._carried_bytes = 0
        self._collectable: set[bytes] = set()

    async def load(self) -> None:
        if not self._loaded:
            async with self._changing:
                if not self._loaded:
                    sizes = await _on_disk(self._files.sizes)
                    for digest, size in sizes.items():
                        self._count(digest, size)
                    for digest, hold in (await _on_disk(self._files.holds)).items():
                        if digest in sizes:
                            self._set_hold(digest, hold)
                    self._loaded = True

    async def inventory(self) -> tuple[dict[bytes, int], dict[bytes, Hold]]:
        """The size of each blob, and the hold of each that was not added by hand.

        It asks the disk, since a read-only node hears of no change.
        """
        async with self._changing:
            sizes, holds = await _on_disk(self._files.sizes), await _on_disk(self._files.holds)
        return sizes, {digest: hold for digest, hold in holds.items() if digest in sizes}

    def fingerprint(self) -> str:
        """Changes with the set of blobs, and gives none of them away."""
        return hashlib.sha256(b"held" + self._sum.to_bytes(32)).hexdigest()[:16]

    def shortage(self, size: int, *, carried: bool = False) -> str | None:
        """Why there is no room to fetch a blob of this size."""
        most = max(MAX_CARRIED, self.budget // BUDGET_BYTES_A_BLOB)
        if len(self.sizes) - len(self.carried) > most:
            return f"{most:,} blobs are held already; raise pub.blob_budget, or remove some"
        if not carried:
            return self._shortage(size - self._carried_bytes)
        if len(self.carried) >= MAX_CARRIED:
            return f"{MAX_CARRIED:,} blobs are carried for peers already"
        return self._shortage(size)

    async def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        return await _on_disk(self._files.read, digest, start, count)

    async def read_whole(self, digest: bytes, *, remove_if_damaged: bool) -> bytes | None:
        """None if it is missing or damaged. One that is removed can be fetched again."""
        was_held = digest in self.sizes  # It may arrive while we read.
        data = b"" if digest == EMPTY_BLOB else await self.read(digest, 0, -1)
        if data is not None:
            if await digest_of(data) == digest:
                return data
            log.warning("the file of the blob with the hash %s is damaged", digest.hex())
        if remove_if_damaged and (data is not None or was_held):
            await self.remove(digest)
        return None

    async def put(self, digest: bytes, data: bytes, hold: Hold = Hold.ADDED) -> None:
        """The caller has checked the hash. The blob is on disk when this returns."""
        await asyncio.shield(self._put(digest, data, hold, fetched=False))

    async def put_fetched(self, digest: bytes, data: bytes, *, carried: bool) -> None:
        """As `put`, but within the budget and outside the disk's reserve."""
        hold = Hold.CARRIED if carried else Hold.COLLECTABLE
        await asyncio.shield(self._put(digest, data, hold, fetched=True))

    async def keep(self, digests: Iterable[bytes]) -> None:
        """This node wants these itself, so they are not merely carried."""
        async with self._changing:
            for digest in digests:
                if not self.closed and (digest in self.carried or not self._loaded):
                    await _on_disk(self._files.keep, digest)
                    if digest in self.carried:
                        self._set_hold(digest, Hold.COLLECTABLE)

    @asynccontextmanager
    async def collecting(
        self,
    ) -> AsyncIterator[tuple[Callable[[Iterable[bytes]], None], list[int]]]:
        """No blob is written meanwhile. Gives a function that discards blobs, and their sizes.

        It passes over those that were added by hand. The rest count as missing from that moment,
        and their files are deleted at the end.
        """
        digests: list[bytes] = []
        sizes: list[int] = []

        def discard(unused: Iterable[bytes]) -> None:
            for digest in unused:
                if digest in self._collectable or digest in self.carried:
                    digests.append(digest)
                    sizes.append(self.sizes[digest])
                    self._uncount(digest)

        await self.load()
        async with self._changing:
            yield discard, sizes
            for digest in digests:
                await _on_disk(self._files.remove, digest)

    async def remove(self, digest: bytes, *, on_request: bool = False) -> None:
        async with self._changing:
            await self._remove(digest, on_request=on_request)

    async def snapshot(self) -> BlobFiles:
        """The files, for another thread to read. Those in memory are copied."""
        if not isinstance(self._files, BlobsInMemory):
            return self._files
        copy, (_, holds) = BlobsInMemory(), await self.inventory()
        for digest in list(self.sizes):
            if data := await self.read(digest, 0, -1):
                copy.write(digest, data, holds.get(digest, Hold.ADDED))
        return copy

    async def close(self) -> None:
        async with self._changing:
            self.closed = True

    async def _put(self, digest: bytes, data: bytes, hold: Hold, *, fetched: bool) -> None:
        async with self._changing:
            if self.closed:
                raise StorageError("the node is closed")
            if fetched:
                if digest in self.sizes:
                    return
                await self._make_space(len(data), hold is Hold.CARRIED)
            if digest != EMPTY_BLOB or hold is Hold.ADDED:
                hold = await _on_disk(self._files.write, digest, data, hold)
                self._count(digest, len(data))
                self._set_hold(digest, hold)
        self._on_added(digest)

    async def _make_space(self, size: int, carried: bool) -> None:
        while (shortage := self.shortage(size, carried=carried)) is None:
            if not (self.carried and self._shortage(size)):
                return
            await self._remove(next(iter(self.carried)))
        raise StorageError(shortage)

    def _shortage(self, growth: int) -> str | None:
        budget = self.budget
        if self.bytes + growth > budget:
            return f"blobs would take over {budget} bytes; raise pub.blob_budget, or remove some"
        if growth > self._spare_bytes():
            return "the disk is full, but for its reserve; make room, or lower disk_reserve"
        return None

    async def _remove(self, digest: bytes, *, on_request: bool = False) -> None:
        await _on_disk(self._files.remove, digest, on_request=on_request)
        self._uncount(digest)

    def _count(self, digest: bytes, size: int) -> None:
        if digest not in self.sizes:
            self.sizes[digest] = size
            self.bytes += size
            self._sum ^= int.from_bytes(digest)

    def _uncount(self, digest: bytes) -> None:
        self._set_hold(digest, Hold.ADDED)
        if digest in self.sizes and digest != EMPTY_BLOB:
            self.bytes -= self.sizes.pop(digest)
            self._sum ^= int.from_bytes(digest)

    def _set_hold(self, digest: bytes, hold: Hold) -> None:
        self._carried_bytes -= self.carried.pop(digest, 0)
        self._collectable.discard(digest)
        if hold is Hold.COLLECTABLE:
            self._collectable.add(digest)
        elif hold is Hold.CARRIED:
            self.carried[digest] = self.sizes[digest]
            self._carried_bytes += self.sizes[digest]


async def digest_of(data: bytes | bytearray) -> bytes:
    return await asyncio.to_thread(lambda: hashlib.sha256(data).digest())


async def _on_disk(
    work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    try:
        return await asyncio.to_thread(work, *args, **kwargs)
    except OSError as error:
        raise StorageError(
            f"cannot use the home's blobs folder: {error.strerror}; check its disk and its owner"
        ) from error
