"""What one peer, or all of them, can make the transport hold or wait for."""

from dataclasses import dataclass

from ebt_node.checks import check_limits
from ebt_node.netproto.libp2p.rpc import MAX_RPC_BYTES

MAX_LOGGED_FAULTS = 20
"""For each connection. The rest are logged at debug level, so that no peer can fill a disk."""

_KIB = 1024
_MIB = 1024 * _KIB


@dataclass(frozen=True, slots=True)
class TransportLimits:
    """The `[topics.libp2p]` table of the configuration."""

    # For a listener.
    max_connections: int = 512
    max_handshakes: int = 256
    handshake_seconds: float = 10.0  # For a dialler, this includes the lookup and the connect.

    # For each connection.
    max_rpc_bytes: int = MAX_RPC_BYTES
    max_streams: int = 32  # Opened by the peer, and open at once.
    inbox_bytes: int = 1 * _MIB  # The window of the peer's pubsub stream, which starts at 256 KiB.
    outbox_bytes: int = 256 * _KIB  # Above this, `drain` waits.
    max_queued_bytes: int = 64 * _MIB  # An outbox above this ends the connection.
    stream_seconds: float = 10.0  # To negotiate a stream, or to answer identify or ping.
    idle_seconds: float = 120.0  # A silent peer is pinged at each quarter of this.
    stalled_seconds: float = 120.0
    closing_seconds: float = 3.0

    def __post_init__(self) -> None:
        check_limits(self)
