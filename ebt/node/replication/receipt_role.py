"""Finds out whether this node stands between a log's readers and its author.

If so, it carries their receipts. That is the case while it holds a log that it is no reader of, and
for good once it has passed on a feed or log whose author asks others for receipts.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from ebt_node.node.events import Emit, Event
from ebt_node.node.feeds.events import Dropped, Stored
from ebt_node.node.feeds.known_receipts import Asked, KnownReceipts
from ebt_node.node.feeds.worklist import Worklist
from ebt_node.node.replication.ebt_session import FeedServed
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db import meta
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.reading import DamagedRecordError
from ebt_node.storage.keys import ids

PAUSE_SECONDS = 0.05
# The devices of a fleet that all read one log refill the relays that they dial. With more readers
# than this, that makes none of them a relay, or each would come to hold the receipts of all.
FEW_READERS = 16
_HAS_PASSED_ON = "has_passed_on"


@dataclass(frozen=True, slots=True)
class RoleChanged(Event):
    """This node may have begun or ceased to carry others' receipts."""

    relays: bool


class ReceiptRole:
    """Keeps the answer up to date, at the cost of one log that proves it."""

    def __init__(
        self,
        known: KnownReceipts,
        keyring: Keyring,
        holdings: Holdings,
        store: Store,
        committer: Committer,
        emit: Emit,
    ) -> None:
        self._known = known
        self._book = known.book
        self._keyring = keyring
        self._holdings = holdings
        self._store = store
        self._committer = committer
        self._emit = emit
        self._work = Worklist(self._review, PAUSE_SECONDS)
        self._has_passed_on = False
        # One log that it holds and is no reader of.
        self._carried: str | None = None

    async def start(self) -> None:
        self._has_passed_on = bool(await self._store.read(meta.get, _HAS_PASSED_ON))
        self._emit(RoleChanged(self._has_passed_on))
        await self._review(list(self._book.logs))

    async def settle(self) -> None:
        await self._work.settle()

    async def close(self) -> None:
        await self._work.close()

    def on_served(self, event: FeedServed) -> None:
        """A main feed counts too, since an ask may be made long after the entries have passed."""
        if self._has_passed_on or not (others := self._others_asked(ids.author_of(event.feed))):
            return
        peer = event.peer
        is_to_relay = peer.connection.dialled and peer.id not in self._book.asked(event.feed)
        if others <= FEW_READERS or not is_to_relay:
            self._has_passed_on, self._carried = True, None
            self._committer.submit_quietly(partial(meta.put, key=_HAS_PASSED_ON, value=1))
            self._emit(RoleChanged(True))

    def on_asked(self, event: Asked) -> None:
        self._work.add(event.readers)

    def on_stored(self, event: Stored) -> None:
        """A main feed may bring a grant."""
        if self._carried is not None:
            self._recheck(run.feed for run in event.runs)

    def on_dropped(self, event: Dropped) -> None:
        self._recheck(ids.author_of(one.feed) for one in event.feeds)

    def _recheck(self, authors: Iterable[str]) -> None:
        if self._carried is not None and ids.author_of(self._carried) in authors:
            self._work.add([self._carried])

    def _others_asked(self, author: str) -> int:
        """How many readers the author asks besides this node, counted to just over a few."""
        others = set[str]()
        for reader in chain.from_iterable(map(self._book.asked, self._book.logs_of(author))):
            if reader != self._holdings.own_id:
                others.add(reader)
            if len(others) > FEW_READERS:
                break
        return len(others)

    async def _review(self, logs: list[str]) -> None:
        before = self._carried
        if self._has_passed_on or (before is not None and before not in logs):
            return
        found = await self._find_carried(logs)
        if found is None and before is not None:
            found = await self._find_carried(self._book.logs)
        if not self._has_passed_on:
            self._carried = found
            self._emit(RoleChanged(found is not None))
            if found is None and before is not None:
                await self._known.stop_carrying()

    async def _find_carried(self, logs: Iterable[str]) -> str | None:
        own_id, held = self._holdings.own_id, filter(self._is_held_for_another, logs)
        unasked = [log for log in held if own_id not in self._book.asked(log)]
        return await self._store.read(self._first_ungranted, unasked) if unasked else None

    def _first_ungranted(self, db: sqlite3.Connection, logs: list[str]) -> str | None:
        for log in logs:
            with suppress(DamagedRecordError):
                if not self._keyring.can_read(db, log):
                    return log
        return None

    def _is_held_for_another(self, log: str) -> bool:
        is_held = log in self._book.logs and log in self._holdings.heads
        return is_held and not log.startswith(self._holdings.own_id)
