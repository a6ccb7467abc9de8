"""Finds out whether this node stands between a log's readers and its author.

If so, it carries their receipts. A device that only reads a log must not, or it would grow with
the fleet. So a node relays receipts while it holds a log that it is no reader of, and for good
once it has been seen to serve other readers.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ebt_node.node.events import Emit, Event
from ebt_node.node.feeds.events import Dropped, Stored
from ebt_node.node.feeds.known_receipts import Asked, KnownReceipts
from ebt_node.node.feeds.worklist import Worklist
from ebt_node.node.replication.ebt_session import LogServed
from ebt_node.node.replication.sessions import SessionOpened
from ebt_node.replication.state import EbtState
from ebt_node.storage.db import meta
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.reading import DamagedRecordError
from ebt_node.storage.formats.records import EMPTY
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers

PAUSE_SECONDS = 0.05
_SERVES_READERS = "serves_readers"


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
        ebt: EbtState,
        store: Store,
        committer: Committer,
        emit: Emit,
    ) -> None:
        self._known = known
        self._book = known.book
        self._keyring = keyring
        self._holdings = ebt.holdings
        self._links = ebt.links
        self._store = store
        self._committer = committer
        self._emit = emit
        self._work = Worklist(self._review, PAUSE_SECONDS)
        self._serves_readers = False
        # The logs that it has passed on since the last review.
        self._passed_on: set[str] = set()
        # One log that it holds and is no reader of.
        self._carried: str | None = None

    async def start(self) -> None:
        if self._book.logs:
            self._serves_readers = bool(await self._store.read(meta.get, _SERVES_READERS))
            self._emit(RoleChanged(self._serves_readers))
            await self._review(list(self._book.logs))

    async def settle(self) -> None:
        await self._work.settle()

    async def close(self) -> None:
        await self._work.close()

    def on_session_opened(self, event: SessionOpened) -> None:
        """A reader that dials us may have no other way to the author."""
        if not (self._serves_readers or event.peer.connection.dialled):
            asked_of_it = self._book.logs_asked_of(event.peer.id)
            if any(map(self._is_held_for_another, asked_of_it)):
                self._serve_readers()

    def on_served(self, event: LogServed) -> None:
        """A device may well refill a relay that it dials. That alone makes it no relay."""
        if self._serves_readers or event.log not in self._book.logs:
            return
        if not event.peer.connection.dialled or event.peer.id in self._book.asked(event.log):
            self._serve_readers()
        else:
            self._passed_on.add(event.log)
            self._work.add([event.log])

    def on_asked(self, event: Asked) -> None:
        self._work.add(event.readers)

    def on_stored(self, event: Stored) -> None:
        """A main feed may bring a grant."""
        if self._carried is not None:
            self._recheck(run.feed for run in event.runs)

    def on_dropped(self, event: Dropped) -> None:
        if self._carried is not None:
            self._recheck(ids.author_of(one.feed) for one in event.feeds)

    def _recheck(self, authors: Iterable[str]) -> None:
        if self._carried is not None and ids.author_of(self._carried) in authors:
            self._work.add([self._carried])

    def _serve_readers(self) -> None:
        if not self._serves_readers:
            self._serves_readers, self._carried = True, None
            self._committer.submit_quietly(partial(meta.put, key=_SERVES_READERS, value=1))
            self._emit(RoleChanged(True))

    async def _review(self, logs: list[str]) -> None:
        passed_on, self._passed_on = self._passed_on, set()
        for log in passed_on:
            if not self._serves_readers and await self._is_straight_from_author(log):
                self._serve_readers()
        before = self._carried
        if self._serves_readers or (before is not None and before not in logs):
            return
        found = await self._find_carried(logs)
        if found is None and before is not None:
            found = await self._find_carried(self._book.logs)
        if not self._serves_readers:
            self._carried = found
            self._emit(RoleChanged(found is not None))
            if found is None and before is not None:
                await self._known.stop_carrying()

    async def _is_straight_from_author(self, log: str) -> bool:
        """Whether we have met the author since it wrote the last entry that we hold."""
        author, head = ids.author_of(log), self._holdings.heads.get(log, EMPTY)
        if (link := self._links.get(author)) is not None:
            return link.clock.get(log, 0) >= head.sequence
        await self._committer.flush()  # The clock of a peer that has just left is being saved.
        return (await self._store.read(peers.holders, log)).get(author, 0) >= head.sequence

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
