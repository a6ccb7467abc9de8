"""Finds where two branches of a feed part, by bisecting the peer's copy."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgpack

from ebt_node.errors import EbtError, NetworkError, RemoteError
from ebt_node.node.ledger import Ledger
from ebt_node.node.peer import Peer
from ebt_node.node.waiting import log
from ebt_node.storage import canonical, forks, ids, reading
from ebt_node.storage.formats import format_of
from ebt_node.storage.records import Record
from ebt_node.storage.writing import Appended

FETCH = "ebtNode.fetch"
COMPARE = "ebtNode.compare"
SEARCH_SECONDS = 20.0
# An honest peer differs from us in few feeds. Each is searched once a connection.
MAX_SEARCHES_A_CONNECTION = 1_000


class Forensics:
    def __init__(self, ledger: Ledger, on_refused: Callable[[str, str, str, bool], object]) -> None:
        self._ledger = ledger
        self._on_refused = on_refused
        self._searches: dict[Peer, dict[str, asyncio.Task[None]]] = {}

    def attach(self, peer: Peer) -> None:
        peer.calls[FETCH] = partial(self._answer_fetch, peer)
        peer.calls[COMPARE] = partial(self._answer_compare, peer)
        self._searches[peer] = {}
        waiting = peer.tasks.spawn(asyncio.Event().wait())
        waiting.add_done_callback(lambda _: self._searches.pop(peer))

    def investigate(self, peer: Peer, feed: str, *, tell_peer: bool = True) -> None:
        searches = self._searches.get(peer)
        if searches is None or feed in searches or len(searches) >= MAX_SEARCHES_A_CONNECTION:
            return
        searches[feed] = peer.tasks.spawn(self._investigate(peer, feed, tell_peer))
        searches[feed].add_done_callback(lambda _: self._ledger.react())

    def is_busy(self, peer: Peer) -> bool:
        return not all(search.done() for search in self._searches.get(peer, {}).values())

    async def _investigate(self, peer: Peer, feed: str, tell_peer: bool) -> None:
        try:
            async with asyncio.timeout(SEARCH_SECONDS):
                if await self._bisect(peer, feed):
                    self._on_refused(peer.id, feed, "it holds another branch", True)
                    # The side with the longer branch gets no message that would show it the fork.
                    if tell_peer:
                        await peer.connection.call(COMPARE, feed)
        except (EbtError, TimeoutError) as error:
            log.debug("the search for the fork of %s ended early: %r", feed, error)

    async def _bisect(self, peer: Peer, feed: str) -> bool:
        """Keeps each proof that it finds. True if there was any."""
        head = self._ledger.ebt.holdings.head(feed)
        low, high, found = head.first, head.sequence, False
        while low <= high:
            middle = (low + high + 1) // 2
            records = await self._fetch(peer, feed, middle)
            if not records:
                high = middle - 1
                continue
            compare = partial(_compare, records=records, peer=peer.id)
            outcome = await self._ledger.committer.submit(compare, self._ledger.announce)
            if (proof := outcome[0].fork) is None:
                low = max(middle, records[-1].last) + 1
            elif proof.exact:
                return True
            else:
                found, high = True, min(middle - 1, proof.sequence)
        return found

    async def _fetch(self, peer: Peer, feed: str, sequence: int) -> list[Record]:
        link = self._ledger.ebt.links.get(peer.id)
        if link is not None and link.native:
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
            known = feed in self._searches.get(peer, {})
            self.investigate(peer, feed, tell_peer=False)
            # A search that began by itself may be waiting for this peer's answer in turn.
            if not known and (search := self._searches.get(peer, {}).get(feed)):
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
    try:
        bodies = msgpack.unpackb(answer, max_map_len=0) if isinstance(answer, bytes) else None
    except (ValueError, msgpack.UnpackException):
        bodies = None
    if not isinstance(bodies, list) or any(type(body) is not bytes for body in bodies):
        raise NetworkError(f"the peer's answer to {FETCH} is malformed")
    return bodies
