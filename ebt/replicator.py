"""EBT alone, with the caller's own ids, messages, storage and transport."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.ebt import plain
from ebt_node.netproto.ebt.frames import MAX_NUMBER, Run
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.runtime import log, now
from ebt_node.replication.core import Ebt
from ebt_node.replication.fetching import Progress
from ebt_node.replication.link import Link
from ebt_node.replication.outbox import Read
from ebt_node.replication.settings import Settings
from ebt_node.storage.formats.records import Head

MESSAGES_PER_FRAME = 100

Send = Callable[[dict[str, Any]], Awaitable[object]]


class Replicator:
    """Keeps append-only feeds level between peers. It signs, checks and stores nothing itself.

    A feed is named by its author's id, and its messages are numbered from 1. Use a replicator
    from one event loop.
    """

    def __init__(
        self,
        id: str,
        *,
        read: Callable[[str, int, int], Awaitable[Sequence[Any]]],
        append: Callable[[str, int, list[Any]], Awaitable[object]],
        clock: Mapping[str, int] | None = None,
        peer_clocks: MutableMapping[str, dict[str, int]] | None = None,
        timeout: float = 3.0,
    ) -> None:
        """
        `read(feed, first, count)` returns stored messages from `first` on: 1 to `count` of them.
        `append(feed, first, messages)` stores what a peer sent, which always follows what is
        held, or raises ValueError to refuse it. `clock` is the last sequence held of each feed.
        `peer_clocks` is where to keep what each peer holds, so that a reconnect is cheap.
        A source that sends nothing for `timeout` seconds gives way to another.
        """
        heads = {_id(feed): _head(sequence) for feed, sequence in (clock or {}).items()}
        self._read = read
        self._append = append
        self._peer_clocks = {} if peer_clocks is None else peer_clocks
        self._driver = EbtDriver(Ebt(_id(id), heads, Settings(timeout=timeout)), lambda _: None)
        self._ebt, self._changed = self._driver.state, self._driver.changed
        self._appending = asyncio.Lock()
        self.follow(id)

    @property
    def id(self) -> str:
        return self._ebt.holdings.own_id

    def follow(self, feed: str) -> None:
        """Fetch a feed. Our own is followed from the start, which is how it is recovered."""
        with self._driver.step() as ebt:
            ebt.want(_id(feed), self._now(), priority=int(feed != self.id))

    def unfollow(self, feed: str) -> None:
        """Stop fetching a feed. What is held of it is still served."""
        with self._driver.step() as ebt:
            ebt.unwant(_id(feed), self._now())

    def block(self, peer: str, *, by: str | None = None) -> None:
        """Keep the feed `by` from a peer. With no `by`, have nothing to do with it or its feed."""
        self._set_block(peer, by, True)

    def unblock(self, peer: str, *, by: str | None = None) -> None:
        self._set_block(peer, by, False)

    def stored(self, feed: str, sequence: int) -> None:
        """Say that a feed now ends here, after you have changed it other than through `append`."""
        with self._driver.step() as ebt:
            ebt.stored(_id(feed), _head(sequence), self._now())

    async def replicate(
        self, peer: str, frames: AsyncIterable[Any], send: Send, *, dialled: bool
    ) -> None:
        """Replicate over one connection, which must carry frames whole and in order.

        `dialled` is true at one end of it, and false at the other. Returns when `frames` ends,
        when we block the peer, or when a newer connection to it takes over. Raises NetworkError
        if the peer breaks the rules, and whatever your own functions raise.
        """
        if _id(peer) == self.id:
            raise InvalidInputError(f"{peer!r} is this replicator's own id; give the peer's")
        self._leave(self._ebt.links.get(peer))
        clock = dict(self._peer_clocks.get(peer, {}))
        with self._driver.step() as ebt:
            link = ebt.connect(peer, clock, now(), dialled=dialled, native=True)
            woken = self._driver.waker(peer)
        ended = self._changed.until(lambda: not self._is_open(link))
        work = (self._receive(link, frames), self._send(link, send, woken), ended)
        tasks = [asyncio.create_task(part) for part in work]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._leave(link)
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    async def caught_up(self, peer: str) -> None:
        """Wait until a peer is connected and neither side has more for the other.

        Raises NetworkError if the connection ends first.
        """
        await self._changed.until(lambda: peer in self._ebt.links)
        link = self._ebt.links[peer]
        with self._driver.step() as ebt:
            ebt.forget_answer(link)
        while True:
            await self._until(link, lambda: self._ebt.is_level(link))
            if link.has_answered(link.asked):
                return
            with self._driver.step() as ebt:
                probe = ebt.probe(link)
            await self._until(link, partial(link.has_answered, probe))

    def progress(self) -> Progress:
        """In messages: `start`, `current` and `total`. All is here once current equals total."""
        return self._ebt.fetching.progress()

    def state(self) -> dict[str, Any]:
        """A copy of what the replicator knows, as plain JSON."""
        holdings = self._ebt.holdings
        blocks: dict[str, list[str]] = {}
        for peer, authors in sorted(holdings.blockers.items()):
            for author in sorted(authors):
                blocks.setdefault(author, []).append(peer)
        return {
            "id": self.id,
            "clock": {feed: head.sequence for feed, head in holdings.heads.items()},
            "follows": sorted(holdings.wanted),
            "blocks": blocks,
            "peers": {peer: self._state_of(link) for peer, link in self._ebt.links.items()},
        }

    def _state_of(self, link: Link) -> dict[str, Any]:
        ebt, feeds = self._ebt, sorted(link.told)
        return {
            "clock": dict(link.clock),
            "receiving": [feed for feed in feeds if ebt.fetching.sources.of(feed) == link.peer],
            "sending": [feed for feed in feeds if ebt.outbox.pushes(feed, link.peer)],
            "refused": sorted(link.refused),
        }

    async def _receive(self, link: Link, frames: AsyncIterable[Any]) -> None:
        async for value in frames:
            if not self._is_open(link):
                return
            frame = plain.decode(value)
            with self._driver.step() as ebt:
                if not isinstance(frame, Run):
                    ebt.on_control(link, frame, now())
                    continue
                if not ebt.on_run(link, frame, now()):
                    continue
            # A write that was cut short would leave us unsure of what is held.
            storing = asyncio.create_task(self._store(link.peer, frame))
            try:
                await asyncio.shield(storing)
            finally:
                await storing

    async def _store(self, peer: str, run: Run) -> None:
        head = self._ebt.holdings.head
        try:
            async with self._appending:
                held = head(run.feed).sequence
                if run.first <= held + 1 <= run.last:
                    await self._append(run.feed, held + 1, run.bodies[held + 1 - run.first :])
                    if head(run.feed).sequence < run.last:
                        self.stored(run.feed, run.last)
        except ValueError as error:
            log.warning("not taking %r from %r: %s", run.feed, peer, error)
            with self._driver.step() as ebt:
                ebt.refuse(peer, run.feed, str(error), now())
        finally:
            with self._driver.step() as ebt:
                ebt.settled(peer, run, now())

    async def _send(self, link: Link, send: Send, woken: asyncio.Event) -> None:
        while self._is_open(link):
            woken.clear()
            with self._driver.step() as ebt:
                frames, reads = ebt.take_frames(link), ebt.take_reads(link, 1)
            for frame in frames:
                await send(plain.encode(frame))
            for read in reads:
                await self._send_run(link, read, send)
                await asyncio.sleep(0)  # The caller's functions may never wait.
            if not self._ebt.has_work(link):
                await woken.wait()

    async def _send_run(self, link: Link, read: Read, send: Send) -> None:
        count = min(read.end - read.start + 1, MESSAGES_PER_FRAME)
        messages = list((await self._read(read.feed, read.start, count))[:count])
        run = Run(read.feed, read.start, read.start + len(messages) - 1, messages)
        if not self._is_open(link):
            return
        with self._driver.step() as ebt:
            if not messages:
                ebt.unreadable(link.peer, read, now())
            if not (messages and ebt.sending(link, run)):
                return
        await send(plain.encode(run))

    async def _until(self, link: Link, ready: Callable[[], bool]) -> None:
        await self._changed.until(lambda: not self._is_open(link) or ready())
        if not self._is_open(link):
            raise NetworkError(f"the connection to {link.peer!r} ended before it was level")

    def _is_open(self, link: Link) -> bool:
        return self._ebt.links.get(link.peer) is link and not link.ended

    def _leave(self, link: Link | None) -> None:
        if link is not None and self._ebt.links.get(link.peer) is link:
            self._driver.disconnect(link.peer)
            if link.unsaved:
                self._peer_clocks[link.peer] = dict(link.clock)

    def _set_block(self, peer: str, by: str | None, blocking: bool) -> None:
        author = self.id if by is None else _id(by)
        with self._driver.step() as ebt:
            ebt.block(author, _id(peer), blocking, self._now())

    def _now(self) -> float:
        """With no peer, time does not matter, so this can be set up before its loop runs."""
        return now() if self._ebt.links else 0.0


def _id(value: object) -> str:
    if not plain.is_id(value):
        limit = plain.MAX_ID_CHARACTERS
        raise InvalidInputError(f"{value!r:.40} is no id; give 1 to {limit:,} printable characters")
    return value


def _head(sequence: object) -> Head:
    if type(sequence) is not int or not 0 <= sequence <= MAX_NUMBER:
        raise InvalidInputError(f"{sequence!r:.40} is no sequence; give a whole number from 0")
    return Head(sequence)
