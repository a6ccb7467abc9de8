"""What every transport does with TCP: dial, listen, and see a handshake through in time."""

import asyncio
import contextlib
import dataclasses
import errno
import ipaddress
import logging
import os
import socket
import ssl
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from ebt_node.errors import InvalidInputError, NetworkError

_log = logging.getLogger(__name__)

NO_TOR = "an onion address needs Tor, which this node does not use; ask for another address"
# A listener logs the rest at debug level, so that no stranger can fill a disk.
MAX_LOGGED_FAILURES_A_MINUTE = 20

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


class Closable(Protocol):
    """What a listener needs of a connection."""

    def close(self) -> None: ...

    async def wait_closed(self) -> None: ...


class ListenerLimits(Protocol):
    """The limits that every transport's listener has."""

    @property
    def max_connections(self) -> int: ...

    @property
    def max_handshakes(self) -> int: ...

    @property
    def handshake_seconds(self) -> float: ...


Item = TypeVar("Item")
Connection = TypeVar("Connection", bound=Closable)
# Opens a byte stream and connects the protocol to it, as `loop.create_connection` does.
Opener = Callable[[asyncio.Protocol], Awaitable[object]]
# Awaited when a dialled peer first answers, before we prove who we are. That proof makes the peer
# take this connection in place of any other, so of several attempts only one at a time may send it.
Turn = Callable[[], Awaitable[None]]
_Place = tuple[socket.AddressFamily, tuple[str, int]]


def check_limits(limits: Any) -> None:
    """Refuse a dataclass of limits unless each is a number above 0."""
    for field in dataclasses.fields(limits):
        value = getattr(limits, field.name)
        if type(value) not in (int, field.type) or not value > 0:
            kind = "whole number" if field.type is int else "number"
            raise InvalidInputError(f"{field.name} must be a {kind} above 0, not {value!r}")


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_onion(host: str) -> bool:
    return host.lower().rstrip(".").endswith(".onion")


def origin_of(host: str) -> str:
    """What counts as one host. Whoever has one IPv6 address has its whole /64."""
    if ":" not in host:
        return host
    return str(ipaddress.ip_network((host.partition("%")[0], 64), strict=False))


def oldest_of_busiest(hosts: Mapping[Item, str]) -> Item:
    """Whom to drop of these, which come oldest first. Refusing newcomers would let a flood win."""
    origins = {item: origin_of(host) for item, host in hosts.items()}
    counts = Counter(origins.values())
    return max(origins, key=lambda item: counts[origins[item]])


class Greeting(asyncio.Protocol, ABC, Generic[Connection]):
    """Runs a handshake on a new socket, and reports a connection or an error, once."""

    transport: asyncio.Transport
    on_done: Callable[[Connection | NetworkError], object]

    def __init__(self) -> None:
        self.host, self.port, self.origin = "", 0, ""
        self.on_start: Callable[[], object] = lambda: None
        self._done = False
        # What has arrived while the handshake is held, and an event for when anything has.
        self._held: bytes | None = None
        self._answered = asyncio.Event()

    @property
    @abstractmethod
    def greeted(self) -> bool:
        """The peer has shown that it speaks our protocol."""

    @abstractmethod
    def opening(self) -> bytes:
        """What we send first."""

    @abstractmethod
    def advance(self, data: bytes) -> Connection | None:
        """Answer the peer. The connection, once there is one, takes over the transport."""

    @abstractmethod
    def why_hung_up(self) -> str:
        """The likely cause, if the peer hangs up now."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # It has no host if it has already reset, or is not TCP.
        if isinstance(peer := transport.get_extra_info("peername"), tuple):
            self.host, self.port = peer[0].removeprefix("::ffff:"), peer[1]
            self.origin = origin_of(self.host)
        for option in _SOCKET_OPTIONS:
            set_option(self.transport, *option)
        self.transport.write(self.opening())
        self.on_start()

    def hold(self) -> None:
        """Answer nothing that arrives, until `resume_in`."""
        self._held = b""

    async def resume_in(self, turn: Turn) -> None:
        await self._answered.wait()
        if not self._done:
            await turn()
        held, self._held = self._held, None
        if held and not self._done:
            self.transport.resume_reading()
            self.data_received(held)

    def data_received(self, data: bytes) -> None:
        if self._held is not None:
            self._held += data
            self.transport.pause_reading()
            self._answered.set()
            return
        try:
            connection = self.advance(data)
        except NetworkError as error:
            self.fail(error)
        else:
            if connection is not None:
                self._report(connection)

    def connection_lost(self, exc: Exception | None) -> None:
        self._report(NetworkError(f"the peer hung up in the handshake: {self.why_hung_up()}"))

    def fail(self, error: NetworkError) -> None:
        self.transport.abort()
        self._report(error)

    def _report(self, outcome: Connection | NetworkError) -> None:
        if not self._done:
            self._done = True
            self._answered.set()
            self.on_done(outcome)


class Tls(NamedTuple):
    context: ssl.SSLContext
    # The name that the server's certificate must have.
    name: str


def tcp_opener(
    host: str, port: int, seconds: float, family: int = 0, tls: Tls | None = None
) -> Callable[[asyncio.BaseProtocol], Awaitable[None]]:
    async def open_tcp(protocol: asyncio.BaseProtocol) -> None:
        sock = await _open_socket(await look_up(host, port, family), seconds)
        context, name = tls or (None, None)
        await asyncio.get_running_loop().create_connection(
            lambda: protocol, sock=sock, ssl=context, server_hostname=name
        )

    return open_tcp


async def connect(
    open_stream: Opener,
    greeting: Greeting[Connection],
    seconds: float,
    place: str,
    turn: Turn | None,
) -> Connection:
    """Open a stream and shake hands on it, within the time given. An error names `place`."""
    try:
        async with asyncio.timeout(seconds):
            return await _shake_hands(open_stream, greeting, turn)
    except TimeoutError:
        cause = f"no answer in {seconds:g} s; check the address and any firewall"
    except (socket.gaierror, UnicodeError):
        cause = "the host is unknown; check its spelling and your network"
    except ConnectionRefusedError:
        cause = "the connection was refused; check the port, and that the peer is running"
    except OSError as error:
        cause = describe(error)
    except NetworkError as error:
        cause = str(error)
    raise NetworkError(f"cannot connect to {place}: {cause}")


async def _shake_hands(
    open_stream: Opener, greeting: Greeting[Connection], turn: Turn | None
) -> Connection:
    outcomes: asyncio.Queue[Connection | NetworkError] = asyncio.Queue()
    greeting.on_done = outcomes.put_nowait
    if turn is not None:
        greeting.hold()
    await open_stream(greeting)
    try:
        if turn is not None:
            await greeting.resume_in(turn)
        outcome = await outcomes.get()
    except asyncio.CancelledError:
        greeting.transport.abort()
        raise
    if isinstance(outcome, NetworkError):
        raise outcome
    return outcome


async def _open_socket(places: list[_Place], seconds: float) -> socket.socket:
    """Try each address of the host. asyncio can too, but it merges their errors into one text."""
    loop = asyncio.get_running_loop()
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


async def look_up(host: str, port: int, family: int = 0) -> list[_Place]:
    """The host's addresses, IPv4 first. A numeric host costs no thread.

    Every lookup goes through here, since to ask DNS for an onion name gives it away (RFC 7686).
    """
    if is_onion(host.encode("idna").decode()):
        raise NetworkError(NO_TOR)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await asyncio.get_running_loop().getaddrinfo(
            host, port, family=family, type=socket.SOCK_STREAM
        )
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [(entry[0], cast(tuple[str, int], entry[4])) for entry in found]


class Listener(Generic[Connection]):
    """Made by a transport's `listen`. Its greetings refuse a peer that it has no place for."""

    def __init__(
        self,
        greet: Callable[[], Greeting[Connection]],
        on_connection: Callable[[Connection], None],
        limits: ListenerLimits,
        takes_a_place: Callable[[Connection], bool] = lambda _: True,
    ) -> None:
        self.port = 0
        self._greet = greet
        self._on_connection = on_connection
        self._limits = limits
        self._takes_a_place = takes_a_place
        self._server: asyncio.Server | None = None
        self._closed = False
        self._greetings: dict[Greeting[Connection], asyncio.TimerHandle] = {}  # Oldest first.
        self._connections: dict[asyncio.Task[None], Connection] = {}
        # The origin of each connection that takes up a place, oldest first.
        self._places: dict[Connection, str] = {}
        self._minute = self._failures = 0

    def has_place_for(self, host: str) -> bool:
        return len(self._places) < self._limits.max_connections or self._rival(host) is not None

    async def serve(self, host: str, port: int) -> None:
        """Port 0 picks a free one. The host "::" takes IPv4 as well, where the system can."""
        sock = await bind(host, port)
        self.port = sock.getsockname()[1]
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self.new_protocol, sock=sock, start_serving=False)
        await self._server.start_serving()

    async def close(self) -> None:
        """Stop listening, and close the connections that came in here."""
        self._closed = True
        if self._server is not None:
            self._server.close()
        for greeting in list(self._greetings):
            greeting.fail(NetworkError("the listener closed"))
        for connection in self._connections.values():
            connection.close()
        if self._connections:
            await asyncio.wait(self._connections)

    def new_protocol(self) -> asyncio.Protocol:
        """Takes one incoming byte stream. Any asyncio server can use it, in place of `serve`."""
        greeting = self._greet()
        greeting.on_start = lambda: self._on_accepted(greeting)
        greeting.on_done = lambda outcome: self._on_greeted(greeting, outcome)
        return greeting

    def _on_accepted(self, greeting: Greeting[Connection]) -> None:
        self._greetings[greeting] = asyncio.get_running_loop().call_later(
            self._limits.handshake_seconds, greeting.fail, NetworkError("the handshake timed out")
        )
        if self._closed:
            greeting.fail(NetworkError("the listener closed"))
        elif len(self._greetings) > self._limits.max_handshakes:
            self._least_promising(greeting).fail(NetworkError("too many handshakes at once"))

    def _least_promising(self, newcomer: Greeting[Connection]) -> Greeting[Connection]:
        """The busiest host's oldest silent socket. Refusing newcomers would let a flood win."""
        counts = Counter(greeting.origin for greeting in self._greetings)
        others = (greeting for greeting in self._greetings if greeting is not newcomer)
        return max(others, key=lambda greeting: (counts[greeting.origin], not greeting.greeted))

    def _rival(self, host: str) -> Connection | None:
        """The busiest host's newest connection, if that host would still have as many as this."""
        counts = Counter(self._places.values())
        ((busiest, most),) = counts.most_common(1)
        if most < counts[origin_of(host)] + 2:
            return None
        return next(one for one, origin in reversed(self._places.items()) if origin == busiest)

    def _log_failure(self, host: str, error: NetworkError) -> None:
        minute = int(asyncio.get_running_loop().time() // 60)
        self._failures = self._failures + 1 if minute == self._minute else 1
        self._minute = minute
        level = logging.INFO if self._failures <= MAX_LOGGED_FAILURES_A_MINUTE else logging.DEBUG
        _log.log(level, "no connection with %s: %s", host, error)

    def _on_closed(self, watcher: asyncio.Task[None]) -> None:
        self._places.pop(self._connections.pop(watcher), None)

    def _on_greeted(
        self, greeting: Greeting[Connection], outcome: Connection | NetworkError
    ) -> None:
        self._greetings.pop(greeting).cancel()
        if isinstance(outcome, NetworkError):
            self._log_failure(greeting.host, outcome)
            return
        if self._takes_a_place(outcome):
            is_full = len(self._places) >= self._limits.max_connections
            if is_full and (rival := self._rival(greeting.host)) is not None:
                del self._places[rival]
                rival.close()
            self._places[outcome] = greeting.origin
        watcher = asyncio.create_task(outcome.wait_closed())
        self._connections[watcher] = outcome
        watcher.add_done_callback(self._on_closed)
        self._on_connection(outcome)


async def bind(host: str, port: int) -> socket.socket:
    try:
        family, place = (await look_up(host, port))[0]
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(place, family=family, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError):
        cause = "the host is unknown; give an address of this machine"
    except OSError as error:
        cause = _LISTEN_CURES.get(error.errno or 0) or describe(error)
    raise NetworkError(f"cannot listen on {format_host_port(host, port)}: {cause}")


def describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({error.verify_message});"
            " if it is from an authority of your own, name that one's file in SSL_CERT_FILE"
        )
    if isinstance(error, ssl.SSLError):
        return "it does not speak TLS as expected; check the port, and whether it has TLS at all"
    return os.strerror(error.errno).lower() if error.errno else str(error) or "it hung up"


def set_option(transport: asyncio.Transport, level: int, name: str, value: int) -> None:
    sock = transport.get_extra_info("socket")
    if sock is not None and hasattr(socket, name):
        with contextlib.suppress(OSError):  # The kernel lacks it, or the peer has reset.
            sock.setsockopt(level, getattr(socket, name), value)
