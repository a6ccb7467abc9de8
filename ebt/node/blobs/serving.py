"""Sends blobs to one peer, a piece at a time and only as fast as it reads."""

import asyncio
import hashlib
from typing import Any

from ebt_node.errors import RemoteError
from ebt_node.netproto.ssb import blobs
from ebt_node.netproto.ssb.stream import BodyKind, Stream
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.storage.blobs.blob_store import BlobStore

PIECE_BYTES = 64 << 10


class BlobServer:
    """Answers one peer's calls for blobs and their sizes."""

    def __init__(self, peer: SsbPeer, blob_store: BlobStore) -> None:
        self._peer = peer
        self._blob_store = blob_store
        # One piece is read at a time, so memory does not grow with the number of streams.
        self._turn = asyncio.Lock()

    async def size(self, arguments: list[Any]) -> int | None:
        digest = blobs.decode_id(arguments[0] if arguments else None)
        await self._blob_store.load()
        return self._blob_store.sizes.get(digest)

    async def send(self, stream: Stream, arguments: list[Any]) -> None:
        request = blobs.decode_request(arguments, sliced=stream.name == blobs.GET_SLICE)
        await self._blob_store.load()
        size = self._blob_store.sizes.get(request.digest)
        if size is None:
            raise RemoteError("the blob is not held")
        if request.size not in (None, size) or (request.max is not None and size > request.max):
            raise RemoteError(f"{blobs.WRONG_LENGTH}: the blob has {size} bytes")
        at, end = request.start, size if request.end is None else min(request.end, size)
        is_whole, sent = (at, end) == (0, size), hashlib.sha256()
        while at < end:
            async with self._turn:
                await stream.drain()
                if stream.ended:
                    return
                piece = await self._blob_store.read(request.digest, at, min(PIECE_BYTES, end - at))
                if not piece:
                    await self._blob_store.read_whole(request.digest, remove_if_damaged=True)
                    raise RemoteError("the blob is no longer held")
                stream.send([piece], BodyKind.BINARY)
            at += len(piece)
            sent.update(piece)
            self._peer.progress_count += 1
        if is_whole and sent.digest() != request.digest:
            # Or else it would fail every sync of every peer that wants it.
            await self._blob_store.read_whole(request.digest, remove_if_damaged=True)
            raise RemoteError("the blob is damaged here")
