"""Reads a feed a page at a time, so a slow reader holds one page and skips nothing unawares."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ebt_node.errors import (
    InvalidInputError,
    NotFoundError,
    StorageError,
)
from ebt_node.node.arguments import whole_number
from ebt_node.node.feeds import pages
from ebt_node.node.feeds.events import Stored, Stranded
from ebt_node.node.feeds.forward_read import ForwardRead
from ebt_node.node.feeds.missing_past import MissingPast
from ebt_node.node.feeds.notices import Notices, not_shared, partly_closed
from ebt_node.node.feeds.pages import Page
from ebt_node.node.feeds.recent import RecentRuns
from ebt_node.node.runtime import Pace
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import gaps, indexes, message_ids, reading
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats import classic
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import EMPTY, MAX_SEQUENCE, Head
from ebt_node.storage.keys import ids

# A read-only node hears of no commit, so it looks this often.
POLL_SECONDS = 0.05


class Reader:
    """Gives stored messages and entries to apps, and wakes live readers as more are stored."""

    def __init__(
        self,
        store: Store,
        committer: Committer,
        heads: Mapping[str, Head],
        recent: RecentRuns,
        keyring: Keyring,
        missing_past: MissingPast,
    ) -> None:
        self._store = store
        self._committer = committer
        self._heads = heads
        self._recent = recent
        self._keyring = keyring
        self._missing_past = missing_past
        self._watchers: dict[str, set[asyncio.Event]] = {}
        # Counts the logs that were found unable to go on.
        self._strandings = 0
        self._closed = False

    def read(
        self,
        feed: str,
        start: int | None,
        end: int | None,
        limit: int | None,
        *,
        reverse: bool,
        live: bool,
        notices: Notices,
    ) -> AsyncIterator[Message | Entry]:
        if reverse and live:
            raise InvalidInputError("a live read cannot run in reverse; choose one")
        first = 1 if start is None else max(1, whole_number("start", start, 0))
        last = MAX_SEQUENCE if end is None else min(whole_number("end", end, 0), MAX_SEQUENCE)
        count = MAX_SEQUENCE if limit is None else whole_number("limit", limit, 0)
        own_id = self._keyring.own_id
        if reverse:
            return self._backwards(feed, first, last, count, notices)
        return self._forwards(ForwardRead(feed, first, last, count, live, notices, own_id))

    async def get(self, id: str) -> Message:
        digest = ids.parse_message_id(id)
        if self._store.writable and await self._store.read(message_ids.is_behind):
            await self._committer.submit(message_ids.catch_up)
        stored = await self._store.read(message_ids.find, digest)
        if stored is None:
            raise NotFoundError(f"{ids.message_id(digest)} is not held; fetch its author's feed")
        return classic.decode_message(stored.body, stored.received)

    async def clock(self) -> dict[str, int]:
        heads = await self._store.read(reading.heads)
        return {feed: head.sequence for feed, head in heads.items()}

    async def names(self) -> dict[str, str]:
        return await self._store.read(indexes.names)

    @contextmanager
    def watching(self, *feeds: str) -> Iterator[asyncio.Event]:
        """An event that is set whenever one of these grows, so that idle watchers cost nothing."""
        grown = asyncio.Event()
        for feed in feeds:
            self._watchers.setdefault(feed, set()).add(grown)
        try:
            yield grown
        finally:
            for feed in feeds:
                self._watchers[feed].remove(grown)
                if not self._watchers[feed]:
                    del self._watchers[feed]

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if run.added or run.skipped:
                for grown in self._watchers.get(run.feed, ()):
                    grown.set()

    def on_stranded(self, event: Stranded) -> None:
        self._strandings += 1
        for grown in self._watchers.get(event.log, ()):
            grown.set()

    def close(self) -> None:
        """End the live reads."""
        self._closed = True
        for watchers in self._watchers.values():
            for grown in watchers:
                grown.set()

    async def _forwards(self, read: ForwardRead) -> AsyncIterator[Message | Entry]:
        strandings, pace = None, Pace()
        while not read.is_done:
            head = self._heads.get(read.feed)
            try:
                page = await self._page(read)
                if read.is_live and read.next == 1 and await self._missing_past.of_log(read.feed):
                    read.starts_late(self._heads.get(read.feed, EMPTY).first)
            except StorageError:
                if read.is_live and self._closed:
                    return
                raise
            if read.steps_back(page):
                continue
            for item in read.take(page):
                yield item
                if pace.is_due():
                    await pace.pause()
            if not page.records and not self._closed and read.next > 1:
                read.dropped_to(await self._store.read(gaps.dropped_to, read.feed))
            if not page.records and (not read.is_live or self._closed):
                break
            if read.is_live and not read.is_done:
                is_news = strandings != self._strandings or not self._store.writable
                if is_news and not (self._closed or self._holds_next(read)):
                    strandings = self._strandings
                    read.out_of_reach(await self._store.read(gaps.unreachable, read.feed))
                await self._until_more(read, page, head, strandings)
        read.report_closed()

    async def _page(self, read: ForwardRead) -> Page:
        may_be_recent = read.is_live and not (self._closed or read.is_at_closed)
        run = self._recent.starting_at(read.feed, read.next) if may_be_recent else None
        if run is not None and (page := pages.of_run(self._keyring, read.feed, run)):
            return page
        of_store = partial(pages.of_store, wants_grants=read.is_at_closed)
        return await self._store.read(
            of_store, self._keyring, reading.page, read.feed, read.next, read.records_due
        )

    async def _backwards(
        self, feed: str, start: int, end: int, limit: int, notices: Notices
    ) -> AsyncIterator[Message | Entry]:
        own_id, has_met_closed, pace = self._keyring.own_id, False, Pace()
        while start <= end and limit:
            count = pages.MAX_RECORDS if has_met_closed else min(limit, end - start + 1)
            page = await self._store.read(
                pages.of_store, self._keyring, reading.page_backwards, feed, end, count
            )
            if not page.records or page.first > end:
                return
            for record in page.records:
                if isinstance(record, pages.Open):
                    for item in pages.items(feed, *record, reverse=True):
                        if start <= item.sequence <= end and limit:
                            limit -= 1
                            yield item
                        if pace.is_due():
                            await pace.pause()
                elif not page.is_reader:
                    raise not_shared(feed, own_id)
                elif record.last >= start and limit and not has_met_closed:
                    has_met_closed = True
                    notices.closed(partly_closed(feed, own_id, record.first, record.last))
            end = page.first - 1

    async def _until_more(
        self, read: ForwardRead, page: Page, head: Head | None, strandings: int | None
    ) -> None:
        """Wait for the feed to grow, or for its author's main feed, which may bring a key."""
        if read.is_at_closed and page.records and read.wants_more:
            return  # Only the store's last page shows that nothing readable follows.
        read.report_closed()
        if not self._store.writable:
            await asyncio.sleep(0 if page.records and read.wants_more else POLL_SECONDS)
            return
        author = ids.author_of(read.feed)

        def has_more() -> bool:
            has_begun = read.next == 1 and self._heads.get(read.feed) != head
            if has_begun or self._holds_next(read) or strandings != self._strandings:
                return True
            return read.is_at_closed and self._heads.get(author, EMPTY).sequence > page.main_length

        with self.watching(read.feed, *[author] * read.is_at_closed) as grown:
            while not (self._closed or has_more()):
                await grown.wait()
                grown.clear()

    def _holds_next(self, read: ForwardRead) -> bool:
        """Whether the log has the next entry, or has passed it. A new read needs a block."""
        head = self._heads.get(read.feed, EMPTY)
        is_there = head.sequence >= read.next and (head.messages > 0 or read.next > 1)
        return self._store.writable and read.wants_more and is_there
