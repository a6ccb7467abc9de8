"""Invites, other pubs, and blobs."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, NamedTuple

from ebt_node.errors import NotFoundError
from ebt_node.netproto.interfaces import limited_reach
from ebt_node.netproto.ssb.blobs import blob_id, parse_blob_id
from ebt_node.netproto.ssb.room_address import PubAddress, TunnelAddress
from ebt_node.node.blobs.collector import BlobInfo, Collected
from ebt_node.node.discovery.pubs import KnownPub
from ebt_node.node.invites import codes
from ebt_node.node.invites.host import DEFAULT_INVITE_DAYS, MAX_INVITE_DAYS, MAX_INVITE_USES
from ebt_node.node.invites.redeem import Joined
from ebt_node.storage.network.invites import Invite
from ebt_node.web.operation import Call, Needs, Upload, operation
from ebt_node.web.operations.reading import Id
from ebt_node.web.operations.sharing import say_if_misnamed
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

if TYPE_CHECKING:
    from ebt_node.node.wiring import Services

MAX_BLOB_WAIT_SECONDS = 3600
NO_FETCHING = "a read-only token cannot ask peers for it, so fetch it with another"
BlobId = Annotated[str, "A blob id, its `ssb:blob/classic/` form, or an attachment's id."]


class Code(NamedTuple):
    invite: str
    # The same invite for other SSB programs, which must be given a private network's key apart.
    classic: str


@operation("POST /api/invites", Needs.SERVER)
async def create_invite(
    call: Call,
    uses: Annotated[int, "How many people may use it.", Between(1, MAX_INVITE_USES)] = 1,
    days: Annotated[
        float, "How long it lasts. 0 is for ever.", Between(0, MAX_INVITE_DAYS)
    ] = DEFAULT_INVITE_DAYS,
    note: Annotated[str | None, "A reminder for the operator. It is never published."] = None,
    share: Annotated[list[str] | None, "Own logs that whoever uses it may read."] = None,
) -> Code:
    """Make an invite code. It is a secret, and is shown only this once."""
    code = await call.node.create_invite(uses, days=days or None, note=note, share=share or ())
    for name in share or ():
        await say_if_misnamed(call, name)
    reaches = [_limited_reach(address) for address in codes.parse(code).addresses]
    if all(reaches):
        call.notice(
            f"Note: this code works only {reaches[0]}; for more, serve with --external HOST,"
            " or connect to a room."
        )
    if refusal := call.services.guard.refusal(call.node.id):
        call.notice(f"Note: nobody can use it while publishing is held: {refusal}")
    return Code(str(code), code.classic)


def _limited_reach(address: PubAddress) -> str | None:
    if isinstance(address, TunnelAddress):
        return limited_reach(address.room.place.host) if address.room else None
    return limited_reach(address.host)


@operation("GET /api/invites", Needs.READER, only_own=True)
async def invites(call: Call) -> list[Invite]:
    """The invites given out, oldest first, without their codes."""
    return await call.node.invites()


@operation("POST /api/invites/revoke", Needs.WRITER)
async def revoke_invite(call: Call, invite: Annotated[str, "Its id or its code."]) -> None:
    """Close an invite. Whoever has used it stays followed."""
    await call.node.revoke_invite(invite)


@operation("POST /api/invites/use", Needs.WRITER)
async def use_invite(call: Call, invite: Annotated[str, "The code."]) -> Joined:
    """Have a pub follow this node, follow it in turn, and stay connected to it.

    A room's invite makes the node attend that room.
    """
    return await call.node.use_invite(invite)


@operation("GET /api/pubs", Needs.READER, role=Role.READ_ONLY)
async def pubs(call: Call) -> list[KnownPub]:
    """The addresses that the feeds fetched give in `pub` messages, nearest first."""
    return await call.node.pubs()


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
    """The bytes of a blob or an attachment, checked. For a read-only token, no peer is asked."""

    async def peek(id: str) -> bytes:
        """`get_blob` would also keep a blob that is only carried for a peer."""
        digest = parse_blob_id(id)
        data = await call.services.blob_store.read_whole(digest, remove_if_damaged=False)
        if data is None:
            raise NotFoundError(f"{blob_id(digest)} is not held; {NO_FETCHING}")
        return data

    if call.role > Role.READ_ONLY:
        pieces = call.node.read_blob(id, timeout=timeout)
    else:
        pieces = call.services.attachments.read(id, peek)
    async for piece in pieces:
        yield piece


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
