"""The `replication` scenario: authors append to feeds that every node of a network follows."""

from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebt_node.checks import check_order, check_range
from ebt_node.replication.settings import Settings
from ebt_node.sim.limits import MAX_DELIVERIES, MAX_LINKS, MAX_MESSAGES, MAX_SECONDS, check_size
from ebt_node.sim.network import Network
from ebt_node.sim.plots import COLOURS, panels
from ebt_node.sim.progress import Progress, run_with_progress
from ebt_node.sim.replicas import Replicas, describe
from ebt_node.sim.settings import NetworkSettings, option, tuned
from ebt_node.sim.tally import latency_summary
from ebt_node.sim.trace import open_trace
from ebt_node.storage.formats.logs import MAX_BLOCK_BYTES

# The wait before the first message, and between the warm-up and the rest.
_PAUSE_SECONDS = 5
_SAMPLES = 200
_DEFAULT_FEEDS = 20


@dataclass(frozen=True, kw_only=True)
class ReplicationSettings(NetworkSettings):
    """Replicate feeds by EBT, and count what it costs."""

    feeds: int | None = option(None, "How many nodes are authors, followed by all.  [default: 20]")
    messages: int = option(200, "How many messages are counted, dealt to the feeds in turn.")
    size: int = option(500, "The bytes of each message, its signature included.")
    delay: float = option(0.1, "Seconds between messages.")
    connect: int = option(3, "How many random peers a node dials.")
    linger: float = option(20.0, "Seconds that the run goes on after the last message.")
    warmup: int = option(0, "Messages sent first, and left out of the counts.")
    fail: float = option(0.0, "The share of the other nodes that crash, half way through.")
    set: tuple[str, ...] = option((), "Change a setting of the replicator: NAME=VALUE. Repeatable.")
    retransmit: bool = option(True, "Lost frames come late, as over TCP. EBT needs that.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.feeds is not None:
            check_range(self, "feeds", low=1)
            check_order(self, "feeds", "nodes")
        check_range(self, "connect", low=1)
        check_range(self, "messages", low=1, high=MAX_MESSAGES)
        check_range(self, "size", low=1, high=MAX_BLOCK_BYTES)
        check_range(self, "warmup", low=0, high=MAX_MESSAGES)
        check_range(self, "delay", "linger", low=0, high=MAX_SECONDS)
        check_range(self, "fail", low=0, high=1)
        self.check_nothing_is_lost()
        links = self.nodes * min(self.connect, self.nodes)
        check_size("nodes × connect × feeds", links * self.authors, MAX_LINKS)
        messages = self.messages + self.warmup
        check_size("nodes × connect × messages", links * messages, MAX_DELIVERIES)
        tuned(Settings(), self.set)

    @property
    def authors(self) -> int:
        return self.feeds or min(_DEFAULT_FEEDS, self.nodes)


class _TimedReplicas(Replicas):
    """Replicas that record how long each message takes to reach each node."""

    def __init__(self, network: Network, settings: Settings, size: int) -> None:
        super().__init__(network, settings, size)
        # When each counted message was published.
        self.published: dict[tuple[str, int], float] = {}
        self.latencies = array("d")
        # The time, and the counts so far.
        self.samples: list[tuple[float, dict[str, int]]] = []
        self._duplicates_before = 0

    def on_stored(self, holder: str, feed: str, first: int, last: int) -> None:
        super().on_stored(holder, feed, first, last)
        times = (self.published.get((feed, sequence)) for sequence in range(first, last + 1))
        self.latencies.extend(self.network.clock.now - time for time in times if time is not None)

    def publish(self, author: str, counted: bool) -> None:
        replica = self.by_name[author]
        sequence = replica.disk.head(author).sequence + 1
        self.network.note(author, f"publishes {sequence}")
        if counted:
            self.published[author, sequence] = self.network.clock.now
        replica.publish()

    def start_counting(self) -> None:
        self.counts.clear()
        self.network.counters.clear()
        self._duplicates_before = self._duplicates()

    def totals(self) -> dict[str, int]:
        counts = {name: self.counts[name] for name in ("delivered", "notes", "frames")}
        duplicates = self._duplicates() - self._duplicates_before
        return counts | {"bytes": self.network.counters["bytes"], "duplicates": duplicates}

    def sample(self) -> None:
        self.samples.append((self.network.clock.now, self.totals()))

    def _duplicates(self) -> int:
        return sum(replica.ebt.fetching.duplicates for replica in self.by_name.values())


def run_replication(settings: ReplicationSettings, progress: Progress) -> dict[str, Any]:
    with open_trace(settings.trace, describe) as trace:
        replicas = _TimedReplicas(
            settings.network(trace), tuned(Settings(), settings.set), settings.size
        )
        authors = _populate(replicas, settings)
        run_with_progress(replicas.network.clock, _schedule(replicas, settings, authors), progress)
    if settings.plot:
        _plot(settings.plot, settings, replicas)
    living = [replicas.by_name[str(node)].disk for node in replicas.network.living()]
    missing = sum(
        replicas.by_name[feed].disk.head(feed).sequence - disk.head(feed).sequence
        for feed in authors
        for disk in living
    )
    totals = replicas.totals()
    return {
        "seed": settings.seed,
        "nodes": settings.nodes,
        "feeds": settings.authors,
        "messages": settings.messages,
        "converged": missing == 0,
        "missing": missing,
        **totals,
        "redundancy": round(totals["duplicates"] / max(1, totals["delivered"]), 4),
        "latency_ms": latency_summary(replicas.latencies),
    }


def _populate(replicas: Replicas, settings: ReplicationSettings) -> list[str]:
    """Returns the authors."""
    network, nodes = replicas.network, range(settings.nodes)
    random = network.random("topology")
    authors = [str(node) for node in random.sample(nodes, settings.authors)]
    for node in nodes:
        replicas.add(str(node)).follow(*authors)
    for node in nodes:
        # Its first peer is an older node, which makes the network one piece.
        older = [random.randrange(node)] if node else []
        others = random.sample(nodes, min(settings.connect + 1, settings.nodes))
        peers = dict.fromkeys(peer for peer in older + others if peer != node)
        for peer in list(peers)[: settings.connect]:
            network.connect(node, peer)
    return authors


def _schedule(replicas: _TimedReplicas, settings: ReplicationSettings, authors: list[str]) -> float:
    """Returns the length of the run."""
    network, clock = replicas.network, replicas.network.clock

    def deal(count: int, start: float, counted: bool) -> float:
        for index in range(count):
            author = authors[index % len(authors)]
            clock.at(start + index * settings.delay, replicas.publish, author, counted)
        return start + (count - 1) * settings.delay

    start: float = _PAUSE_SECONDS
    if settings.warmup:
        start = deal(settings.warmup, start, False) + _PAUSE_SECONDS
        clock.at(start, replicas.start_counting)
    last = deal(settings.messages, start, True)
    others = sorted(set(range(settings.nodes)) - set(map(int, authors)))
    for node in network.random("failures").sample(others, round(settings.fail * len(others))):
        clock.at((start + last) / 2, network.crash, node)
    end = last + settings.linger
    for step in range(_SAMPLES + 1) if settings.plot else ():
        clock.at(start + (end - start) * step / _SAMPLES, replicas.sample)
    return end


def _plot(path: Path, settings: ReplicationSettings, replicas: _TimedReplicas) -> None:
    title = f"EBT: {settings.nodes:,} nodes, {settings.authors:,} feeds, seed {settings.seed}"
    with panels(path, title, 1, 2) as (traffic, speed):
        times = [time - replicas.samples[0][0] for time, _ in replicas.samples]
        for name, colour in zip(("delivered", "duplicates"), COLOURS, strict=False):
            counts = [totals[name] for _, totals in replicas.samples]
            traffic.plot(times, counts, color=colour, label=f"{name}: {counts[-1]:,}")
        traffic.set(title="Messages received", xlabel="seconds since the first", ylabel="in all")
        traffic.legend(frameon=False)
        speed.hist([1000 * seconds for seconds in replicas.latencies], bins=50, color=COLOURS[0])
        speed.set(title="How fast they spread", xlabel="ms until stored", ylabel="deliveries")
