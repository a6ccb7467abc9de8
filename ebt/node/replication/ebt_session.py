"""One replication stream: packets in to the EBT machine, and its output back out."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from ebt_node.errors import NetworkError, StorageError
from ebt_node.netproto.ebt.classic import ClassicCodec
from ebt_node.netproto.ebt.frames import Frame, Run
from ebt_node.netproto.ebt.native import NativeCodec
from ebt_node.netproto.ssb.stream import BodyKind, Packet, Stream
from ebt_node.node.events import Emit, Event
from ebt_node.node.feeds.recent import RecentRuns
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.sessions import Session
from ebt_node.node.runtime import log, now
from ebt_node.replication.link import Link
from ebt_node.replication.outbox import Read
from ebt_node.replication.turns import decoded, in_turns
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids

# One turn of the sender reads this much, from at most this many feeds.
SEND_BYTES = 256 << 10
SEND_FEEDS = 256
# What it costs to owe the peer a refusal of a feed that it made up.
DECLINE_BYTES = 256


@dataclass(frozen=True, slots=True)
class FeedServed(Event):
    """Part of a third party's feed or log has been sent to an ebt-node."""

    peer: SsbPeer
    feed: str


class EbtSession(Session):
    """A session over an EBT stream, in the classic form or in ebt-node's own."""

    def __init__(
        self,
        peer: SsbPeer,
        link: Link,
        stream: Stream,
        driver: EbtDriver,
        ingest: Ingest,
        store: Store,
        recent: RecentRuns,
        emit: Emit,
    ) -> None:
        super().__init__(peer, link, driver)
        self.stream = stream
        self._ingest = ingest
        self._store = store
        self._recent = recent
        self._emit = emit
        self._codec = (
            NativeCodec(ids.is_feed_key)
            if link.native
            else ClassicCodec(ids.is_feed_id, classic.peek)
        )
        self._kind = BodyKind.BINARY if link.native else BodyKind.JSON
        # Only once much is being sent, so that a quiet connection pays nothing for it.
        self._may_offer_large_frames = link.native

    def end(self, reason: str) -> None:
        self.stream.end(reason)

    async def receive(self, packets: list[Packet]) -> None:
        """Take these packets, and all that follow, until the stream ends."""
        while packets or (packets := await self.stream.receive()):
            bodies, packets = [packet.body for packet in packets], []
            await self._ingest.until_space_for(self.peer, bodies)
            if self.stopped:
                return
            self.activity += 1
            for number, frames in enumerate(in_turns(decoded(bodies, self._codec.decode))):
                if number:
                    await asyncio.sleep(0)
                    if self.stopped:
                        return
                self._ingest.take(self.peer, self.link, frames)
            self.stream.count_kept(DECLINE_BYTES * len(self.link.declines))

    async def send(self) -> None:
        """Read the store only as fast as the peer reads the socket."""
        while not (self.stream.ended or self.stopped):
            self._woken.clear()
            if self.link.ended:
                self.peer.connection.close(NetworkError(self.link.ended))
                return
            if self._driver.state.has_work(self.link):
                await self._send_turn()
                await self.stream.drain()
                if self.link.has_notes():  # A large clock leaves one frame in each loop turn.
                    await asyncio.sleep(0)
            else:
                await self._woken.wait()

    async def _send_turn(self) -> None:
        with self._driver.step() as ebt:
            for frame in ebt.take_frames(self.link):
                self._write(frame)
            self.stream.count_kept(DECLINE_BYTES * len(self.link.declines))
            reads = ebt.take_reads(self.link, SEND_FEEDS)
            if not reads:
                self.stream.flush()
                return
            if recent := self._recent.spans(reads, SEND_BYTES):
                self._write_runs(reads, recent)
                return
        if self._may_offer_large_frames and self.peer.connection.bytes_out >= SEND_BYTES:
            self._may_offer_large_frames = False
            self.peer.tasks.spawn(self.peer.connection.offer_large_frames())
        spans = await self._read(reads)
        if not all(spans):  # A trim may have been committed a moment ago, which is no damage.
            await self._ingest.flush()
        if not self.stopped:
            self._write_runs(reads, spans)

    async def _read(self, reads: list[Read]) -> list[reading.Span | None]:
        try:
            return await self._store.read(reading.spans, reads, SEND_BYTES)
        except StorageError:
            # One damaged feed must not take the others of its turn with it.
            return await self._read(reads[:1]) if len(reads) > 1 else [None]

    def _write_runs(self, reads: list[Read], spans: Sequence[reading.Span | None]) -> None:
        own_id = self._driver.state.holdings.own_id
        with self._driver.step() as ebt:
            for read, span in zip(reads, spans, strict=False):
                if span is None:
                    ebt.unreadable(self.peer.id, read, now())
                    if cause := self.link.refused.get(read.feed):
                        log.error("cannot serve %s: %s", read.feed, cause)
                elif ebt.sending(self.link, run := Run(read.feed, *span)):
                    self._write(run)
                    self.peer.sent += run.last - run.first + 1
                    self.activity += 1
                    if self.link.native and not run.feed.startswith((own_id, self.peer.id)):
                        self._emit(FeedServed(self.peer, run.feed))
            self.stream.flush()

    def _write(self, frame: Frame) -> None:
        self.stream.send(self._codec.encode(frame), self._kind)
