"""Messages that only their recipients can read."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.node.api.publishing import Publishing
from ebt_node.node.feeds import private, sealing
from ebt_node.node.feeds.private import PrivateMessage
from ebt_node.storage.formats.messages import Message
from ebt_node.storage.keys.box import unseal


class Private(Publishing):
    async def publish_private(
        self, content: dict[str, Any], to: str | Sequence[str], *, force: bool = False
    ) -> Message:
        """Publish content that only this node and up to six others can read.

        Its readers are those in `to` together with any in the content's `recps`.
        """
        if not isinstance(to, str | list | tuple):
            raise InvalidInputError("`to` must be a feed id, or a list of them")
        recipients = [self._feed_key(feed) for feed in ([to] if isinstance(to, str) else to)]
        addressed = sealing.addressed(self.id, content, recipients)
        if not (isinstance(addressed, dict) and addressed.get("recps")):
            raise InvalidInputError("a private message needs a recipient; name one, or `me`")
        return await self.publish(addressed, force=force)

    def decrypt(self, message: Message) -> Any | None:
        """The content of a private message, or None if it is not one for this node."""
        if not isinstance(message, Message):
            raise InvalidInputError("decrypt takes a message, as `read` gives it")
        return unseal(self._parts.identity, message.content)

    def private_messages(
        self, after: str | None = None, *, live: bool = False
    ) -> AsyncIterator[PrivateMessage]:
        """As `changes`, for the private messages that this node can read."""
        return private.addressed_to(self._parts.identity, self._parts.ledger, after, live)
