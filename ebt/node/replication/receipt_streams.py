"""Drives the exchange of receipts. Each side sends on a stream that it opens.

A node that knows of no ask opens none, and a peer that does not know the method refuses it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

from ebt_node.errors import NetworkError, ProtocolError, RemoteError, StorageError
from ebt_node.netproto.ebt import receipts as wire
from ebt_node.netproto.ssb.stream import BodyKind, Stream
from ebt_node.node.feeds.known_receipts import Asked, KnownReceipts, ReceiptsStored
from ebt_node.node.peers.ssb import SsbConnected, SsbDisconnected, SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.level_check import SessionEndedError
from ebt_node.node.replication.sessions import Session, SessionOpened
from ebt_node.node.runtime import Signal
from ebt_node.replication.receipt_exchange import ReceiptExchange, ReceiptLink
from ebt_node.storage.formats import receipts
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers, verify_all

# When receipts could not be stored, they are pulled again after this long.
RETRY_SECONDS = 5.0
LONG_FRAME_SECONDS = 0.005


@dataclass(slots=True, eq=False)
class _Channel:
    """The two streams with one peer."""

    peer: SsbPeer
    changed: Signal = field(default_factory=Signal)
    # We have opened our stream, and the peer its own.
    is_opened: bool = False
    is_answered: bool = False
    # Set once the peer's opening notes are heard.
    link: ReceiptLink | None = None
    is_over: bool = False
    # The peer's latest request to settle, until it is answered.
    settle_owed: int | None = None
    # Why receipts from it were lost, until they are pulled again.
    failure: StorageError | None = None


class ReceiptStreams:
    """Runs the exchange with each ebt-node that replicates with us."""

    def __init__(
        self,
        exchange: ReceiptExchange,
        known: KnownReceipts,
        driver: EbtDriver,
        verifiers: Verifiers,
        settlers: Sequence[Callable[[], Awaitable[None]]],
    ) -> None:
        """In turn, the `settlers` sign what this node owes, and run its retention rules."""
        self._exchange = exchange
        self._known = known
        self._driver = driver
        self._verifiers = verifiers
        self._settlers = settlers
        self._channels: dict[str, _Channel] = {}
        # Those that replicate, and that we have had no cause to open.
        self._idle: set[_Channel] = set()

    async def settle(self, session: Session) -> None:
        """Wait until both ends have signed what they owe, and have stored the other's receipts."""
        await self._settle_here()
        if not (self._known.book.logs and session.link.native):
            return
        peer, channel = session.peer, self._channels.get(session.peer.id)
        if channel is None or channel.peer is not peer:
            raise SessionEndedError
        if await self._settle_there(channel):
            await self._settle_here()
        elif peer.connection.closed:
            raise SessionEndedError
        elif channel.is_answered:  # Or else it is of a version that carries no receipts.
            raise NetworkError(f"{peer.id} stopped exchanging receipts; see its log, and retry")

    def set_relays(self, relays: bool) -> None:
        self._exchange.set_relays(relays)
        self._wake()

    def on_connected(self, event: SsbConnected) -> None:
        if (replaced := self._channels.get(event.peer.id)) is not None:
            self._close(replaced)
        channel = self._channels[event.peer.id] = _Channel(event.peer)
        event.peer.streams[wire.METHOD] = partial(self._receive, channel)

    def on_disconnected(self, event: SsbDisconnected) -> None:
        if (channel := self._channels.get(event.peer.id)) and channel.peer is event.peer:
            self._close(channel)
            del self._channels[event.peer.id]

    def on_session_opened(self, event: SessionOpened) -> None:
        channel = self._channels.get(event.peer.id)
        if event.native and channel is not None and not channel.is_opened:
            self._idle.add(channel)
            if self._known.book.logs or channel.is_answered:
                self._open(channel)

    def on_asked(self, event: Asked) -> None:
        for channel in list(self._idle):
            self._open(channel)
        for log, readers in event.readers.items():
            self._exchange.on_news(log, readers)
        self._wake()

    def on_receipts(self, event: ReceiptsStored) -> None:
        self._exchange.stored(event.receipts, event.source)
        self._wake()

    async def _settle_here(self) -> None:
        for settle in self._settlers:
            await settle()

    async def _settle_there(self, channel: _Channel) -> bool:
        """False if the exchange ended first."""
        if not channel.is_opened:
            self._open(channel)
        if not await self._pull_all(channel) or (link := channel.link) is None:
            return False
        number = self._exchange.ask_to_settle(link)
        self._wake()
        await channel.changed.until(lambda: channel.is_over or link.settled >= number)
        if channel.failure is not None:
            raise channel.failure
        return link.settled >= number

    def _open(self, channel: _Channel) -> None:
        self._idle.discard(channel)
        channel.is_opened = True
        channel.peer.tasks.spawn(self._keep_open(channel))

    def _close(self, channel: _Channel) -> None:
        self._idle.discard(channel)
        if channel.link is not None and self._exchange.links.get(channel.peer.id) is channel.link:
            self._exchange.disconnect(channel.peer.id)
        channel.is_over = True
        channel.changed.notify()

    def _wake(self) -> None:
        for peer_id in self._exchange.take_woken():
            self._channels[peer_id].changed.notify()

    async def _keep_open(self, channel: _Channel) -> None:
        stream = channel.peer.connection.open(wire.METHOD, wire.ARGUMENTS)
        sender = channel.peer.tasks.spawn(self._send(channel, stream))
        sender.add_done_callback(lambda _: stream.end())
        try:
            await stream.wait_ended()
        finally:
            sender.cancel()
            self._close(channel)

    async def _send(self, channel: _Channel, stream: Stream) -> None:
        peer_id, links = channel.peer.id, self._driver.state.links
        await self._driver.changed.until(
            lambda: peer_id not in links or links[peer_id].has_shown_what_it_shares()
        )
        if channel.is_over:
            return
        link = channel.link = self._exchange.connect(peer_id)
        channel.changed.notify()
        while not channel.is_over:
            stream.send(map(wire.encode, self._exchange.take_frames(link)), BodyKind.BINARY)
            await stream.drain()
            await channel.changed.until(lambda: link.outbox or channel.is_over)

    async def _receive(self, channel: _Channel, stream: Stream, arguments: list[Any]) -> None:
        if channel.is_answered or arguments[:1] != [wire.ARGUMENTS]:
            raise RemoteError(f"expected one {wire.METHOD}({{version: 1}})")
        channel.is_answered = True
        if channel in self._idle:
            self._open(channel)
        try:
            await channel.changed.until(lambda: channel.link or channel.is_over)
            while channel.link and (packets := await stream.receive()):
                for packet in packets:
                    frame = wire.decode(packet.body, _is_log_key)
                    if frame is not None and not channel.is_over:
                        await self._take(channel, channel.link, frame)
        except ProtocolError as error:
            channel.peer.drop(error)
        finally:
            self._close(channel)
            stream.end()

    async def _take(self, channel: _Channel, link: ReceiptLink, frame: wire.Frame) -> None:
        if isinstance(frame, wire.Receipts):
            await self._store(channel, self._exchange.offered(frame))
        elif isinstance(frame, wire.Settle):
            if channel.settle_owed is None:
                channel.peer.tasks.spawn(self._answer_settle(channel, link))
            channel.settle_owed = frame.number
        else:
            started = time.monotonic()
            self._exchange.on_control(link, frame)
            self._wake()
            channel.changed.notify()
            # A few bytes can cost a pass over all receipts, so other peers then get as long.
            spent = time.monotonic() - started
            await asyncio.sleep(spent if spent > LONG_FRAME_SECONDS else 0)

    async def _store(self, channel: _Channel, offered: list[Receipt]) -> None:
        if not offered:
            return
        claims, loop = list(map(receipts.claim_of, offered)), asyncio.get_running_loop()
        verdicts = await loop.run_in_executor(self._verifiers, verify_all, claims)
        if not (sound := list(compress(offered, verdicts))):
            return
        try:
            await self._known.store(lambda _: sound, channel.peer.id)
            channel.peer.progress_count += 1
        except StorageError as error:
            if channel.failure is None:
                channel.peer.tasks.spawn(self._retry(channel))
            channel.failure = error

    async def _retry(self, channel: _Channel) -> None:
        await asyncio.sleep(RETRY_SECONDS)
        channel.failure = None
        await self._pull_all(channel)

    async def _pull_all(self, channel: _Channel) -> bool:
        """False if the exchange ended first."""
        await channel.changed.until(lambda: channel.link or channel.is_over)
        if (link := channel.link) is not None and not channel.is_over:
            self._exchange.pull(link)
            self._wake()
            await channel.changed.until(lambda: channel.is_over or link.has_pulled_all)
        return not channel.is_over

    async def _answer_settle(self, channel: _Channel, link: ReceiptLink) -> None:
        """A node that cannot write gives no answer, so the peer's sync does not succeed."""
        while (number := channel.settle_owed) is not None and not channel.is_over:
            try:
                await self._settle_here()
                await self._pull_all(channel)
                await self._settle_here()
            except StorageError:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if channel.failure is not None:
                await asyncio.sleep(RETRY_SECONDS)
            elif not channel.is_over:
                self._exchange.say_settled(link, number)
                self._wake()
                if channel.settle_owed == number:
                    channel.settle_owed = None


def _is_log_key(value: object) -> bool:
    return ids.is_feed_key(value) and ids.is_log(value)
