"""What one peer, or all of them, can make the transport hold or wait for."""

from dataclasses import dataclass

from ebt_node.checks import check_limits
from ebt_node.netproto.ssb.muxrpc import MAX_PACKET_BYTES

_KIB = 1024
_MIB = 1024 * _KIB


@dataclass(frozen=True, slots=True)
class TransportLimits:
    """The `[limits]` table of the configuration."""

    # For a listener.
    max_connections: int = 512
    max_handshakes: int = 256
    handshake_seconds: float = 10.0  # For a dialler, this includes the lookup and the connect.

    # For all of a node's connections together, libp2p's included.
    max_buffered_bytes: int = 512 * _MIB

    # For each connection.
    max_packet_bytes: int = MAX_PACKET_BYTES
    max_streams: int = 16384  # A peer without EBT opens one for each feed.
    max_calls: int = 256
    max_request_bytes: int = 4 * _MIB  # The arguments of all calls and streams being served.
    inbox_bytes: int = 1 * _MIB  # Above this, the socket is not read.
    outbox_bytes: int = 256 * _KIB  # Above this, `drain` waits.
    max_reply_bytes: int = 4 * _MIB  # Replies piled on a full outbox; then the socket is not read.
    max_queued_bytes: int = 64 * _MIB  # An outbox above this ends the connection.
    silent_seconds: float = 25.0  # A node drops a peer of any transport that is silent this long.
    idle_seconds: float = 600.0
    stalled_seconds: float = 120.0
    closing_seconds: float = 3.0

    def __post_init__(self) -> None:
        check_limits(self)
