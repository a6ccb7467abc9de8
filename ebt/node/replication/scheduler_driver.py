"""Tells the scheduler what the store and the owner have changed."""

import asyncio
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ebt_node.errors import InvalidInputError
from ebt_node.node.arguments import whole_number
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import (
    AuthorsReviewed,
    ContactsChanged,
    Dropped,
    Evicted,
    MembersChanged,
    Stored,
)
from ebt_node.node.feeds.own_contacts import OwnContacts
from ebt_node.node.replication.driver import EbtDriver, Step
from ebt_node.node.runtime import Alarm, log, now
from ebt_node.replication.core import Ebt
from ebt_node.replication.scheduler import Scheduler, SchedulerState, Scope
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import (
    edges,
    eviction,
    imported,
    indexes,
    kept_blocks,
    kept_members,
    reading,
    receipts,
    trimming,
    writing,
)
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.feeds.edges import Edges
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# A longer list of requests takes several commits, so that peers are served in between.
REQUESTS_A_COMMIT = 2_000


async def load_scheduler(
    store: Store,
    committer: Committer,
    identity: Identity,
    ebt: Ebt,
    scope: Scope,
    members_of: str | None,
    *,
    only_own: bool,
) -> tuple[Scheduler, OwnContacts]:
    """With `only_own` it fetches nothing. It then knows whom we shun, if the node may sign."""
    state = SchedulerState({}, {}, [], [], set(), {}, members_of, None)
    if only_own and not store.writable:
        return Scheduler(ebt, state, scope, now()), OwnContacts(identity, committer, {}, {})
    if only_own:
        state, scope = await store.read(_with_own_relations, state, identity.id), Scope(0, ())
    else:
        state = await store.read(_load, members_of)
        for feed, floor in (await store.read(trimming.floors)).items():
            ebt.set_floor(feed, floor)
    if members_of and store.writable and members_of not in await store.read(kept_members.watched):
        committer.submit_quietly(partial(kept_members.watch, feed=members_of))
    own_contacts = await OwnContacts.load(
        store, committer, identity, state.edges.get(identity.id, {})
    )
    state.edges[identity.id] = Edges.of(own_contacts.edges())
    # Nothing else uses the machine yet, and these two go through every feed.
    scheduler = await asyncio.to_thread(Scheduler, ebt, state, scope, now())
    while scheduler.advance(now()):
        await asyncio.sleep(0)
    await asyncio.to_thread(scheduler.start, now())
    return scheduler, own_contacts


class SchedulerDriver:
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
        self._alarm = Alarm(partial(self._after_step, is_alarm=True))
        self._step = Step(scheduler, self._after_step)

    def step(self) -> Step[Scheduler]:
        """It ends with a step of the EBT machine, to which the scheduler passes what it decides."""
        return self._step

    async def request(self, feeds: list[str], keep: int | None, *, stop: bool) -> None:
        if keep is not None:
            keep = min(whole_number("keep", keep), MAX_SEQUENCE)
            if stop or not all(map(ids.is_log, feeds)):
                raise InvalidInputError("keep applies to a named log being requested; name the log")
            if self._own_id in map(ids.author_of, feeds):
                raise InvalidInputError(
                    "keep is for others' logs; use `trim` or `retain` on your own"
                )
        window = None if stop else keep or 0
        for start in range(0, len(feeds), REQUESTS_A_COMMIT):
            await self._request(feeds[start : start + REQUESTS_A_COMMIT], window)

    async def _request(self, feeds: list[str], window: int | None) -> None:
        def request(db: sqlite3.Connection) -> tuple[dict[str, Head], set[str]]:
            promised = {feed for feed in feeds if window and receipts.promised(db, feed)}
            return writing.request(db, feeds, window), promised

        def requested(outcome: tuple[dict[str, Head], set[str]]) -> None:
            trimmed, promised = outcome
            shorter = [Truncated(key, head.sequence, head, {}, []) for key, head in trimmed.items()]
            with self._driver.step() as ebt, self.step() as scheduler:
                scheduler.request([feed for feed in feeds if feed not in promised], window, now())
                scheduler.request(list(promised), 0, now())
                for feed in feeds:
                    ebt.set_floor(feed, 1)
                if shorter:
                    self._emit(Dropped(shorter))

        for feed in (await self._committer.submit(request, requested))[1]:
            log.warning("%s is held whole, since this node has signed a receipt for it", feed)

    @contextmanager
    def widened(self, hops: int, logs: Sequence[str]) -> Iterator[None]:
        """Meanwhile fetch at least the feeds within `hops`, and the logs that match."""
        with self.step() as scheduler:
            scheduler.widen(Scope(hops, logs))
        try:
            yield
        finally:
            with self.step() as scheduler:
                scheduler.narrow(Scope(hops, logs))

    def set_hops(self, hops: int) -> None:
        with self.step() as scheduler:
            scheduler.set_hops(hops)

    async def set_members_of(self, feed: str | None) -> None:
        """The caller must then have the gater look at every peer."""

        def watch(db: sqlite3.Connection) -> kept_members.KeptList | None:
            if feed is None:
                return None
            kept_members.watch(db, feed)
            return kept_members.load(db, feed)

        def watched(kept: kept_members.KeptList | None) -> None:
            with self.step() as scheduler:
                scheduler.set_members_of(feed, kept, now())

        if feed != self._driver.state.holdings.members.feed:
            await self._committer.submit(watch, watched)

    def lift_kept_block(self, contact: str) -> None:
        with self.step() as scheduler:
            scheduler.lift_kept_block(contact, now())

    async def settle(self) -> None:
        """Wait until the scheduler has worked out which feeds are wanted."""
        await self._driver.changed.until(lambda: not self._driver.state.is_choosing)

    def warnings(self) -> list[str]:
        wanted = self._driver.state.holdings.wanted
        evicted = [feed for feed in self._scheduler.evicted if feed not in wanted]
        kept_out = f"the disk budget keeps out {len(evicted):,} of the feeds; raise disk_budget"
        return [kept_out] if evicted else []

    def on_stored(self, event: Stored) -> None:
        with self.step() as scheduler:
            at = now()
            for run in event.runs:
                if run.added or run.skipped:
                    is_own = run.feed == self._own_id
                    said = self._own_contacts.hear(run) if is_own else run.indexed.edges
                    scheduler.stored(run, said, at, signed_here=event.signed_here)

    def on_dropped(self, event: Dropped) -> None:
        with self._driver.step() as ebt, self.step() as scheduler:
            if event.forgotten:
                scheduler.request([truncated.feed for truncated in event.feeds], None, now())
            for feed, _, head, said, kept, floor, kept_list in event.feeds:
                ebt.set_floor(feed, floor)
                left = self._own_contacts.replace_public(said) if feed == self._own_id else said
                scheduler.dropped(feed, head, left, kept, kept_list, now())

    def on_evicted(self, event: Evicted) -> None:
        with self.step() as scheduler:
            scheduler.set_evicted(event.feeds, now())

    def close(self) -> None:
        self._alarm.stop()

    def _after_step(self, *, is_alarm: bool = False) -> None:
        with self._driver.step():
            if is_alarm or self._scheduler.has_work():
                self._carry_out(is_alarm)

    def _carry_out(self, is_alarm: bool) -> None:
        scheduler, at = self._scheduler, now()
        # Once work is left over, only the alarm does it, or many steps in one turn would add up.
        if (is_alarm or not self._driver.state.is_choosing) and scheduler.advance(at):
            self._alarm.set(at)
        if scheduler.take_own_contacts_changed():
            self._emit(ContactsChanged())
        if members := scheduler.take_changed_members():
            self._emit(MembersChanged(members))
        if reviewed := scheduler.take_reviewed():
            self._emit(AuthorsReviewed(reviewed))
        if authors := scheduler.withholding.take_no_longer_imported():
            self._committer.submit_quietly(partial(imported.remove, authors=authors))


def _with_own_relations(
    db: sqlite3.Connection, state: SchedulerState, own_id: str
) -> SchedulerState:
    """Adds the follows and blocks of this node, and of the feed that names its members."""
    authors = {own_id, state.members_of or own_id}
    return state._replace(
        edges={author: Edges.of(indexes.edges_of(db, author)) for author in authors},
        kept_blocks=[block for author in authors for block in kept_blocks.load(db, author)],
        kept_list=kept_members.load(db, state.members_of) if state.members_of else None,
    )


def _load(db: sqlite3.Connection, members_of: str | None) -> SchedulerState:
    return SchedulerState(
        edges=edges.load(db),
        requests=reading.requests(db),
        announced_logs=indexes.announced_logs(db),
        kept_blocks=kept_blocks.load(db),
        imported=imported.load(db),
        evicted=eviction.priorities(db),
        members_of=members_of,
        kept_list=None if members_of is None else kept_members.load(db, members_of),
    )
