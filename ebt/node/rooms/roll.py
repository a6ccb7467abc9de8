"""Who attends this node's own room, and the streams that tell them of each other."""

import asyncio
from typing import Any

from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.peers.ssb import SsbPeer

# Rooms 1 repeat the whole list, so a watcher gets it no more often than this, for each 100 ids.
REPEAT_SECONDS = 0.1


class _Watcher:
    """One open list. What it has yet to be told is merged, so a slow reader costs little."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        # Whether each has joined or left.
        self.untold: dict[str, bool] = {}
        self.woken = asyncio.Event()

    def note(self, attendant: str, has_joined: bool) -> None:
        if self.untold.pop(attendant, None) is None:  # Otherwise this undoes the last change.
            self.untold[attendant] = has_joined
            self.woken.set()

    async def next_changes(self) -> dict[str, bool]:
        """Empty once the stream has ended."""
        await self.stream.drain()
        while not (self.untold or self.stream.ended):
            self.woken.clear()
            await self.woken.wait()
        changes, self.untold = self.untold, {}
        return {} if self.stream.ended else changes


class Roll:
    """The peers that can be reached through this room."""

    def __init__(self) -> None:
        self.by_id: dict[str, SsbPeer] = {}
        # A peer has one list at a time.
        self._watchers: dict[SsbPeer, _Watcher] = {}

    def add(self, peer: SsbPeer) -> None:
        if peer.connection.closed:
            return
        if peer.id not in self.by_id:
            self._tell(peer.id, has_joined=True)
        self.by_id[peer.id] = peer

    def remove(self, peer: SsbPeer) -> None:
        if self.by_id.get(peer.id) is peer:
            del self.by_id[peer.id]
            self._tell(peer.id, has_joined=False)

    async def serve_attendants(self, peer: SsbPeer, stream: Stream, _: list[Any]) -> None:
        watcher = self._watch(peer, stream)
        stream.send_json({"type": "state", "ids": list(self.by_id)})
        while changes := await watcher.next_changes():
            for one, has_joined in changes.items():
                stream.send_json({"type": "joined" if has_joined else "left", "id": one})

    async def serve_endpoints(self, peer: SsbPeer, stream: Stream, _: list[Any]) -> None:
        watcher = self._watch(peer, stream)
        stream.send_json(list(self.by_id))
        while await watcher.next_changes():
            stream.send_json(list(self.by_id))
            await asyncio.sleep(REPEAT_SECONDS * len(self.by_id) / 100)

    def _watch(self, peer: SsbPeer, stream: Stream) -> _Watcher:
        self.add(peer)
        if (former := self._watchers.get(peer)) is not None:
            former.stream.end()
        watcher = self._watchers[peer] = _Watcher(stream)

        def stop(_: object) -> None:
            watcher.woken.set()
            if self._watchers.get(peer) is watcher:
                del self._watchers[peer]

        peer.tasks.spawn(stream.wait_ended()).add_done_callback(stop)
        return watcher

    def _tell(self, attendant: str, *, has_joined: bool) -> None:
        for watcher in self._watchers.values():
            watcher.note(attendant, has_joined)
