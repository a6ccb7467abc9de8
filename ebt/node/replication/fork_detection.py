"""Finds where two branches of a feed part, by bisecting the peer's copy.

Two ebt-nodes both find a fork at any lengths. With a classic peer, a shorter branch is found only
by `sync`, and one of equal length only once either side grows.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgpack

from ebt_node.errors import EbtError, NetworkError, RemoteError
from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt.frames import HEAD_BYTES, Notes
from ebt_node.netproto.ssb import history
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Stored
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.node.peers.ssb import SsbConnected, SsbDisconnected, SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.runtime import log, now
from ebt_node.replication.link import OTHER_BRANCH, Link
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import forks, reading
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats.records import Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers

FETCH = "ebtNode.fetch"
COMPARE = "ebtNode.compare"
SEARCH_SECONDS = 20.0
SEARCHES_AT_ONCE = 4
# An honest peer differs from us in few feeds. Each is searched once a connection.
MAX_SEARCHES_A_CONNECTION = 1_000


class _Searches:
    """The searches on one connection."""

    def __init__(self) -> None:
        self.by_feed: dict[str, asyncio.Task[None]] = {}
        self.unfinished = 0
        # Two limits, so that a search never waits for the peer's, which may be waiting for it.
        self.searching = asyncio.Semaphore(SEARCHES_AT_ONCE)
        self.telling = asyncio.Semaphore(SEARCHES_AT_ONCE)


class ForkDetector:
    """Stops taking a feed from a peer whose copy is bad, and gets the proof if it is a fork."""

    def __init__(
        self,
        driver: EbtDriver,
        known_forks: Mapping[str, int],
        store: Store,
        committer: Committer,
        verifiers: Verifiers,
        emit: Emit,
    ) -> None:
        self._driver = driver
        self._ebt = driver.state
        self._known_forks = known_forks
        self._store = store
        self._committer = committer
        self._verifiers = verifiers
        self._emit = emit
        self._searches: dict[SsbPeer, _Searches] = {}

    def on_connected(self, event: SsbConnected) -> None:
        peer = event.peer
        peer.calls[FETCH] = partial(self._answer_fetch, peer)
        peer.calls[COMPARE] = partial(self._answer_compare, peer)
        self._searches[peer] = _Searches()

    def on_disconnected(self, event: SsbDisconnected) -> None:
        del self._searches[event.peer]

    def refuse(self, peer_id: str, feed: str, cause: str) -> None:
        link = self._ebt.links.get(peer_id)
        if link is not None and feed not in link.refused:
            log.warning("not taking %s from %s: %s", feed, peer_id, cause)
            self._emit(PeerFailed(peer_id, feed, cause))
            with self._driver.step() as ebt:
                ebt.refuse(peer_id, feed, cause, now())

    def on_other_branch(self, peer: SsbPeer, feed: str) -> None:
        """The peer has sent a record that does not fit our copy."""
        self.refuse(peer.id, feed, OTHER_BRANCH)
        self.investigate(peer, feed)

    def investigate(self, peer: SsbPeer, feed: str) -> None:
        """Search the peer's copy, and have an ebt-node search ours. Both ends stay busy for both.

        The side with the longer branch gets no message that would show it the fork.
        """
        searches = self._searches.get(peer)
        if searches is None or feed in searches.by_feed:
            return
        if len(searches.by_feed) >= MAX_SEARCHES_A_CONNECTION:
            return
        if self._is_native(peer):
            tell = partial(peer.connection.call, COMPARE, feed)
            self._start(peer, searches, searches.telling, tell)
        bisect = partial(self._bisect, peer, feed)
        searches.by_feed[feed] = self._start(peer, searches, searches.searching, bisect)

    def is_busy(self, peer: SsbPeer) -> bool:
        return peer in self._searches and self._searches[peer].unfinished > 0

    def reconsider(self, link: Link, frame: Notes) -> None:
        """Serve a peer again once it has given up the other branch, as by a restore."""
        for feed in frame.notes.keys() & link.refused.keys():
            note, ours = frame.notes[feed], self._ebt.holdings.head(feed)
            if note is None or link.refused[feed] != OTHER_BRANCH:
                continue
            is_ours = (
                note.sequence == ours.sequence and note.head[:HEAD_BYTES] == ours.id[:HEAD_BYTES]
            )
            if is_ours or note.sequence < self._known_forks.get(feed, 0):
                with self._driver.step() as ebt:
                    ebt.readmit(link, feed)
                self._committer.submit_quietly(
                    partial(forks.clear_forked_peers, feed=feed, peer=link.peer)
                )

    def _start(
        self,
        peer: SsbPeer,
        searches: _Searches,
        turn: asyncio.Semaphore,
        work: Callable[[], Awaitable[object]],
    ) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                async with turn, asyncio.timeout(SEARCH_SECONDS):
                    await work()
            except (EbtError, TimeoutError) as error:
                log.debug("the search for a fork with %s ended early: %r", peer.id, error)
            with self._driver.step():
                searches.unfinished -= 1

        searches.unfinished += 1
        return peer.tasks.spawn(run())

    def _is_native(self, peer: SsbPeer) -> bool:
        link = self._ebt.links.get(peer.id)
        return link is not None and link.native

    async def _bisect(self, peer: SsbPeer, feed: str) -> None:
        """Keeps each proof that it finds, since the peer may leave before the best one."""
        head = self._ebt.holdings.head(feed)
        low, high = max(1, head.first - (not head.messages)), head.sequence
        while low <= high:
            middle = (low + high + 1) // 2
            records = await self.fetch(peer, feed, middle)
            if not records:
                # It holds less than this, or only a tail that starts later.
                link = self._ebt.links.get(peer.id)
                if link is not None and link.firsts.get(feed, 0) > middle:
                    low = middle + 1
                else:
                    high = middle - 1
                continue
            compare = partial(_compare, records=records, peer=peer.id)
            outcome = await self._committer.submit(compare, lambda runs: self._emit(Stored(runs)))
            if outcome[0].diverges:
                self.refuse(peer.id, feed, OTHER_BRANCH)
                return
            if (proof := outcome[0].fork) is None:
                low = max(middle, records[-1].last) + 1
                continue
            self.refuse(peer.id, feed, OTHER_BRANCH)
            if proof.exact:
                return
            high = min(middle - 1, proof.sequence)

    async def fetch(self, peer: SsbPeer, feed: str, sequence: int) -> list[Record]:
        """The peer's records from the one that holds `sequence`, as far as they are valid."""
        if self._is_native(peer):
            bodies = unpack_answer(await peer.connection.call(FETCH, feed, sequence))
        else:
            options = history.encode_request(history.HistoryRequest(feed, sequence, limit=1))
            stream = peer.connection.open(history.METHOD, options, kind="source")
            try:
                bodies = [packet.body for packet in await stream.receive()][:1]
            finally:
                stream.end()
        check = format_of(feed).check
        loop = asyncio.get_running_loop()
        return (await loop.run_in_executor(self._verifiers, check, feed, bodies)).records

    async def _answer_fetch(self, peer: SsbPeer, arguments: list[Any]) -> bytes:
        match arguments:
            case [str(feed), int(sequence)] if 0 < sequence <= canonical.MAX_SAFE_INTEGER:
                holdings = self._ebt.holdings
                wanted = [(feed, sequence, holdings.head(feed).sequence)]
                (span,) = await self._store.read(reading.spans, wanted, 1)
                shared = span is not None and holdings.may_share(feed, peer.id)
                return msgpack.packb(span.bodies if span and shared else [])
        raise RemoteError(f"expected {FETCH}(feed, sequence)")

    async def _answer_compare(self, peer: SsbPeer, arguments: list[Any]) -> bool:
        feed = arguments[0] if arguments else None
        if ids.is_feed_key(feed) and self._ebt.holdings.may_share(feed, peer.id):
            self.investigate(peer, feed)
            if peer in self._searches and (search := self._searches[peer].by_feed.get(feed)):
                await asyncio.wait([search])
        return True


def _compare(db: sqlite3.Connection, records: Sequence[Record], peer: str) -> list[Appended]:
    feed = records[0].feed
    head = reading.head(db, feed)
    proof = forks.find(db, records, head.sequence)
    if proof is not None:
        forks.keep(db, proof, peer)
    elif forks.against_head(records, head) is not None:
        forks.note_peer(db, peer, feed)
        return [Appended(feed, head, diverges=True)]
    return [Appended(feed, head, fork=proof)]


def unpack_answer(answer: object) -> list[bytes]:
    bodies = native.unpack(answer) if isinstance(answer, bytes) else None
    if not isinstance(bodies, list) or any(type(body) is not bytes for body in bodies):
        raise NetworkError(f"the peer's answer to {FETCH} is malformed")
    return bodies
