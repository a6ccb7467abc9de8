"""Dialling and listening: TCP and the secret handshake, up to a ready Connection."""

import asyncio
import os
from collections.abc import Callable
from typing import cast

from nacl.signing import SigningKey

from ebt_node.errors import NetworkError
from ebt_node.netproto import sockets
from ebt_node.netproto.greeting import Greeting, connect
from ebt_node.netproto.listener import Listener as AnyListener
from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.netproto.ssb.handshake import HELLO_BYTES, ClientHandshake, Handshake, ServerHandshake
from ebt_node.netproto.ssb.limits import TransportLimits

__all__ = ["Listener", "TransportLimits", "dial", "listen"]

Listener = AnyListener[Connection]

_DEFAULT_LIMITS = TransportLimits()
_EPHEMERAL_BYTES = 32


class _Greeting(Greeting[Connection]):
    def __init__(self, handshake: Handshake, limits: TransportLimits) -> None:
        super().__init__()
        self._handshake = handshake
        self._limits = limits
        self._buffer = b""

    @property
    def greeted(self) -> bool:
        """The peer has shown that it knows the network key."""
        return self._handshake.expected != HELLO_BYTES

    def opening(self) -> bytes:
        return self._handshake.start()

    def advance(self, data: bytes) -> Connection | None:
        handshake = self._handshake
        self._buffer += data
        while 0 < (size := handshake.expected) <= len(self._buffer):
            message, self._buffer = self._buffer[:size], self._buffer[size:]
            self.transport.write(handshake.receive(message))
        if handshake.session is None:
            return None
        dialled = isinstance(handshake, ClientHandshake)
        connection = Connection(
            self.transport, handshake.session, self._limits, remote_host=self.host, dialled=dialled
        )
        cast(asyncio.Protocol, self.transport.get_protocol()).data_received(self._buffer)
        return connection

    def why_hung_up(self) -> str:
        if not self.greeted:
            return "it is on another network (see --caps), or is not an SSB peer"
        if isinstance(self._handshake, ServerHandshake):
            return "it gave up"
        return (
            "it refuses us (we are blocked, no member, or not on its allow list), or it is full,"
            " or it has another key than the address says"
        )


async def dial(
    address: Address,
    signing_key: SigningKey,
    caps: bytes,
    limits: TransportLimits = _DEFAULT_LIMITS,
) -> Connection:
    """Connect as `signing_key`, or as the address's seed if it has one."""
    if address.seed is not None:
        signing_key = SigningKey(address.seed)
    open_tcp = sockets.tcp_opener(address.host, address.port, limits.handshake_seconds)
    place = sockets.format_host_port(address.host, address.port)
    return await upgrade(open_tcp, place, address.key, signing_key, caps, limits)


async def upgrade(
    open_stream: sockets.Opener,
    place: str,
    remote_key: bytes,
    signing_key: SigningKey,
    caps: bytes,
    limits: TransportLimits,
    turn: sockets.Turn | None = None,
) -> Connection:
    """Dial over any byte stream. An error names `place`."""
    try:
        handshake = ClientHandshake(signing_key, caps, os.urandom(_EPHEMERAL_BYTES), remote_key)
    except NetworkError as error:
        raise NetworkError(f"cannot connect to {place}: {error}") from None
    greeting = _Greeting(handshake, limits)
    return await connect(open_stream, greeting, limits.handshake_seconds, place, turn)


async def listen(
    host: str,
    port: int,
    signing_key: SigningKey,
    caps: bytes,
    *,
    admit: Callable[[bytes], bool],
    on_connection: Callable[[Connection], None],
    limits: TransportLimits = _DEFAULT_LIMITS,
) -> Listener:
    """`admit` is asked about each proven key. Port 0 picks a free one."""
    listener = new_listener(signing_key, lambda: caps, admit, on_connection, limits)
    await listener.serve(host, port)
    return listener


def new_listener(
    signing_key: SigningKey,
    network: Callable[[], bytes],
    admit: Callable[[bytes], bool],
    on_connection: Callable[[Connection], None],
    limits: TransportLimits,
) -> Listener:
    """One that is bound to no port, and takes the byte streams that it is given.

    `network` gives the network's key. A handshake during which that changes is refused.
    Our own key needs no place, so that peers cannot lock the owner out.
    """
    own_key = bytes(signing_key.verify_key)

    def greet() -> _Greeting:
        caps = network()

        def has_place_for(key: bytes) -> bool:
            has_place = key == own_key or listener.has_place_for(greeting.host)
            return caps == network() and has_place and admit(key)

        handshake = ServerHandshake(signing_key, caps, os.urandom(_EPHEMERAL_BYTES), has_place_for)
        greeting = _Greeting(handshake, limits)
        return greeting

    listener: Listener = Listener(
        greet, on_connection, limits, lambda one: one.remote_key != own_key
    )
    return listener
