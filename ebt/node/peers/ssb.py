"""SSB peers: the secret handshake and muxrpc, over any byte stream."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nacl.signing import SigningKey

from ebt_node.errors import NetworkError
from ebt_node.netproto.addresses import PeerAddress
from ebt_node.netproto.sockets import Opener, Turn
from ebt_node.netproto.ssb import blobs, history, ping, transport
from ebt_node.netproto.ssb.connection import CallHandler, Connection, StreamHandler
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.node.events import Emit, Event
from ebt_node.node.peers.gater import Gater
from ebt_node.node.peers.peer import Peer
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# An answer that has not come by then is no longer waited for.
PROBE_SECONDS = 60.0
_SOURCES = history.METHOD, blobs.GET, blobs.GET_SLICE, blobs.WANTS


class SsbPeer(Peer):
    """A peer that speaks muxrpc. Each service adds the methods that it may call."""

    connection: Connection

    def __init__(self, connection: Connection, address: PeerAddress | None, own_id: str) -> None:
        self.connection = connection
        super().__init__(address, connection.remote_id, is_vouched=True)
        # By dotted name.
        self.calls: dict[str, CallHandler] = {"whoami": self._whoami, "manifest": self._manifest}
        self.streams: dict[str, StreamHandler] = {}
        # For the manifest: the kind of each method that is neither "async" nor "duplex".
        self.kinds = dict.fromkeys(_SOURCES, "source")
        # Counts work other than messages that a sync takes as progress, such as pieces of a blob.
        self.progress_count = 0
        self._own_id = own_id
        # None unless the peer is another program than ebt-node, which may ignore calls.
        self.first_call: asyncio.Task[Any] | None = None

    @property
    def _is_served(self) -> bool:
        """A room that we dial only for tunnels is kept from every service but that of rooms."""
        return not (self.only_tunnels and self.connection.dialled)

    def start(self, emit: Emit) -> None:
        self.streams[ping.PING] = ping.answer_pings
        self.connection.start(self.calls, self.streams)
        if self._is_served:
            emit(SsbConnected(self))
        if self.through_room is None:
            emit(CarrierConnected(self))

    def stop(self, emit: Emit) -> None:
        if self._is_served:
            emit(SsbDisconnected(self))
        if self.through_room is None:
            emit(CarrierDisconnected(self))

    def try_first_call(self) -> asyncio.Task[Any]:
        """Made ahead of any backlog, this shows whether the peer answers calls at all."""
        if self.first_call is None:
            self.first_call = self.tasks.spawn(self.call_quietly("whoami"))
        return self.first_call

    async def call_quietly(self, method: str, timeout: float | None = None) -> Any:
        """The answer, or None if the peer refuses, hangs up or takes too long."""
        with suppress(NetworkError, TimeoutError):
            async with asyncio.timeout(timeout):
                return await self.connection.call(method)

    def has_higher_id_than(self, own_id: str) -> bool:
        return self.id > own_id

    def probe(self) -> None:
        self.tasks.spawn(self.call_quietly("whoami", PROBE_SECONDS))

    def leave_to_tcp(self, seconds: float) -> bool:
        """Solar ignores a call that it does not know, though its kernel acknowledges one."""
        if self.first_call is None or self.first_call.done():
            return False
        self.connection.require_acks_within(seconds)
        return True

    async def _whoami(self, _: list[Any]) -> dict[str, str]:
        return {"id": self._own_id}

    async def _manifest(self, _: list[Any]) -> dict[str, Any]:
        kinds = dict.fromkeys(self.calls, "async") | dict.fromkeys(self.streams, "duplex")
        nested: dict[str, Any] = {}
        for name, kind in sorted(kinds.items()):
            *groups, method = name.split(".")
            place = nested
            for group in groups:
                place = place.setdefault(group, {})
            place[method] = self.kinds.get(name, kind)
        return nested


@dataclass(frozen=True, slots=True)
class SsbConnected(Event):
    """An SSB peer has been let in. None of its calls has been served yet."""

    peer: SsbPeer


@dataclass(frozen=True, slots=True)
class SsbDisconnected(Event):
    """An SSB peer's connection has ended, and its tasks have stopped."""

    peer: SsbPeer


@dataclass(frozen=True, slots=True)
class CarrierConnected(Event):
    """An SSB connection that may carry tunnels has begun. Tunnels do not nest, so it is in none."""

    peer: SsbPeer


@dataclass(frozen=True, slots=True)
class CarrierDisconnected(Event):
    """Such a connection has ended."""

    peer: SsbPeer


@dataclass(slots=True)
class Upgrader:
    """Turns a transport's byte streams into SSB peers, so that no transport deals with keys."""

    identity: Identity
    # It changes if an invite brings the node onto a private network.
    caps: bytes
    limits: TransportLimits
    gater: Gater

    async def dial(
        self,
        address: PeerAddress,
        open_stream: Opener,
        place: str,
        turn: Turn,
        seed: bytes | None = None,
        caps: bytes | None = None,
    ) -> SsbPeer:
        """An error names `place`. An invite has a `seed` to dial as, and may have its `caps`."""
        key = self.identity.signing_key if seed is None else SigningKey(seed)
        own_caps = self.caps
        connection = await transport.upgrade(
            open_stream, place, ids.public_key(address.id), key, caps or own_caps, self.limits, turn
        )
        if own_caps != self.caps:
            connection.abort(NetworkError("this node has joined another network"))
        return SsbPeer(connection, address, self.identity.id)

    def listener(self, accept: Callable[[Peer], None]) -> transport.Listener:
        """Its `new_protocol` takes an incoming stream. If the gater admits it, `accept` gets it."""
        return transport.new_listener(
            self.identity.signing_key,
            lambda: self.caps,
            lambda key: self.gater.admits(ids.feed_id(key)),
            lambda connection: accept(SsbPeer(connection, None, self.identity.id)),
            self.limits,
        )
