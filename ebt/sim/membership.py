"""The `membership` scenario: a swarm forms through one address, meets faults, and heals."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ebt_node.checks import check_range
from ebt_node.errors import InvalidInputError
from ebt_node.membership.settings import MembershipSettings
from ebt_node.sim.census import Census
from ebt_node.sim.episub import EPISUB, describe_frame
from ebt_node.sim.faults import choose_behind_nat, describe_faults
from ebt_node.sim.limits import MAX_LINKS, MAX_NODE_SECONDS, MAX_SECONDS, check_size
from ebt_node.sim.plots import COLOURS, panels
from ebt_node.sim.progress import Progress, run_with_progress
from ebt_node.sim.settings import NetworkSettings, option, tuned
from ebt_node.sim.swarm import Swarm
from ebt_node.sim.trace import open_trace

_MAX_SAMPLES = 120
_SAMPLE_SECONDS = 0.5
# The mean path is measured from this many nodes.
_PATH_STARTS = 20


@dataclass(frozen=True, kw_only=True)
class SwarmSettings(NetworkSettings):
    """Join a swarm through one node, damage it, and see how it heals."""

    settle: float = option(EPISUB.settle_seconds, "Seconds from the last join to the faults.")
    seconds: float = option(30.0, "How long the run goes on from there.")
    fail: float = option(0.0, "The share of nodes that crash at once.")
    churn: float = option(0.0, "The share of nodes that are replaced, in the first half.")
    nat: float = option(0.0, "The share of nodes that cannot be dialled.")
    partition: float = option(0.0, "The share of nodes that are cut off.")
    partition_seconds: float = option(3.0, "How long the partition lasts.")
    set: tuple[str, ...] = option((), "Change a membership parameter: NAME=VALUE. Repeatable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "fail", "churn", "nat", "partition", low=0, high=1)
        check_range(self, "settle", "seconds", "partition_seconds", low=0, high=MAX_SECONDS)
        if self.count(self.fail) + self.count(self.churn) >= self.nodes:
            raise InvalidInputError(
                f"fail ({self.fail:g}) and churn ({self.churn:g}) leave no node; lower them"
            )
        links = self.nodes * tuned(MembershipSettings(), self.set).active_size
        check_size("nodes × (random_links + near_links)", links, MAX_LINKS)
        length = self.settle + self.seconds
        check_size("nodes × (settle + seconds)", self.nodes * length, MAX_NODE_SECONDS)

    def count(self, share: float) -> int:
        return round(share * self.nodes)


class _Sample(NamedTuple):
    """The overlay's health at one moment."""

    seconds: float  # Since the faults began.
    connected: float  # The share of the living nodes that are in the largest component.
    dead: int


class _Run:
    """One swarm, with its faults and the samples taken of it."""

    def __init__(self, settings: SwarmSettings, swarm: Swarm) -> None:
        self.samples: list[_Sample] = []
        self.before = swarm.census()
        self._settings = settings
        self._swarm = swarm
        self._network = swarm.network
        self._random = swarm.network.random("script")

    def schedule(self) -> float:
        """Returns the length of the run."""
        settings, clock = self._settings, self._network.clock
        hidden = choose_behind_nat(self._random, settings.nodes, settings.nat)
        for node in range(settings.nodes):
            clock.at(EPISUB.join_seconds * node / settings.nodes, self._join, node in hidden)
        start = EPISUB.join_seconds + settings.settle
        clock.at(start, self._begin_faults)
        steps = max(1, min(_MAX_SAMPLES, ceil(settings.seconds / _SAMPLE_SECONDS)))
        for step in range(steps + 1):
            seconds = settings.seconds * (step / steps)
            clock.at(start + seconds, self._sample, seconds)
        return start + settings.seconds

    def _join(self, nat: bool) -> None:
        network, through = self._network, 0
        if len(network) and not network.is_alive(0):
            public = [node for node in network.living() if not network.is_behind_nat(node)]
            through = self._random.choice(public or [0])
        self._swarm.join(through, nat=nat)

    def _begin_faults(self) -> None:
        settings, network, random = self._settings, self._network, self._random
        self.before = self._swarm.census()
        failing = settings.count(settings.fail)
        victims = random.sample(range(settings.nodes), failing + settings.count(settings.churn))
        for node in victims[:failing]:
            network.crash(node)
        network.churn(
            victims[failing:],
            settings.seconds / 2,
            lambda: self._join(random.random() < settings.nat),
        )
        if settings.partition:
            living = network.living()
            network.partition(random.sample(living, round(settings.partition * len(living))))
            network.clock.after(settings.partition_seconds, network.heal)

    def _sample(self, seconds: float) -> None:
        census = self._swarm.census()
        connected = census.largest_component / len(census.links)
        self.samples.append(_Sample(seconds, connected, census.dead))

    def healed_after(self) -> float | None:
        """From when on the overlay stayed in one piece, with no dead neighbour."""
        healed = None
        for sample in reversed(self.samples):
            if sample.connected < 1 or sample.dead:
                break
            healed = round(sample.seconds, 2)
        return healed

    def describe(self, census: Census) -> dict[str, Any]:
        links, latency = census.links, self._network.latency
        delays = [latency(node, peer) for node in links for peer in links[node] if node < peer]
        starts = self._random.sample(list(links), min(_PATH_STARTS, len(links)))
        return {
            "nodes": len(links),
            "components": census.components,
            "largest_component": census.largest_component,
            "one_sided": census.one_sided,
            "dead": census.dead,
            "degree": {
                "min": min(census.degrees),
                "mean": round(fmean(map(len, links.values())), 2),
                "max": max(census.degrees),
            },
            "clustering": round(census.clustering(), 5),
            "mean_path": round(census.mean_path(starts), 2),
            "link_ms": round(1000 * fmean(delays), 1) if delays else None,
        }


def run_membership(settings: SwarmSettings, progress: Progress) -> dict[str, Any]:
    with open_trace(settings.trace, describe_frame) as trace:
        swarm = Swarm(settings.network(trace), tuned(MembershipSettings(), settings.set))
        run = _Run(settings, swarm)
        run_with_progress(swarm.network.clock, run.schedule(), progress)
    after = swarm.census()
    if settings.plot:
        _plot(settings.plot, settings, run, after)
    return {
        "seed": settings.seed,
        "nodes": settings.nodes,
        "healed_seconds": run.healed_after(),
        "before": run.describe(run.before),
        "after": run.describe(after),
        "dials": swarm.network.counters["dials"],
        "sent": dict(sorted(swarm.sent.items())),
        "bytes": swarm.network.counters["bytes"],
    }


def _plot(path: Path, settings: SwarmSettings, run: _Run, after: Census) -> None:
    faults = describe_faults(settings)
    title = ", ".join([f"{settings.nodes:,} nodes", *faults, f"seed {settings.seed}"])
    times = [sample.seconds for sample in run.samples]
    with panels(path, title, 1, 3) as (whole, dead, degrees):
        whole.plot(times, [100 * sample.connected for sample in run.samples], color=COLOURS[0])
        whole.set(title="Nodes in the largest component", ylabel="% of the living", ylim=(0, 103))
        dead.plot(times, [sample.dead for sample in run.samples], color=COLOURS[3])
        dead.set(title="Dead neighbours", ylabel="entries in active views")
        for axes in (whole, dead):
            axes.set_xlabel("seconds since the faults began")
        for side, (name, census) in enumerate((("before", run.before), ("after", after))):
            places = [degree - 0.2 + 0.4 * side for degree in census.degrees]
            shares = [100 * count / len(census.links) for count in census.degrees.values()]
            degrees.bar(places, shares, width=0.4, label=name, color=COLOURS[side])
        degrees.set(title="Neighbours of a node", xlabel="neighbours", ylabel="% of the living")
        degrees.locator_params(axis="x", integer=True)
        degrees.legend(frameon=False)
