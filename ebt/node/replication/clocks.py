"""Keeps each peer's clock across connections, which is what lets a reconnect skip requests."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import NamedTuple, TypeVar

from ebt_node.node.runtime import Tasks, log, now
from ebt_node.replication import leaves
from ebt_node.replication.link import DECLINED, Link
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.network import peers

# A crash loses at most this much of what peers have said that they hold.
SAVE_SECONDS = 30.0
# An idle peer has nothing to save, but after a crash it must not seem to have left long ago.
TURNS_TO_NOTE_IDLE = 10
# Open links are saved about this many entries to a commit, so that no live message waits long.
ENTRIES_A_COMMIT = 1000
# How often a peer is asked again about what cannot be checked by a digest.
FULL_CLOCK_SECONDS = 24 * 3600

News = TypeVar("News")


class Recalled(NamedTuple):
    """What a new link starts from."""

    clock: dict[str, int]
    skip_nothing: bool
    forked: list[str]
    firsts: dict[str, int] | None = None


class PeerClocks:
    """Loads a peer's clock as its session opens, and saves it now and then, and at the end."""

    def __init__(self, store: Store, committer: Committer, ebt: EbtState) -> None:
        self._store = store
        self._committer = committer
        self._ebt = ebt
        self._tasks = Tasks()
        if store.writable:
            self._tasks.spawn(self._save_now_and_then())
        self._saving: asyncio.Future[None] | None = None
        # When each open link began with a full exchange of clocks.
        self._asked_in_full: dict[str, float] = {}
        self._forget_visitors_at = 0.0

    async def recall(self, peer: str, native: bool, is_leaf: bool) -> Recalled:
        if self._saving is not None and not self._saving.done():
            await asyncio.wait([self._saving])
        clock, last_full, forked, firsts = await self._store.read(peers.saved_clock, peer)
        self._asked_in_full.pop(peer, None)
        if is_leaf and len(clock) > leaves.MAX_LISTED_FEEDS:  # Saved before it was a leaf.
            self._submit(peers.forget_declines, peer)
            clock = _without_declines(clock)
        if last_full is not None and 0 <= time.time() - last_full < FULL_CLOCK_SECONDS:
            return Recalled(clock, False, forked, firsts)
        self._asked_in_full[peer] = time.time()
        return Recalled(_without_declines(clock), not native, forked, firsts)

    def save_leaving(self, link: Link) -> None:
        update = self._update(link, link.clock.of_each(link.unsaved), is_last=True)
        self._submit(_record_in_parts, update)
        self._asked_in_full.pop(link.peer, None)

    async def save_open_links(self) -> None:
        batch: list[peers.PeerUpdate] = []
        size = 0
        for link in [link for link in self._ebt.links.values() if link.unsaved]:
            for update in self._updates_for(link):
                batch.append(update)
                size += len(update.clock)
                if size >= ENTRIES_A_COMMIT:
                    await asyncio.wait([self._submit(peers.record, batch)])
                    batch, size = [], 0
        if batch:
            await asyncio.wait([self._submit(peers.record, batch)])

    async def close(self) -> None:
        await self._tasks.close()

    async def _save_now_and_then(self) -> None:
        for turn in count(1):
            await asyncio.sleep(SAVE_SECONDS)
            await self.save_open_links()
            if turn % TURNS_TO_NOTE_IDLE == 0 and self._ebt.links:
                seen = partial(peers.note_seen, peers=list(self._ebt.links), at=time.time())
                self._committer.submit_quietly(seen)

    def _submit(
        self, record: Callable[[sqlite3.Connection, News], None], news: News
    ) -> asyncio.Future[None]:
        if is_due := now() >= self._forget_visitors_at:
            self._forget_visitors_at = now() + SAVE_SECONDS

        def save(db: sqlite3.Connection) -> None:
            record(db, news)
            if is_due:
                peers.forget_old_visitors(db)

        self._saving = self._committer.submit(save)
        self._saving.add_done_callback(_report_failure)
        return self._saving

    def _updates_for(self, link: Link) -> Iterator[peers.PeerUpdate]:
        """Each is taken from the link only when it is asked for. All but the last are full."""
        # What changes meanwhile may have to wait, or a busy link would keep the others unsaved.
        for _ in range(0, len(link.unsaved), ENTRIES_A_COMMIT):
            if self._ebt.links.get(link.peer) is link:
                changes = link.take_unsaved(ENTRIES_A_COMMIT)
                yield self._update(link, changes, is_last=not link.unsaved)

    def _update(
        self, link: Link, changes: dict[str, int | None], *, is_last: bool
    ) -> peers.PeerUpdate:
        """A peer counts as level only once all of its clock is saved."""
        seen, firsts = time.time(), _firsts_among(changes, link.firsts)
        if not (is_last and self._ebt.is_level(link)):
            return peers.PeerUpdate(link.peer, changes, seen, None, None, firsts)
        full = self._asked_in_full.pop(link.peer, None)
        return peers.PeerUpdate(link.peer, changes, seen, seen, full, firsts)


def _without_declines(clock: dict[str, int]) -> dict[str, int]:
    return {feed: sequence for feed, sequence in clock.items() if sequence != DECLINED}


def _firsts_among(clock: Mapping[str, object], firsts: Mapping[str, int]) -> dict[str, int]:
    return {feed: firsts[feed] for feed in clock.keys() & firsts.keys()}


def _record_in_parts(db: sqlite3.Connection, update: peers.PeerUpdate) -> None:
    """The JSON of a whole large clock would set the node's peak of memory."""
    entries = iter(update.clock.items())
    for _ in range(0, len(update.clock) or 1, ENTRIES_A_COMMIT):
        clock = dict(islice(entries, ENTRIES_A_COMMIT))
        peers.record(db, [update._replace(clock=clock, firsts=_firsts_among(clock, update.firsts))])


def _report_failure(saving: asyncio.Future[None]) -> None:
    # A stale clock costs some notes at the next connection, and nothing else.
    if error := saving.exception():
        log.warning("peers' clocks were not saved: %s", error)
