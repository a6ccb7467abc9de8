"""Keeps each peer's clock across connections, which is what lets a reconnect skip requests."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from ebt_node.node.runtime import Tasks, log
from ebt_node.replication.link import DECLINED, Link
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.network import peers

# A crash loses at most this much of what peers have said that they hold.
SAVE_SECONDS = 30.0
# How often a peer is asked again about what cannot be checked by a digest.
FULL_CLOCK_SECONDS = 24 * 3600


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

    async def recall(self, peer: str, native: bool) -> Recalled:
        if self._saving is not None and not self._saving.done():
            await asyncio.wait([self._saving])
        clock, last_full, forked, firsts = await self._store.read(peers.saved_clock, peer)
        now = time.time()
        self._asked_in_full.pop(peer, None)
        if last_full is not None and 0 <= now - last_full < FULL_CLOCK_SECONDS:
            return Recalled(clock, False, forked, firsts)
        self._asked_in_full[peer] = now
        held = {feed: sequence for feed, sequence in clock.items() if sequence != DECLINED}
        return Recalled(held, not native, forked, firsts)

    def save(self, links: list[Link], *, leaving: bool = False) -> None:
        updates = [self._update_for(link, leaving) for link in links]
        if updates:
            self._saving = self._committer.submit(partial(peers.record, updates=updates))
            self._saving.add_done_callback(_report_failure)

    async def close(self) -> None:
        await self._tasks.close()

    async def _save_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            self.save([link for link in self._ebt.links.values() if link.unsaved])

    def _update_for(self, link: Link, leaving: bool) -> peers.PeerUpdate:
        now = time.time()
        changes = link.take_unsaved()
        firsts = {feed: link.firsts[feed] for feed in changes if feed in link.firsts}
        level = now if self._ebt.is_level(link) else None
        full = self._asked_in_full.pop(link.peer, None) if level or leaving else None
        return peers.PeerUpdate(link.peer, changes, now, level, full if level else None, firsts)


def _report_failure(saving: asyncio.Future[None]) -> None:
    # A stale clock costs some notes at the next connection, and nothing else.
    if error := saving.exception():
        log.warning("peers' clocks were not saved: %s", error)
