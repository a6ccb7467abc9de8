"""The transport of `tunnel:` addresses, and of the addresses of rooms.

A node takes tunnels only from a room that it attends, and never through another tunnel.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from ebt_node.errors import InvalidInputError, NetworkError, RemoteError
from ebt_node.netproto.addresses import PeerAddress, direct_ones
from ebt_node.netproto.sockets import Turn
from ebt_node.netproto.ssb import muxrpc, rooms
from ebt_node.netproto.ssb.room_address import NO_NESTING, RoomAddress, TunnelAddress
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.netproto.ssb.transport import Listener
from ebt_node.netproto.ssb.tunnel import CREDIT, WINDOW_BYTES, Backlog, TunnelSocket, credit_in
from ebt_node.netproto.ssb.ws_address import DirectAddress
from ebt_node.node.peers.address_book import AddressBook
from ebt_node.node.peers.address_filter import AddressFilter, Reach
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import Need, Peer
from ebt_node.node.peers.ssb import SsbPeer, Upgrader
from ebt_node.node.peers.transport import OWN_ADDRESS
from ebt_node.node.rooms.tunnels import OpenTunnels
from ebt_node.node.runtime import Tasks


class TunnelTransport:
    """SSB's secret handshake inside a connection to a room, which sees only ciphertext.

    The room's word for who is at the other end counts for nothing: the handshake proves the key.
    """

    def __init__(
        self,
        upgrader: Upgrader,
        manager: ConnectionManager,
        book: AddressBook,
        address_filter: AddressFilter,
        open_tunnels: OpenTunnels,
    ) -> None:
        self._upgrader = upgrader
        self._manager = manager
        self._book = book
        self._filter = address_filter
        self._open_tunnels = open_tunnels
        self._tasks = Tasks()
        self._accept: Callable[[Peer], None] | None = None
        self._attended: dict[SsbPeer, None] = {}
        # One for each room, so that no room can take the places of another.
        self._listeners: dict[SsbPeer, Listener] = {}

    def can_dial(self, address: PeerAddress) -> bool:
        return isinstance(address, TunnelAddress | RoomAddress)

    async def dial(self, address: PeerAddress, turn: Turn) -> Peer:
        if isinstance(address, RoomAddress):
            return await self._dial_room(address, turn)
        assert isinstance(address, TunnelAddress)
        if address.id == self._upgrader.identity.id:
            raise InvalidInputError(OWN_ADDRESS)
        async with AsyncExitStack() as hold_on_room:
            room = await hold_on_room.enter_async_context(self._connection_to_room(address))
            assert isinstance(room, SsbPeer)
            if room.through_room is not None:
                raise NetworkError(f"cannot use the room {room.id}: {NO_NESTING}")
            return await self._dial_through(room, address, turn, hold_on_room)

    async def listen(self, accept: Callable[[Peer], None]) -> None:
        self._accept = accept

    def addresses(self) -> list[TunnelAddress]:
        return [one for room in self._attended for one in self.addresses_through(room)]

    async def close(self) -> None:
        await self._tasks.close()
        for listener in list(self._listeners.values()):
            await listener.close()

    def addresses_through(self, room: SsbPeer) -> list[TunnelAddress]:
        """Where others can dial us while we attend this room."""
        known = self._book.addresses(room.id)
        places = [RoomAddress(one) if isinstance(one, DirectAddress) else one for one in known]
        room_key, own_key = room.connection.remote_key, self._upgrader.identity.public_key
        whole = (one for one in dict.fromkeys(places) if isinstance(one, RoomAddress))
        return [TunnelAddress(room_key, own_key, one) for one in whole]

    def listen_through(self, room: SsbPeer) -> None:
        def accept(peer: Peer) -> None:
            peer.through_room = room.id
            assert self._accept is not None
            self._accept(peer)

        if room not in self._listeners:
            self._listeners[room] = self._upgrader.listener(accept)
        self._attended[room] = None

    def stop_listening_through(self, room: SsbPeer) -> None:
        """The tunnels that are open stay, and go on counting towards the room's limit."""
        self._attended.pop(room, None)
        if room.connection.closed:
            self._listeners.pop(room, None)

    async def answer(self, room: SsbPeer, stream: Stream, request: dict[str, Any]) -> None:
        """Take a tunnel that a room has opened to us."""
        if room not in self._attended:
            raise RemoteError(rooms.absent(self._upgrader.identity.id))
        backlog = self._open_tunnels.add(room, stream)
        if credit := credit_in(request):
            backlog.credit = credit
            stream.send_json({CREDIT: WINDOW_BYTES})
        self._start(room, backlog, self._listeners[room].new_protocol(), AsyncExitStack())
        await stream.wait_ended()

    async def _dial_room(self, address: RoomAddress, turn: Turn) -> Peer:
        place = address.place
        if address.must_be_public:
            place = (await self._filter.resolve([place], Reach.PUBLIC))[0]
        peer = await self._manager.transport_for(place).dial(place, turn)
        peer.address = address
        return peer

    def _connection_to_room(self, address: TunnelAddress) -> AbstractAsyncContextManager[Peer]:
        room_id, given = address.room_id, [address.room] if address.room else []
        if room_id == self._upgrader.identity.id:
            raise NetworkError(
                f"{address.id} can be reached only through this node's own room;"
                " have it `connect` to this node's plain address"
            )
        known = tuple(dict.fromkeys([*direct_ones(self._book.addresses(room_id)), *given]))
        if address.caps not in (None, self._upgrader.caps) and given:  # It is from an invite.
            return self._connection_to_other_network(given[0], address.caps)
        if not known:
            return self._present_connection(room_id)
        need = Need.DIRECT | Need.FEEDS if self._book.is_listed_as_peer(room_id) else Need.DIRECT
        return self._manager.connection_to(known, need=need)

    @asynccontextmanager
    async def _connection_to_other_network(
        self, address: RoomAddress, caps: bytes | None
    ) -> AsyncIterator[Peer]:
        there = replace(address, place=replace(address.place, caps=caps))
        async with self._manager.unmanaged_connection((there,)) as room:
            assert isinstance(room, SsbPeer)
            room.connection.start({}, {})
            yield room

    @asynccontextmanager
    async def _present_connection(self, room_id: str) -> AsyncIterator[Peer]:
        if (room := self._manager.connected(room_id, Need.NOTHING)) is None:
            raise NetworkError(
                f"the address of the room {room_id} is not known; `connect` to the room first,"
                " or put its address and a ~ in front of tunnel:"
            )
        async with self._manager.protecting(room_id):
            yield room

    async def _dial_through(
        self, room: SsbPeer, address: TunnelAddress, turn: Turn, hold_on_room: AsyncExitStack
    ) -> SsbPeer:
        backlogs: list[Backlog] = []

        async def open_tunnel(protocol: asyncio.Protocol) -> None:
            request = {"target": address.id, "portal": room.id, CREDIT: WINDOW_BYTES}
            stream = room.connection.open(rooms.CONNECT, request)
            backlogs.append(self._open_tunnels.add(room, stream))
            self._start(room, backlogs[0], protocol, hold_on_room.pop_all())

        place = f"{address.id} through the room {room.id}"
        try:
            peer = await self._upgrader.dial(
                address, open_tunnel, place, turn, address.seed, address.caps
            )
        except NetworkError:
            if backlogs and (error := backlogs[0].error) is not None:
                raise NetworkError(f"cannot connect to {place}: {_explain(error)}") from None
            raise
        peer.through_room = room.id
        return peer

    def _start(
        self,
        room: SsbPeer,
        backlog: Backlog,
        protocol: asyncio.Protocol,
        hold_on_room: AsyncExitStack,
    ) -> None:
        socket = TunnelSocket(room.connection, backlog, protocol)

        async def release_room_at_the_end() -> None:
            async with hold_on_room:
                try:
                    await socket.finished
                finally:
                    self._open_tunnels.remove(room)

        self._tasks.spawn(release_room_at_the_end())


def _explain(error: NetworkError) -> str:
    if rooms.absent("").strip() in str(error):
        return "it is not in the room just now"
    if muxrpc.is_unknown_method(error):
        return "that peer is no room; it needs `serve --room`"
    return str(error)
