"""Blobs, and the attachments that are made of them."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Annotated

from ebt_node.errors import NotFoundError
from ebt_node.netproto.ssb.blobs import blob_id, parse_blob_id
from ebt_node.node.blobs.collector import BlobInfo, Collected
from ebt_node.web.operation import Call, Needs, Upload, operation
from ebt_node.web.operations.reading import Id
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

if TYPE_CHECKING:
    from ebt_node.node.blobs.attachments import Content
    from ebt_node.node.wiring import Services

MAX_BLOB_WAIT_SECONDS = 3600
NO_FETCHING = "a read-only token cannot ask peers for it, so fetch it with another"
BlobId = Annotated[str, "A blob id, its `ssb:blob/classic/` form, or an attachment's id."]


def _blob_and_a_byte(services: "Services") -> int:
    """One byte too many shows that it is too large."""
    return services.config.pub.max_blob_bytes + 1


@operation("POST /api/blobs", Needs.WRITER, reads_at_most=_blob_and_a_byte, only_own=True)
async def add_blob(call: Call, data: Upload) -> Id:
    """Store the body as a blob."""
    enough = _blob_and_a_byte(call.services)

    def read() -> bytes:
        # A pipe gives only what has arrived.
        taken = bytearray()
        while len(taken) < enough and (piece := data.read(enough - len(taken))):
            taken += piece
        return bytes(taken)

    # Not the loop's own pool, for which its end would wait while a pipe stays idle.
    thread = ThreadPoolExecutor(1, "ebt-node-upload")
    reading = asyncio.wrap_future(thread.submit(read))
    thread.shutdown(wait=False)
    return Id(await call.node.add_blob(await reading))


@operation("GET /api/blob", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def get_blob(
    call: Call,
    id: BlobId,
    timeout: Annotated[
        float,
        "How many seconds to ask peers for it, if it is not held.",
        Between(0, MAX_BLOB_WAIT_SECONDS),
    ] = 0,
) -> AsyncIterator[bytes]:
    """The bytes of a blob or an attachment, checked. For a read-only token, no peer is asked.

    It honours one `Range`, `If-Range` and `If-None-Match`. The `ETag` is the id.
    """
    async for piece in call.node.read_blob(id, timeout=timeout):
        yield piece


async def open_blob(call: Call, id: str, timeout: float = 0) -> "Content":
    """What `get_blob` stands for over HTTP, where a caller may want a part, or be read-only."""

    async def peek(id: str) -> bytes:
        """`Blobs.get` would also keep a blob that is only carried for a peer."""
        digest = parse_blob_id(id)
        data = await call.services.blob_store.read_whole(digest, remove_if_damaged=False)
        if data is None:
            raise NotFoundError(f"{blob_id(digest)} is not held; {NO_FETCHING}")
        return data

    fetch = partial(call.services.blobs.get, timeout=timeout)
    return await call.services.attachments.open(id, fetch if call.role > Role.READ_ONLY else peek)


@operation("GET /api/blobs", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def blobs(call: Call) -> list[BlobInfo]:
    """The blobs held, each with its size and the reason why."""
    return await call.node.blobs()


@operation("POST /api/blobs/gc", Needs.WRITER)
async def gc_blobs(
    call: Call, dry_run: Annotated[bool, "Only count what would be deleted."] = False
) -> Collected:
    """Delete the blobs that nothing held names and nobody added by hand."""
    return await call.node.gc_blobs(dry_run=dry_run)


@operation("POST /api/blobs/remove", Needs.WRITER)
async def remove_blob(call: Call, id: BlobId) -> None:
    """Delete a blob."""
    await call.node.remove_blob(id)
