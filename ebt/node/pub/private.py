"""Private messages: sealing one as SSB clients expect it, and finding those meant for us."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.node.feeds import readers
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.storage import private
from ebt_node.storage.identity import Identity
from ebt_node.storage.messages import Message


class PrivateMessage(NamedTuple):
    # As that of a Change.
    cursor: str
    # As it was signed, still encrypted.
    message: Message
    content: Any


def seal(own_id: str, content: object, recipients: Sequence[str]) -> str:
    """The sender is added, since it could not read its own message otherwise."""
    if not recipients:
        raise InvalidInputError("a private message needs a recipient; name one, or `me`")
    everyone = list(dict.fromkeys([*recipients, own_id]))
    if len(everyone) > private.MAX_RECIPIENTS:
        raise InvalidInputError(
            f"a private message has at most {private.MAX_RECIPIENTS - 1} recipients besides you,"
            f" and this has {len(everyone) - 1}"
        )
    kind = content.get("type") if isinstance(content, dict) else None
    if not isinstance(content, dict) or not isinstance(kind, str) or not kind:
        raise InvalidInputError('the content must be an object with a "type", such as "post"')
    return private.seal(content | {"recps": everyone}, everyone)


async def addressed_to(
    identity: Identity, ledger: Ledger, after: str | None, live: bool
) -> AsyncIterator[PrivateMessage]:
    boxed = readers.changes(ledger, after, live=live, containing=b'.box"')
    async for cursor, message in boxed:
        if isinstance(message, Message):
            content = private.unseal(identity, message.content)
            if content is not None:
                yield PrivateMessage(cursor, message, content)
