"""Writing to the own feed and logs, and choosing what to fetch."""

import sqlite3
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.node.api.base import Base, whole_number
from ebt_node.node.feeds import signing
from ebt_node.node.feeds.ledger import now_ms
from ebt_node.storage import ids, messages, writing
from ebt_node.storage.messages import Entry, Message
from ebt_node.storage.records import MAX_SEQUENCE, Head

# One call is one transaction, and nothing else is stored meanwhile.
MAX_CONTENTS = 100_000

Content = dict[str, Any] | str


class Publishing(Base):
    async def publish(
        self, content: Content, *, expect: int | None = None, force: bool = False
    ) -> Message:
        """Sign `content` into the main feed. It is on disk when this returns.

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

    async def follow(self, feed: str, *, force: bool = False) -> Message:
        return await self._contact(feed, force, following=True)

    async def unfollow(self, feed: str, *, force: bool = False) -> Message:
        return await self._contact(feed, force, following=False)

    async def block(self, feed: str, *, force: bool = False) -> Message:
        """Stop fetching the feed, refuse its connections, and keep our feed from it."""
        return await self._contact(feed, force, blocking=True)

    async def unblock(self, feed: str, *, force: bool = False) -> Message:
        return await self._contact(feed, force, blocking=False)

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

    async def _contact(self, feed: str, force: bool, **edge: bool) -> Message:
        contact = self._feed_key(feed)
        if contact == self.id:
            raise InvalidInputError("that is your own feed; give another's id")
        return await self.publish({"type": "contact", "contact": contact, **edge}, force=force)

    async def _sign(
        self, feed: str, sign: Callable[[sqlite3.Connection], signing.Signed], force: bool
    ) -> signing.Signed:
        ledger, safeguard = self._writer.ledger, self._writer.safeguard
        overridden = await safeguard.clear(feed, force=force)

        def committed(signed: signing.Signed) -> None:
            safeguard.lift(overridden)
            ledger.announce(signed.outcomes, signed_here=True)

        return await ledger.committer.submit(sign, committed)
