"""Sybils: nodes that take all the places that they can get, and from some moment relay nothing."""

from collections.abc import Sequence
from math import inf

from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.frames import Contact, Frame, Intent
from ebt_node.netproto.pubsub import Control, Graft, Rpc, Subscription, TopicMessage
from ebt_node.sim.cluster import TOPIC, message_name
from ebt_node.sim.frame_sizes import frame_bytes
from ebt_node.sim.network import Network
from ebt_node.sim.swarm import contact_of

_REGRAFT_SECONDS = 60
_GRAFT = Rpc(control=Control(graft=[Graft(TOPIC)]))
# Episub has no backoff. With hundreds of Sybils at this pace, a free place is taken at once.
_RETRY_SECONDS = 30
_ACCOMPLICES_NAMED = 8


class GossipsubSybil:
    """Grafts every peer, and again after each backoff. Until `turn` it relays like anyone."""

    def __init__(self, network: Network, turn: float) -> None:
        self._network = network
        self._turn = turn
        self._mesh: dict[int, None] = {}
        self._seen: set[bytes] = set()
        self.node = self._network.add(self, bandwidth=inf)

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        _send(self._network, self.node, [peer], Rpc([Subscription(TOPIC)]))
        self._graft(peer)

    def link_down(self, peer: int, now: float) -> None:
        self._mesh.pop(peer, None)

    def receive(self, peer: int, frame: Rpc, now: float) -> None:
        if now < self._turn:
            for message in frame.messages:
                self._relay(message, peer)
        if frame.control and frame.control.graft:
            self._mesh[peer] = None
        for prune in frame.control.prune if frame.control else ():
            self._mesh.pop(peer, None)
            self._network.clock.after((prune.backoff or _REGRAFT_SECONDS) + 1, self._graft, peer)

    def wake(self, now: float) -> None:
        """It sets no timer."""

    def _graft(self, peer: int) -> None:
        self._mesh[peer] = None
        _send(self._network, self.node, [peer], _GRAFT)

    def _relay(self, message: TopicMessage, sender: int) -> None:
        if message_name(message) not in self._seen:
            self._seen.add(message_name(message))
            peers = [peer for peer in self._mesh if peer != sender]
            _send(self._network, self.node, peers, Rpc(messages=[message]))


class EpisubSybil:
    """Claims to have no neighbours, so that it is never refused a place or shed from one.

    It grants every link, answers pings, asks again when dropped, and names only its `gang` in
    searches and shuffles. Until `turn` it relays like anyone.
    """

    def __init__(self, network: Network, turn: float, gang: Sequence[int]) -> None:
        self._network = network
        self._turn = turn
        self._gang = gang
        self._neighbors: dict[int, bool] = {}  # Whether each is eager.
        self._seen: set[bytes] = set()
        self.node = self._network.add(self, bandwidth=inf)
        self._random = network.random(f"sybil {self.node}")

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        self._send(peer, self._topics())
        self._ask(peer)

    def link_down(self, peer: int, now: float) -> None:
        self._neighbors.pop(peer, None)

    def receive(self, peer: int, frame: Frame, now: float) -> None:
        match frame:
            case frames.Gossip():
                if now < self._turn:
                    self._relay(frame, peer)
            case frames.IHave():
                pass
            case frames.Disconnect():
                dropped = self._neighbors.pop(peer, None) is not None
                wait = 0 if dropped else self._random.uniform(0, 2 * _RETRY_SECONDS)
                self._network.clock.after(wait, self._ask, peer)
            case frames.Neighbor(intent=Intent.ACCEPT):
                self._neighbors[peer] = True
                me = contact_of(self.node)
                self._send(peer, frames.Shuffle(TOPIC, me, self._accomplices(), 0))
            case frames.Neighbor(intent=Intent.REQUEST):
                self._accept(peer)
            case frames.Join() if frame.joiner.peer == peer:
                self._accept(peer)
            case frames.Prune() | frames.Graft() if peer in self._neighbors:
                self._neighbors[peer] = isinstance(frame, frames.Graft)
            case frames.Ping():
                self._send(peer, frames.Pong(frame.nonce))
            case frames.GetTopics():
                self._send(peer, self._topics())
            case frames.GetNodes():
                self._send(peer, frames.Nodes(TOPIC, self._accomplices(), frame.path[:-1]))
            case frames.Shuffle():
                self._send(frame.origin.peer, frames.ShuffleReply(TOPIC, self._accomplices()))

    def wake(self, now: float) -> None:
        """It sets no timer."""

    def _ask(self, peer: int) -> None:
        if peer not in self._neighbors:
            self._send(peer, frames.Neighbor(TOPIC, Intent.REQUEST, ()))

    def _accept(self, peer: int) -> None:
        self._neighbors[peer] = True
        self._send(peer, frames.Neighbor(TOPIC, Intent.ACCEPT, ()))

    def _relay(self, gossip: frames.Gossip, sender: int) -> None:
        if news := [one for one in gossip.messages if message_name(one) not in self._seen]:
            self._seen.update(map(message_name, news))
            peers = [peer for peer, eager in self._neighbors.items() if eager and peer != sender]
            _send(self._network, self.node, peers, frames.Gossip(TOPIC, news, gossip.hops + 1))

    def _accomplices(self) -> tuple[Contact, ...]:
        return tuple(map(contact_of, self._random.choices(self._gang, k=_ACCOMPLICES_NAMED)))

    def _topics(self) -> frames.Topics:
        return frames.Topics(contact_of(self.node).address, (TOPIC,))

    def _send(self, peer: int, frame: Frame) -> None:
        _send(self._network, self.node, [peer], frame)


def _send(network: Network, node: int, peers: Sequence[int], frame: Rpc | Frame) -> None:
    network.send_all(node, peers, frame, frame_bytes(frame))
