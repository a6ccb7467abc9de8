"""The `burst` scenario: every node publishes at the same instant, round after round."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ebt_node.checks import check_choice, check_range
from ebt_node.netproto.pubsub import MAX_DATA_BYTES
from ebt_node.sim.broadcast import SIZE_HELP
from ebt_node.sim.cluster import DEFAULT_SIZE, Cluster
from ebt_node.sim.limits import MAX_DELIVERIES, MAX_LINKS, MAX_NODE_SECONDS, MAX_SECONDS, check_size
from ebt_node.sim.plots import plot_broadcasts
from ebt_node.sim.progress import Progress, run_with_progress
from ebt_node.sim.routers import ROUTERS
from ebt_node.sim.settings import NetworkSettings, option
from ebt_node.sim.tally import Tally
from ebt_node.sim.trace import open_trace


@dataclass(frozen=True, kw_only=True)
class BurstSettings(NetworkSettings):
    """Let all nodes publish at once, which is the worst case for a tree."""

    router: str = option("episub", "The protocol.", ROUTERS)
    rounds: int = option(5, "How many times every node publishes.")
    size: int = option(DEFAULT_SIZE, SIZE_HELP)
    delay: float = option(5.0, "Seconds that a round lasts.")
    connect: int = option(10, "How many random peers a node dials. Episub picks its own.")
    set: tuple[str, ...] = option((), "Change a router parameter: NAME=VALUE. Repeatable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "router", ROUTERS)
        check_range(self, "rounds", "connect", low=1)
        check_range(self, "size", low=0, high=MAX_DATA_BYTES)
        check_range(self, "delay", low=0, high=MAX_SECONDS)
        check_size("nodes × nodes × rounds", self.nodes**2 * self.rounds, MAX_DELIVERIES)
        check_size("nodes × connect", self.nodes * min(self.connect, self.nodes), MAX_LINKS)
        seconds = self.nodes * self.rounds * self.delay
        check_size("nodes × rounds × delay", seconds, MAX_NODE_SECONDS)
        ROUTERS[self.router].configure(self.set)


class _RoundTally(Tally):
    def longest_paths(self, round_size: int) -> list[int]:
        """For each round, the most hops that any of its messages took."""
        hops = [spread.last_hop for spread in self._spreads.values()]
        return [max(hops[start : start + round_size]) for start in range(0, len(hops), round_size)]


def run_burst(settings: BurstSettings, progress: Progress) -> dict[str, Any]:
    kind, nodes = ROUTERS[settings.router], range(settings.nodes)
    with open_trace(settings.trace, kind.describe) as trace:
        network = settings.network(trace)
        cluster = Cluster(network, kind, settings.set, settings.connect, settings.size)
        cluster.tally = tally = _RoundTally(network, kind.contents)
        tally.counted = nodes
        clock, start = network.clock, kind.join_seconds + kind.settle_seconds
        for node in nodes:
            clock.at(kind.join_seconds * node / settings.nodes, cluster.join, cluster.add())
        for index in range(settings.rounds):
            time = start + index * settings.delay
            for node in nodes:
                clock.at(time, cluster.publish, f"m{index + 1}.{node}", [node])
        run_with_progress(clock, start + settings.rounds * settings.delay, progress)
    if settings.plot:
        title = f"{settings.nodes:,} nodes that all publish at once, seed {settings.seed}"
        plot_broadcasts(settings.plot, title, {settings.router: tally})
    return {
        "router": settings.router,
        "seed": settings.seed,
        "nodes": settings.nodes,
        "rounds": settings.rounds,
        **tally.results(),
        "last_hop_of_round": round(fmean(tally.longest_paths(settings.nodes)), 2),
    }
