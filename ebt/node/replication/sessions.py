"""The one replication session with each peer, whether an EBT stream or history streams carry it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ebt_node.errors import NetworkError
from ebt_node.node.events import Emit, Event
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.node.peers.ssb import SsbConnected, SsbDisconnected, SsbPeer
from ebt_node.node.replication.classic_calls import ClassicCalls
from ebt_node.node.replication.clocks import PeerClocks, Recalled
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.runtime import now
from ebt_node.replication.link import Link


@dataclass(frozen=True, slots=True)
class SessionOpened(Event):
    """A peer has begun to replicate with us."""

    peer: SsbPeer
    # It is an ebt-node.
    native: bool


class Session(ABC):
    """Carries one of the EBT machine's links over a peer's connection."""

    def __init__(self, peer: SsbPeer, link: Link, driver: EbtDriver) -> None:
        self.peer = peer
        self.link = link
        self.calls = ClassicCalls(peer)
        self._driver = driver
        self._woken: asyncio.Event = driver.waker(peer.id)
        # Counts the packets heard and the runs sent, so that a watcher can tell a quiet link.
        self.activity = 0

    @property
    def stopped(self) -> bool:
        return self._driver.state.links.get(self.link.peer) is not self.link

    async def confirm_by_clock(self) -> bool:
        """Ask a classic peer how much of what we sent it has stored. False if it will not say."""
        clock, link = await self.calls.clock(), self.link
        if clock is None or self.stopped:
            return False
        with self._driver.step() as ebt:
            for feed, sent in list(link.sent.items()):
                if type(held := clock.get(feed)) is int and held > link.clock[feed]:
                    ebt.confirmed(link, feed, min(held, sent))
        return True

    @abstractmethod
    def end(self, reason: str) -> None: ...


Kind = TypeVar("Kind", bound=Session)


class Sessions:
    """Opens and closes the machine's link to each peer. A newer session replaces an older one."""

    def __init__(self, driver: EbtDriver, clocks: PeerClocks, emit: Emit) -> None:
        self._driver = driver
        self._clocks = clocks
        self._emit = emit
        self.by_peer: dict[str, Session] = {}
        self._dialled: set[SsbPeer] = set()

    def expected(self) -> list[str]:
        """The peers that we have dialled to replicate with, and that are yet to answer."""
        return [peer.id for peer in self._dialled if peer.may_replicate.is_set()]

    async def recall(self, peer_id: str, *, native: bool, is_leaf: bool = False) -> Recalled:
        """The peer's clock, as any session that is still open with it leaves it."""
        self._supersede(peer_id)
        return await self._clocks.recall(peer_id, native, is_leaf)

    @contextmanager
    def open(
        self,
        peer: SsbPeer,
        make: Callable[[Link], Kind],
        recalled: Recalled,
        *,
        native: bool = False,
        dialled: bool = False,
        is_leaf: bool = False,
    ) -> Iterator[Kind]:
        """A NetworkError in the block ends the session, and is kept as the peer's `error`."""
        self._supersede(peer.id)
        self._dialled.discard(peer)
        with self._driver.step() as ebt:
            link = ebt.connect(
                peer.id,
                recalled.clock,
                now(),
                dialled=dialled,
                native=native,
                skip_nothing=recalled.skip_nothing,
                forked=recalled.forked,
                firsts=recalled.firsts,
                is_leaf=is_leaf,
            )
            session = self.by_peer[peer.id] = make(link)
            peer.error = None
            if not native:
                peer.try_first_call()
            self._emit(SessionOpened(peer, native))
        try:
            yield session
        except NetworkError as error:
            if not session.stopped:
                self.fail(peer, str(error))
        finally:
            self._stop(session)

    def fail(self, peer: SsbPeer, cause: str) -> None:
        """The peer stays connected, and does not replicate."""
        self._dialled.discard(peer)
        if not peer.connection.closed:
            with self._driver.step():
                peer.error = cause
            self._emit(PeerFailed(peer.id, None, cause))

    def on_connected(self, event: SsbConnected) -> None:
        if event.peer.connection.dialled:
            self._dialled.add(event.peer)

    def on_disconnected(self, event: SsbDisconnected) -> None:
        """A sync may be waiting for a session that will now never open, so it looks again."""
        self._dialled.discard(event.peer)
        self._driver.changed.notify()

    def _supersede(self, peer_id: str) -> None:
        if (old := self.by_peer.get(peer_id)) is not None:
            old.end("reconnected to peer")
            self._stop(old)

    def _stop(self, session: Session) -> None:
        if not session.stopped:
            del self.by_peer[session.peer.id]
            self._clocks.save_leaving(session.link)
            self._driver.disconnect(session.peer.id)
