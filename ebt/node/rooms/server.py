"""What `serve --room` adds: peers find each other here, and their tunnels pass through."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from ebt_node.errors import RemoteError
from ebt_node.netproto.ssb import rooms
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.netproto.ssb.tunnel import CREDIT, Backlog, credit_in, pass_on
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.rooms.roll import Roll
from ebt_node.node.rooms.tunnels import OpenTunnels
from ebt_node.node.runtime import Tasks, count_down, now_ms
from ebt_node.storage.keys import ids

# The tunnels that one connection may have opened: in all, and to one attendant.
MAX_TUNNELS = 256
MAX_TUNNELS_TO_ONE = 4


def request_in(arguments: list[Any]) -> dict[str, Any]:
    """The one argument of `tunnel.connect`."""
    return arguments[0] if arguments and isinstance(arguments[0], dict) else {}


class RoomServer:
    """Serves the calls of rooms 1 and 2 to the peers that the gater has let in."""

    def __init__(
        self, own_id: str, open_tunnels: OpenTunnels, describe: Callable[[bool], dict[str, Any]]
    ) -> None:
        """`describe` gives the room's metadata, for a member or for a stranger."""
        self._own_id = own_id
        self._open_tunnels = open_tunnels
        self._describe = describe
        self._tasks = Tasks()
        self._opened: Counter[SsbPeer | tuple[SsbPeer, str]] = Counter()
        self.roll = Roll()

    @property
    def tunnels(self) -> int:
        """How many pass through now."""
        return sum(count for key, count in self._opened.items() if isinstance(key, SsbPeer))

    def serve(self, peer: SsbPeer) -> None:
        """Add all of a room's calls but `tunnel.connect`, which an attendant serves too."""
        roll = self.roll

        async def announce(_: list[Any]) -> bool:
            roll.add(peer)
            return True

        async def leave(_: list[Any]) -> bool:
            roll.remove(peer)
            return True

        self.introduce(peer, is_member=True)
        peer.calls |= {rooms.ANNOUNCE: announce, rooms.LEAVE: leave}
        peer.streams[rooms.ATTENDANTS] = partial(roll.serve_attendants, peer)
        peer.streams[rooms.ENDPOINTS] = partial(roll.serve_endpoints, peer)
        peer.kinds |= {rooms.ATTENDANTS: "source", rooms.ENDPOINTS: "source"}

    def introduce(self, peer: SsbPeer, *, is_member: bool) -> None:
        """Add the calls that say only that this is a room."""

        async def describe(_: list[Any]) -> dict[str, Any]:
            return self._describe(is_member)

        async def ping(_: list[Any]) -> int:
            return now_ms()

        peer.calls |= {rooms.METADATA: describe, rooms.IS_ROOM: describe, rooms.PING: ping}

    async def connect(self, caller: SsbPeer, stream: Stream, request: dict[str, Any]) -> None:
        """Join the caller's stream to a new one with its target."""
        target = self._target(caller, request)
        onward = {"target": target.id, "portal": self._own_id, "origin": caller.id}
        credit = {CREDIT: given} if (given := credit_in(request)) else {}
        there = target.connection.open(rooms.CONNECT, onward | credit)
        ends = self._open_tunnels.add(caller, stream), self._open_tunnels.add(target, there)
        self._opened.update([caller, (caller, target.id)])
        # A task of its own, so that what a caller sent just before it hung up still arrives.
        self._tasks.spawn(self._splice(caller, target, *ends))
        await stream.wait_ended()

    async def close(self) -> None:
        await self._tasks.close()

    def _target(self, caller: SsbPeer, request: dict[str, Any]) -> SsbPeer:
        target_id = request.get("target")
        if not ids.is_feed_id(target_id):
            raise RemoteError(f"expected {rooms.CONNECT}({{portal: ROOM, target: FEED}})")
        if request.get("portal", self._own_id) != self._own_id:
            raise RemoteError("the portal is another room than this")
        if target_id == caller.id:
            raise RemoteError("a peer cannot tunnel to itself")
        if (target := self.roll.by_id.get(target_id)) is None or target.connection.closed:
            raise RemoteError(rooms.absent(target_id))
        opened = self._opened
        if opened[caller] >= MAX_TUNNELS or opened[caller, target_id] >= MAX_TUNNELS_TO_ONE:
            raise RemoteError("too many tunnels at once; close some first")
        return target

    async def _splice(
        self, caller: SsbPeer, target: SsbPeer, from_caller: Backlog, from_target: Backlog
    ) -> None:
        """Each end pays for the bytes that it sends."""
        try:
            await asyncio.gather(
                caller.connection.metered(from_caller.fill()),
                caller.connection.metered(pass_on(from_caller, from_target.stream)),
                target.connection.metered(from_target.fill()),
                target.connection.metered(pass_on(from_target, from_caller.stream)),
            )
        finally:
            self._open_tunnels.remove(caller)
            self._open_tunnels.remove(target)
            count_down(self._opened, caller)
            count_down(self._opened, (caller, target.id))
