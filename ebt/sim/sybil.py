"""The `sybil` scenario: gossipsub 1.0 and 1.1 among nodes that take mesh slots and relay nothing.

The defaults follow Protocol Labs' evaluation of version 1.1, with fewer nodes and messages.
"""

from dataclasses import dataclass
from typing import Any

from ebt_node.checks import check_choice, check_range
from ebt_node.netproto.pubsub import Control, Graft, Rpc, Subscription, TopicMessage
from ebt_node.sim.broadcast import MAX_LINKS, LoadSettings, check_size, heading
from ebt_node.sim.cluster import TOPIC, Cluster
from ebt_node.sim.network import Network
from ebt_node.sim.plots import plot_broadcasts
from ebt_node.sim.progress import Progress, part_of, run_with_progress
from ebt_node.sim.routers import ROUTERS
from ebt_node.sim.settings import MAX_NODES, option
from ebt_node.sim.tally import Tally
from ebt_node.sim.trace import labelled, open_trace

ATTACKS = ("cold-boot", "covert")
_DEGREES = ("d=8", "d_low=6", "d_high=12", "d_score=6", "d_lazy=12")
_SETTLE_SECONDS = 5
# In a cold boot, the Sybils hold their links this long before the honest nodes find each other.
_HEAD_START_SECONDS = 1
_REGRAFT_SECONDS = 60
_GRAFT = Rpc(control=Control(graft=[Graft(TOPIC)]))
_Shares = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class SybilSettings(LoadSettings):
    """Attack gossipsub 1.0 and 1.1 with Sybils that join meshes and relay nothing."""

    attack: str = option("cold-boot", "Silent from the start, or only after warm-up.", ATTACKS)
    sybils: int = option(4, "How many Sybils there are for each honest node.")
    sybil_connect: int = option(100, "How many honest nodes each Sybil dials.")
    nodes: int = option(100, "How many honest nodes there are.")
    connect: int = option(20, "How many honest peers each honest node dials.")
    messages: int = option(60, "How many messages are counted.")
    delay: float = option(0.5, "Seconds between messages.")
    warmup: int = option(40, "Messages that covert Sybils relay before they turn.")
    linger: float = option(20.0, "Seconds that the run goes on after the last message.")
    min_latency: float = option(0.045, "The shortest one-way delay, in seconds.")
    max_latency: float = option(0.055, "The longest one-way delay, in seconds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "attack", ATTACKS)
        check_range(self, "sybils", "sybil_connect", low=0)
        check_size("nodes × sybils", self.nodes * self.sybils, MAX_NODES)
        links = self.nodes * self.sybils * min(self.sybil_connect, self.nodes)
        check_size("nodes × sybils × sybil_connect", links, MAX_LINKS)
        for changes in self.versions().values():
            ROUTERS["gossipsub"].configure(changes)

    def versions(self) -> dict[str, tuple[str, ...]]:
        """The routers' parameters in each run."""
        # A peer in the mesh should bring one message in ten, and one at the least.
        quota = min(100, max(1, 1 / max(self.delay, 0.01)))
        variants = {
            "1.0": ("version=1.0",),
            "1.1": ("version=1.1",),
            "1.1+quota": ("version=1.1", f"scoring.default_topic.quota={quota}"),
        }
        return {name: (*_DEGREES, *own, *self.set) for name, own in variants.items()}


class Sybil:
    """Grafts every peer, and again after each backoff. Until `turn` it relays like anyone."""

    def __init__(self, network: Network, turn: float) -> None:
        self._network = network
        self._turn = turn
        self._mesh: dict[int, None] = {}
        self._seen: set[bytes] = set()
        self.node = self._network.add(self)

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        self._network.send(self.node, peer, Rpc([Subscription(TOPIC)]))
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
        self._network.send(self.node, peer, _GRAFT)

    def _relay(self, message: TopicMessage, sender: int) -> None:
        if message.data not in self._seen:
            self._seen.add(message.data)
            peers = [peer for peer in self._mesh if peer != sender]
            self._network.send_all(self.node, peers, Rpc(messages=[message]))


def run_sybil(settings: SybilSettings, progress: Progress) -> dict[str, Any]:
    versions = settings.versions()
    tallies, results = {}, {}
    for index, name in enumerate(versions):
        tallies[name], shares = _simulate(settings, name, part_of(progress, index, len(versions)))
        results[name] = tallies[name].results() | {"sybil_share_of_meshes": shares}
    sybils = settings.nodes * settings.sybils
    if settings.plot:
        title = f"{settings.attack} attack: {settings.nodes:,} honest nodes, {sybils:,} Sybils"
        plot_broadcasts(settings.plot, title, tallies)
    return {"attack": settings.attack, **heading(settings), "sybils": sybils, "versions": results}


def _simulate(settings: SybilSettings, version: str, progress: Progress) -> tuple[Tally, _Shares]:
    kind = ROUTERS["gossipsub"]
    path = settings.trace and labelled(settings.trace, version)
    with open_trace(path, kind.describe) as trace:
        changes = settings.versions()[version]
        cluster = Cluster(settings.network(trace), kind, changes, settings.connect)
        clock, shares = cluster.network.clock, {}

        def measure(moment: str) -> None:
            shares[moment] = _sybil_share(cluster)

        first, last = _schedule(settings, cluster)
        clock.at(first, measure, "first")
        clock.at(last, measure, "last")
        run_with_progress(clock, last + settings.linger, progress)
    return cluster.tally, shares


def _sybil_share(cluster: Cluster) -> float:
    """How far the attack has got: the share of honest nodes' mesh links that lead to Sybils."""
    honest = cluster.members
    peers = [peer for member in honest.values() for peer in member.router.links(TOPIC).eager]
    return round(sum(peer not in honest for peer in peers) / (len(peers) or 1), 3)


def _schedule(settings: SybilSettings, cluster: Cluster) -> tuple[float, float]:
    """Returns the times of the first and the last message that count."""
    network, clock = cluster.network, cluster.network.clock
    random, honest = network.random("script"), range(settings.nodes)
    covert = settings.attack == "covert"
    warmup = settings.warmup if covert else 0
    turn = _SETTLE_SECONDS + warmup * settings.delay
    cluster.tally.counted = honest
    for _ in honest:
        member = cluster.add()
        member.router.subscribe(TOPIC, 0)
        member.flush()
        clock.at(0 if covert else _HEAD_START_SECONDS, cluster.join, member)
    for _ in range(settings.nodes * settings.sybils):
        sybil = Sybil(network, turn if covert else 0)
        for peer in random.sample(honest, min(settings.sybil_connect, settings.nodes)):
            network.dial(sybil.node, peer)
    clock.at(turn, cluster.tally.sent.clear)
    for index in range(-warmup, settings.messages):
        name = f"m{index + 1}" if index >= 0 else f"w{warmup + index + 1}"
        publishers = [random.choice(honest)]
        clock.at(turn + index * settings.delay, cluster.publish, name, publishers, index >= 0)
    return turn, turn + (settings.messages - 1) * settings.delay
