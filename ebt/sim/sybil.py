"""The `sybil` scenario: gossipsub and episub among nodes that take places and relay nothing.

The network follows Protocol Labs' evaluation of gossipsub 1.1, with fewer nodes and messages. The
routers have their defaults. That evaluation's degrees are `--set d=8 --set d_low=6 --set d_score=6
--set d_lazy=12`.
"""

from dataclasses import dataclass, replace
from typing import Any

from ebt_node.checks import check_choice, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.sim.attackers import EpisubSybil, GossipsubSybil
from ebt_node.sim.broadcast import LoadSettings, heading
from ebt_node.sim.cluster import TOPIC, Cluster, RouterKind, dial_random_peers
from ebt_node.sim.limits import MAX_LINKS, MAX_NODES, check_size
from ebt_node.sim.plots import plot_broadcasts
from ebt_node.sim.progress import Progress, part_of, run_with_progress
from ebt_node.sim.routers import ROUTERS
from ebt_node.sim.settings import option
from ebt_node.sim.tally import Tally, latency_summary
from ebt_node.sim.trace import labelled, open_trace

ATTACKS = ("cold-boot", "covert")
VERSIONS = ("1.0", "1.1", "1.1+quota", "episub")
_EPISUB_PREFIX = "episub."
_SETTLE_SECONDS = 5
# In a cold boot, the Sybils hold their links this long before the honest nodes find each other.
_HEAD_START_SECONDS = 1
_Shares = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class SybilSettings(LoadSettings):
    """Attack gossipsub and episub with Sybils that take places and relay nothing."""

    attack: str = option("cold-boot", "Silent from the start, or only after warm-up.", ATTACKS)
    versions: str = option(",".join(VERSIONS), "The routers to attack, with commas between.")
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
    set: tuple[str, ...] = option((), "Change a parameter: [episub.]NAME=VALUE. Repeatable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "attack", ATTACKS)
        check_range(self, "sybils", "sybil_connect", low=0)
        check_size("nodes × sybils", self.nodes * self.sybils, MAX_NODES)
        links = self.nodes * self.sybils * min(self.sybil_connect, self.nodes)
        check_size("nodes × sybils × sybil_connect", links, MAX_LINKS)
        for version in self.chosen():
            if version not in VERSIONS:
                raise InvalidInputError(
                    f"there is no version {version!r}; choose from {', '.join(VERSIONS)}"
                )
            _kind(version).configure(self.changes(version))

    def chosen(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.versions.split(",")))

    def changes(self, version: str) -> tuple[str, ...]:
        """The router's parameters in one run."""
        of_episub = [change for change in self.set if change.startswith(_EPISUB_PREFIX)]
        if version == "episub":
            return tuple(change.removeprefix(_EPISUB_PREFIX) for change in of_episub)
        # A peer in the mesh should bring one message in ten, and one at the least.
        quota = min(100, max(1, 1 / max(self.delay, 0.01)))
        variants = {
            "1.0": ("version=1.0",),
            "1.1": ("version=1.1",),
            "1.1+quota": ("version=1.1", f"scoring.default_topic.quota={quota}"),
        }
        return (*variants[version], *(change for change in self.set if change not in of_episub))


def _kind(version: str) -> RouterKind:
    """Every router's honest nodes have the same connections."""
    return replace(
        ROUTERS["episub" if version == "episub" else "gossipsub"], join=dial_random_peers
    )


def run_sybil(settings: SybilSettings, progress: Progress) -> dict[str, Any]:
    versions = settings.chosen()
    tallies, results = {}, {}
    for index, name in enumerate(versions):
        tallies[name], shares = _simulate(settings, name, part_of(progress, index, len(versions)))
        results[name] = tallies[name].results() | {
            "last_half_p99_ms": latency_summary(tallies[name].late_latencies)["p99"],
            "sybil_share_of_meshes": shares,
        }
    sybils = settings.nodes * settings.sybils
    if settings.plot:
        title = f"{settings.attack} attack: {settings.nodes:,} honest nodes, {sybils:,} Sybils"
        plot_broadcasts(settings.plot, title, tallies)
    return {"attack": settings.attack, **heading(settings), "sybils": sybils, "versions": results}


def _simulate(settings: SybilSettings, version: str, progress: Progress) -> tuple[Tally, _Shares]:
    kind = _kind(version)
    path = settings.trace and labelled(settings.trace, version)
    with open_trace(path, kind.describe) as trace:
        changes = settings.changes(version)
        cluster = Cluster(settings.network(trace), kind, changes, settings.connect, settings.size)
        clock, shares = cluster.network.clock, {}

        def measure(moment: str) -> None:
            shares[moment] = _sybil_share(cluster)

        first, last = _schedule(settings, version, cluster)
        clock.at(first, measure, "first")
        clock.at(last, measure, "last")
        run_with_progress(clock, last + settings.linger, progress)
    return cluster.tally, shares


def _sybil_share(cluster: Cluster) -> float:
    """How far the attack has got: the share of honest nodes' eager links that lead to Sybils."""
    honest = cluster.members
    peers = [peer for member in honest.values() for peer in member.router.links(TOPIC).eager]
    return round(sum(peer not in honest for peer in peers) / (len(peers) or 1), 3)


def _schedule(settings: SybilSettings, version: str, cluster: Cluster) -> tuple[float, float]:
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
    gang = range(len(honest), len(honest) * (1 + settings.sybils))
    silent_from = turn if covert else 0
    for _ in gang:
        sybil = (
            EpisubSybil(network, silent_from, gang)
            if version == "episub"
            else GossipsubSybil(network, silent_from)
        )
        for peer in random.sample(honest, min(settings.sybil_connect, settings.nodes)):
            network.dial(sybil.node, peer)
    clock.at(turn, cluster.tally.forget_traffic)
    cluster.tally.late_from = turn + settings.messages // 2 * settings.delay
    for index in range(-warmup, settings.messages):
        name = f"m{index + 1}" if index >= 0 else f"w{warmup + index + 1}"
        publishers = [random.choice(honest)]
        clock.at(turn + index * settings.delay, cluster.publish, name, publishers, index >= 0)
    return turn, turn + (settings.messages - 1) * settings.delay
