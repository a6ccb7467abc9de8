"""The blobs that this node holds. All disk work runs on a thread."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ebt_node.errors import StorageError
from ebt_node.node.pub.settings import PubSettings
from ebt_node.node.waiting import log
from ebt_node.storage.blobs import BlobFiles

# Every peer is taken to hold this one, since a size of 0 cannot be announced.
EMPTY_BLOB = hashlib.sha256().digest()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Shelf:
    def __init__(self, files: BlobFiles, settings: PubSettings) -> None:
        self.settings = settings
        self._files = files
        self._changing = asyncio.Lock()
        self._loaded = False
        # These are complete only after `load`, which a node that meets no blob never pays for.
        self.sizes: dict[bytes, int] = {EMPTY_BLOB: 0}
        self.bytes = 0
        self._sum = 0
        self.on_added: list[Callable[[bytes], object]] = []

    async def load(self) -> None:
        if not self._loaded:
            async with self._changing:
                if not self._loaded:
                    for digest, size in (await _on_disk(self._files.sizes)).items():
                        self._count(digest, size)
                    self._loaded = True

    def fingerprint(self) -> str:
        """Changes with the set of blobs, and gives none of them away."""
        return hashlib.sha256(b"held" + self._sum.to_bytes(32)).hexdigest()[:16]

    def objection(self, size: int) -> str | None:
        """Why a blob of this size is not fetched."""
        largest, budget = self.settings.max_blob_bytes, self.settings.blob_budget
        if size > largest:
            return f"it is larger than {largest} bytes; raise pub.max_blob_bytes"
        if self.bytes + size > budget:
            return f"blobs would take over {budget} bytes; raise pub.blob_budget, or remove some"
        return None

    async def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        return await _on_disk(self._files.read, digest, start, count)

    async def read_whole(self, digest: bytes, *, mend: bool) -> bytes | None:
        """None if it is missing or damaged. `mend` then forgets it, so it can be fetched again."""
        was_held = digest in self.sizes  # It may arrive while we read.
        data = b"" if digest == EMPTY_BLOB else await self.read(digest, 0, -1)
        if data is not None:
            if await digest_of(data) == digest:
                return data
            log.warning("the file of the blob with the hash %s is damaged", digest.hex())
        if mend and (data is not None or was_held):
            await self.remove(digest)
        return None

    async def put(self, digest: bytes, data: bytes, *, within_limits: bool = False) -> None:
        """The caller has checked the hash. The blob is on disk when this returns."""
        await asyncio.shield(self._put(digest, data, within_limits))

    async def remove(self, digest: bytes) -> None:
        async with self._changing:
            await _on_disk(self._files.remove, digest)
            if self.sizes.get(digest):
                self.bytes -= self.sizes.pop(digest)
                self._sum ^= int.from_bytes(digest)

    async def close(self) -> None:
        async with self._changing:
            return

    async def _put(self, digest: bytes, data: bytes, within_limits: bool) -> None:
        async with self._changing:
            if within_limits and (objection := self.objection(len(data))):
                raise StorageError(objection)
            await _on_disk(self._files.write, digest, data)
            self._count(digest, len(data))
        for listener in self.on_added:
            listener(digest)

    def _count(self, digest: bytes, size: int) -> None:
        if digest not in self.sizes:
            self.sizes[digest] = size
            self.bytes += size
            self._sum ^= int.from_bytes(digest)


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
