"""A handshake on a new byte stream, and a dial that sees one through in time."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar, cast

from ebt_node.errors import NetworkError
from ebt_node.netproto.sockets import Opener, Turn, describe, origin_of, set_option

_SOCKET_OPTIONS = (
    (socket.IPPROTO_TCP, "TCP_NODELAY", 1),
    # What the kernel holds unsent, a live message cannot overtake.
    (socket.IPPROTO_TCP, "TCP_NOTSENT_LOWAT", 128 * 1024),
    (socket.SOL_SOCKET, "SO_KEEPALIVE", 1),
    (socket.IPPROTO_TCP, "TCP_KEEPIDLE", 60),
    (socket.IPPROTO_TCP, "TCP_KEEPINTVL", 15),
    (socket.IPPROTO_TCP, "TCP_KEEPCNT", 4),
)


class Closable(Protocol):
    """What a listener needs of a connection."""

    def close(self) -> None: ...

    async def wait_closed(self) -> None: ...


Connection = TypeVar("Connection", bound=Closable)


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
