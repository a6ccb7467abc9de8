"""Finds out which of the peers that the owner chose are rooms, and attends those."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from ebt_node.errors import NetworkError
from ebt_node.netproto.addresses import is_only_room
from ebt_node.netproto.ssb import muxrpc, rooms
from ebt_node.node.peers.address_book import AddressBook
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.rooms.transport import TunnelTransport
from ebt_node.node.runtime import Signal, log
from ebt_node.storage.keys import ids

ANSWER_SECONDS = 30.0
# A room that refuses its list may make us a member later.
RETRY_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class RoomInfo:
    """A room that this node attends."""

    id: str
    address: str
    # The ids of the others who are there now.
    attendants: list[str]
    # The address at which peers can dial this node through the room.
    tunnel: str


@dataclass(slots=True)
class _Visit:
    """What is known of one connection to a chosen peer."""

    # It is known not to be a room, or we attend it, or it has refused that.
    is_settled: bool = False
    is_attended: bool = False
    attendants: set[str] = field(default_factory=set)
    error: str | None = None


async def says_it_is_a_room(peer: SsbPeer) -> bool:
    """Rooms 1 lack the first call, and apps that only attend rooms may answer it with an error."""
    for method in (rooms.METADATA, rooms.IS_ROOM):
        if await peer.call_quietly(method, ANSWER_SECONDS):
            return True
    return False


class Attendance:
    """Keeps the list of each room's attendants. To ask for that list is to join it."""

    def __init__(
        self,
        own_id: str,
        book: AddressBook,
        transport: TunnelTransport,
        on_room: Callable[[SsbPeer], None],
        on_change: Callable[[], None],
        *,
        may_attend: bool,
    ) -> None:
        self._own_id = own_id
        self._book = book
        self._transport = transport
        self._on_room = on_room
        self._on_change = on_change
        self._may_attend = may_attend
        self._visits: dict[SsbPeer, _Visit] = {}
        self._settled = Signal()

    def review(self, peer: SsbPeer) -> bool:
        """The peer has connected, or is in the address book now. True if it may be attended."""
        if peer.id in self._book and peer not in self._visits:
            visit = self._visits[peer] = _Visit()
            visiting = peer.tasks.spawn(self._visit(peer, visit))
            visiting.add_done_callback(lambda _: self._settle(visit))
        return peer in self._visits

    def forget(self, peer: SsbPeer) -> None:
        if self._visits.pop(peer, None) is not None:
            self._transport.stop_listening_through(peer)

    async def settle(self, peer: SsbPeer, seconds: float) -> None:
        """Wait until we attend this peer, if it is a room. Some programs never say."""
        if (visit := self._visits.get(peer)) is not None:
            await self._settled.within(seconds, lambda: visit.is_settled)

    def attendants(self) -> dict[SsbPeer, set[str]]:
        visits = self._visits.items()
        return {room: visit.attendants for room, visit in visits if visit.is_attended}

    def describe(self) -> list[RoomInfo]:
        return [
            RoomInfo(
                room.id, self._book.best(room.id), sorted(there - {self._own_id}), str(tunnels[0])
            )
            for room, there in self.attendants().items()
            if (tunnels := self._transport.addresses_through(room))
        ]

    def warnings(self) -> list[str]:
        visits = self._visits.items()
        return [
            f"cannot attend the room {room.id}: {one.error}" for room, one in visits if one.error
        ]

    async def _visit(self, peer: SsbPeer, visit: _Visit) -> None:
        if not await says_it_is_a_room(peer):
            visit.error = (
                "it does not say that it is one"
                if is_only_room(self._book.addresses(peer.id))
                else None
            )
            return
        self._on_room(peer)
        while self._may_attend and not peer.connection.closed:
            # A tunnel may come before the list does.
            self._transport.listen_through(peer)
            try:
                await self._attend(peer, visit)
            except NetworkError as error:
                if visit.error != str(error) and not peer.connection.closed:
                    visit.error = str(error)
                    log.warning("cannot attend the room %s: %s (will try again)", peer.id, error)
            visit.is_attended, visit.attendants = False, set()
            self._transport.stop_listening_through(peer)
            self._settle(visit)
            await asyncio.sleep(RETRY_SECONDS)

    async def _attend(self, room: SsbPeer, visit: _Visit) -> None:
        try:
            await self._follow(room, visit, rooms.ATTENDANTS)
        except NetworkError as error:
            if not muxrpc.is_unknown_method(error):
                raise
            await self._follow(room, visit, rooms.ENDPOINTS)
        raise NetworkError("it ended its list of attendants")

    async def _follow(self, room: SsbPeer, visit: _Visit, method: str) -> None:
        stream = room.connection.open(method, kind="source")
        try:
            while packets := await stream.receive():
                for packet in packets:
                    news = packet.json()
                    visit.attendants = rooms.apply_news(visit.attendants, news, ids.is_feed_id)
                if not visit.is_attended:
                    log.info("attending the room %s", room.id)
                    visit.is_attended, visit.error = True, None
                    self._settle(visit)
                self._on_change()
        finally:
            stream.end()

    def _settle(self, visit: _Visit) -> None:
        visit.is_settled = True
        self._settled.notify()
