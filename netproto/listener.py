"""Takes incoming byte streams, and shares the places for them fairly among hosts."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from typing import Generic, Protocol

from ebt_node.errors import NetworkError
from ebt_node.netproto.greeting import Connection, Greeting
from ebt_node.netproto.sockets import bind, origin_of

_log = logging.getLogger(__name__)

# A listener logs the rest at debug level, so that no stranger can fill a disk.
MAX_LOGGED_FAILURES_A_MINUTE = 20


class ListenerLimits(Protocol):
    """The limits that every transport's listener has."""

    @property
    def max_connections(self) -> int: ...

    @property
    def max_handshakes(self) -> int: ...

    @property
    def handshake_seconds(self) -> float: ...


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
