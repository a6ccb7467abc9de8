"""The place of one `read` in its feed, and what it does about entries that it cannot give."""

from collections.abc import Iterator

from ebt_node.node.feeds import pages
from ebt_node.node.feeds.notices import Notices, not_shared, partly_closed
from ebt_node.node.feeds.pages import Closed, Page
from ebt_node.storage.formats.messages import Entry, Message


class ForwardRead:
    """Takes pages, and gives their items once each and in order.

    It starts at the first item that is held and readable, unless `start` is above 1. It passes
    over a closed block only for a later one that it can read. Grants come in the order of their
    epochs, so the closed block's key is then not merely late.
    """

    def __init__(
        self, feed: str, start: int, end: int, limit: int, live: bool, notices: Notices, own_id: str
    ) -> None:
        self.feed = feed
        self.is_live = live
        # The next sequence to look at.
        self.next = start
        self._end = end
        self._limit = limit
        self._notices = notices
        self._own_id = own_id
        # If closed blocks lie just before `next`: where we stood before them, and their entries.
        self._before_closed = 0
        self._closed: Closed | None = None
        self._keys_granted = 0
        self._has_reported = False
        self._unreachable = range(0)

    @property
    def is_at_closed(self) -> bool:
        return self._closed is not None

    @property
    def _has_begun(self) -> bool:
        """Until then the read may start anywhere, so nothing that is dropped is a gap."""
        return (self._before_closed if self._closed else self.next) > 1

    @property
    def wants_more(self) -> bool:
        return self.next <= self._end and self._limit > 0

    @property
    def is_done(self) -> bool:
        return not self.wants_more and not (self.is_live and self.is_at_closed)

    @property
    def records_due(self) -> int:
        if self.is_at_closed:
            return pages.MAX_RECORDS
        return min(self._limit, self._end - self.next + 1)

    def steps_back(self, page: Page) -> bool:
        """If a key has come since the closed blocks were seen, they are looked at again."""
        if self._closed is None or page.keys_granted == self._keys_granted:
            return False
        self.next, self._closed = self._before_closed, None
        return True

    def take(self, page: Page) -> Iterator[Message | Entry]:
        for record in page.records:
            if not self.wants_more:
                return
            if isinstance(record, Closed):
                self._meet_closed(record, page)
                continue
            if self._has_begun:
                self.report_closed()
            else:
                self.next = 1
            self._closed, self._has_reported = None, False
            for item in pages.items(self.feed, *record, start=self.next):
                if 1 < self.next < item.sequence:
                    self.dropped_to(item.sequence - 1)
                is_due = self.next <= item.sequence <= self._end and self._limit > 0
                self.next = max(self.next, item.sequence + 1)
                if is_due:
                    self._limit -= 1
                    yield item
                if not self.wants_more:
                    return

    def dropped_to(self, last: int) -> None:
        """The sequences up to `last` are not held."""
        if last < self.next or not self.wants_more:
            return
        if self._has_begun:
            self._notices.gap(self.feed, last)
            self.next, self._closed = last + 1, None
        elif self.is_at_closed:
            self.next = last + 1

    def out_of_reach(self, entries: range) -> None:
        """No peer has these. The read is told once if it waits for one, and does not pass them."""
        if self.next in entries and self.wants_more and entries != self._unreachable:
            self._unreachable = entries
            self._notices.gap(self.feed, entries[-1], unreachable=True)

    def starts_late(self, first: int) -> None:
        """The log is wanted whole, and what precedes `first` has not been fetched."""
        if self._unreachable != range(1, first):
            self._unreachable = range(1, first)
            self._notices.late_start(self.feed, first)

    def report_closed(self) -> None:
        if self._closed is not None and not self._has_reported:
            self._has_reported = True
            self._notices.closed(partly_closed(self.feed, self._own_id, *self._closed))

    def _meet_closed(self, block: Closed, page: Page) -> None:
        if not page.is_reader and not self._has_reported:
            if not self.is_live:
                raise not_shared(self.feed, self._own_id)
            self._has_reported = True
            self._notices.closed(not_shared(self.feed, self._own_id))
        self.dropped_to(block.first - 1)
        if self._closed is None:
            self._before_closed, self._keys_granted = self.next, page.keys_granted
        first = self._closed.first if self._closed else max(self.next, block.first)
        self._closed, self.next = Closed(first, block.last), block.last + 1
