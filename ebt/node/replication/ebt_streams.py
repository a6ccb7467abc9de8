"""Opens the EBT stream with each peer: ebt-node's own if both speak it, or else the classic one."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ebt_node.errors import NetworkError, ProtocolError, RemoteError, StorageError
from ebt_node.netproto.ebt import classic, native
from ebt_node.netproto.ssb.connection import LARGE_FRAMES
from ebt_node.netproto.ssb.stream import Packet, Stream
from ebt_node.node.events import Emit
from ebt_node.node.feeds.recent import RecentRuns
from ebt_node.node.peers.ssb import SsbConnected, SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.ebt_session import EbtSession
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.sessions import Sessions
from ebt_node.node.runtime import Pace
from ebt_node.replication import leaves
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import forks


class EbtStreams:
    """Offers EBT to the peers that we dial, and answers those that offer it."""

    def __init__(
        self,
        driver: EbtDriver,
        sessions: Sessions,
        ingest: Ingest,
        store: Store,
        recent: RecentRuns,
        emit: Emit,
        fallback: Callable[[SsbPeer], Awaitable[None]],
    ) -> None:
        """`fallback` replicates with a peer that we dialled and that speaks no EBT."""
        self._holdings = driver.state.holdings
        self._sessions = sessions
        self._store = store
        self._fallback = fallback
        self._new_session = partial(
            EbtSession, driver=driver, ingest=ingest, store=store, recent=recent, emit=emit
        )

    def on_connected(self, event: SsbConnected) -> None:
        peer, offered_native = event.peer, False

        async def answer_native(stream: Stream, arguments: list[Any]) -> None:
            nonlocal offered_native
            if not arguments or arguments[0] != native.ARGUMENTS:
                raise RemoteError("expected ebtNode.replicate({version: 1})")
            offered_native = True
            is_leaf = leaves.is_leaf(native.feeds_in(arguments), self._holdings)
            await self._replicate(peer, stream, is_native=True, is_leaf=is_leaf)

        async def answer_classic(stream: Stream, arguments: list[Any]) -> None:
            classic.check_arguments(arguments)
            if not offered_native:
                await self._replicate(peer, stream, is_native=False)

        peer.streams[native.METHOD] = answer_native
        peer.streams[classic.METHOD] = answer_classic
        peer.calls[LARGE_FRAMES] = peer.connection.accept_large_frames
        peer.calls["ebt.clock"] = partial(self._answer_clock, peer)
        if peer.connection.dialled:
            peer.tasks.spawn(self._offer(peer))

    async def _offer(self, peer: SsbPeer) -> None:
        """Open both kinds of stream at once, so that a classic peer costs no extra round trip."""
        await peer.may_replicate.wait()
        streams = [
            peer.connection.open(native.METHOD, *await self._arguments_for(peer)),
            peer.connection.open(classic.METHOD, classic.ARGUMENTS),
        ]
        answer = await _first_to_speak(streams)
        if answer is not None:
            stream, packets = answer
            await self._replicate(peer, stream, is_native=stream is streams[0], heard=packets)
        elif await _was_refused(streams[1]):
            await self._fallback(peer)
        else:
            self._sessions.fail(peer, "it refuses ebt.replicate, or it blocks you")

    async def _arguments_for(self, peer: SsbPeer) -> list[object]:
        """We give our number of feeds, so that the peer may treat us as a leaf.

        Not to a peer that was seen on another branch of a feed: on a link to a leaf neither end
        would name that feed, so we would never learn that the fork has been cured.
        """
        with suppress(StorageError):  # Recalling its clock will report that.
            if not await self._store.read(forks.forked_at, peer.id):
                return native.arguments_for(self._holdings.feed_count)
        return [native.ARGUMENTS]

    async def _replicate(
        self,
        peer: SsbPeer,
        stream: Stream,
        *,
        is_native: bool,
        is_leaf: bool = False,
        heard: list[Packet] | None = None,
    ) -> None:
        try:
            recalled = await self._sessions.recall(peer.id, native=is_native, is_leaf=is_leaf)
            make = partial(self._new_session, peer, stream=stream)
            with self._sessions.open(
                peer, make, recalled, native=is_native, dialled=heard is not None, is_leaf=is_leaf
            ) as session:
                sender = peer.tasks.spawn(session.send())
                sender.add_done_callback(lambda _: stream.end())
                try:
                    await session.receive(heard or [])
                except ProtocolError as error:
                    peer.drop(error)
                finally:
                    sender.cancel()
                raise NetworkError("it ended the replication stream")
        except StorageError as error:
            peer.drop(error)
        finally:
            stream.end()

    async def _answer_clock(self, peer: SsbPeer, _: list[Any]) -> dict[str, int]:
        holdings, clock, pace = self._holdings, {}, Pace()
        for feed in list(holdings.heads):
            if holdings.author_of(feed) == feed and holdings.may_share(feed, peer.id):
                clock[feed] = holdings.head(feed).sequence
            if pace.is_due():
                await pace.pause()
        return clock


async def _was_refused(ended: Stream) -> bool:
    """A peer that blocks us ends the stream with no error, and no other way must then be tried."""
    try:
        await ended.receive()
    except NetworkError as error:
        return isinstance(error, RemoteError)
    return False


async def _first_to_speak(streams: list[Stream]) -> tuple[Stream, list[Packet]] | None:
    """Ends all the others."""

    async def hear(stream: Stream) -> list[Packet]:
        try:
            return await stream.receive()
        except NetworkError:
            return []

    listening = {asyncio.create_task(hear(stream)): stream for stream in streams}
    try:
        while listening:
            await asyncio.wait(listening, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in listening if task.done()]:
                stream = listening.pop(task)
                if task.result():
                    return stream, task.result()
        return None
    finally:
        for task, stream in listening.items():
            task.cancel()
            stream.end()
