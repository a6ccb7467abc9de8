"""How many bytes an SSB connection sends for what it is given."""

from math import ceil

from ebt_node.netproto.ssb import boxstream, muxrpc


def wire_bytes(body_size: int, packets: int = 1) -> int:
    """For packets that leave in one write, and whose bodies have this size in all."""
    plain = body_size + packets * muxrpc.HEADER_BYTES
    return plain + ceil(plain / boxstream.MAX_FRAME_BYTES) * boxstream.HEADER_BYTES
