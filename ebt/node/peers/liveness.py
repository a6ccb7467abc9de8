"""Finds the connections that have died without closing, as when a cable is pulled."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from ebt_node.errors import NetworkError
from ebt_node.node.peers.peer import Peer
from ebt_node.node.waiting import now

# Silence is counted in ticks, so that time in which this process did not run is not held against
# a peer. A probe goes out after the fourth and the eighth, and the tenth ends the connection.
TICKS_TO_PROBE = 4
TICKS_TO_DROP = 10
FIRST_LOOK_SECONDS = 0.001


@dataclass(slots=True)
class _Pulse:
    bytes_in: int = -1
    bytes_out: int = -1
    # Ticks since it was heard or excused, since it was heard, since we sent, and since we probed.
    suspect: int = 0
    unheard: int = 0
    unspoken: int = 0
    unprobed: int = 0


async def drop_silent_peers(peers: Mapping[str, Peer], silent_seconds: float) -> None:
    """Runs for ever. One timer serves all peers, and a busy connection is never probed."""
    tick, pulses = silent_seconds / TICKS_TO_DROP, dict[Peer, _Pulse]()
    while True:
        await asyncio.sleep(tick)
        pulses = {peer: pulses.get(peer) or _Pulse() for peer in peers.values()}
        for peer, pulse in pulses.items():
            _count(peer, pulse, (TICKS_TO_DROP - TICKS_TO_PROBE - 1) * tick)
            if pulse.suspect >= TICKS_TO_DROP:
                peer.connection.abort(NetworkError(f"the peer was silent for {silent_seconds:g} s"))
            # We speak up too, for a peer whose own probes wait behind a backlog.
            elif min(max(pulse.unheard, pulse.unspoken), pulse.unprobed) >= TICKS_TO_PROBE:
                pulse.unprobed = 0
                peer.probe()


def _count(peer: Peer, pulse: _Pulse, answer_seconds: float) -> None:
    bytes_in, bytes_out = peer.connection.bytes_in, peer.connection.bytes_out
    is_heard = bytes_in != pulse.bytes_in
    pulse.suspect = 0 if is_heard or peer.is_excused(answer_seconds) else pulse.suspect + 1
    pulse.unheard = 0 if is_heard else pulse.unheard + 1
    pulse.unspoken = 0 if bytes_out != pulse.bytes_out else pulse.unspoken + 1
    pulse.unprobed += 1
    pulse.bytes_in, pulse.bytes_out = bytes_in, bytes_out


async def answers_within(peer: Peer, seconds: float) -> bool:
    """Probe a peer now, and say whether anything is heard from it in time."""
    connection, heard, deadline = peer.connection, peer.connection.bytes_in, now() + seconds
    peer.probe()
    pause = FIRST_LOOK_SECONDS
    while connection.bytes_in == heard and not connection.closed and now() < deadline:
        await asyncio.sleep(min(pause, deadline - now()))
        pause *= 1.5
    return not connection.closed and (connection.bytes_in != heard or connection.paused)
