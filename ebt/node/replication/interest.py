"""Tells the scheduler what the store and the owner have changed."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ebt_node.errors import InvalidInputError
from ebt_node.node.arguments import whole_number
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import ContactsChanged, Dropped, Evicted, Stored
from ebt_node.node.feeds.own_contacts import OwnContacts
from ebt_node.node.replication.driver import EbtDriver, Stepped
from ebt_node.node.waiting import now
from ebt_node.replication.scheduler import Scheduler, Scope, Wishes
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import eviction, imported, indexes, kept_blocks, reading, writing
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head
from ebt_node.storage.keys import ids


def load_wishes(db: sqlite3.Connection) -> Wishes:
    return Wishes(
        edges=indexes.edges(db),
        requests=reading.requests(db),
        announced_logs=indexes.announced_logs(db),
        kept_blocks=kept_blocks.load(db),
        imported=imported.load(db),
        evicted=eviction.priorities(db),
    )


class Interest:
    """Keeps the feeds that are fetched in line with follows, blocks, requests and evictions."""

    def __init__(
        self,
        driver: EbtDriver,
        scheduler: Scheduler,
        own_contacts: OwnContacts,
        committer: Committer,
        emit: Emit,
    ) -> None:
        self._driver = driver
        self._scheduler = scheduler
        self._own_contacts = own_contacts
        self._committer = committer
        self._emit = emit
        self._own_id = driver.state.holdings.own_id
        self._contact_changes = scheduler.own_contact_changes

    async def request(self, feeds: list[str], keep: int | None, *, stop: bool) -> None:
        if keep is not None:
            keep = min(whole_number("keep", keep), MAX_SEQUENCE)
            if stop or not all(map(ids.is_log, feeds)):
                raise InvalidInputError("keep applies to a named log being requested; name the log")
            if self._own_id in map(ids.author_of, feeds):
                raise InvalidInputError("your own logs are always held whole; leave keep out")
        window = None if stop else keep or 0

        def requested(trimmed: dict[str, Head]) -> None:
            with self._driver.step():
                self._scheduler.request(feeds, window, now())
                self._emit(
                    Dropped([Truncated(f, h.sequence, h, {}, []) for f, h in trimmed.items()])
                )

        await self._committer.submit(partial(writing.request, feeds=feeds, keep=window), requested)

    @contextmanager
    def widened(self, hops: int, logs: Sequence[str]) -> Iterator[None]:
        """Meanwhile fetch at least the feeds within `hops`, and the logs that match."""
        with self._driver.step():
            self._scheduler.widen(Scope(hops, logs), now())
        try:
            yield
        finally:
            with self._driver.step():
                self._scheduler.narrow(Scope(hops, logs), now())

    def lift_kept_block(self, contact: str) -> None:
        with self._driver.step():
            self._scheduler.lift_kept_block(contact, now())

    def warnings(self) -> list[str]:
        evicted = self._scheduler.evicted.keys() - self._driver.state.holdings.wanted.keys()
        kept_out = f"the disk budget keeps out {len(evicted):,} of the feeds; raise disk_budget"
        return [kept_out] if evicted else []

    def on_stored(self, event: Stored) -> None:
        with self._driver.step():
            at = now()
            for run in event.runs:
                if run.added:
                    is_own = run.feed == self._own_id
                    edges = self._own_contacts.hear(run) if is_own else run.indexed.edges
                    self._scheduler.stored(run, edges, at)

    def on_dropped(self, event: Dropped) -> None:
        with self._driver.step():
            if event.forgotten:
                self._scheduler.request([truncated.feed for truncated in event.feeds], None, now())
            for truncated in event.feeds:
                is_own = truncated.feed == self._own_id
                edges = (
                    self._own_contacts.replace_public(truncated.edges)
                    if is_own
                    else truncated.edges
                )
                self._scheduler.dropped(
                    truncated.feed, truncated.head, edges, truncated.kept_blocks, now()
                )

    def on_evicted(self, event: Evicted) -> None:
        with self._driver.step():
            self._scheduler.set_evicted(event.feeds, now())

    def on_stepped(self, _: Stepped) -> None:
        """Carry out what the scheduler has decided."""
        if self._contact_changes != self._scheduler.own_contact_changes:
            self._contact_changes = self._scheduler.own_contact_changes
            self._emit(ContactsChanged())
        if authors := self._scheduler.withholding.take_no_longer_imported():
            self._committer.submit_quietly(partial(imported.remove, authors=authors))
