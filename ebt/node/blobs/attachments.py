"""Turns files into the blobs of an entry, and those back into files, a piece at a time."""

import asyncio
import hashlib
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import NamedTuple

from nacl.utils import random

from ebt_node.errors import InvalidInputError, InvalidMessageError, NotFoundError
from ebt_node.netproto.ssb.blobs import (
    MAX_COMMON_BYTES,
    blob_id,
    parse_attachment_id,
    parse_blob_id,
)
from ebt_node.node.attached_files import Source, SourceReader, too_large
from ebt_node.node.blobs.collector import Collector
from ebt_node.node.blobs.service import BlobAdded, Blobs
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import AttachmentArrived
from ebt_node.node.runtime import Tasks
from ebt_node.storage.blobs.blob_files import Hold
from ebt_node.storage.blobs.blob_store import BlobStore, digest_of
from ebt_node.storage.db.store import Store, to_the_end
from ebt_node.storage.feeds import attachments, reading
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats import attachments as table
from ebt_node.storage.formats import logs
from ebt_node.storage.formats.attachments import AttachedFile

GetBlob = Callable[[str], Awaitable[bytes]]


class Content(NamedTuple):
    """A blob or an attachment that is held."""

    id: str
    size: int
    # Gives the bytes from one offset up to another.
    read: Callable[[int, int], AsyncGenerator[bytes]]


class Attachments:
    """Stores the files of an append, and gives a reader those of the entries that it can read."""

    def __init__(
        self,
        blobs: Blobs,
        blob_store: BlobStore,
        collector: Collector,
        store: Store,
        keyring: Keyring,
        emit: Emit,
    ) -> None:
        self._blobs = blobs
        self._blob_store = blob_store
        self._collector = collector
        self._store = store
        self._keyring = keyring
        self._emit = emit
        self._tasks = Tasks()

    @asynccontextmanager
    async def stored(
        self, sources: Sequence[Source], private: bool
    ) -> AsyncIterator[list[AttachedFile]]:
        """The files, once they are on disk. They are deleted unless a block has them by the end."""
        pinned: list[bytes] = []
        # Not the loop's own pool, for which its end would wait while a pipe stays idle.
        thread = ThreadPoolExecutor(1, "ebt-node-attach")
        try:
            files: list[AttachedFile] = []
            for source in sources:
                bytes_left = table.MAX_BYTES - sum(file.size for file in files)
                key = random(table.KEY_BYTES) if private else None
                with closing(SourceReader(source)) as file:
                    files.append(
                        await self._store_file(source.name, file, key, bytes_left, pinned, thread)
                    )
            yield files
        finally:
            thread.shutdown(wait=False)
            await to_the_end(self._collector.unpin(pinned))

    async def open(self, id: str, get: GetBlob) -> Content:
        """An attachment or a plain blob, once all of it is held."""
        if (file := await self._file(id)) is None:
            data = await get(id)
            return Content(blob_id(parse_blob_id(id)), len(data), partial(_part_of_blob, data))
        for piece in file.pieces:
            if await self._blob_store.read(piece, 0, 0) is None:
                await get(blob_id(piece))
        return Content(file.id, file.size, partial(self._part_of_file, file, get))

    async def read(self, id: str, get: GetBlob) -> AsyncIterator[bytes]:
        content = await self.open(id, get)
        async for data in content.read(0, content.size):
            yield data

    async def remove(self, id: str) -> None:
        """An attachment, with all its pieces, or any other blob."""
        if (file := await self._file(id)) is None:
            await self._blobs.remove(id)
            return
        await self._blob_store.load()
        held = [piece for piece in set(file.pieces) if piece in self._blob_store.sizes]
        for piece in held or file.pieces[:1]:
            await self._blobs.remove(blob_id(piece))

    def on_added(self, event: BlobAdded) -> None:
        self._tasks.spawn(self._tell_logs(event.digest))

    async def close(self) -> None:
        await self._tasks.close()

    async def _store_file(
        self,
        name: str,
        file: SourceReader,
        key: bytes | None,
        bytes_left: int,
        pinned: list[bytes],
        thread: ThreadPoolExecutor,
    ) -> AttachedFile:
        # A peer with default settings takes each piece, and so does one with ours.
        largest = min(self._blob_store.max_blob_bytes, MAX_COMMON_BYTES)
        length = max(1, largest - (table.OVERHEAD_BYTES if key else 0))
        whole, size, pieces = hashlib.sha256(), 0, list[bytes]()

        def next_piece() -> tuple[int, bytes]:
            data = bytearray()
            while len(data) < length and (more := file.read(length - len(data))):
                data += more
            whole.update(data)
            return len(data), table.encrypt(key, len(pieces), bytes(data))

        taken = length
        while taken == length:
            taken, blob = await asyncio.wrap_future(thread.submit(next_piece))
            if (size := size + taken) > bytes_left:
                raise too_large()
            if taken or not pieces:
                if len(pinned) == table.MAX_PIECES:
                    raise InvalidInputError(
                        f"the files make over {table.MAX_PIECES:,} blobs; raise pub.max_blob_bytes,"
                        " or attach them to several entries"
                    )
                pieces.append(digest := await digest_of(blob))
                pinned.append(digest)
                await self._collector.pin(digest)
                await self._blob_store.put(digest, blob, Hold.COLLECTABLE)
        return AttachedFile(name, size, whole.digest(), key, pieces)

    async def _part_of_file(
        self, file: AttachedFile, get: GetBlob, start: int, stop: int
    ) -> AsyncGenerator[bytes]:
        """Each piece is checked by its hash. Only a whole file can be checked by its own."""
        if (start, stop) == (0, file.size):
            async for data in _whole_file(file, get):
                yield data
            return
        offset = 0
        for index, length in enumerate(await self._piece_lengths(file, get)):
            if start < offset + length and offset < stop:
                data = await _piece(file, index, get)
                if len(data) != length:
                    raise _undecodable(file)
                yield data[max(0, start - offset) : stop - offset]
            offset += length

    async def _piece_lengths(self, file: AttachedFile, get: GetBlob) -> list[int]:
        await self._blob_store.load()
        overhead = table.OVERHEAD_BYTES if file.key else 0
        lengths = [self._blob_store.sizes.get(piece, 0) - overhead for piece in file.pieces]
        if sum(lengths) != file.size:  # A blob's file may be damaged, which `get` finds out.
            lengths = [len(await get(blob_id(piece))) - overhead for piece in file.pieces]
        if sum(lengths) != file.size or min(lengths) < 0:
            raise _undecodable(file)
        return lengths

    async def _file(self, id: str) -> AttachedFile | None:
        """None for the id of a plain blob."""
        if (parsed := parse_attachment_id(id)) is None:
            return None
        if (file := await self._store.read(self._find, *parsed)) is None:
            raise NotFoundError(
                f"no entry that this node can read has the attachment {parsed[1]};"
                " fetch its log, and have its author `share` it"
            )
        return file

    def _find(self, db: sqlite3.Connection, first_piece: bytes, id: str) -> AttachedFile | None:
        for log, last in attachments.blocks_with(db, first_piece):
            body = next(reading.in_order(db, log, last)).body
            for file in logs.files_in(body, self._keyring.payload(db, log, body)):
                if file.pieces[0] == first_piece and file.id == id:
                    return file
        return None

    async def _tell_logs(self, digest: bytes) -> None:
        for log in await self._store.read(attachments.logs_with, digest):
            self._emit(AttachmentArrived(log))


async def _part_of_blob(data: bytes, start: int, stop: int) -> AsyncGenerator[bytes]:
    yield data[start:stop]


async def _whole_file(file: AttachedFile, get: GetBlob) -> AsyncIterator[bytes]:
    whole, size = hashlib.sha256(), 0
    for index in range(len(file.pieces)):
        data = await _piece(file, index, get)
        if (size := size + len(data)) > file.size:
            raise _undecodable(file)
        await asyncio.to_thread(whole.update, data)
        # A reader that knows the size takes the last byte for success, so the check comes first.
        is_last = size == file.size or index == len(file.pieces) - 1
        if is_last and (size, whole.digest()) != (file.size, file.digest):
            raise _undecodable(file)
        yield data


async def _piece(file: AttachedFile, index: int, get: GetBlob) -> bytes:
    blob = await get(blob_id(file.pieces[index]))
    if (data := await asyncio.to_thread(table.decrypt, file.key, index, blob)) is None:
        raise _undecodable(file)
    return data


def _undecodable(file: AttachedFile) -> InvalidMessageError:
    return InvalidMessageError(
        f"the attachment {file.id} is not the file that its entry describes; ask its author for it"
    )
