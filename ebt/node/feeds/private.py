"""Finds the private messages that are meant for us."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from ebt_node.node.feeds import reader
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.storage.formats.messages import Message
from ebt_node.storage.keys import box
from ebt_node.storage.keys.identity import Identity


class PrivateMessage(NamedTuple):
    # As that of a Change.
    cursor: str
    # As it was signed, still encrypted.
    message: Message
    content: Any


async def addressed_to(
    identity: Identity, ledger: Ledger, after: str | None, live: bool
) -> AsyncIterator[PrivateMessage]:
    # A gap is in a log, or is a whole feed that the disk budget dropped.
    boxed = reader.changes(
        ledger, after, live=live, on_gap=lambda _: None, containing=box.BOXED_END
    )
    async for cursor, message in boxed:
        if isinstance(message, Message):
            content = box.unseal(identity, message.content)
            if content is not None:
                yield PrivateMessage(cursor, message, content)
