"""The `schedules` scenario: many small EBT networks, each put through its own random faults."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from ebt_node.checks import check_range
from ebt_node.errors import EbtError, InvalidInputError
from ebt_node.replication.settings import Settings
from ebt_node.sim.network import Network
from ebt_node.sim.progress import Progress
from ebt_node.sim.replica import Disk, Replica, author_of
from ebt_node.sim.replicas import Replicas, describe
from ebt_node.sim.settings import option
from ebt_node.sim.trace import Trace, open_trace

MAX_RUNS = 1_000_000
MAX_STEPS = 100_000
_FAILURES_SHOWN = 10
# Longer than any stall, and than the longest wait for a source that has stalled before.
_SETTLE_SECONDS = 120
_QUIET_SECONDS = 60
_SIGNS = ("publish", "block")
_LOG = "0/log"
# How often each kind of step is taken.
_WEIGHTS = {
    "publish": 20,
    "follow": 12,
    "unfollow": 5,
    "block": 4,
    "dial": 14,
    "hang_up": 3,
    "cut": 3,
    "partition": 1,
    "heal": 2,
    "crash": 3,
    "stall": 3,
    "back_up": 3,
    "roll_back": 2,
    "lose": 2,
    "copy": 2,
    "trim": 5,
    "widen": 3,
    "fill_disk": 1,
}


@dataclass(frozen=True, kw_only=True)
class SchedulesSettings:
    """Put small EBT networks through random faults; check that each converges and leaks nothing."""

    seed: int = option(1, "The first schedule's seed. Each one after it takes the next.")
    runs: int = option(100, "How many schedules.")
    steps: int = option(120, "How many actions and faults each has.")
    trace: Path | None = option(None, "Write every event of one run to this file.")  # noqa: RUF009

    def __post_init__(self) -> None:
        check_range(self, "runs", low=1, high=MAX_RUNS)
        check_range(self, "steps", low=1, high=MAX_STEPS)
        if self.trace and self.runs > 1:
            raise InvalidInputError(f"a trace holds one run, not {self.runs:,}; set runs to 1")


def run_schedules(settings: SchedulesSettings, progress: Progress) -> dict[str, Any]:
    failures, steps, delivered, backfills, leaks = {}, Counter[str](), 0, 0, 0
    for index, seed in enumerate(range(settings.seed, settings.seed + settings.runs)):
        with open_trace(settings.trace, describe) as trace:
            schedule = _Schedule(seed, trace)
            if fault := schedule.run(settings.steps):
                failures[seed] = fault
        steps += schedule.taken
        delivered += schedule.replicas.counts["delivered"]
        backfills += schedule.replicas.counts["backfills"]
        leaks += len(schedule.replicas.leaks)
        progress((index + 1) / settings.runs)
    return {
        "runs": settings.runs,
        "passed": settings.runs - len(failures),
        "leaks": leaks,
        "delivered": delivered,
        "backfills": backfills,
        "steps": {kind: steps[kind] for kind in _WEIGHTS},
        "failed": {f"seed {seed}": failures[seed] for seed in list(failures)[:_FAILURES_SHOWN]},
    }


def check_schedules(results: dict[str, Any]) -> None:
    if failed := results["runs"] - results["passed"]:
        raise EbtError(
            f"{failed:,} of {results['runs']:,} schedules failed; to replay the first, add"
            f" `--{next(iter(results['failed']))} --runs 1 --trace FILE`"
        )


class _Network(Network):
    """A network in which a stalled node accepts no dial, as a frozen process would not."""

    def __init__(self, seed: int, trace: Trace | None) -> None:
        super().__init__(seed, loss=0.01, retransmit=True, trace=trace)
        self._thaws: dict[int, float] = {}

    def stall(self, node: int, seconds: float) -> None:
        self._thaws[node] = self.clock.now + seconds
        super().stall(node, seconds)

    def is_stalled(self, node: int) -> bool:
        return self.clock.now <= self._thaws.get(node, -1)

    def connect(self, node: int, peer: int) -> bool:
        return not (self.is_stalled(node) or self.is_stalled(peer)) and super().connect(node, peer)


class _Schedule:
    """One small network, and the random steps that it is put through."""

    def __init__(self, seed: int, trace: Trace | None) -> None:
        self._network = network = _Network(seed, trace)
        self._random = random = network.random("schedule")
        self.replicas = replicas = Replicas(
            network, Settings(notes_per_frame=random.choice((1, 3, 4096)))
        )
        self.taken: Counter[str] = Counter()
        names = [str(node) for node in range(random.randint(2, 8))]
        replicas.classic = {name for name in names[1:] if random.random() < 0.15}
        # No digest guards a classic link, so it recovers from a rollback only by a whole clock.
        replicas.classic_skips_nothing = True
        replicas.leaves = set(network.random("leaves").sample(names, len(names) // 2))
        self._authors = names[: random.randint(1, 5)]
        self._feeds = [*self._authors, _LOG]
        self._pairs = [pair for pair in combinations(range(len(names)), 2) if random.random() < 0.6]
        self._pairs = self._pairs or [(0, 1)]
        for name in names:
            disk = Disk(is_relay=name != author_of(_LOG) and random.random() < 0.4)
            replicas.add(name, disk).follow(
                *(feed for feed in self._feeds if random.random() < 0.6)
            )
        self._backups = {name: deepcopy(replicas.by_name[name].disk) for name in names}
        # The longest that each feed has been. Nobody signs below it, which would be a fork.
        self._signed: Counter[str] = Counter()

    def run(self, steps: int) -> str | None:
        """The first thing that is wrong at the end, if any."""
        network, replicas, random = self._network, self.replicas, self._random
        self._connect_all()
        for kind in random.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=steps):
            network.clock.run(random.choice((0, 0.001, 0.03, 0.3, 2)) * random.random())
            replica = replicas.by_name[
                random.choice(self._authors if kind in _SIGNS else replicas.names)
            ]
            if not network.is_stalled(replica.node):
                self.taken[kind] += 1
                getattr(self, f"_{kind}")(replica)
        network.heal()
        network.clock.run(_SETTLE_SECONDS)
        for replica in replicas.by_name.values():
            if replica.ebt.fetching.paused:
                replica.set_disk_full(False)
        self._connect_all()
        network.clock.run(_SETTLE_SECONDS)
        frames = replicas.counts["frames"]
        network.clock.run(_QUIET_SECONDS)
        if replicas.counts["frames"] > frames:
            return "the network never comes to rest"
        return next(replicas.faults(), None)

    def _connect_all(self) -> None:
        for pair in self._pairs:
            self._network.dial(*self._random.sample(pair, 2))

    def _say(self, replica: Replica, text: str) -> None:
        self._network.note(replica.node, text)

    def _may_sign(self, replica: Replica, feed: str) -> bool:
        return replica.disk.head(feed).sequence == self._signed[feed]

    def _publish(self, replica: Replica) -> None:
        feed = self._random.choice([f for f in self._feeds if author_of(f) == replica.name])
        if self._may_sign(replica, feed):
            self._signed[feed] += self._random.choice((1, 1, 2, 35))
            self._say(replica, f"publishes {feed} up to {self._signed[feed]}")
            replica.hold(feed, self._signed[feed], first=replica.disk.head(feed).first)

    def _block(self, replica: Replica) -> None:
        name, replicas = replica.name, self.replicas
        blocked = [
            peer for peer in replicas.names if replicas.knows_block(replica.disk, name, peer)
        ]
        peer = self._random.choice([*blocked * 3, *(p for p in replicas.names if p != name)])
        if self._may_sign(replica, name):
            self._signed[name] += 1
            self._say(replica, f"{'unblocks' if peer in blocked else 'blocks'} {peer}")
            replica.block(peer, peer not in blocked)

    def _follow(self, replica: Replica) -> None:
        feed = self._random.choice(self._feeds)
        keep = self._random.choice((0, 3, 20)) if author_of(feed) not in (feed, replica.name) else 0
        self._say(replica, f"follows {feed}{f', keeping {keep}' if keep else ''}")
        replica.follow(feed, keep=keep)

    def _unfollow(self, replica: Replica) -> None:
        if (feed := self._random.choice(self._feeds)) != replica.name:
            self._say(replica, f"unfollows {feed}")
            replica.unfollow(feed)

    def _dial(self, replica: Replica) -> None:
        for pair in self._pairs:
            if replica.node in pair:
                self._network.dial(replica.node, sum(pair) - replica.node)

    def _hang_up(self, replica: Replica) -> None:
        if peers := list(self._network.peers(replica.node)):
            self._network.hang_up(replica.node, self._random.choice(peers))

    def _cut(self, replica: Replica) -> None:
        if peers := list(self._network.peers(replica.node)):
            self._network.cut(replica.node, self._random.choice(peers))

    def _partition(self, replica: Replica) -> None:
        nodes = range(len(self._network))
        self._network.partition(self._random.sample(nodes, len(nodes) // 2))

    def _heal(self, replica: Replica) -> None:
        self._network.heal()
        self._connect_all()

    def _crash(self, replica: Replica) -> None:
        self._dial(self.replicas.restart(replica.name))

    def _stall(self, replica: Replica) -> None:
        self._network.stall(replica.node, round(self._random.uniform(0.1, 8), 1))

    def _back_up(self, replica: Replica) -> None:
        replica.save_clocks()
        self._backups[replica.name] = deepcopy(replica.disk)

    def _roll_back(self, replica: Replica) -> None:
        self._say(replica, "goes back to its backup")
        self._dial(self.replicas.restart(replica.name, deepcopy(self._backups[replica.name])))

    def _lose(self, replica: Replica) -> None:
        """A repair cuts a feed short."""
        head = replica.disk.head(feed := self._random.choice(self._feeds))
        if head.first == 1:
            sequence = self._random.randint(0, head.sequence)
            self._say(replica, f"cuts {feed} to {sequence}")
            replica.hold(feed, sequence)

    def _copy(self, replica: Replica) -> None:
        """An archive brings in some of a feed."""
        head = replica.disk.head(feed := self._random.choice(self._feeds))
        if head.first == 1:
            sequence = self._random.randint(head.sequence, self._signed[feed])
            self._say(replica, f"imports {feed} up to {sequence}")
            replica.hold(feed, sequence)

    def _trim(self, replica: Replica) -> None:
        """Mostly the log's author frees its disk, and at times a peer that is short of room."""
        author = self.replicas.by_name[author_of(_LOG)]
        if self._random.random() < 0.7 and not self._network.is_stalled(author.node):
            replica = author
        head = replica.disk.head(_LOG)
        end = head.sequence + 1
        before = self._random.choice((end, self._random.randint(head.first, end)))
        self._say(replica, f"trims {_LOG} before {before}")
        replica.trim(_LOG, before)

    def _widen(self, replica: Replica) -> None:
        """It wants more of the log's past, which calls for a backfill."""
        if replica.name != author_of(_LOG):
            keep = replica.disk.wanted.get(_LOG, 0) * self._random.choice((0, 4))
            self._say(replica, f"follows {_LOG}{f', keeping {keep}' if keep else ''}")
            replica.follow(_LOG, keep=keep)

    def _fill_disk(self, replica: Replica) -> None:
        full = not replica.ebt.fetching.paused
        self._say(replica, "has a full disk" if full else "has room again")
        replica.set_disk_full(full)
