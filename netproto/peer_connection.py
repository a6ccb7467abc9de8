"""What an SSB connection and a libp2p one both offer to the node."""

from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from ebt_node.errors import NetworkError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.cpu import Result
from ebt_node.netproto.peer_socket import PeerSocket

Socket = TypeVar("Socket", bound=PeerSocket)


class PeerConnection(Generic[Socket]):
    """Tells of a socket's state, without showing the socket itself."""

    _socket: Socket

    @property
    def undelivered_bytes(self) -> int:
        """Of `bytes_out`, those that the peer's machine has not acknowledged."""
        return self._socket.undelivered_bytes

    @property
    def closed(self) -> bool:
        return self._socket.closed

    @property
    def error(self) -> NetworkError | None:
        """Why the connection ended; None while it is open, and after a goodbye."""
        return self._socket.error

    @property
    def paused(self) -> bool:
        """We have stopped reading, so silence is not the peer's fault."""
        return self._socket.paused

    def share(self, budget: Budget) -> None:
        """Share memory and CPU time with other connections. Call it before `start`."""
        self._socket.share(budget)

    def metered(self, work: Coroutine[Any, Any, Result]) -> Coroutine[Any, Any, Result]:
        """Charge this connection for work on its input. Its handlers are charged already."""
        return self._socket.cpu.metered(work)

    def abort(self, error: NetworkError) -> None:
        """End it at once, with no goodbye."""
        self._socket.abort(error)
