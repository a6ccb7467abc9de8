"""Drives a topic router on the model network."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ebt_node.broadcast.router import Connect, ConnectionInfo, Deliver, Dial, Hangup, Router, Send
from ebt_node.netproto.pubsub import PeerInfo, Rpc, TopicMessage
from ebt_node.sim.frame_sizes import frame_bytes
from ebt_node.sim.network import Network

# As in the live node, a peer for which more than this waits is sent no messages.
MAX_QUEUED_BYTES = 16 << 20

# Told of each frame sent, to how many peers, and its size.
OnSend = Callable[[Any, int, int], None]
# Told the node, the messages, and the neighbour that brought them.
OnDeliver = Callable[[int, Sequence[TopicMessage], int | None], None]


def peer_id_of(node: int) -> bytes:
    """A simulated node's peer id."""
    return node.to_bytes(4)


class RouterNode:
    """Drives one router as a node of the network. After calling it directly, call `flush`."""

    def __init__(
        self,
        network: Network,
        router: Router[int, Any],
        on_send: OnSend | None = None,
        on_deliver: OnDeliver | None = None,
        nat: bool = False,
    ) -> None:
        self.router = router
        self.node = network.add(self, nat)
        self._network = network
        self._on_send = on_send
        self._on_deliver = on_deliver
        self._deadline: float | None = None

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        connection = ConnectionInfo(
            self.router.protocols[0], outbound, info=PeerInfo(peer_id_of(peer))
        )
        self.router.peer_up(peer, connection, now)
        self.flush()

    def link_down(self, peer: int, now: float) -> None:
        self.router.peer_down(peer, now)
        self.flush()

    def receive(self, peer: int, frame: Any, now: float) -> None:
        self.router.receive(peer, frame, now)
        self.flush()

    def wake(self, now: float) -> None:
        self._deadline = None
        self.router.handle_timer(now)
        self.flush()

    def flush(self) -> None:
        """Carry out the router's effects, and set its timer."""
        network, node = self._network, self.node
        for effect in self.router.take_effects():
            if isinstance(effect, Send):
                if network.bandwidth and getattr(effect.frame, "messages", None):
                    self._send_unless_jammed(effect.peers, effect.frame)
                else:
                    self._send(effect.peers, effect.frame)
            elif isinstance(effect, Deliver):
                if self._on_deliver:
                    self._on_deliver(node, effect.messages, effect.peer)
            elif isinstance(effect, Dial):
                network.dial(node, effect.peer)
            elif isinstance(effect, Hangup):
                network.hang_up(node, effect.peer)
            elif isinstance(effect, Connect):
                network.dial(node, int.from_bytes(effect.info.id))
            else:
                raise TypeError("the simulator gives no verdicts; make routers without `validate`")
        deadline = self.router.next_deadline()
        if deadline != self._deadline:
            self._deadline = deadline
            network.wake_at(node, deadline)

    def _send(self, peers: Sequence[int], frame: Any) -> None:
        """As in the live node, nothing takes a frame out of a queue again, not even IDONTWANT."""
        size = frame_bytes(frame)
        self._network.send_all(self.node, peers, frame, size)
        if self._on_send:
            self._on_send(frame, len(peers), size)

    def _send_unless_jammed(self, peers: Sequence[int], frame: Any) -> None:
        for peer in peers:
            if self._network.queued_bytes(self.node, peer) <= MAX_QUEUED_BYTES:
                self._send((peer,), frame)
                continue
            self._network.note(self.node, f"drops messages for {peer}, whose queue is full")
            if isinstance(frame, Rpc) and frame.control:
                self._send((peer,), replace(frame, messages=()))
