"""Finds the connections that have died without closing, as when a cable is pulled."""

import asyncio
from collections.abc import Mapping

from ebt_node.errors import NetworkError
from ebt_node.node.peers.peer import Peer
from ebt_node.node.runtime import now

# Silence is counted in ticks, so that time in which this process did not run is not held against
# a peer. Probes go out from the fourth, and the tenth ends the connection.
TICKS_TO_PROBE = 4
TICKS_TO_DROP = 10
FIRST_LOOK_SECONDS = 0.001


class _Probe:
    """A probe that has been sent. It may wait behind a backlog, which is no fault of the peer's."""

    def __init__(self, peer: Peer) -> None:
        self._connection = peer.connection
        self._ahead = self._connection.bytes_out
        self._delivered = self._ahead - self._connection.undelivered_bytes
        peer.probe()

    def has_moved_up(self) -> bool:
        """Whether it still waits, and some of what is ahead has arrived since the last look."""
        before = self._delivered
        self._delivered = self._connection.bytes_out - self._connection.undelivered_bytes
        return before < self._delivered < self._ahead


class _Pulse:
    """What the ticks have seen of one peer."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        # The side that was dialled waits longer, so that one probe does for both.
        self._patience = TICKS_TO_PROBE + (not peer.connection.dialled)
        self._bytes_in = self._bytes_out = -1
        # The first since it was last heard.
        self._probe: _Probe | None = None
        # Ticks since it was heard or excused, since it was heard, since we sent, since we probed.
        self._suspect = self._unheard = self._unspoken = self._unprobed = 0

    def tick(self, seconds: float) -> None:
        peer = self._peer
        self._count()
        if self._suspect >= TICKS_TO_PROBE and peer.leave_to_tcp(TICKS_TO_PROBE * seconds):
            self._suspect = 0
        peer.is_unresponsive = self._suspect > self._patience
        if self._suspect >= TICKS_TO_DROP:
            silence = TICKS_TO_DROP * seconds
            peer.connection.abort(NetworkError(f"the peer was silent for {silence:g} s"))
        # We speak up too, for the sake of a peer whose own probes wait behind a backlog.
        elif min(max(self._unheard, self._unspoken), self._unprobed) >= self._patience:
            self._unprobed, probe = 0, _Probe(peer)
            self._probe = self._probe or probe

    def _count(self) -> None:
        connection = self._peer.connection
        if is_heard := connection.bytes_in != self._bytes_in:
            self._probe = None
        is_excused = connection.paused or (self._probe is not None and self._probe.has_moved_up())
        self._suspect = 0 if is_heard or is_excused else self._suspect + 1
        self._unheard = 0 if is_heard else self._unheard + 1
        self._unspoken = 0 if connection.bytes_out != self._bytes_out else self._unspoken + 1
        self._unprobed += 1
        self._bytes_in, self._bytes_out = connection.bytes_in, connection.bytes_out


async def drop_silent_peers(peers: Mapping[str, Peer], silent_seconds: float) -> None:
    """Runs for ever. One timer serves all peers, and none that is busy both ways is probed."""
    tick, pulses = silent_seconds / TICKS_TO_DROP, dict[Peer, _Pulse]()
    while True:
        await asyncio.sleep(tick)
        pulses = {peer: pulses.get(peer) or _Pulse(peer) for peer in peers.values()}
        for pulse in pulses.values():
            pulse.tick(tick)


async def shows_life_within(peer: Peer, seconds: float) -> bool:
    """Probe a peer now, and say whether it is heard, or reads on, in that time."""
    connection, heard, deadline = peer.connection, peer.connection.bytes_in, now() + seconds
    probe, pause = _Probe(peer), FIRST_LOOK_SECONDS
    while connection.bytes_in == heard and not connection.closed and now() < deadline:
        await asyncio.sleep(min(pause, deadline - now()))
        pause *= 1.5
    is_busy = connection.paused or probe.has_moved_up()
    return not connection.closed and (connection.bytes_in != heard or is_busy)
