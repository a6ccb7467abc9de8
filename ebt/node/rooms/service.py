"""Joins the parts of rooms to each connection, and to the owner's calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ebt_node.config.settings import Config
from ebt_node.errors import NetworkError, RemoteError
from ebt_node.netproto.addresses import Addresses, is_only_room
from ebt_node.netproto.ssb import muxrpc, room_links, rooms
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.netproto.ssb.connection import LARGE_FRAMES
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.events import Emit
from ebt_node.node.peers.address_book import AddressBook, AddressBookChanged
from ebt_node.node.peers.address_filter import AddressFilter
from ebt_node.node.peers.dial_scheduler import DialScheduler
from ebt_node.node.peers.gater import AccessRules
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import Peer
from ebt_node.node.peers.ssb import CarrierConnected, CarrierDisconnected, SsbPeer, Upgrader
from ebt_node.node.rooms import attendance, feedless, server
from ebt_node.node.rooms.attendance import Attendance
from ebt_node.node.rooms.attendant_dialler import AttendantDialler
from ebt_node.node.rooms.links import RoomLinks
from ebt_node.node.rooms.server import RoomServer
from ebt_node.node.rooms.strangers import Strangers
from ebt_node.node.rooms.transport import TunnelTransport
from ebt_node.node.rooms.tunnels import OpenTunnels
from ebt_node.node.runtime import Tasks
from ebt_node.replication.holdings import Holdings

# How long `connect` waits to learn whether a peer is a room. Some programs ignore the question.
SETTLE_SECONDS = 1.0


class Rooms:
    """A node attends the rooms in its address book, and with `room` is one itself."""

    def __init__(
        self,
        upgrader: Upgrader,
        manager: ConnectionManager,
        scheduler: DialScheduler,
        book: AddressBook,
        address_filter: AddressFilter,
        gater: AccessRules,
        holdings: Holdings,
        present_config: Callable[[], Config],
        emit: Emit,
        *,
        may_dial: bool,
    ) -> None:
        self._own_id = own_id = upgrader.identity.id
        self._manager = manager
        self._scheduler = scheduler
        self._gater = gater
        self._config = present_config
        self._is_room = present_config().room
        self._emit = emit
        self._tasks = Tasks()
        open_tunnels = OpenTunnels(manager.budget)
        self.transport = TunnelTransport(upgrader, manager, book, address_filter, open_tunnels)
        self.dialler = AttendantDialler(holdings, scheduler, present_config().pub.dial_attendants)
        self.attendance = Attendance(
            own_id,
            book,
            self.transport,
            self._on_room_found,
            self.dialler.wake,
            may_attend=may_dial,
        )
        self.links = RoomLinks(own_id, address_filter, lambda: present_config().pub.private_pubs)
        self.server = RoomServer(own_id, open_tunnels, self._describe)
        self.strangers = Strangers(self.server, gater, holdings.members)

    def start(self) -> None:
        self._tasks.spawn(self.dialler.run(self.attendance.attendants))

    async def close(self) -> None:
        await self._tasks.close()
        await self.strangers.close()
        await self.server.close()

    async def addresses_of(self, text: str, parse: Callable[[str], Addresses]) -> Addresses:
        """Where an alias leads. Any other text is for `parse`."""
        link = room_links.parse_link(text)
        return parse(text) if link is None or link.is_invite else await self.links.resolve(link)

    async def connect(self, addresses: Addresses) -> Peer:
        """As the dial scheduler does. A room is attended by the time that this returns."""
        seconds = SETTLE_SECONDS
        if is_only_room(addresses):
            seconds = attendance.ANSWER_SECONDS
            async with self._manager.connection_to(addresses, check=True) as room:
                if not (isinstance(room, SsbPeer) and await attendance.says_it_is_a_room(room)):
                    raise RemoteError(f"{room.id} is no room; ask for its address, or its invite")
                peer = await self._scheduler.connect(addresses)
        else:
            peer = await self._scheduler.connect(addresses)
        if isinstance(peer, SsbPeer):
            await self.attendance.settle(peer, seconds)
        return peer

    async def join(self, text: str) -> Addresses | None:
        """Join the room that an invite is for. None if the text is no room's invite."""
        if (link := room_links.parse_link(text)) is None:
            if room := room_links.parse_open_invite(text):
                await self.connect(room := await self.links.vet_invite(room))
            return room or None
        if not link.is_invite:
            room_links.refuse_as_address(text)
        room = await self.links.claim(link)
        try:
            await self.connect(room)
        except NetworkError as error:
            await self._scheduler.remember(room)
            raise NetworkError(
                f"the room has taken the invite, and `serve` will dial it, but for now: {error}"
            ) from None
        return room

    def on_connected(self, event: CarrierConnected) -> None:
        peer = event.peer
        if peer.only_tunnels:
            peer.calls[LARGE_FRAMES] = peer.connection.accept_large_frames
            peer.tasks.spawn(peer.call_quietly(rooms.ONLY_TUNNELS))
        elif not peer.connection.dialled:  # This node may have been a room when it was joined.
            peer.calls[rooms.ONLY_TUNNELS] = partial(self._note_only_tunnels, peer)
        if self._may_use_our_room(peer):
            self.server.serve(peer)
        self._review(peer)

    def on_disconnected(self, event: CarrierDisconnected) -> None:
        self.server.roll.remove(event.peer)
        self.attendance.forget(event.peer)

    def on_address_book_changed(self, event: AddressBookChanged) -> None:
        peer = self._manager.peers.get(event.peer_id)
        if isinstance(peer, SsbPeer) and peer.through_room is None:
            self._review(peer)
            if peer.is_feedless:  # The fork guard has just begun to wait for it again.
                self._emit(feedless.FoundFeedless(peer.id))

    def _may_use_our_room(self, peer: SsbPeer) -> bool:
        """No tunnel could be dialled to a guest, whose id may be made up, nor to our own id."""
        is_unfit = peer.is_outsider or peer.id == self._own_id or self._gater.is_invite(peer.key)
        return self._is_room and not is_unfit

    def _review(self, peer: SsbPeer) -> None:
        if self.attendance.review(peer) or self._may_use_our_room(peer):
            peer.streams[rooms.CONNECT] = partial(self._on_tunnel, peer)

    def _on_room_found(self, room: SsbPeer) -> None:
        """One that dialled us may keep from this connection what it would serve on another."""
        if room.connection.dialled and not room.only_tunnels:
            room.tasks.spawn(feedless.check(room, self._emit))

    async def _note_only_tunnels(self, peer: SsbPeer, _: list[Any]) -> bool:
        self._manager.mark_only_tunnels(peer)
        return True

    async def _on_tunnel(self, peer: SsbPeer, stream: Stream, arguments: list[Any]) -> None:
        """A room's caller and an attendant's room use the same method."""
        request = server.request_in(arguments)
        if request.get("target") == self._own_id:
            await self.transport.answer(peer, stream, request)
        elif self._may_use_our_room(peer):
            await self.server.connect(peer, stream, request)
        else:
            raise RemoteError(muxrpc.unknown_method(rooms.CONNECT))

    def _describe(self, is_member: bool) -> dict[str, Any]:
        """`room1` tells an app that anyone may attend, with no invite of their own."""
        config = self._config()
        name = parse_host_port(config.external, 0)[0] if config.external else "ebt-node"
        features = ["tunnel", "room2", *([] if config.refuses_strangers else ["room1"])]
        return {"name": name, "membership": is_member, "features": features}
