"""Fetches from a peer that speaks no EBT, through the EBT machine's own link and ingest.

Such a peer announces nothing, so every wanted feed is asked for: first what the peer holds now,
a few feeds at a time, and then what it gets later.
"""

import asyncio
import contextlib

from ebt_node.errors import NetworkError, RemoteError
from ebt_node.netproto.ebt.classic import ClassicCodec
from ebt_node.netproto.ebt.frames import Note, Notes, Run
from ebt_node.netproto.ssb import history
from ebt_node.netproto.ssb.history import HistoryRequest
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.history_serving import HistoryServer
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.sessions import Session
from ebt_node.node.runtime import Tasks, now
from ebt_node.replication.link import Link
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids

# A JavaScript peer queues all that it is asked for, however slowly we read.
MAX_CATCHING_UP = 32
# Feeds past this, the farthest, are fetched once a connection.
MAX_LIVE_FEEDS = 10_000


class HistorySession(Session):
    """A session over `createHistoryStream`, one stream for each feed."""

    def __init__(
        self, peer: SsbPeer, link: Link, driver: EbtDriver, ingest: Ingest, server: HistoryServer
    ) -> None:
        super().__init__(peer, link, driver)
        self._ingest = ingest
        self._server = server
        self._codec = ClassicCodec(ids.is_feed_id, classic.peek)
        self._tasks = Tasks(peer.connection.metered)
        self._pulls: dict[str, asyncio.Task[None]] = {}
        self._catching_up: set[str] = set()
        self._slots = asyncio.Semaphore(MAX_CATCHING_UP)
        self._live = 0
        self._running: asyncio.Task[None] | None = None

    def end(self, reason: str) -> None:
        if self._running is not None:
            self._running.cancel()

    async def run(self) -> None:
        """Until the task is cancelled. Raises NetworkError if the peer serves no history."""
        link, self._running = self.link, asyncio.current_task()
        try:
            await self._survey_own_feed()
            with self._driver.step() as ebt:
                ebt.on_control(link, Notes({}), now())
            while not link.ended:
                self._woken.clear()
                with self._driver.step() as ebt:
                    for frame in ebt.take_frames(link):
                        assert isinstance(frame, Notes), "a classic link is given no other frame"
                        for feed, note in frame.notes.items():
                            self._review(feed, note)
                await asyncio.sleep(0)  # It is woken at once while there are more notes.
                await self._woken.wait()
            self.peer.connection.close(NetworkError(link.ended))
        finally:
            await self._tasks.close()

    def is_idle(self) -> bool:
        return not self._catching_up and not self._server.busy

    def chatter(self) -> int:
        """Changes when either side asks for, or sends, anything."""
        return self.activity + self._server.activity

    async def confirm(self) -> bool:
        """Ask for the last message sent of each feed. True if the peer has stored them all."""
        unconfirmed = self._server.unconfirmed

        async def ask(feed: str, last: int) -> None:
            if self._is_shared(feed):
                async with self._slots:
                    await self._pull(HistoryRequest(feed, last, limit=1))
                if self._is_shared(feed) and self.link.clock.get(feed, 0) < last:
                    return
            if unconfirmed.get(feed) == last:
                del unconfirmed[feed]
                self.peer.progress_count += 1

        with contextlib.suppress(NetworkError):  # The session ends with its connection.
            await asyncio.gather(*(ask(feed, last) for feed, last in list(unconfirmed.items())))
        return not unconfirmed

    async def _survey_own_feed(self) -> None:
        """Fetch our own feed before the link counts as heard, since half a copy lifts no hold."""
        feed = self._driver.state.holdings.own_id
        held = self._head(feed)
        try:
            await self._pull(HistoryRequest(feed, max(held, 1)))
            if held > 1 and feed not in self.link.clock:
                await self._pull(HistoryRequest(feed, 1, limit=1))
            if feed not in self.link.clock:
                with self._driver.step() as ebt:
                    ebt.confirmed(self.link, feed, 0)
        except RemoteError:
            raise NetworkError(
                f"it refuses both ebt.replicate and {history.METHOD}, or it blocks you"
            ) from None

    def _review(self, feed: str, note: Note | None) -> None:
        wanted = feed in self._driver.state.holdings.wanted and self._is_shared(feed)
        # The EBT machine asks again when something that the peer sent could not be kept.
        again = note and note.eager and self.link.clock.get(feed, 0) > self._head(feed)
        if feed in self._pulls and (again or not wanted):
            self._pulls.pop(feed).cancel()
            self._catching_up.discard(feed)
        if wanted and feed not in self._pulls:
            self._catching_up.add(feed)
            self._pulls[feed] = self._tasks.spawn(self._follow(feed))

    async def _follow(self, feed: str) -> None:
        with contextlib.suppress(NetworkError):  # One feed's failure leaves the others alone.
            async with self._slots:
                await self._pull(HistoryRequest(feed, self._head(feed) + 1))
        with self._driver.step():
            self._catching_up.discard(feed)
            self.peer.progress_count += 1
        if self._live < MAX_LIVE_FEEDS:
            start = max(self._head(feed), self.link.clock.get(feed, 0)) + 1
            self._live += 1
            try:
                with contextlib.suppress(NetworkError):
                    await self._pull(HistoryRequest(feed, start, live=True))
            finally:
                self._live -= 1

    async def _pull(self, request: HistoryRequest) -> None:
        connection = self.peer.connection
        stream = connection.open(history.METHOD, history.encode_request(request), kind="source")
        try:
            while bodies := [packet.body for packet in await stream.receive()]:
                await self._ingest.until_space_for(self.peer, bodies)
                if self.stopped or not self._is_shared(request.feed):
                    return
                self.activity += 1
                runs = (run for run in self._codec.decode(bodies) if isinstance(run, Run))
                self._ingest.take(self.peer, self.link, (r for r in runs if r.feed == request.feed))
            if connection.closed:  # A goodbye ends every stream, finished or not.
                raise NetworkError("it hung up")
        finally:
            stream.end()

    def _head(self, feed: str) -> int:
        return self._driver.state.holdings.head(feed).sequence

    def _is_shared(self, feed: str) -> bool:
        return self._driver.state.shares(self.link, feed)
