"""Reading what a node holds: by feed, by id, or in the order of arrival."""

from collections.abc import AsyncIterator
from typing import Any, overload

from ebt_node.errors import InvalidInputError, NotFoundError
from ebt_node.node.api.base import Base, whole_number
from ebt_node.node.feeds import reader
from ebt_node.node.feeds.reader import Change, OnGap
from ebt_node.storage.db import indexes, lookup, reading
from ebt_node.storage.formats import messages
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids


class Reading(Base):
    @overload
    def read(
        self,
        feed: str,
        *,
        log: None = None,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
    ) -> AsyncIterator[Message]: ...

    @overload
    def read(
        self,
        feed: str,
        *,
        log: str,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
    ) -> AsyncIterator[Entry]: ...

    def read(
        self,
        feed: str,
        *,
        log: str | None = None,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
    ) -> AsyncIterator[Any]:
        """The messages of a feed, or the entries of one of its logs, from `start` to `end`.

        Both ends are included, and `start` is the lower one also in `reverse`. With `live`, new
        ones follow the stored ones, with no repeat, until the node closes. If `keep` has dropped
        entries that were due, this raises GapError, or passes that to `on_gap` and goes on.
        """
        if reverse and live:
            raise InvalidInputError("a live read cannot run in reverse; choose one")
        key, ledger = self._feed_key(feed, log), self._parts.ledger
        first = 1 if start is None else max(1, whole_number("start", start, 0))
        last = MAX_SEQUENCE if end is None else min(whole_number("end", end, 0), MAX_SEQUENCE)
        count = MAX_SEQUENCE if limit is None else whole_number("limit", limit, 0)
        if reverse:
            return reader.backwards(ledger, key, first, last, count)
        return reader.forwards(ledger, key, first, last, count, live, on_gap or reader.refuse)

    def changes(
        self, after: str | None = None, *, live: bool = False, on_gap: OnGap | None = None
    ) -> AsyncIterator[Change]:
        """Every message and entry of every feed, in the order that they arrived.

        Store a change's `cursor` with what you derive from it, and pass it as `after` to go on.
        What was dropped before it was read is reported as by `read`.
        """
        return reader.changes(self._parts.ledger, after, live=live, on_gap=on_gap or reader.refuse)

    async def get(self, id: str) -> Message:
        """The message with this id. Raises NotFoundError if it is not held."""
        digest, store = ids.parse_message_id(id), self._parts.store
        if store.writable and await store.read(lookup.is_behind):
            await self._parts.ledger.committer.submit(lookup.catch_up)
        stored = await store.read(lookup.find, digest)
        if stored is None:
            raise NotFoundError(f"{ids.message_id(digest)} is not held; fetch its author's feed")
        return messages.decode_message(stored.body, stored.received)

    async def clock(self) -> dict[str, int]:
        """The head of every feed held, and of every log, as `FEED/NAME`."""
        heads = await self._parts.store.read(reading.heads)
        return {feed: head.sequence for feed, head in heads.items()}

    async def names(self) -> dict[str, str]:
        """The name that each feed gives itself. It is the author's text: escape it to show it."""
        return await self._parts.store.read(indexes.names)
