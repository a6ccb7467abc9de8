"""Drives a topic router on the model network."""

from collections.abc import Callable, Sequence
from typing import Any

from ebt_node.broadcast.router import Connect, ConnectionInfo, Deliver, Dial, Hangup, Router, Send
from ebt_node.netproto.pubsub import PeerInfo, TopicMessage
from ebt_node.sim.network import Network

# Told of each frame sent, and to how many peers.
OnSend = Callable[[Any, int], None]
# Told the node, the messages, and the neighbour that brought them.
OnDeliver = Callable[[int, Sequence[TopicMessage], int | None], None]


def author_of(node: int) -> bytes:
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
            self.router.protocols[0], outbound, info=PeerInfo(author_of(peer))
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
                network.send_all(node, effect.peers, effect.frame)
                if self._on_send:
                    self._on_send(effect.frame, len(effect.peers))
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
