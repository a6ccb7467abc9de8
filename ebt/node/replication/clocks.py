"""Keeps each peer's clock across connections, which is what lets a reconnect skip requests."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.waiting import log
from ebt_node.replication.link import DECLINED, Link
from ebt_node.storage.db import peers

# How often a peer is asked again about what cannot be checked by a digest.
FULL_CLOCK_SECONDS = 24 * 3600


class Recalled(NamedTuple):
    clock: dict[str, int]
    skip_nothing: bool
    forked: list[str]


class PeerClocks:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._saving: asyncio.Future[None] | None = None
        # The peers whose open link began with everything that is asked only now and then.
        self._asked_in_full: dict[str, float] = {}

    async def recall(self, peer: str, native: bool) -> Recalled:
        if self._saving is not None and not self._saving.done():
            await asyncio.wait([self._saving])
        clock, last_full, forked = await self._ledger.store.read(peers.recall, peer)
        now = time.time()
        self._asked_in_full.pop(peer, None)
        if last_full is not None and 0 <= now - last_full < FULL_CLOCK_SECONDS:
            return Recalled(clock, False, forked)
        self._asked_in_full[peer] = now
        held = {feed: sequence for feed, sequence in clock.items() if sequence != DECLINED}
        return Recalled(held, not native, forked)

    def save(self, links: list[Link], *, leaving: bool = False) -> None:
        sightings = [self._sighting(link, leaving) for link in links]
        if sightings:
            self._saving = self._ledger.committer.submit(partial(peers.record, sightings=sightings))
            self._saving.add_done_callback(_report_failure)

    def _sighting(self, link: Link, leaving: bool) -> peers.Sighting:
        now = time.time()
        changes = {feed: link.clock.get(feed) for feed in link.unsaved}
        firsts = {feed: link.firsts[feed] for feed in link.unsaved if feed in link.firsts}
        link.unsaved.clear()
        level = now if self._ledger.ebt.is_level(link) else None
        full = self._asked_in_full.pop(link.peer, None) if level or leaving else None
        return peers.Sighting(link.peer, changes, now, level, full if level else None, firsts)


def _report_failure(saving: asyncio.Future[None]) -> None:
    # A stale clock costs some notes at the next connection, and nothing else.
    if error := saving.exception():
        log.warning("peers' clocks were not saved: %s", error)
