"""Counts the tunnels on each connection, whether they end at this node or pass through it."""

from collections import Counter

from ebt_node.netproto.budget import Budget
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.netproto.ssb.tunnel import Backlog
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import count_down


class OpenTunnels:
    """Gives each tunnel's stream a backlog, which must know whether it shares its connection."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._counts: Counter[SsbPeer] = Counter()

    def add(self, peer: SsbPeer, stream: Stream) -> Backlog:
        if not self._counts[peer]:
            # A tunnel's bytes are encrypted twice, so large frames save twice as much.
            peer.tasks.spawn(peer.connection.offer_large_frames())
            peer.connection.ack_at_once()  # Or each credit comes late.
        self._counts[peer] += 1
        return Backlog(stream, self._budget, is_alone=lambda: self._counts[peer] == 1)

    def remove(self, peer: SsbPeer) -> None:
        count_down(self._counts, peer)
