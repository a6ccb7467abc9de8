"""Those who come to a room with `members_of` and are no members. They may have an invite."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from ebt_node.errors import NetworkError, RemoteError
from ebt_node.netproto.sockets import oldest_of_busiest
from ebt_node.netproto.ssb import ping, rooms
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.events import Event
from ebt_node.node.peers.gater import AccessRules
from ebt_node.node.peers.manager import StrangerArrived
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.rooms import feedless
from ebt_node.node.rooms.server import RoomServer, request_in
from ebt_node.node.runtime import RateLimit, Signal, Tasks
from ebt_node.replication.members import Members

MAX_STRANGERS = 64
STAY_SECONDS = 60.0
# The news that one is a member may overtake the answer to its invite, which is in its tunnel.
GRACE_SECONDS = 5.0
# For all strangers together, and for one connection.
TUNNELS_PER_SECOND = 4
TUNNEL_BURST = 32
MAX_TUNNELS = 4
_NO_MEMBER = "this room is for members, and you are none yet"


@dataclass(slots=True)
class _Tunnels:
    """One stranger's."""

    granted: int = 0
    open: int = 0


class Strangers:
    """Lets each tunnel to the feed that admits members, and do nothing else.

    They are in no table of peers, so no other service ever sees them.
    """

    def __init__(self, server: RoomServer, gater: AccessRules, members: Members) -> None:
        self._server = server
        self._gater = gater
        self._members = members
        self._tasks = Tasks()
        self._rate = RateLimit(TUNNELS_PER_SECOND, TUNNEL_BURST)
        self._changed = Signal()
        # Each with its host, the oldest first.
        self._waiting: dict[SsbPeer, str] = {}

    def on_arrived(self, event: StrangerArrived) -> None:
        peer = event.peer
        if peer.through_room is not None:
            peer.connection.close()
            return
        if len(self._waiting) >= MAX_STRANGERS:
            del self._waiting[dropped := oldest_of_busiest(self._waiting)]
            dropped.connection.abort(NetworkError("too many strangers at once"))
        self._waiting[peer], tunnels = peer.connection.remote_host, _Tunnels()
        self._server.introduce(peer, is_member=False)
        # An unknown method would tell it that this room holds no feeds, or is of the older kind.
        refused = (*feedless.METHODS, rooms.ATTENDANTS, rooms.ENDPOINTS)
        peer.streams |= dict.fromkeys(refused, _refuse)
        peer.streams |= {
            rooms.CONNECT: partial(self._connect, peer, tunnels),
            ping.PING: ping.answer_pings,
        }
        peer.connection.start(peer.calls, peer.streams)
        staying = self._tasks.spawn(self._stay(peer, tunnels))
        staying.add_done_callback(lambda _: self._dismiss(peer))

    def review(self, _: Event) -> None:
        self._changed.notify()

    async def close(self) -> None:
        await self._tasks.close()

    async def _stay(self, peer: SsbPeer, tunnels: _Tunnels) -> None:
        """One that has become a member is hung up on too, so that it comes back as one."""
        closing = self._tasks.spawn(peer.connection.wait_closed())
        closing.add_done_callback(lambda _: self._changed.notify())
        await self._changed.within(
            STAY_SECONDS, lambda: closing.done() or not self._gater.is_stranger(peer.key)
        )
        if self._gater.objection(peer.key) is None:
            await self._changed.within(GRACE_SECONDS, lambda: not tunnels.open)

    def _dismiss(self, peer: SsbPeer) -> None:
        self._waiting.pop(peer, None)
        peer.connection.close()

    async def _connect(
        self, peer: SsbPeer, tunnels: _Tunnels, stream: Stream, arguments: list[Any]
    ) -> None:
        request = request_in(arguments)
        if request.get("target") != self._members.feed:
            raise RemoteError(_NO_MEMBER)
        if tunnels.granted >= MAX_TUNNELS or self._rate.take(0) is None:
            raise RemoteError("too many tunnels from strangers; try again shortly")
        tunnels.granted += 1
        tunnels.open += 1
        try:
            await self._server.connect(peer, stream, request)
        finally:
            tunnels.open -= 1
            self._changed.notify()


async def _refuse(stream: Stream, arguments: list[Any]) -> None:
    raise RemoteError(_NO_MEMBER)
