"""Invites, blobs, private messages, and moving in from an `.ssb` folder."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypedDict

from ebt_node.node.api.pub import DEFAULT_INVITE_DAYS, MAX_INVITE_DAYS, MAX_INVITE_USES
from ebt_node.node.parts import Parts
from ebt_node.node.pub import settings
from ebt_node.node.pub.directory import KnownPub
from ebt_node.node.pub.moving import MoveResult
from ebt_node.node.pub.private import PrivateMessage
from ebt_node.node.pub.redeeming import Joined
from ebt_node.storage.invites import Invite
from ebt_node.storage.messages import Message
from ebt_node.web.operation import Call, Feed, Force, Needs, Page, Upload, operation
from ebt_node.web.operations.reading import DEFAULT_PAGE_ITEMS, Id, Limit
from ebt_node.web.schema import Between

MAX_BLOB_WAIT_SECONDS = 3600
# A damaged log can have a problem for each of a million records.
MAX_PROBLEMS_SHOWN = 50

BlobId = Annotated[str, "A blob id, or its `ssb:blob/classic/` form."]
After = Annotated[str | None, "The cursor of the last message seen."]


class Code(TypedDict):
    invite: str


@operation("POST /api/invites", Needs.SERVER)
async def create_invite(
    call: Call,
    uses: Annotated[int, "How many people may use it.", Between(1, MAX_INVITE_USES)] = 1,
    days: Annotated[
        float, "How long it lasts. 0 is for ever.", Between(0, MAX_INVITE_DAYS)
    ] = DEFAULT_INVITE_DAYS,
    note: Annotated[str | None, "A reminder for the operator. It is never published."] = None,
) -> Code:
    """Make an invite code. It is a secret, and is shown only this once."""
    code = await call.node.create_invite(uses, days=days or None, note=note)
    if code.startswith(("0.0.0.0:", ":::")):
        call.notice("Note: this code works only on this machine; serve with --external HOST.")
    if refusal := call.parts.safeguard.refusal(call.node.id):
        call.notice(f"Note: nobody can use it while publishing is held: {refusal}")
    return {"invite": code}


@operation("GET /api/invites", Needs.READER)
async def invites(call: Call) -> list[Invite]:
    """The invites given out, oldest first, without their codes."""
    return await call.node.invites()


@operation("POST /api/invites/revoke", Needs.WRITER)
async def revoke_invite(call: Call, invite: Annotated[str, "Its id or its code."]) -> None:
    """Close an invite. Whoever has used it stays followed."""
    await call.node.revoke_invite(invite)


@operation("POST /api/invites/use", Needs.WRITER)
async def use_invite(call: Call, invite: Annotated[str, "The code."]) -> Joined:
    """Have a pub follow this node, follow it in turn, and stay connected to it."""
    return await call.node.use_invite(invite)


@operation("GET /api/pubs", Needs.READER)
async def pubs(call: Call) -> list[KnownPub]:
    """The addresses that the feeds fetched give in `pub` messages, nearest first."""
    return await call.node.pubs()


def _blob_and_a_byte(parts: Parts) -> int:
    """One byte too many shows that it is too large."""
    return settings.of(parts.config).max_blob_bytes + 1


@operation("POST /api/blobs", Needs.WRITER, reads_at_most=_blob_and_a_byte)
async def add_blob(call: Call, data: Upload) -> Id:
    """Store the body as a blob."""
    enough = _blob_and_a_byte(call.parts)

    def read() -> bytes:
        # A pipe gives only what has arrived.
        taken = bytearray()
        while len(taken) < enough and (piece := data.read(enough - len(taken))):
            taken += piece
        return bytes(taken)

    return {"id": await call.node.add_blob(await asyncio.to_thread(read))}


@operation("GET /api/blob", Needs.READER)
async def get_blob(
    call: Call,
    id: BlobId,
    timeout: Annotated[
        float,
        "How many seconds to ask peers for it, if it is not held.",
        Between(0, MAX_BLOB_WAIT_SECONDS),
    ] = 0,
) -> AsyncIterator[bytes]:
    """A blob's bytes, checked by its hash."""
    yield await call.node.get_blob(id, timeout=timeout)


@operation("POST /api/blobs/remove", Needs.WRITER)
async def remove_blob(call: Call, id: BlobId) -> None:
    """Delete a blob."""
    await call.node.remove_blob(id)


@operation("POST /api/private", Needs.WRITER)
async def publish_private(
    call: Call,
    to: Annotated[list[Feed], "Up to six readers besides this node."],
    content: Annotated[dict[str, Any], "An object with a `type`."],
    force: Force = False,
) -> Message:
    """Sign a message that only this node and its recipients can read."""
    return await call.node.publish_private(content, to, force=force)


@operation("GET /api/private", Needs.READER)
async def private_messages(
    call: Call, after: After = None, limit: Limit = DEFAULT_PAGE_ITEMS
) -> Page[PrivateMessage]:
    """A page of the private messages that this node can read, in the order that they arrived."""
    found: list[PrivateMessage] = []
    async for message in call.node.private_messages(after):
        if len(found) == limit:
            return Page(found, {"after": found[-1].cursor})
        found.append(message)
    return Page(found, None)


@operation(None, Needs.READER)
async def read_private(
    call: Call, after: After = None, live: bool = False
) -> AsyncIterator[PrivateMessage]:
    async for message in call.node.private_messages(after, live=live):
        yield message


@operation(None, Needs.WRITER)
async def move_in(call: Call, folder: str) -> MoveResult:
    problems = 0

    def on_problem(text: str) -> None:
        nonlocal problems
        problems += 1
        if problems <= MAX_PROBLEMS_SHOWN:
            call.notice(text)

    done = await call.node.move_in(folder, on_problem=on_problem, on_progress=call.progress)
    if problems > MAX_PROBLEMS_SHOWN:
        call.notice(f"and {problems - MAX_PROBLEMS_SHOWN:,} more problems")
    return done
