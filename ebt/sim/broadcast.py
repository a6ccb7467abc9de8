"""The `broadcast` and `compare` scenarios: messages on one topic, through a network with faults."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ebt_node.checks import check_choice, check_order, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import MAX_DATA_BYTES
from ebt_node.sim.cluster import DEFAULT_SIZE, Cluster
from ebt_node.sim.faults import choose_behind_nat, describe_faults
from ebt_node.sim.limits import (
    MAX_DELIVERIES,
    MAX_LINKS,
    MAX_MESSAGES,
    MAX_NODE_SECONDS,
    MAX_SECONDS,
    check_size,
)
from ebt_node.sim.plots import plot_broadcasts
from ebt_node.sim.progress import Progress, part_of, run_with_progress
from ebt_node.sim.routers import ROUTERS
from ebt_node.sim.settings import NetworkSettings, option
from ebt_node.sim.tally import Tally
from ebt_node.sim.trace import labelled, open_trace

SIZE_HELP = f"Bytes of data in each message, at most {MAX_DATA_BYTES:,}."
_DEFAULT_FANOUT = 5
# Lets the warm-up's last message arrive before the counts begin.
_DRAIN_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class LoadSettings(NetworkSettings):
    messages: int = option(10, "How many messages are counted.")
    size: int = option(DEFAULT_SIZE, SIZE_HELP)
    delay: float = option(1.0, "Seconds between messages.")
    connect: int = option(10, "How many random peers a node dials. Episub picks its own.")
    linger: float = option(10.0, "Seconds that the run goes on after the last message.")
    warmup: int = option(0, "Messages sent first, and left out of the counts.")
    set: tuple[str, ...] = option((), "Change a router parameter: NAME=VALUE. Repeatable.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "messages", low=1, high=MAX_MESSAGES)
        check_range(self, "size", low=0, high=MAX_DATA_BYTES)
        check_range(self, "warmup", low=0, high=MAX_MESSAGES)
        check_range(self, "connect", low=1)
        check_range(self, "delay", "linger", low=0, high=MAX_SECONDS)
        messages = self.messages + self.warmup
        check_size("nodes × messages", self.nodes * messages, MAX_DELIVERIES)
        check_size("nodes × connect", self.nodes * min(self.connect, self.nodes), MAX_LINKS)
        check_size("nodes × messages × delay", self.nodes * messages * self.delay, MAX_NODE_SECONDS)


@dataclass(frozen=True, kw_only=True)
class _FaultSettings(LoadSettings):
    fanout: int | None = option(None, "How many nodes publish each message.  [default: 5]")
    sources: int | None = option(None, "Publish only from this many fixed nodes, which never fail.")
    fail: float = option(0.0, "The share of the other nodes that crash at once, after warm-up.")
    churn: float = option(0.0, "The share of the other nodes that are replaced during the run.")
    nat: float = option(0.0, "The share of nodes that cannot be dialled.")
    partition: float = option(0.0, "The share of nodes that are cut off after warm-up.")
    partition_seconds: float = option(3.0, "How long the partition lasts.")
    settle: float | None = option(None, "Seconds from the last join to the first message.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "fail", "churn", "nat", "partition", low=0, high=1)
        check_range(self, "partition_seconds", low=0, high=MAX_SECONDS)
        if self.settle is not None:
            check_range(self, "settle", low=0, high=MAX_SECONDS)
        for name in ("fanout", "sources"):
            if getattr(self, name) is not None:
                check_range(self, name, low=1)
                check_order(self, name, "nodes")
        if self.fail + self.churn > 1 or self.failing + self.churning >= self.nodes:
            raise InvalidInputError(
                f"fail ({self.fail:g}) and churn ({self.churn:g}) leave no node; lower them"
            )

    @property
    def failing(self) -> int:
        return round(self.fail * (self.nodes - (self.sources or 0)))

    @property
    def churning(self) -> int:
        return round(self.churn * (self.nodes - (self.sources or 0)))


@dataclass(frozen=True, kw_only=True)
class BroadcastSettings(_FaultSettings):
    """Publish messages on one topic, and count what reaches whom at what cost."""

    router: str = option("gossipsub", "The protocol.", ROUTERS)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "router", ROUTERS)
        ROUTERS[self.router].configure(self.set)


@dataclass(frozen=True, kw_only=True)
class CompareSettings(_FaultSettings):
    """Run the same broadcast with several routers, side by side."""

    routers: str = option(",".join(ROUTERS), "The protocols, with commas between.")
    set: tuple[str, ...] = option((), "Change a parameter: ROUTER.NAME=VALUE. Repeatable.")

    def runs(self) -> list[BroadcastSettings]:
        names = list(dict.fromkeys(name.strip() for name in self.routers.split(",")))
        changes: dict[str, list[str]] = {name: [] for name in names}
        for change in self.set:
            router, _, rest = change.partition(".")
            if router not in changes:
                raise InvalidInputError(f"cannot set {change!r}; write it as ROUTER.NAME=VALUE")
            changes[router].append(rest)
        shared = {item.name: getattr(self, item.name) for item in fields(_FaultSettings)}
        del shared["set"]
        return [
            BroadcastSettings(router=name, set=tuple(changes[name]), **shared) for name in names
        ]


def run_broadcast(settings: BroadcastSettings, progress: Progress) -> dict[str, Any]:
    tally = simulate(settings, progress)
    if settings.plot:
        plot_broadcasts(settings.plot, _title(settings), {settings.router: tally})
    return {"router": settings.router} | heading(settings) | tally.results()


def run_compare(settings: CompareSettings, progress: Progress) -> dict[str, Any]:
    runs = settings.runs()
    tallies = {}
    for index, run in enumerate(runs):
        if run.trace:
            run = replace(run, trace=labelled(run.trace, run.router))
        tallies[run.router] = simulate(run, part_of(progress, index, len(runs)))
    if settings.plot:
        plot_broadcasts(settings.plot, _title(settings), tallies)
    return heading(settings) | {"routers": {name: t.results() for name, t in tallies.items()}}


def heading(settings: LoadSettings) -> dict[str, Any]:
    return {"seed": settings.seed, "nodes": settings.nodes, "messages": settings.messages}


def simulate(settings: BroadcastSettings, progress: Progress) -> Tally:
    kind = ROUTERS[settings.router]
    with open_trace(settings.trace, kind.describe) as trace:
        network = settings.network(trace)
        cluster = Cluster(network, kind, settings.set, settings.connect, settings.size)
        seconds = Script(settings, cluster).schedule()
        run_with_progress(network.clock, seconds, progress)
    return cluster.tally


class Script:
    """Gives the nodes their roles, and puts all that happens to them on the clock."""

    def __init__(self, settings: BroadcastSettings, cluster: Cluster) -> None:
        self._cluster = cluster
        self._network = cluster.network
        self._random = cluster.network.random("script")
        self._order = self._random.sample(range(settings.nodes), settings.nodes)
        self.faults_begin = 0.0  # Known once scheduled.
        self.cast(settings)

    def cast(self, settings: BroadcastSettings) -> None:
        """Choose who fails and who leaves.

        With fixed `sources`, nothing before `faults_begin` depends on `fail` or `churn`. So runs
        that differ only in those can share a warm-up, and be cast again at its end.
        """
        self._settings = settings
        sources, others = self._order[: settings.sources or 0], self._order[settings.sources or 0 :]
        self._failing, others = others[: settings.failing], others[settings.failing :]
        self._leaving, others = others[: settings.churning], others[settings.churning :]
        self._publishers = sources or others
        self._cluster.tally.counted = frozenset(sources + others)

    def schedule(self) -> float:
        """Returns the length of the run."""
        settings, cluster, clock = self._settings, self._cluster, self._network.clock
        hidden = choose_behind_nat(self._random, settings.nodes, settings.nat)
        for node in range(settings.nodes):
            time = cluster.kind.join_seconds * node / settings.nodes
            clock.at(time, cluster.join, cluster.add(node in hidden))
        settle = cluster.kind.settle_seconds if settings.settle is None else settings.settle
        start = cluster.kind.join_seconds + settle
        if settings.warmup:
            # On narrow lines the last of them needs as long as any other.
            drain = max(_DRAIN_SECONDS, settings.delay if settings.bandwidth else 0)
            start = self._schedule_messages("w", settings.warmup, start) + drain
            clock.at(start, cluster.tally.forget_traffic)
        self.faults_begin = start
        clock.at(start, self._begin_faults)
        return self._schedule_messages("m", settings.messages, start) + settings.linger

    def _schedule_messages(self, prefix: str, count: int, start: float) -> float:
        """Returns the time of the last."""
        settings, publish = self._settings, self._cluster.publish
        fanout = min(settings.fanout or _DEFAULT_FANOUT, len(self._publishers))
        for index in range(count):
            time = start + index * settings.delay
            publishers = self._random.sample(self._publishers, fanout)
            self._network.clock.at(time, publish, f"{prefix}{index + 1}", publishers, prefix == "m")
        return time

    def _begin_faults(self) -> None:
        settings, network = self._settings, self._network
        for node in self._failing:
            network.crash(node)
        network.churn(self._leaving, settings.messages * settings.delay, self._add_newcomer)
        if settings.partition:
            living = network.living()
            self._partition(self._random.sample(living, round(settings.partition * len(living))))

    def _add_newcomer(self) -> None:
        self._cluster.join(self._cluster.add(self._random.random() < self._settings.nat))

    def _partition(self, nodes: Sequence[int]) -> None:
        settings, network, inside = self._settings, self._network, set(nodes)
        network.clock.after(settings.partition_seconds, network.heal)
        # A node dials again only once it has noticed that the old link is dead.
        noticed = settings.detection + settings.max_latency + 0.001
        for node in network.living():
            lost = [peer for peer in network.peers(node) if (peer in inside) != (node in inside)]
            if lost:
                delay = max(settings.partition_seconds, noticed)
                network.clock.after(delay, self._cluster.rejoin, node, lost)
        network.partition(nodes)


def _title(settings: _FaultSettings) -> str:
    parts = [f"{settings.nodes:,} nodes", f"{settings.messages:,} messages"]
    if settings.bandwidth:
        parts.append(f"{settings.size:,} bytes at {settings.bandwidth:,} a second")
    parts += [*describe_faults(settings), f"{settings.latency} latency", f"seed {settings.seed}"]
    return ", ".join(parts)
