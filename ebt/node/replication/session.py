"""One replication stream: packets in to the replicator, and its output back out."""

import asyncio
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

from ebt_node.errors import NetworkError, StorageError
from ebt_node.netproto.ebt.classic import ClassicCodec
from ebt_node.netproto.ebt.frames import Frame, Notes, Run
from ebt_node.netproto.ebt.native import NativeCodec
from ebt_node.netproto.ssb.stream import BodyKind, Packet, Stream
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.peer import Peer
from ebt_node.node.replication.classic_calls import Asker
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.waiting import log
from ebt_node.replication.link import Link
from ebt_node.replication.outbox import Read
from ebt_node.storage.db import reading
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids

# One turn of the sender reads this much, from at most this many feeds.
SEND_BYTES = 128 << 10
SEND_FEEDS = 256
# What it costs to owe the peer a refusal of a feed that it made up.
DECLINE_BYTES = 256


class Investigator(Protocol):
    def investigate(self, peer: Peer, feed: str) -> None: ...

    def reconsider(self, link: Link, refusals: dict[str, str], frame: Frame) -> None: ...


class BaseSession(ABC):
    """What drives one of the replicator's links, whatever carries it."""

    def __init__(self, peer: Peer, link: Link, ledger: Ledger, ingest: Ingest) -> None:
        self.peer = peer
        self.link = link
        self._ledger = ledger
        self._ingest = ingest
        self._woken = asyncio.Event()
        self.stopped = False
        # Counts the packets heard and the runs sent, so that a watcher can tell a quiet link.
        self.activity = 0
        # Why each feed that was stopped on this link was stopped.
        self.refusals: dict[str, str] = {}

    @cached_property
    def asker(self) -> Asker:
        """For a classic peer."""
        return Asker(self.peer)

    def wake(self) -> None:
        self._woken.set()

    @abstractmethod
    def end(self, reason: str) -> None: ...


class Session(BaseSession):
    def __init__(
        self, peer: Peer, stream: Stream, link: Link, ledger: Ledger, ingest: Ingest
    ) -> None:
        super().__init__(peer, link, ledger, ingest)
        self.stream = stream
        self._codec = (
            NativeCodec(ids.is_feed_key)
            if link.native
            else ClassicCodec(ids.is_feed_id, classic.peek)
        )
        self._kind = BodyKind.BINARY if link.native else BodyKind.JSON

    def end(self, reason: str) -> None:
        self.stream.end(reason)

    async def receive(self, packets: list[Packet], forks: Investigator) -> None:
        """Take these packets, and all that follow, until the stream ends."""
        while packets or (packets := await self.stream.receive()):
            bodies, packets = [packet.body for packet in packets], []
            await self._ingest.room_for(self.peer.id, sum(map(len, bodies)))
            if self.stopped:
                return
            self.activity += 1
            self._take(bodies, forks)
            self.stream.count_kept(DECLINE_BYTES * len(self.link.declines))
            self._ledger.react()

    def _take(self, bodies: list[bytes], forks: Investigator) -> None:
        ebt = self._ledger.ebt
        now, accepted = self._ledger.now(), []
        try:
            for frame in self._codec.decode(bodies):
                if not isinstance(frame, Run):
                    if self.refusals:
                        forks.reconsider(self.link, self.refusals, frame)
                    for feed in ebt.on_control(self.link, frame, now):
                        forks.investigate(self.peer, feed)
                    if isinstance(frame, Notes):
                        dialled = self.peer.connection.dialled
                        self._ledger.withholding.hear(self.peer.id, frame.notes, dialled=dialled)
                elif ebt.on_run(self.link, frame, now):
                    accepted.append(frame)
        finally:
            self._ingest.submit(self.peer, accepted)

    async def send(self) -> None:
        """Read the store only as fast as the peer reads the socket."""
        ebt = self._ledger.ebt
        while not self.stream.ended:
            self._woken.clear()
            if self.link.ended:
                self.peer.connection.close(NetworkError(self.link.ended))
                return
            wrote = self._write_frames()
            reads = ebt.outbox.reads(self.link, SEND_FEEDS)
            if reads:
                await self._send_runs(reads)
            if wrote or reads:
                self._ledger.changed.notify()
                await self.stream.drain()
            else:
                await self._woken.wait()

    def _write_frames(self) -> bool:
        frames = self._ledger.ebt.take_frames(self.link)
        self.stream.count_kept(DECLINE_BYTES * len(self.link.declines))
        for frame in frames:
            self._write(frame)
        return bool(frames)

    async def _send_runs(self, reads: list[Read]) -> None:
        ledger = self._ledger
        spans = [ledger.recent.span_for(read) for read in reads[:8]]
        if not all(spans):
            try:
                spans = await ledger.store.read(reading.spans, reads, SEND_BYTES)
            except StorageError:
                spans = await self._read_first_alone(reads[0])
        if self.stopped:
            return
        for read, span in zip(reads, spans, strict=False):
            if span is None:
                self._report_unreadable(read)
            elif ledger.ebt.outbox.sending(self.link, run := Run(read.feed, *span)):
                self._write(run)
                self.peer.sent += run.last - run.first + 1
                self.activity += 1
        self.stream.flush()

    async def _read_first_alone(self, read: Read) -> list[reading.Span | None]:
        """One damaged feed must not take the others of its turn with it."""
        try:
            return await self._ledger.store.read(reading.spans, [read], SEND_BYTES)
        except StorageError:
            return [None]

    def _report_unreadable(self, read: Read) -> None:
        self._ledger.ebt.unreadable(self.peer.id, read, self._ledger.now())
        if read.feed in self.link.refused:
            cause = f"our copy cannot be read from {read.start}; run `ebt-node verify --repair`"
            self.refusals[read.feed] = cause
            log.error("cannot serve %s: %s", read.feed, cause)
            self._ledger.react()

    def _write(self, frame: Frame) -> None:
        self.stream.send(self._codec.encode(frame), self._kind)
