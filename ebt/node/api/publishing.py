"""Writing to the own feed and logs, and choosing what to fetch."""

import sqlite3
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.node.api.base import Base, whole_number
from ebt_node.node.feeds import contacts, signing
from ebt_node.node.feeds.ledger import now_ms
from ebt_node.storage.db import writing
from ebt_node.storage.formats import messages
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# One call is one transaction, and nothing else is stored meanwhile.
MAX_CONTENTS = 100_000

Content = dict[str, Any] | str
Compose = Callable[[sqlite3.Connection, Identity, str], list[contacts.Content]]


class Publishing(Base):
    async def publish(
        self, content: Content, *, expect: int | None = None, force: bool = False
    ) -> Message:
        """Sign `content` into the main feed. It is on disk when this returns.

        Content that has `recps` is encrypted to those feeds, and to this one.
        `expect` is the sequence that it should get, which makes a retry safe: if that message is
        there already, it is returned. `force` signs even though the feed may be longer elsewhere.
        """
        return (await self.publish_many([content], expect=expect, force=force))[0]

    async def publish_many(
        self, contents: Iterable[Content], *, expect: int | None = None, force: bool = False
    ) -> list[Message]:
        """As `publish`, for all the contents in one commit, or none of them."""
        if isinstance(contents, dict | str):
            raise InvalidInputError("publish_many takes a list of contents; use publish for one")
        batch = list(islice(contents, MAX_CONTENTS + 1))
        if len(batch) > MAX_CONTENTS:
            raise InvalidInputError(f"over {MAX_CONTENTS} contents at once; publish them in parts")
        if expect is not None:
            whole_number("expect", expect)
        identity = self._writer.identity
        signed = await self._sign(
            self.id, lambda db: signing.publish(db, identity, batch, now_ms(), expect), force
        )
        return [messages.decode_message(body, received) for body, received in signed.bodies]

    async def append(self, log: str, *values: object, force: bool = False) -> Entry:
        """Add the values to a named log as one atomic, signed batch. Returns the last entry."""
        identity, timestamp = self._writer.identity, now_ms()
        signed = await self._sign(
            ids.log_key(self.id, log),
            lambda db: signing.append(db, identity, log, values, timestamp),
            force,
        )
        return Entry(self.id, log, signed.outcomes[-1].head.sequence, timestamp, values[-1])

    async def follow(self, feed: str, *, private: bool = False, force: bool = False) -> Message:
        """Fetch the feed, unless it is blocked. A `private` follow is encrypted to this node."""
        return await self._contact(feed, partial(contacts.follow, private=private), force)

    async def unfollow(self, feed: str, *, force: bool = False) -> Message:
        """End a follow. A block of that feed stays."""
        return await self._contact(feed, contacts.unfollow, force)

    async def block(self, feed: str, *, private: bool = False, force: bool = False) -> Message:
        """Stop fetching the feed, refuse its connections, and keep our feed from it.

        A `private` block is encrypted to this node, so relays cannot honour it.
        """
        return await self._contact(feed, partial(contacts.block, private=private), force)

    async def unblock(self, feed: str, *, force: bool = False) -> Message:
        """Lift a block. A feed that was followed before is fetched again."""
        message = await self._contact(feed, contacts.unblock, force)
        self._parts.ledger.interests.lift_kept_block(self._feed_key(feed))
        self._parts.ledger.react()
        return message

    async def request(
        self, *feeds: str, log: str | None = None, keep: int | None = None, stop: bool = False
    ) -> None:
        """Fetch feeds, or one log of each, with no public follow. It lasts until `stop`.

        With `keep`, only about that many of a log's last entries are fetched and held.
        """
        ledger = self._writer.ledger
        keys = [self._feed_key(feed, log) for feed in feeds]
        if keep is not None:
            keep = min(whole_number("keep", keep), MAX_SEQUENCE)
            if log is None or stop:
                raise InvalidInputError("keep applies to a named log being requested; name the log")
            if self.id in map(ids.author_of, keys):
                raise InvalidInputError("your own logs are always held whole; leave keep out")
        window = None if stop else keep or 0

        def requested(cut: dict[str, Head]) -> None:
            ledger.interests.request(keys, window)
            for feed, head in cut.items():
                ledger.cut(feed, head)
            ledger.react()

        await ledger.committer.submit(partial(writing.request, feeds=keys, keep=window), requested)

    async def _contact(self, feed: str, compose: Compose, force: bool) -> Message:
        contact, identity = self._feed_key(feed), self._writer.identity
        if contact == self.id:
            raise InvalidInputError("that is your own feed; give another's id")

        def sign(db: sqlite3.Connection) -> signing.Signed:
            return signing.publish(db, identity, compose(db, identity, contact), now_ms())

        return messages.decode_message(*(await self._sign(self.id, sign, force)).bodies[0])

    async def _sign(
        self, feed: str, sign: Callable[[sqlite3.Connection], signing.Signed], force: bool
    ) -> signing.Signed:
        ledger, safeguard = self._writer.ledger, self._writer.safeguard
        overridden = await safeguard.clear(feed, force=force)

        def committed(signed: signing.Signed) -> None:
            safeguard.signed(feed, overridden)
            ledger.announce(signed.outcomes, signed_here=True)

        return await ledger.committer.submit(sign, committed)
