"""Dialling and listening: TCP, Noise and yamux, up to a ready Connection."""

import socket
from collections.abc import Callable

from nacl.signing import SigningKey

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto import sockets
from ebt_node.netproto.greeting import Greeting, connect
from ebt_node.netproto.libp2p.connection import Connection
from ebt_node.netproto.libp2p.keys import format_peer_id
from ebt_node.netproto.libp2p.limits import TransportLimits
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.upgrade import Upgrade
from ebt_node.netproto.listener import Listener as AnyListener

__all__ = ["Listener", "TransportLimits", "dial", "listen"]

Listener = AnyListener[Connection]

_DEFAULT_LIMITS = TransportLimits()
_FAMILIES = {"dns4": socket.AF_INET, "dns6": socket.AF_INET6}


class _Greeting(Greeting[Connection]):
    def __init__(
        self,
        signing_key: SigningKey,
        limits: TransportLimits,
        *,
        expected: bytes | None = None,
        admit: Callable[[bytes], bool] = lambda _: True,
    ) -> None:
        super().__init__()
        self._signing_key = signing_key
        self._limits = limits
        self._admit = admit
        self._dialled = expected is not None
        self._upgrade = Upgrade(signing_key, dialled=self._dialled, expected=expected)

    @property
    def greeted(self) -> bool:
        return self._upgrade.greeted

    def opening(self) -> bytes:
        return self._upgrade.greeting()

    def advance(self, data: bytes) -> Connection | None:
        upgrade = self._upgrade
        reply = upgrade.receive(data)
        # Before our last word, so that a refused peer's dial fails.
        if upgrade.records is not None and not self._admit(upgrade.peer_id):
            raise NetworkError(f"{format_peer_id(upgrade.peer_id)} is refused, or we are full")
        self.transport.write(reply)
        if upgrade.records is None:
            return None
        return Connection(
            self.transport,
            upgrade,
            self._signing_key,
            self._limits,
            remote=Multiaddr.of(self.host or "0.0.0.0", self.port),
            dialled=self._dialled,
        )

    def why_hung_up(self) -> str:
        if not self.greeted:
            return "it is not a libp2p peer, or it is full"
        return "it refuses us or is full" if self._dialled else "it may have expected another id"


async def dial(
    address: Multiaddr,
    signing_key: SigningKey,
    limits: TransportLimits = _DEFAULT_LIMITS,
    turn: sockets.Turn | None = None,
) -> Connection:
    if address.peer_id is None:
        raise InvalidInputError(f"{address} does not say which peer to expect; add /p2p/ID")
    greeting = _Greeting(signing_key, limits, expected=address.peer_id)
    family = _FAMILIES.get(address.kind, socket.AF_UNSPEC)
    host, port, seconds = address.host, address.port, limits.handshake_seconds
    open_tcp = sockets.tcp_opener(host, port, seconds, family)
    return await connect(open_tcp, greeting, seconds, sockets.format_host_port(host, port), turn)


async def listen(
    host: str,
    port: int,
    signing_key: SigningKey,
    *,
    admit: Callable[[bytes], bool],
    on_connection: Callable[[Connection], None],
    limits: TransportLimits = _DEFAULT_LIMITS,
) -> Listener:
    """`admit` is asked about each proven peer id. Port 0 picks a free one."""

    def greet() -> _Greeting:
        def has_place_for(peer_id: bytes) -> bool:
            return listener.has_place_for(greeting.host) and admit(peer_id)

        greeting = _Greeting(signing_key, limits, admit=has_place_for)
        return greeting

    listener: Listener = Listener(greet, on_connection, limits)
    await listener.serve(host, port)
    return listener
