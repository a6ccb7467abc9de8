"""Keeps our pubsub stream to a libp2p peer open, and off it the frames that would end it.

What was on its way when the peer ended a stream is lost, unless gossip repairs it.
"""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.pubsub import GO_FRAME_BYTES, RUST_FRAME_BYTES

if TYPE_CHECKING:
    from ebt_node.netproto.libp2p.connection import Channel, Connection

log = logging.getLogger(__name__)

# rust-libp2p takes five streams on one connection, and then no more.
MAX_REOPENINGS = 4


class ReopeningChannel:
    """A libp2p channel that opens a new stream when the peer closes or resets ours.

    The connection stays, since a peer says its subscriptions only once on it.
    """

    def __init__(
        self,
        connection: "Connection",
        channel: "Channel",
        reads_large_frames: Callable[[], bool],
        on_reopened: Callable[[], object],
    ) -> None:
        self.protocol = channel.protocol
        self._connection = connection
        self._channel = channel
        self._reads_large_frames = reads_large_frames
        self._on_reopened = on_reopened
        self._reopenings = 0
        self._closed = False
        # What was sent while no stream was open.
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._largest_sent = 0
        # The peer ended a stream that had carried more than rust-libp2p reads by default.
        self._has_choked = False

    @property
    def queued_bytes(self) -> int:
        return self._channel.queued_bytes + self._waiting_bytes

    async def receive(self) -> list[bytes]:
        while True:
            try:
                return await self._channel.receive()
            except NetworkError as error:
                if self._closed or self._connection.closed or self._reopenings == MAX_REOPENINGS:
                    raise
                log.info("%s: %s; opening another stream", self._connection.remote_id, error)
            await self._reopen()

    def send(self, frames: Iterable[bytes]) -> None:
        frames = list(frames)
        largest = max(map(len, frames), default=0)
        if largest > RUST_FRAME_BYTES:
            self._check_size(largest)
        if self._channel.ended:
            self._waiting += frames
            self._waiting_bytes += sum(map(len, frames))
        else:
            self._channel.send(frames)
            self._largest_sent = max(self._largest_sent, largest)

    async def drain(self) -> None:
        await self._channel.drain()

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def _check_size(self, size: int) -> None:
        if (self._has_choked or size > GO_FRAME_BYTES) and not self._reads_large_frames():
            raise InvalidInputError(f"its {size:,} bytes would make the peer end the stream")

    async def _reopen(self) -> None:
        self._reopenings += 1
        self._has_choked = self._largest_sent > RUST_FRAME_BYTES
        self._channel.close()
        self._channel = await self._connection.open_pubsub()
        if self._closed:
            self._channel.close()
            return
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._on_reopened()
        for frame in waiting:
            try:
                self.send([frame])
            except InvalidInputError as error:
                log.info("%s: a frame was not sent: %s", self._connection.remote_id, error)
