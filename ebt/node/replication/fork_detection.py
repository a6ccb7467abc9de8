"""Finds where two branches of a feed part, by bisecting the peer's copy."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgpack

from ebt_node.errors import EbtError, NetworkError, RemoteError
from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt.frames import HEAD_BYTES, Frame, Notes
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.peer import Peer
from ebt_node.node.waiting import log
from ebt_node.replication.link import Link
from ebt_node.storage.db import forks, reading
from ebt_node.storage.db.writing import Appended
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats.records import Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

FETCH = "ebtNode.fetch"
COMPARE = "ebtNode.compare"
OTHER_BRANCH = "it holds another branch"
SEARCH_SECONDS = 20.0
SEARCHES_AT_ONCE = 4
# An honest peer differs from us in few feeds. Each is searched once a connection.
MAX_SEARCHES_A_CONNECTION = 1_000


class _Inquiry:
    """The searches on one connection."""

    def __init__(self) -> None:
        self.searches: dict[str, asyncio.Task[None]] = {}
        self.unfinished = 0
        # Two limits, so that a search never waits for the peer's, which may be waiting for it.
        self.searching = asyncio.Semaphore(SEARCHES_AT_ONCE)
        self.telling = asyncio.Semaphore(SEARCHES_AT_ONCE)


class Forensics:
    def __init__(self, ledger: Ledger, on_refused: Callable[[str, str, str, bool], object]) -> None:
        self._ledger = ledger
        self._on_refused = on_refused
        self._inquiries: dict[Peer, _Inquiry] = {}

    def attach(self, peer: Peer) -> None:
        peer.calls[FETCH] = partial(self._answer_fetch, peer)
        peer.calls[COMPARE] = partial(self._answer_compare, peer)
        self._inquiries[peer] = _Inquiry()
        waiting = peer.tasks.spawn(asyncio.Event().wait())
        waiting.add_done_callback(lambda _: self._inquiries.pop(peer))

    def investigate(self, peer: Peer, feed: str) -> None:
        """Search the peer's copy, and have an ebt-node search ours. Both ends stay busy for both.

        The side with the longer branch gets no message that would show it the fork.
        """
        inquiry = self._inquiries.get(peer)
        if inquiry is None or feed in inquiry.searches:
            return
        if len(inquiry.searches) >= MAX_SEARCHES_A_CONNECTION:
            return
        if self._is_native(peer):
            tell = partial(peer.connection.call, COMPARE, feed)
            self._start(peer, inquiry, inquiry.telling, tell)
        bisect = partial(self._bisect, peer, feed)
        inquiry.searches[feed] = self._start(peer, inquiry, inquiry.searching, bisect)

    def is_busy(self, peer: Peer) -> bool:
        return peer in self._inquiries and self._inquiries[peer].unfinished > 0

    def reconsider(self, link: Link, refusals: dict[str, str], frame: Frame) -> None:
        """Serve a peer again once it has given up the other branch, as by a restore."""
        if not isinstance(frame, Notes):
            return
        ledger = self._ledger
        for feed in frame.notes.keys() & refusals.keys():
            note, ours = frame.notes[feed], ledger.ebt.holdings.head(feed)
            if note is None or refusals[feed] != OTHER_BRANCH:
                continue
            is_ours = (note.sequence, note.head) == (ours.sequence, ours.id[:HEAD_BYTES])
            if is_ours or note.sequence < ledger.splits.get(feed, 0):
                del refusals[feed]
                link.refused.discard(feed)
                pardon = ledger.committer.submit(partial(forks.pardon, feed=feed, peer=link.peer))
                pardon.add_done_callback(asyncio.Future.exception)

    def _start(
        self,
        peer: Peer,
        inquiry: _Inquiry,
        turn: asyncio.Semaphore,
        work: Callable[[], Awaitable[object]],
    ) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                async with turn, asyncio.timeout(SEARCH_SECONDS):
                    await work()
            except (EbtError, TimeoutError) as error:
                log.debug("the search for a fork with %s ended early: %r", peer.id, error)
            inquiry.unfinished -= 1
            self._ledger.react()

        inquiry.unfinished += 1
        return peer.tasks.spawn(run())

    def _is_native(self, peer: Peer) -> bool:
        link = self._ledger.ebt.links.get(peer.id)
        return link is not None and link.native

    async def _bisect(self, peer: Peer, feed: str) -> None:
        """Keeps each proof that it finds, since the peer may leave before the best one."""
        head = self._ledger.ebt.holdings.head(feed)
        low, high = head.first, head.sequence
        while low <= high:
            middle = (low + high + 1) // 2
            records = await self._fetch(peer, feed, middle)
            if not records:
                # It holds less than this, or only a tail that starts later.
                link = self._ledger.ebt.links.get(peer.id)
                if link is not None and link.firsts.get(feed, 0) > middle:
                    low = middle + 1
                else:
                    high = middle - 1
                continue
            compare = partial(_compare, records=records, peer=peer.id)
            outcome = await self._ledger.committer.submit(compare, self._ledger.announce)
            if (proof := outcome[0].fork) is None:
                low = max(middle, records[-1].last) + 1
                continue
            self._on_refused(peer.id, feed, OTHER_BRANCH, True)
            self._ledger.react()
            if proof.exact:
                return
            high = min(middle - 1, proof.sequence)

    async def _fetch(self, peer: Peer, feed: str, sequence: int) -> list[Record]:
        if self._is_native(peer):
            bodies = _unpack(await peer.connection.call(FETCH, feed, sequence))
        else:
            options = {"id": feed, "seq": sequence, "limit": 1, "keys": False}
            stream = peer.connection.open("createHistoryStream", options, kind="source")
            try:
                bodies = [packet.body for packet in await stream.receive()][:1]
            finally:
                stream.end()
        check = format_of(feed).check
        loop = asyncio.get_running_loop()
        return (await loop.run_in_executor(self._ledger.verifiers, check, feed, bodies)).records

    async def _answer_fetch(self, peer: Peer, arguments: list[Any]) -> bytes:
        match arguments:
            case [str(feed), int(sequence)] if 0 < sequence <= canonical.MAX_SAFE_INTEGER:
                holdings = self._ledger.ebt.holdings
                wanted = [(feed, sequence, holdings.head(feed).sequence)]
                (span,) = await self._ledger.store.read(reading.spans, wanted, 1)
                shared = span is not None and holdings.may_share(feed, peer.id)
                return msgpack.packb(span.bodies if span and shared else [])
        raise RemoteError(f"expected {FETCH}(feed, sequence)")

    async def _answer_compare(self, peer: Peer, arguments: list[Any]) -> bool:
        feed = arguments[0] if arguments else None
        if ids.is_feed_key(feed) and self._ledger.ebt.holdings.may_share(feed, peer.id):
            self.investigate(peer, feed)
            if peer in self._inquiries and (search := self._inquiries[peer].searches.get(feed)):
                await asyncio.wait([search])
        return True


def _compare(db: sqlite3.Connection, records: Sequence[Record], peer: str) -> list[Appended]:
    feed = records[0].feed
    head = reading.head(db, feed)
    proof = forks.find(db, records, head.sequence)
    if proof is not None:
        forks.keep(db, proof, peer)
    return [Appended(feed, head, fork=proof)]


def _unpack(answer: object) -> list[bytes]:
    bodies = native.unpack(answer) if isinstance(answer, bytes) else None
    if not isinstance(bodies, list) or any(type(body) is not bytes for body in bodies):
        raise NetworkError(f"the peer's answer to {FETCH} is malformed")
    return bodies
