"""The latest small run of the busiest feeds, so that a live message is passed on with no read."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from ebt_node.node.feeds.events import Dropped, Stored
from ebt_node.replication.outbox import Read
from ebt_node.storage.feeds.reading import Span
from ebt_node.storage.feeds.writing import Appended

MAX_BYTES = 2 << 20
MAX_RUN_BYTES = 16 << 10
# What this cache spends on a run, besides its bodies.
RUN_BYTES = 512


class RecentRun(NamedTuple):
    """The records of one commit to one feed."""

    span: Span
    # When it was stored, in milliseconds since 1970.
    received: int
    size: int


class RecentRuns:
    """A cache of the last run that was stored of each feed."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, RecentRun] = OrderedDict()
        self._bytes = 0

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if run.skipped:
                self._forget(run.feed)
            if run.added and not run.is_past:
                self._remember(run)

    def on_dropped(self, event: Dropped) -> None:
        for truncated in event.feeds:
            self._forget(truncated.feed)

    def starting_at(self, feed: str, start: int) -> RecentRun | None:
        run = self._runs.get(feed)
        return run if run and run.span.first == start else None

    def spans(self, reads: Iterable[Read], budget: int) -> list[Span]:
        """As `reading.spans`, but it stops at the first read that is not of a recent run."""
        found = []
        for feed, start, end in reads:
            run = self.starting_at(feed, start)
            if run is None or run.span.last > end or budget <= 0:
                break
            found.append(run.span)
            budget -= run.size
        return found

    def _remember(self, appended: Appended) -> None:
        self._forget(appended.feed)
        bodies = [record.body for record in appended.added]
        if (size := RUN_BYTES + sum(map(len, bodies))) <= MAX_RUN_BYTES:
            span = Span(appended.added[0].first, appended.added[-1].last, bodies)
            self._runs[appended.feed] = RecentRun(span, appended.received, size)
            self._bytes += size
            while self._bytes > MAX_BYTES:
                self._forget(next(iter(self._runs)))

    def _forget(self, feed: str) -> None:
        if run := self._runs.pop(feed, None):
            self._bytes -= run.size
