"""Fetches the part of a log that lies before our copy, newest first, and serves such requests."""

import asyncio
import sqlite3
from contextlib import suppress
from functools import partial
from typing import Any

import msgpack

from ebt_node.errors import InvalidMessageError, NetworkError, RemoteError, StorageError
from ebt_node.node.peers.ssb import SsbConnected, SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.fork_detection import FETCH, ForkDetector, unpack_answer
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.runtime import now_ms
from ebt_node.replication.tails import Backfill
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import reading, receiving, signed_trims
from ebt_node.storage.feeds.signed_trims import Honours
from ebt_node.storage.formats.logs import UnsealedError
from ebt_node.storage.formats.records import MAX_SEQUENCE, Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers

FETCH_BEFORE = "ebtNode.fetchBefore"
PAGE_RECORDS = 2_000


class Backfiller:
    """Carries out the machine's `Backfill` requests, a page each."""

    def __init__(
        self,
        driver: EbtDriver,
        ingest: Ingest,
        forks: ForkDetector,
        store: Store,
        verifiers: Verifiers,
        honours: Honours,
    ) -> None:
        self._driver = driver
        self._ingest = ingest
        self._forks = forks
        self._store = store
        self._verifiers = verifiers
        self._honours = honours

    def on_connected(self, event: SsbConnected) -> None:
        event.peer.calls[FETCH_BEFORE] = partial(self._answer, event.peer)

    async def run(self, peer: SsbPeer, request: Backfill) -> None:
        log, is_lacking = request.feed, False
        try:
            floor = await self._store.read(signed_trims.floor, log, self._honours)
            with self._driver.step() as ebt:
                ebt.set_floor(log, floor)
            if floor < request.before:
                is_lacking = not await self._fetch_page(peer, request, max(floor, request.start))
        except (NetworkError, InvalidMessageError, StorageError) as error:
            if not (peer.connection.closed or self._driver.state.pause_cause):
                self._forks.refuse(peer.id, log, str(error))
        finally:
            with self._driver.step() as ebt:
                ebt.backfilled(request, is_lacking=is_lacking)

    async def _fetch_page(self, peer: SsbPeer, request: Backfill, start: int) -> bool:
        """False if the peer has none of it."""
        log, before = request.feed, request.before
        try:
            answer = await peer.connection.call(FETCH_BEFORE, log, start, before)
        except RemoteError:  # An older ebt-node gives a block at a time.
            answer = await peer.connection.call(FETCH, log, before - 1)
        if not (bodies := unpack_answer(answer)):
            return False
        await self._ingest.until_space_for(peer, bodies)
        records = await self._checked(log, bodies, before)
        if not records[0].first < before <= records[-1].last + 1:
            raise InvalidMessageError(f"it sent other blocks than those before {before}")
        change = partial(
            receiving.receive_past, records=records, now_ms=now_ms(), honours=self._honours
        )
        appended = await self._ingest.store(peer, sum(map(len, bodies)), change)
        if appended.diverges or not any(record.last + 1 == before for record in records):
            self._forks.on_other_branch(peer, log)
        return True

    async def _checked(self, log: str, bodies: list[bytes], before: int) -> list[Record]:
        loop, check = asyncio.get_running_loop(), format_of(log).check
        records, error = await loop.run_in_executor(self._verifiers, check, log, bodies)
        if isinstance(error, UnsealedError):  # We may hold the signature that covers it.
            (held,) = await self._store.read(reading.spans, [(log, before, MAX_SEQUENCE)], 1)
            bodies = bodies + (held.bodies if held else [])
            records, error = await loop.run_in_executor(self._verifiers, check, log, bodies)
        if error is not None:
            raise error
        return records

    async def _answer(self, peer: SsbPeer, arguments: list[Any]) -> bytes:
        match arguments:
            case [str(log), int(start), int(before)] if 0 < start < before <= MAX_SEQUENCE:
                may_share = partial(self._driver.state.holdings.may_share, log, peer.id)
                is_served = ids.is_feed_key(log) and may_share()
                page = await self._store.read(_page_before, log, start, before) if is_served else []
                page = page if may_share() else []  # A block may have come during the read.
                peer.sent += sum(stored.last - stored.first + 1 for stored in page)
                return msgpack.packb([stored.body for stored in reversed(page)])
        raise RemoteError(f"expected {FETCH_BEFORE}(log, start, before)")


def _page_before(db: sqlite3.Connection, log: str, start: int, before: int) -> list[reading.Stored]:
    """Newest first. It is empty unless we hold the sequence just before `before`."""
    with suppress(reading.DamagedRecordError):
        page = reading.page_backwards(db, log, before - 1, min(PAGE_RECORDS, before - start))
        if page and page[0].first < before <= page[0].last + 1:
            return [stored for stored in page if stored.last >= start]
    return []
