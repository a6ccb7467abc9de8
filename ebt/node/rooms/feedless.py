"""Tells a room that carries no feeds at all, as most do not, from one that has failed to."""

from dataclasses import dataclass

from ebt_node.errors import NetworkError
from ebt_node.netproto.ebt import classic
from ebt_node.netproto.ssb import history, muxrpc
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.events import Emit, Event
from ebt_node.node.peers.ssb import SsbPeer

METHODS = history.METHOD, classic.METHOD


@dataclass(frozen=True, slots=True)
class FoundFeedless(Event):
    """A room has neither of the ways to replicate, so it cannot hold a feed of ours."""

    peer_id: str


async def check(peer: SsbPeer, emit: Emit) -> None:
    """The arguments start no work at a peer that does have these methods."""
    connection = peer.connection
    none_of_its_own = history.encode_request(history.HistoryRequest(peer.id, 1, limit=0))
    if await _is_unknown(connection.open(history.METHOD, none_of_its_own, kind="source")) and (
        await _is_unknown(connection.open(classic.METHOD, {"version": 0}))
    ):
        peer.is_feedless = True
        emit(FoundFeedless(peer.id))


async def _is_unknown(stream: Stream) -> bool:
    try:
        await stream.receive()
    except NetworkError as error:
        return muxrpc.is_unknown_method(error)
    finally:
        stream.end()
    return False
