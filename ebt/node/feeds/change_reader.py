"""Reads all feeds and logs as one stream, from a cursor."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ebt_node.errors import (
    GapError,
    InvalidInputError,
    PrivateLogError,
    StorageError,
)
from ebt_node.node.feeds import pages
from ebt_node.node.feeds.events import Stored
from ebt_node.node.feeds.notices import MAX_LOGS_REPORTED, Notices, not_shared
from ebt_node.node.feeds.reader import POLL_SECONDS
from ebt_node.node.runtime import Pace, Signal
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import changes, cursors
from ebt_node.storage.feeds.changes import Wanted
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats import grants
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity

MAX_PATTERN_CHARACTERS = 512


class Change(NamedTuple):
    """A message or an entry, with the cursor from which to go on after it."""

    cursor: str
    message: Message | Entry


class Passed(NamedTuple):
    """The cursor after all that has been looked at, and whether that is all there is."""

    cursor: str
    is_all: bool


class PrivateMessage(NamedTuple):
    """A message as it was signed, with its cursor and its decrypted content."""

    cursor: str
    message: Message
    content: Any


def feed_filter(authors: Iterable[str], pattern: str | None) -> Wanted | None:
    """Chooses the feeds of some authors, the logs whose names match a pattern, or both."""
    starts = tuple(authors)
    if pattern is None:
        return (lambda feed: feed.startswith(starts)) if starts else None
    if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_PATTERN_CHARACTERS:
        raise InvalidInputError('the log must be a name, or a pattern such as "sensor-*"')

    def is_wanted(feed: str) -> bool:
        name = ids.split_key(feed)[1] or ""
        is_match = ids.is_log(feed) and (name == pattern or fnmatchcase(name, pattern))
        return is_match and feed.startswith(starts or "")

    return is_wanted


class ChangeReader:
    """Gives apps the changes and the private messages, and wakes live readers as more arrive."""

    def __init__(self, store: Store, keyring: Keyring) -> None:
        self._store = store
        self._keyring = keyring
        # Counts the commits that have stored something.
        self.arrivals = 0
        self._arrived = Signal()
        self._closed = False

    async def changes(
        self, after: str | None, wanted: Wanted | None, *, live: bool, notices: Notices
    ) -> AsyncIterator[Change]:
        async for step in self.steps(after, wanted, live=live):
            if isinstance(step, Change):
                yield step
            elif isinstance(step, GapError):
                notices.gap(step.feed, step.last, step.cursor)
            elif isinstance(step, PrivateLogError):
                notices.closed(step)

    async def steps(
        self, after: str | None, wanted: Wanted | None, *, live: bool, containing: bytes = b""
    ) -> AsyncIterator[Change | GapError | PrivateLogError | Passed]:
        """The changes, with what cannot be given in its place among them.

        A record whose body lacks `containing` is passed over without being decoded.
        """
        now = await self._store.read(cursors.latest)
        start = cursors.parse(after, now)
        reported: set[str] = set()
        pace = Pace()
        while True:
            arrivals = self.arrivals
            try:
                page = await self._store.read(changes.page, self._keyring, start, wanted)
            except StorageError:
                if live and self._closed:
                    return
                raise
            for found in page.found:
                if isinstance(found, changes.Gap):
                    yield GapError(found.feed, found.last, start.at(*found.place))
                elif isinstance(found, changes.Closed):
                    if found.log not in reported and len(reported) < MAX_LOGS_REPORTED:
                        reported.add(found.log)
                        yield not_shared(found.log, self._keyring.own_id)
                elif containing in (stored := found.stored).body:
                    for item in pages.items(stored.feed, stored.body, stored.received, found.key):
                        place = found.arrival, found.offset + item.sequence
                        if place > start.place:
                            yield Change(start.at(*place), item)
                        if pace.is_due():
                            await pace.pause()
            start = start._replace(arrival=page.end[0], sequence=page.end[1])
            yield Passed(start.at(*page.end), page.is_last)
            if page.is_last:
                if not live or self._closed:
                    return
                await self.until_more_than(arrivals)

    async def private_messages(
        self, identity: Identity, after: str | None, *, live: bool
    ) -> AsyncIterator[PrivateMessage]:
        # Gaps are passed over: each is in a log, or is a whole feed that the disk budget dropped.
        async for step in self.steps(after, None, live=live, containing=box.BOXED_END):
            if isinstance(step, Change) and isinstance(step.message, Message):
                content = box.unseal(identity, step.message.content)
                if content is not None and not grants.is_about_keys(content):
                    yield PrivateMessage(step.cursor, step.message, content)

    async def latest_cursor(self) -> str:
        """The cursor after which only what is still to arrive follows."""
        now = await self._store.read(cursors.latest)
        return now.at(now.arrival, now.sequence)

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if run.added or run.skipped:
                self.arrivals += 1
                self._arrived.notify()
                return

    def close(self) -> None:
        """End the live reads."""
        self._closed = True
        self._arrived.notify()

    async def until_more_than(self, arrivals: int) -> None:
        if self._store.writable:
            await self._arrived.until(lambda: self._closed or self.arrivals > arrivals)
        else:
            await asyncio.sleep(POLL_SECONDS)
