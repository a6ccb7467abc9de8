"""Drives the membership protocol on the model network."""

from collections import Counter

from ebt_node.membership.effects import Dial, NeighborUp, Release, Send
from ebt_node.membership.protocol import SWARM, Membership
from ebt_node.membership.settings import MembershipSettings
from ebt_node.netproto.episub.frames import Contact, MembershipFrame
from ebt_node.sim.census import Census, Graph, take_census
from ebt_node.sim.frame_sizes import frame_bytes
from ebt_node.sim.network import Network


def contact_of(node: int) -> Contact:
    return Contact(node, f"sim:{node}")


class MemberNode:
    """Drives one `Membership`. After calling that directly, call `flush`."""

    def __init__(self, network: Network, me: Contact, membership: Membership, sent: Counter[str]):
        self.node: int = me.peer
        self.membership = membership
        self._network = network
        self._sent = sent

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        self.membership.peer_up(peer, now)
        self.flush()

    def link_down(self, peer: int, now: float) -> None:
        self.membership.peer_down(peer, now)
        self.flush()

    def receive(self, peer: int, frame: MembershipFrame, now: float) -> None:
        self.membership.receive(peer, frame, now)
        self.flush()

    def wake(self, now: float) -> None:
        self.membership.handle_timer(now)
        self.flush()

    def flush(self) -> None:
        network, node = self._network, self.node
        for effect in self.membership.take_effects():
            if isinstance(effect, Send):
                self._sent[type(effect.frame).__name__.lower()] += 1
                network.send(node, effect.peer, effect.frame, frame_bytes(effect.frame))
            elif isinstance(effect, Dial):
                network.dial(node, effect.peer)
            elif isinstance(effect, Release):
                network.hang_up(node, effect.peer)
            else:
                change = "gains" if isinstance(effect, NeighborUp) else "drops"
                network.note(node, f"{change} the neighbour {effect.peer}")
        network.wake_at(node, self.membership.next_deadline())


class Swarm:
    """Nodes that join one swarm."""

    def __init__(self, network: Network, settings: MembershipSettings | None = None) -> None:
        self.network = network
        self.members: dict[int, MemberNode] = {}
        # How many frames of each kind were sent.
        self.sent: Counter[str] = Counter()
        self._settings = settings or MembershipSettings()

    def join(self, through: int = 0, *, nat: bool = False, knows_of_nat: bool = False) -> int:
        """Start a node. One behind NAT gives out a useless address, unless it knows better."""
        node = len(self.network)
        member = self._make(Contact(node, None) if nat and knows_of_nat else contact_of(node))
        self.network.add(member, nat)
        self._enter(member, through)
        return node

    def restart(self, node: int, through: int = 0) -> None:
        member = self._make(contact_of(node))
        self.network.restart(node, member)
        self._enter(member, through)

    def views(self) -> Graph:
        return {node: self.members[node].membership.active(SWARM) for node in self.network.living()}

    def census(self) -> Census:
        return take_census(self.views())

    def _make(self, me: Contact) -> MemberNode:
        random = self.network.random(f"member {me.peer} {self.network.clock.now}")
        membership = Membership(me, random, self._settings)
        self.members[me.peer] = MemberNode(self.network, me, membership, self.sent)
        return self.members[me.peer]

    def _enter(self, member: MemberNode, through: int) -> None:
        member.membership.join(SWARM, self.network.clock.now, [contact_of(through)])
        member.flush()
