"""Nodes that run one kind of router on one topic, and what it takes to plug a router in."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from random import Random
from typing import Any

from ebt_node.broadcast.router import Router
from ebt_node.netproto.pubsub import MessageIdFunction
from ebt_node.sim.frame_sizes import signed_message
from ebt_node.sim.network import Network
from ebt_node.sim.routing import RouterNode
from ebt_node.sim.tally import Contents, Tally, describe_rpc, rpc_contents

TOPIC = "topic"
DEFAULT_SIZE = 256
# A simulated message's seqno is its name, such as b"m7", and that is its id too.
message_name: MessageIdFunction = attrgetter("seqno")
# Makes the router of the node with this number.
RouterFactory = Callable[[int, Random], Router[int, Any]]


def dial_random_peers(cluster: "Cluster", member: RouterNode) -> None:
    peers = cluster.contacts(member.node, cluster.connect)
    cluster.tally.sent["connect"] += len(peers)
    dial_peers(cluster, member, peers)


def dial_peers(cluster: "Cluster", member: RouterNode, peers: Sequence[int]) -> None:
    for peer in peers:
        cluster.network.dial(member.node, peer)


@dataclass(frozen=True, kw_only=True)
class RouterKind:
    """What the simulator needs to know to run one router."""

    # Takes the user's NAME=VALUE changes to the router's parameters; see `settings.tuned`.
    configure: Callable[[Sequence[str]], RouterFactory]
    # Brings in a node that has subscribed and has no links yet.
    join: Callable[["Cluster", RouterNode], None] = dial_random_peers
    # Tells a node, after a partition, of the peers that it lost.
    rejoin: Callable[["Cluster", RouterNode, Sequence[int]], None] = dial_peers
    # The first nodes join one by one over this many seconds. All of them exist from the start.
    join_seconds: float = 0
    # From the last join to the first message.
    settle_seconds: float = 5
    contents: Contents = rpc_contents
    describe: Callable[[Any], str] = describe_rpc


class Cluster:
    """Starts and links the nodes of one broadcast run, and publishes through them."""

    def __init__(
        self,
        network: Network,
        kind: RouterKind,
        changes: Sequence[str],
        connect: int,
        size: int = DEFAULT_SIZE,
    ) -> None:
        self.network = network
        self.kind = kind
        self.connect = connect  # How many peers a node dials, if its router finds none itself.
        self.members: dict[int, RouterNode] = {}
        self.tally = Tally(network, kind.contents)
        self._make_router = kind.configure(changes)
        # All messages share its data. Its author is none of the nodes, since several publish each.
        self._template = signed_message(TOPIC, size)
        self._dialable: list[int] = []
        self._random = network.random("contacts")

    def add(self, nat: bool = False) -> RouterNode:
        node, tally = len(self.network), self.tally
        router = self._make_router(node, self.network.random(f"router {node}"))
        member = RouterNode(self.network, router, tally.on_send, tally.on_deliver, nat)
        self.members[node] = member
        if not nat:
            self._dialable.append(node)
        return member

    def join(self, member: RouterNode) -> None:
        member.router.subscribe(TOPIC, self.network.clock.now)
        self.kind.join(self, member)
        member.flush()

    def rejoin(self, node: int, peers: Sequence[int]) -> None:
        if self.network.is_alive(node):
            self.kind.rejoin(self, self.members[node], peers)
            self.members[node].flush()

    def contacts(self, node: int, count: int) -> list[int]:
        """Up to `count` other members, at random, that are alive and can be dialled."""
        while True:
            drawn = self._random.sample(self._dialable, min(count + 1, len(self._dialable)))
            if all(map(self.network.is_alive, drawn)):
                return [peer for peer in drawn if peer != node][:count]
            self._dialable = list(filter(self.network.is_alive, self._dialable))

    def publish(self, name: str, publishers: Iterable[int], counted: bool = True) -> None:
        """Hand one message to several nodes at the same instant."""
        message = replace(self._template, seqno=name.encode(), raw=None)
        if counted:
            self.tally.follow(message)
        for node in publishers:
            self.network.note(node, f"publishes {name}")
            self.members[node].router.publish([message], self.network.clock.now)
            self.members[node].flush()
