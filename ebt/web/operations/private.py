"""Sending and reading encrypted messages."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from ebt_node.node.feeds.change_reader import PrivateMessage
from ebt_node.storage.formats.messages import Message
from ebt_node.web.operation import SOCKET_ONLY, Call, Feed, Force, Needs, Page, operation
from ebt_node.web.operations.pages import DEFAULT_PAGE_ITEMS, Limit

After = Annotated[str | None, "The cursor of the last message seen. By default, `start`."]


@operation("POST /api/private", Needs.WRITER, only_own=True)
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


@operation(SOCKET_ONLY, Needs.READER, only_own=True)
async def read_private(
    call: Call, after: After = None, live: bool = False
) -> AsyncIterator[PrivateMessage]:
    async for message in call.node.private_messages(after, live=live):
        yield message
