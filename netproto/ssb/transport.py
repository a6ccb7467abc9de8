"""Dialling and listening: TCP and the secret handshake, up to a ready Connection."""

import asyncio
import contextlib
import errno
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import cast

from nacl.signing import SigningKey

from ebt_node.errors import NetworkError
from ebt_node.netproto.ssb.address import Address, format_host_port
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.netproto.ssb.handshake import (
    HELLO_BYTES,
    ClientHandshake,
    Handshake,
    HandshakeError,
    ServerHandshake,
)
from ebt_node.netproto.ssb.limits import TransportLimits

__all__ = ["Listener", "TransportLimits", "dial", "listen"]

_DEFAULT_LIMITS = TransportLimits()
_EPHEMERAL_BYTES = 32
_SOCKET_OPTIONS = (
    (socket.IPPROTO_TCP, "TCP_NODELAY", 1),
    # What the kernel holds unsent, a live message cannot overtake.
    (socket.IPPROTO_TCP, "TCP_NOTSENT_LOWAT", 128 * 1024),
    (socket.SOL_SOCKET, "SO_KEEPALIVE", 1),
    (socket.IPPROTO_TCP, "TCP_KEEPIDLE", 60),
    (socket.IPPROTO_TCP, "TCP_KEEPINTVL", 15),
    (socket.IPPROTO_TCP, "TCP_KEEPCNT", 4),
)
_LISTEN_CURES = {
    errno.EADDRINUSE: "the port is in use; stop what holds it, or choose another port",
    errno.EADDRNOTAVAIL: "this machine has no such address; choose one of its own",
    errno.EACCES: "permission denied; choose a port above 1023",
}


class _Greeting(asyncio.Protocol):
    """Runs a handshake on a new socket, and reports a Connection or an error, once."""

    def __init__(
        self,
        handshake: Handshake,
        limits: TransportLimits,
        on_done: "Callable[[_Greeting, Connection | NetworkError], None]",
        on_start: "Callable[[_Greeting], None] | None" = None,
    ) -> None:
        self.host = ""
        self._handshake = handshake
        self._limits = limits
        self._on_done = on_done
        self._on_start = on_start
        self._transport: asyncio.Transport | None = None
        self._buffer = b""
        self._done = False

    @property
    def greeted(self) -> bool:
        """The peer has shown that it knows the network key."""
        return self._handshake.expected != HELLO_BYTES

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer = transport.get_extra_info("peername") or ("",)  # None if it has already reset.
        self.host = peer[0].removeprefix("::ffff:")
        _tune(transport.get_extra_info("socket"))
        self._transport.write(self._handshake.start())
        if self._on_start is not None:
            self._on_start(self)

    def data_received(self, data: bytes) -> None:
        assert self._transport is not None
        self._buffer += data
        try:
            while 0 < (size := self._handshake.expected) <= len(self._buffer):
                message, self._buffer = self._buffer[:size], self._buffer[size:]
                self._transport.write(self._handshake.receive(message))
        except HandshakeError as error:
            self.fail(error)
        if (session := self._handshake.session) is not None:
            dialled = isinstance(self._handshake, ClientHandshake)
            connection = Connection(
                self._transport, session, self._limits, remote_host=self.host, dialled=dialled
            )
            cast(asyncio.Protocol, self._transport.get_protocol()).data_received(self._buffer)
            self._report(connection)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.greeted:
            cause = "it has another key than the address says, or it refuses us or is full"
        else:
            cause = "it is on another network (see --caps), or is not an SSB peer"
        self._report(NetworkError(f"the peer hung up in the handshake: {cause}"))

    def fail(self, error: NetworkError) -> None:
        if self._transport is not None:
            self._transport.abort()
        self._report(error)

    def _report(self, outcome: Connection | NetworkError) -> None:
        if not self._done:
            self._done = True
            self._on_done(self, outcome)


async def dial(
    address: Address,
    signing_key: SigningKey,
    caps: bytes,
    limits: TransportLimits = _DEFAULT_LIMITS,
) -> Connection:
    """Connect as `signing_key`, or as the address's seed if it has one."""
    if address.seed is not None:
        signing_key = SigningKey(address.seed)
    try:
        handshake = ClientHandshake(signing_key, caps, os.urandom(_EPHEMERAL_BYTES), address.key)
        async with asyncio.timeout(limits.handshake_seconds):
            return await _connect(address, handshake, limits)
    except TimeoutError:
        cause = f"no answer in {limits.handshake_seconds:g} s; check the address and any firewall"
    except (socket.gaierror, UnicodeError):
        cause = "the host is unknown; check its spelling and your network"
    except ConnectionRefusedError:
        cause = "the connection was refused; check the port, and that the peer is running"
    except OSError as error:
        cause = _describe(error)
    except NetworkError as error:
        cause = str(error)
    raise NetworkError(f"cannot connect to {format_host_port(address.host, address.port)}: {cause}")


async def _connect(address: Address, handshake: Handshake, limits: TransportLimits) -> Connection:
    loop = asyncio.get_running_loop()
    outcomes: asyncio.Queue[Connection | NetworkError] = asyncio.Queue()
    greeting = _Greeting(handshake, limits, lambda _, outcome: outcomes.put_nowait(outcome))
    sock = await _open_socket(address.host, address.port, limits.handshake_seconds)
    transport, _ = await loop.create_connection(lambda: greeting, sock=sock)
    try:
        outcome = await outcomes.get()
    except asyncio.CancelledError:
        transport.abort()
        raise
    if isinstance(outcome, NetworkError):
        raise outcome
    return outcome


async def _open_socket(host: str, port: int, seconds: float) -> socket.socket:
    """Try each address of the host. asyncio can too, but it merges their errors into one text."""
    loop = asyncio.get_running_loop()
    places = await _resolve(host, port)
    errors = []
    for family, place in places:
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family))
                sock.setblocking(False)
                async with asyncio.timeout(seconds / min(len(places), 2)):
                    await loop.sock_connect(sock, place)
                on_failure.pop_all()
                return sock
        except OSError as error:
            errors.append(error)
    raise errors[0]


async def _resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, tuple[str, int]]]:
    """The host's addresses, IPv4 first. A numeric host costs no thread."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [(entry[0], cast(tuple[str, int], entry[4])) for entry in found]


class Listener:
    """Made by `listen`."""

    def __init__(
        self,
        signing_key: SigningKey,
        caps: bytes,
        admit: Callable[[bytes], bool],
        on_connection: Callable[[Connection], None],
        limits: TransportLimits,
    ) -> None:
        self.port = 0
        self._signing_key = signing_key
        self._caps = caps
        self._admit = admit
        self._on_connection = on_connection
        self._limits = limits
        self._server: asyncio.Server | None = None
        self._greetings: dict[_Greeting, asyncio.TimerHandle] = {}  # Oldest first.
        self._connections: dict[asyncio.Task[None], Connection] = {}

    async def serve(self, sock: socket.socket) -> None:
        self.port = sock.getsockname()[1]
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._greet, sock=sock, start_serving=False)
        await self._server.start_serving()

    async def close(self) -> None:
        """Stop listening, and close the connections that came in here."""
        server, self._server = self._server, None
        if server is not None:
            server.close()
        for greeting in list(self._greetings):
            greeting.fail(NetworkError("the listener closed"))
        for connection in self._connections.values():
            connection.close()
        if self._connections:
            await asyncio.wait(self._connections)

    def _greet(self) -> _Greeting:
        ephemeral = os.urandom(_EPHEMERAL_BYTES)
        handshake = ServerHandshake(self._signing_key, self._caps, ephemeral, self._has_place_for)
        return _Greeting(handshake, self._limits, self._on_greeted, self._on_accepted)

    def _has_place_for(self, key: bytes) -> bool:
        return len(self._connections) < self._limits.max_connections and self._admit(key)

    def _on_accepted(self, greeting: _Greeting) -> None:
        self._greetings[greeting] = asyncio.get_running_loop().call_later(
            self._limits.handshake_seconds, greeting.fail, NetworkError("the handshake timed out")
        )
        if self._server is None:
            greeting.fail(NetworkError("the listener closed"))
        elif len(self._greetings) > self._limits.max_handshakes:
            self._least_promising(greeting).fail(NetworkError("too many handshakes at once"))

    def _least_promising(self, newcomer: _Greeting) -> _Greeting:
        """The busiest host's oldest silent socket. Refusing newcomers would let a flood win."""
        per_host = Counter(greeting.host for greeting in self._greetings)
        others = (greeting for greeting in self._greetings if greeting is not newcomer)
        return max(others, key=lambda greeting: (per_host[greeting.host], not greeting.greeted))

    def _on_greeted(self, greeting: _Greeting, outcome: Connection | NetworkError) -> None:
        self._greetings.pop(greeting).cancel()
        if isinstance(outcome, Connection):
            watcher = asyncio.create_task(outcome.wait_closed())
            self._connections[watcher] = outcome
            watcher.add_done_callback(self._connections.pop)
            self._on_connection(outcome)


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
    """Port 0 picks a free one. The host "::" takes IPv4 as well, where the system can."""
    try:
        family, place = (await _resolve(host, port))[0]
        both = host == "::" and socket.has_dualstack_ipv6()
        sock = socket.create_server(place, family=family, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError):
        cause = "the host is unknown; give an address of this machine"
    except OSError as error:
        cause = _LISTEN_CURES.get(error.errno or 0) or _describe(error)
    else:
        listener = Listener(signing_key, caps, admit, on_connection, limits)
        await listener.serve(sock)
        return listener
    raise NetworkError(f"cannot listen on {format_host_port(host, port)}: {cause}")


def _describe(error: OSError) -> str:
    return os.strerror(error.errno).lower() if error.errno else str(error)


def _tune(sock: socket.socket) -> None:
    for level, name, value in _SOCKET_OPTIONS:
        if hasattr(socket, name):
            with contextlib.suppress(OSError):  # The kernel lacks it, or the peer has reset.
                sock.setsockopt(level, getattr(socket, name), value)
