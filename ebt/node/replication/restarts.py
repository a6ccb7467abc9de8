"""Decides what to do when a peer's copy of a log starts beyond the end of ours.

We start again there if that loses nothing that could be read here. Otherwise the log waits, and
its readers are told. docs/internals/replication.md gives the rules.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import EbtError
from ebt_node.netproto.ebt.frames import ANY_START
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Stored, Stranded
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.fork_detection import SEARCH_SECONDS, ForkDetector
from ebt_node.node.runtime import log, now
from ebt_node.replication.tails import Gap
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import gaps, reading, receipts, roles, signed_trims, writing
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.roles import Role
from ebt_node.storage.feeds.signed_trims import Honours
from ebt_node.storage.feeds.trimming import Cut
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.keys import ids


@dataclass(frozen=True, slots=True)
class Restarts:
    """Answers the machine's `Gap` requests."""

    driver: EbtDriver
    forks: ForkDetector
    store: Store
    committer: Committer
    honours: Honours
    keyring: Keyring
    # Whether the owner chose this peer.
    is_trusted: Callable[[str], bool]
    emit: Emit

    async def decide(self, peer: SsbPeer, gap: Gap) -> None:
        restart = False
        try:
            with suppress(EbtError, TimeoutError):  # The gap then stays, and `status` names it.
                await self.driver.changed.until(partial(self._is_ripe, gap))
                if self._is_open(gap):
                    restart = await self._decide(peer, gap)
        finally:
            with self.driver.step() as ebt:
                ebt.decided(gap, now(), restart=restart)

    def _is_ripe(self, gap: Gap) -> bool:
        """Another peer may fill the gap, and the author's main feed may hold a grant or a trim."""
        sources = self.driver.state.fetching.sources
        offers = [*sources.offers(gap.feed), *sources.offers(ids.author_of(gap.feed))]
        return not self._is_open(gap) or sources.suspects.issuperset(offers)

    def _is_open(self, gap: Gap) -> bool:
        ebt, link = self.driver.state, gap.link
        is_current = ebt.links.get(link.peer) is link and link.firsts.get(gap.feed) == gap.first
        return is_current and gap.first > ebt.holdings.head(gap.feed).sequence + 1

    async def _decide(self, peer: SsbPeer, gap: Gap) -> bool:
        """True if the peer's next run may replace our copy."""
        holdings, author = self.driver.state.holdings, ids.author_of(gap.feed)
        is_believed = peer.id == author or self.is_trusted(peer.id)
        # A peer with a window starts where it likes, which says nothing of where the author does.
        has_window = gap.link.windows.get(gap.feed, ANY_START) != ANY_START
        if gap.bare_head:
            adopt = partial(self._adopt, gap=gap, is_believed=is_believed)
            if await self.committer.submit(adopt, lambda runs: self.emit(Stored(runs))):
                return False
        elif not has_window and await self.store.read(self._may_drop, gap, is_believed):
            return True
        is_begun = holdings.head(gap.feed).messages or author == holdings.own_id
        if is_begun and gap.feed not in holdings.windows:
            await self._strand(peer, gap, is_believed)
        return False

    def _adopt(self, db: sqlite3.Connection, gap: Gap, is_believed: bool) -> list[Appended]:
        """Take over a head that has no block. Few may give one: if false, it stops the log."""
        holdings, feed, held = self.driver.state.holdings, gap.feed, reading.head(db, gap.feed)
        signed = signed_trims.of_log(db, feed)
        is_signed = signed is not None and signed.trim == (feed, gap.first, gap.bare_head)
        if is_signed and self.honours(db, feed):
            may_adopt = True
        elif ids.author_of(feed) == holdings.own_id:
            may_adopt = is_believed and not held.sequence
        else:
            may_adopt = gap.link.peer == ids.author_of(feed) and (
                not held.messages
                or feed in holdings.windows
                or self._may_drop(db, gap, is_believed)
            )
        if not may_adopt or gap.first <= held.sequence + 1:
            return []
        head = writing.skip_to(db, feed, Cut(gap.first - 1, gap.bare_head))
        return [Appended(feed, head, skipped=True)]

    def _may_drop(self, db: sqlite3.Connection, gap: Gap, is_believed: bool) -> bool:
        """Whether this node only carries the log, and has reason to think the gap is for good."""
        feed = gap.feed
        if (role := roles.role(db, self.keyring, feed)) is Role.READER:
            return False
        first = reading.head(db, feed).first
        is_receipted = any(
            first in receipt.entries and gap.first - 1 in receipt.entries
            for receipt in receipts.highest(db, feed)
        )
        # Somebody here may be reading a public log, so only its author's chosen reader frees it.
        return is_receipted or (is_believed and role is Role.CARRIER)

    async def _strand(self, peer: SsbPeer, gap: Gap, is_believed: bool) -> None:
        """Tell the log's readers. That may end a live read, so a stranger must show a block."""
        known = await self.store.read(gaps.unreachable, gap.feed)
        if known and (known.stop == gap.first or not is_believed):
            return
        if not is_believed:
            if gap.bare_head:
                return
            async with asyncio.timeout(SEARCH_SECONDS):
                shown = await self.forks.fetch(peer, gap.feed, gap.first)
            if not shown or shown[0].first != gap.first:
                return
        if not self._is_open(gap):
            return
        if not known:
            log.warning("%s cannot go on: %s holds it only from %d", gap.feed, peer.id, gap.first)
        note = partial(gaps.note_unreachable, feed=gap.feed, first=gap.first, head=gap.bare_head)
        await self.committer.submit(note, lambda _: self.emit(Stranded(gap.feed)))
