"""Serves `createHistoryStream`. A peer may hold thousands open, so an idle one costs no work."""

import asyncio

from ebt_node.errors import RemoteError, StorageError
from ebt_node.netproto.ssb.history import UNLIMITED, HistoryRequest
from ebt_node.netproto.ssb.stream import BodyKind, Stream
from ebt_node.node.feeds.reader import Reader
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.runtime import log
from ebt_node.storage.archive import ndjson
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import reading
from ebt_node.storage.feeds.reading import Stored
from ebt_node.storage.formats.classic import CLASSIC
from ebt_node.storage.keys import ids

PAGE_MESSAGES = 250


class HistoryServer:
    """Serves the history streams that one peer has opened."""

    def __init__(self, peer: SsbPeer, driver: EbtDriver, store: Store, reader: Reader) -> None:
        self._peer = peer
        self._driver = driver
        self._store = store
        self._reader = reader
        # One page is read at a time, so memory does not grow with the number of streams.
        self._turn = asyncio.Lock()
        # Counts requests and pages, so that a watcher can tell a quiet peer.
        self.activity = 0
        # The streams that have something left to send.
        self.busy = 0
        # The last sequence sent of each feed, until the peer is known to have stored it.
        self.unconfirmed: dict[str, int] = {}

    async def serve(self, stream: Stream, request: HistoryRequest) -> None:
        self.activity += 1
        feed, left = request.feed, request.limit
        if not ids.is_feed_id(feed):
            stream.end("that is not a feed id")
            return
        start = request.start if request.old else max(request.start, self._visible(feed) + 1)
        with self._reader.watching(feed) as grown:
            while left and not stream.ended:
                grown.clear()
                if start <= self._visible(feed):
                    sent = await self._send_page(stream, request, start, left)
                    start, left = start + sent, left - sent
                    if sent:
                        continue
                if not request.live:
                    return
                await _either(grown, stream)

    async def _send_page(
        self, stream: Stream, request: HistoryRequest, start: int, left: int
    ) -> int:
        feed, count = request.feed, min(left, PAGE_MESSAGES)
        self.busy += 1
        try:
            async with self._turn:
                await stream.drain()
                if stream.ended:
                    return 0
                page = await self._store.read(reading.page, feed, start, count)
                # The block may be in this very page, so wait for the commit to be announced.
                page = [stored for stored in page if stored.last <= self._visible(feed)]
                if page:
                    _send(stream, request, page)
                    self._peer.sent += len(page)
                    if request.limit == UNLIMITED:
                        self.unconfirmed[feed] = page[-1].last
                return len(page)
        except StorageError as error:
            # The cause may name our files, which are not the peer's business.
            log.error("cannot serve %s: %s", feed, error)
            raise RemoteError(f"the feed cannot be read from {start}") from None
        finally:
            with self._driver.step():
                self.busy -= 1
                self.activity += 1

    def _visible(self, feed: str) -> int:
        """To a blocked peer, a feed looks like one that we do not hold."""
        holdings = self._driver.state.holdings
        return holdings.head(feed).sequence if holdings.may_share(feed, self._peer.id) else 0


def _send(stream: Stream, request: HistoryRequest, page: list[Stored]) -> None:
    if not request.keys:
        stream.send([stored.body for stored in page], BodyKind.JSON)
    elif request.values:
        lines = (ndjson.archive_line(one.feed, one.body, one.received) for one in page)
        stream.send([line.rstrip() for line in lines], BodyKind.JSON)
    else:
        keys = (ids.message_id(CLASSIC.parse(stored.body).id) for stored in page)
        stream.send([key.encode() for key in keys], BodyKind.TEXT)


async def _either(grown: asyncio.Event, stream: Stream) -> None:
    async def wake_at_end() -> None:
        await stream.wait_ended()
        grown.set()

    ending = asyncio.create_task(wake_at_end())
    try:
        await grown.wait()
    finally:
        ending.cancel()
