"""The blobs that this node holds. All disk work runs on a thread."""

import asyncio
import hashlib
import logging
import sys
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from ebt_node.errors import StorageError
from ebt_node.storage.blobs.blob_files import BlobFiles, BlobsInMemory

log = logging.getLogger("ebt_node")

# Every peer is taken to hold this one, since a size of 0 cannot be announced.
EMPTY_BLOB = hashlib.sha256().digest()
# The budget counts bytes, but a blob of one byte costs a file and memory too.
MAX_CARRIED = 20_000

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

    async def load(self) -> None:
        if not self._loaded:
            async with self._changing:
                if not self._loaded:
                    sizes = await _on_disk(self._files.sizes)
                    for digest in await _on_disk(self._files.carried):
                        if digest in sizes:
                            self._count(digest, sizes[digest], carried=True)
                    for digest, size in sizes.items():
                        self._count(digest, size, carried=False)
                    self._loaded = True

    def fingerprint(self) -> str:
        """Changes with the set of blobs, and gives none of them away."""
        return hashlib.sha256(b"held" + self._sum.to_bytes(32)).hexdigest()[:16]

    def shortage(self, size: int, *, carried: bool = False) -> str | None:
        """Why there is no room to fetch a blob of this size."""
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

    async def put(self, digest: bytes, data: bytes) -> None:
        """The caller has checked the hash. The blob is on disk when this returns."""
        await asyncio.shield(self._put(digest, data, fetched=False, carried=False))

    async def put_fetched(self, digest: bytes, data: bytes, *, carried: bool) -> None:
        """As `put`, but within the budget and outside the disk's reserve."""
        await asyncio.shield(self._put(digest, data, fetched=True, carried=carried))

    async def keep(self, digests: Iterable[bytes]) -> None:
        """This node wants these itself, so they are not merely carried."""
        async with self._changing:
            for digest in digests:
                if not self.closed and (digest in self.carried or not self._loaded):
                    await _on_disk(self._files.keep, digest)
                    self._carried_bytes -= self.carried.pop(digest, 0)

    async def remove(self, digest: bytes, *, on_request: bool = False) -> None:
        async with self._changing:
            await self._remove(digest, on_request=on_request)

    async def snapshot(self) -> BlobFiles:
        """The files, for another thread to read. Those in memory are copied."""
        if not isinstance(self._files, BlobsInMemory):
            return self._files
        copy = BlobsInMemory()
        for digest in list(self.sizes):
            if data := await self.read(digest, 0, -1):
                copy.write(digest, data)
        return copy

    async def close(self) -> None:
        async with self._changing:
            self.closed = True

    async def _put(self, digest: bytes, data: bytes, *, fetched: bool, carried: bool) -> None:
        async with self._changing:
            if self.closed:
                raise StorageError("the node is closed")
            if fetched:
                if digest in self.sizes:
                    return
                await self._make_room(len(data), carried)
            await _on_disk(self._files.write, digest, data, carried=carried)
            self._carried_bytes -= self.carried.pop(digest, 0)
            self._count(digest, len(data), carried=carried)
        self._on_added(digest)

    async def _make_room(self, size: int, carried: bool) -> None:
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
        self._carried_bytes -= self.carried.pop(digest, 0)
        if self.sizes.get(digest):
            self.bytes -= self.sizes.pop(digest)
            self._sum ^= int.from_bytes(digest)

    def _count(self, digest: bytes, size: int, *, carried: bool) -> None:
        if digest not in self.sizes:
            self.sizes[digest] = size
            self.bytes += size
            self._sum ^= int.from_bytes(digest)
            if carried:
                self.carried[digest] = size
                self._carried_bytes += size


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
