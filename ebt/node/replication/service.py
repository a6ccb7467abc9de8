"""Drives the replicator: opens a session with each peer, and runs the one timer."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ebt_node.errors import NetworkError, ProtocolError, RemoteError, StorageError
from ebt_node.netproto.ebt import classic, native
from ebt_node.netproto.ssb.stream import Packet, Stream
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.peer import Peer
from ebt_node.node.replication.clocks import PeerClocks
from ebt_node.node.replication.fork_detection import OTHER_BRANCH, Forensics
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.session import BaseSession, Session
from ebt_node.node.waiting import Alarm, Tasks, log
from ebt_node.replication.link import Link

# A crash loses at most this much of what peers have said that they hold.
SAVE_SECONDS = 30.0

Hosted = TypeVar("Hosted", bound=BaseSession)


class Replication:
    def __init__(self, ledger: Ledger, spare_bytes: Callable[[], int]) -> None:
        self._ledger = ledger
        self._clocks = PeerClocks(ledger)
        self._alarm = Alarm(self._on_alarm)
        self._tasks = Tasks()
        self._questioned: Counter[str] = Counter()
        self.ingest = Ingest(ledger, self._on_refused, spare_bytes)
        self.forensics = Forensics(ledger, self._on_refused)
        self.sessions: dict[str, BaseSession] = {}
        # Called with a peer that we dialled and that speaks no EBT.
        self.fallback: Callable[[Peer], Awaitable[None]] | None = None
        # Awaited once a sync's feeds are level, for whatever else is due with that peer.
        self.after_level: list[Callable[[Peer], Awaitable[None]]] = []
        # The connected peers whose stream has ended, or never began, and why.
        self.failures: dict[Peer, str] = {}
        ledger.reactions.append(self._serve)
        self._tasks.spawn(self._save_now_and_then())

    def attach(self, peer: Peer) -> None:
        offered_native = False

        async def answer_native(stream: Stream, arguments: list[Any]) -> None:
            nonlocal offered_native
            if not arguments or arguments[0] != native.ARGUMENTS:
                raise RemoteError("expected ebtNode.replicate({version: 1})")
            offered_native = True
            await self._replicate(peer, stream, is_native=True)

        async def answer_classic(stream: Stream, arguments: list[Any]) -> None:
            classic.check_arguments(arguments)
            if not offered_native:
                await self._replicate(peer, stream, is_native=False)

        peer.streams[native.METHOD] = answer_native
        peer.streams[classic.METHOD] = answer_classic
        peer.calls["ebt.clock"] = partial(self._answer_clock, peer)
        self.forensics.attach(peer)
        peer.tasks.spawn(self._accompany(peer))

    @contextmanager
    def hosting(
        self, peer: Peer, forked: list[str], make: Callable[[Link], Hosted]
    ) -> Iterator[Hosted]:
        """A session that no EBT stream carries. Its link names every feed, and skips none."""
        self._supersede(peer.id)
        ebt, now = self._ledger.ebt, self._ledger.now()
        link = ebt.connect(peer.id, {}, now, dialled=False, native=False, refused=forked)
        session = make(link)
        self._enrol(session, forked)
        try:
            yield session
        except NetworkError as error:
            self._fail(peer, str(error))
        finally:
            self._stop(session)

    @contextmanager
    def questioning(self, feed: str) -> Iterator[None]:
        """Meanwhile every peer, also one that connects, restates what it holds of the feed."""
        self._questioned[feed] += 1
        try:
            self._serve()
            yield
        finally:
            self._questioned[feed] -= 1
            if not self._questioned[feed]:
                del self._questioned[feed]

    async def close(self) -> None:
        await self._tasks.close()
        await self.ingest.close()
        self._ledger.reactions.remove(self._serve)
        self._alarm.stop()

    async def _accompany(self, peer: Peer) -> None:
        try:
            if peer.connection.dialled:
                await peer.lasting.wait()
                await self._offer(peer)
            await asyncio.Future()  # Until the connection ends, which cancels this task.
        finally:
            self.failures.pop(peer, None)

    async def _offer(self, peer: Peer) -> None:
        """Open both kinds of stream at once, so that a classic peer costs no extra round trip."""
        streams = [peer.connection.open(kind.METHOD, kind.ARGUMENTS) for kind in (native, classic)]
        answer = await _first_to_speak(streams)
        if answer is not None:
            stream, packets = answer
            await self._replicate(peer, stream, is_native=stream is streams[0], heard=packets)
        elif self.fallback is not None and await _was_refused(streams[1]):
            await self.fallback(peer)
        else:
            self._fail(peer, "it refuses ebt.replicate, or it blocks you")

    async def _replicate(
        self, peer: Peer, stream: Stream, *, is_native: bool, heard: list[Packet] | None = None
    ) -> None:
        session = None
        try:
            session = await self._start(peer, stream, is_native, dialled=heard is not None)
            sender = peer.tasks.spawn(session.send())
            sender.add_done_callback(lambda _: stream.end())
            try:
                await session.receive(heard or [], self.forensics)
            finally:
                sender.cancel()
            self._fail(peer, "it ended the replication stream")
        except (ProtocolError, StorageError) as error:
            log.warning("dropping %s: %s", peer.id, error)
            peer.connection.close(NetworkError(str(error)))
        except NetworkError as error:
            self._fail(peer, str(error))
        finally:
            stream.end()
            if session is not None:
                self._stop(session)

    async def _start(self, peer: Peer, stream: Stream, is_native: bool, dialled: bool) -> Session:
        self._supersede(peer.id)
        recalled = await self._clocks.recall(peer.id, is_native)
        self._supersede(peer.id)
        link = self._ledger.ebt.connect(
            peer.id,
            recalled.clock,
            self._ledger.now(),
            dialled=dialled,
            native=is_native,
            skip_nothing=recalled.skip_nothing,
            refused=recalled.forked,
        )
        session = Session(peer, stream, link, self._ledger, self.ingest)
        self._enrol(session, recalled.forked)
        return session

    def _enrol(self, session: BaseSession, forked: list[str]) -> None:
        self.sessions[session.peer.id] = session
        session.refusals |= dict.fromkeys(forked, OTHER_BRANCH)
        self.failures.pop(session.peer, None)

    def _supersede(self, peer_id: str) -> None:
        if (old := self.sessions.get(peer_id)) is not None:
            old.end("reconnected to peer")
            self._stop(old)

    def _stop(self, session: BaseSession) -> None:
        if session.stopped:
            return
        session.stopped = True
        peer_id = session.peer.id
        del self.sessions[peer_id]
        self._clocks.save([session.link], leaving=True)
        self._ledger.ebt.disconnect(peer_id, self._ledger.now())
        self._ledger.react()

    def _fail(self, peer: Peer, reason: str) -> None:
        if not peer.connection.closed:
            self.failures[peer] = reason
            self._ledger.note_error(peer.id, None, reason)
            self._ledger.react()

    def _on_refused(self, peer_id: str, feed: str, cause: str, is_fork: bool) -> None:
        session = self.sessions.get(peer_id)
        if session is None or feed in session.refusals:
            return
        log.warning("not taking %s from %s: %s", feed, peer_id, cause)
        session.refusals[feed] = cause
        self._ledger.note_error(peer_id, feed, cause)
        self._ledger.ebt.refuse(peer_id, feed, self._ledger.now())
        if is_fork:
            self.forensics.investigate(session.peer, feed)

    def _serve(self) -> None:
        ebt = self._ledger.ebt
        for feed in self._questioned:
            ebt.ask_again(feed)
        for peer_id in ebt.take_woken():
            self.sessions[peer_id].wake()
        self._alarm.set(ebt.next_deadline())

    def _on_alarm(self) -> None:
        self._ledger.ebt.on_timer(self._ledger.now())
        self._ledger.react()

    async def _save_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            self._clocks.save([link for link in self._ledger.ebt.links.values() if link.unsaved])

    async def _answer_clock(self, peer: Peer, _: list[Any]) -> dict[str, int]:
        holdings = self._ledger.ebt.holdings
        return {
            feed: head.sequence
            for feed, head in holdings.heads.items()
            if holdings.author_of(feed) == feed and holdings.may_share(feed, peer.id)
        }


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
