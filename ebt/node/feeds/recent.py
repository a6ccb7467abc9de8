"""The latest small run of the busiest feeds, so that a live message is passed on with no read."""

from collections import OrderedDict
from typing import NamedTuple

from ebt_node.node.feeds.events import Dropped, Stored
from ebt_node.replication.outbox import Read
from ebt_node.storage.feeds.reading import Span
from ebt_node.storage.feeds.writing import Appended

MAX_FEEDS = 256
MAX_RUN_BYTES = 16 << 10


class RecentRun(NamedTuple):
    """The records of one commit to one feed."""

    span: Span
    # When it was stored, in milliseconds since 1970.
    received: int


class RecentRuns:
    """A cache of the last run that was stored of each feed."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, RecentRun] = OrderedDict()

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if run.skipped:
                self._runs.pop(run.feed, None)
            if run.added and not run.is_past:
                self._remember(run)

    def on_dropped(self, event: Dropped) -> None:
        for truncated in event.feeds:
            self._runs.pop(truncated.feed, None)

    def starting_at(self, feed: str, start: int) -> RecentRun | None:
        run = self._runs.get(feed)
        return run if run and run.span.first == start else None

    def span_for(self, read: Read) -> Span | None:
        run = self.starting_at(read.feed, read.start)
        return run.span if run and run.span.last <= read.end else None

    def _remember(self, appended: Appended) -> None:
        self._runs.pop(appended.feed, None)
        bodies = [record.body for record in appended.added]
        if sum(map(len, bodies)) <= MAX_RUN_BYTES:
            span = Span(appended.added[0].first, appended.added[-1].last, bodies)
            self._runs[appended.feed] = RecentRun(span, appended.received)
            if len(self._runs) > MAX_FEEDS:
                self._runs.popitem(last=False)
