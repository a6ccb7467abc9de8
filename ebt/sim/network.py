"""A model network of numbered nodes, for any protocol.

Links behave like TCP connections. Frames arrive in order, after the pair's latency. A hang-up
reaches the other end behind the frames sent before it. A crash, a cut or a partition is silent:
frames vanish, and each living end learns of it only after `detection` seconds.

A node with a bandwidth has a line of that rate each way. A frame passes its sender's, then
travels, and then passes its receiver's.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from random import Random
from typing import Any, Protocol

from ebt_node.sim.clock import Clock
from ebt_node.sim.latency import Latency, uniform
from ebt_node.sim.line import Line
from ebt_node.sim.trace import Trace

# TCP's shortest wait before it sends a lost segment again.
_RETRANSMISSION_SECONDS = 0.2


class Actor(Protocol):
    """A node's protocol logic. It acts by calling the network, which calls back later.

    Only `Network.connect` calls back at once, so actors use `dial`.
    """

    def link_up(self, peer: int, outbound: bool, now: float) -> None: ...

    def link_down(self, peer: int, now: float) -> None:
        """A link ended, whoever ended it, or a dial failed."""

    def receive(self, peer: int, frame: Any, now: float) -> None: ...

    def wake(self, now: float) -> None:
        """The time given to `wake_at` has come."""


@dataclass(slots=True, eq=False)
class _Host:
    """One life of a node: a restart makes a new one, so that nothing reaches it from before."""

    node: int
    actor: Actor
    nat: bool
    uplink: Line
    downlink: Line
    alive: bool = True
    side: int = 0  # Only nodes on the same side of the partitions reach each other.
    ends: dict[int, "_End"] = field(default_factory=dict)
    dialling: set[int] = field(default_factory=set)
    wake_time: float | None = None
    stalled_until: float = 0
    bytes_moved: int = 0  # In and out.
    backlog: list[Callable[[float], None]] | None = None  # What waits for a stall to end.


@dataclass(slots=True, eq=False)
class _End:
    """One end of a link. It stays in its host's table until the host learns that it is closed."""

    host: _Host
    peer: int
    latency: float
    is_narrow: bool  # Either node has a bandwidth.
    other: "_End" = field(init=False, repr=False)
    open: bool = True
    last_arrival: float = 0  # Nothing overtakes a frame that was sent again.


class Network:
    """Carries frames between actors in virtual time, and injects faults."""

    def __init__(
        self,
        seed: int = 0,
        latency: Latency | None = None,
        *,
        loss: float = 0,
        retransmit: bool = False,
        detection: float = 1,
        bandwidth: float | None = None,
        trace: Trace | None = None,
    ) -> None:
        """`loss` is the share of frames lost. With `retransmit` they come late instead.

        `bandwidth` is in bytes a second, for each node that is not given its own.
        """
        self.seed = seed
        self.clock = Clock()
        self.latency = latency or uniform(seed, 0.01, 0.15)
        self.loss = loss
        self.retransmit = retransmit
        self.detection = detection
        self.bandwidth = bandwidth
        self.trace = trace
        # frames, bytes, lost, dials, failed_dials, links, hangups, crashes
        self.counters: Counter[str] = Counter()
        self._hosts: list[_Host] = []
        self._losses = self.random("loss")
        self._sides = 0
        self._unlimited = Line(self.clock, inf)

    def random(self, purpose: object) -> Random:
        """A source that depends only on the seed and on the purpose's text."""
        return Random(f"{self.seed} {purpose}")

    def note(self, node: int | str, text: str) -> None:
        """Add a line to the trace, if there is one."""
        if self.trace:
            self.trace.write(self.clock.now, node, text)

    # Nodes.

    def __len__(self) -> int:
        """How many nodes were ever added, which is also the number of the next."""
        return len(self._hosts)

    def add(self, actor: Actor, nat: bool = False, bandwidth: float | None = None) -> int:
        """Start a node. One behind NAT can dial, and cannot be dialled."""
        rate = bandwidth or self.bandwidth
        uplink, downlink = (Line(self.clock, rate) if rate else self._unlimited for _ in range(2))
        self._hosts.append(_Host(len(self._hosts), actor, nat, uplink, downlink))
        return len(self._hosts) - 1

    def replace(self, node: int, actor: Actor) -> None:
        """Hand a node that has no links to another actor, and stop its timer."""
        self._hosts[node].actor, self._hosts[node].wake_time = actor, None

    def is_alive(self, node: int) -> bool:
        return self._hosts[node].alive

    def bytes_moved(self, node: int) -> int:
        """What has been sent by a node, or to it, since it started."""
        return self._hosts[node].bytes_moved

    def is_behind_nat(self, node: int) -> bool:
        return self._hosts[node].nat

    def living(self) -> list[int]:
        return [host.node for host in self._hosts if host.alive]

    def peers(self, node: int) -> Collection[int]:
        """Whom a node believes that it is linked to. The collection is live."""
        return self._hosts[node].ends.keys()

    def wake_at(self, node: int, time: float | None) -> None:
        """Set a node's one timer, in place of any that runs."""
        host = self._hosts[node]
        if time != host.wake_time:
            host.wake_time = time
            if time is not None:
                self.clock.at(time, self._wake, host, time)

    # Links.

    def connect(self, node: int, peer: int) -> bool:
        """Link two nodes at once, to set a scene. False if `node` cannot reach `peer`."""
        host, target = self._hosts[node], self._hosts[peer]
        if peer in host.ends and host.ends[peer].open and host.ends[peer].other.open:
            return True
        if target.nat or host is target or host.side != target.side:
            return False
        if not (host.alive and target.alive):
            return False
        for stale in (host.ends.get(peer), target.ends.get(node)):
            if stale:
                self._close(stale)
        latency = self.latency(node, peer)
        is_narrow = min(host.uplink.rate, target.uplink.rate) < inf
        near = host.ends[peer] = _End(host, peer, latency, is_narrow)
        far = target.ends[node] = _End(target, node, latency, is_narrow)
        near.other, far.other = far, near
        self.counters["links"] += 1
        self.note(node, f"links to {peer}")
        self._tell(host, partial(host.actor.link_up, peer, True))
        self._tell(target, partial(target.actor.link_up, node, False))
        return True

    def dial(self, node: int, peer: int) -> None:
        """Link after a round trip, or report `link_down`. Does nothing if linked or dialling."""
        host = self._hosts[node]
        if host.alive and peer not in host.ends and peer not in host.dialling:
            host.dialling.add(peer)
            self.counters["dials"] += 1
            self.clock.after(2 * self.latency(node, peer), self._answer, host, peer)

    def hang_up(self, node: int, peer: int) -> None:
        end = self._hosts[node].ends.pop(peer, None)
        if end is None:
            return
        self.counters["hangups"] += 1
        self.note(node, f"hangs up on {peer}")
        end.open = False
        self.clock.after(0, self._report_unlinked, end.host, peer)
        self._carry(end, 0, 0, partial(self._close, end.other))

    def send(self, node: int, peer: int, frame: object, size: int = 0) -> None:
        self.send_all(node, (peer,), frame, size)

    def send_all(self, node: int, peers: Iterable[int], frame: object, size: int = 0) -> None:
        """Send a frame of `size` bytes, which is not copied. Without a link it goes nowhere."""
        host, now, sent, at_once = self._hosts[node], self.clock.now, 0, 0
        schedule, arrive = self.clock.at, self._arrive
        for peer in peers:
            end = host.ends.get(peer)
            if end is None:
                continue
            sent += 1
            late = 0.0
            if self.loss and self._losses.random() < self.loss:
                self.counters["lost"] += 1
                if not self.retransmit:
                    self.note(node, f"loses a frame to {peer}")
                    at_once += size
                    continue
                late = _RETRANSMISSION_SECONDS + 2 * end.latency
            if late or end.is_narrow:
                self._carry(end, size, late, partial(arrive, end.other, frame))
            else:  # The same as `_carry`, and much quicker.
                time = now + end.latency
                at_once += size
                end.other.host.bytes_moved += size
                schedule(
                    time if time > end.last_arrival else end.last_arrival, arrive, end.other, frame
                )
        self.counters["frames"] += sent
        self.counters["bytes"] += at_once
        host.bytes_moved += at_once

    def when_sent(self, node: int, peer: int, action: Callable[[], object]) -> None:
        """Call `action` once all that was sent to `peer` has left, unless the link ends first."""
        if end := self._hosts[node].ends.get(peer):
            end.host.uplink.put(end, 0, lambda size, is_last: action())

    def queued_bytes(self, node: int, peer: int) -> int:
        """What waits at either line on its way to `peer`. TCP would hold both at the sender."""
        if (end := self._hosts[node].ends.get(peer)) is None:
            return 0
        return end.host.uplink.queued_bytes(end) + end.other.host.downlink.queued_bytes(end)

    # Faults.

    def cut(self, node: int, peer: int) -> None:
        """Break one link silently."""
        end = self._hosts[node].ends.get(peer)
        if end is not None and end.open:
            self.note(node, f"is cut off from {peer}")
            self._sever(end)

    def crash(self, node: int) -> None:
        host = self._hosts[node]
        if not host.alive:
            return
        self.counters["crashes"] += 1
        self.note(node, "crashes")
        host.alive = False
        for end in host.ends.values():
            self._sever(end)
        host.ends.clear()

    def restart(self, node: int, actor: Actor) -> None:
        """Run a new actor under an old number, with no links. Crashes the old one if it lives."""
        self.crash(node)
        old = self._hosts[node]
        self._hosts[node] = _Host(node, actor, old.nat, old.uplink, old.downlink, side=old.side)
        self.note(node, "restarts")

    def stall(self, node: int, seconds: float) -> None:
        """Freeze a node. Its links stay up, and what it missed reaches it afterwards, in order."""
        host = self._hosts[node]
        self.note(node, f"stalls for {seconds:g} s")
        host.stalled_until = max(host.stalled_until, self.clock.now + seconds)
        if host.backlog is None:
            host.backlog = []
        self.clock.at(host.stalled_until, self._resume, host)

    def partition(self, nodes: Iterable[int]) -> None:
        """Cut these nodes off from all the others, until `heal`."""
        self._sides += 1
        hosts = [self._hosts[node] for node in nodes]
        self.note("-", f"a partition cuts off {len(hosts)} nodes")
        for host in hosts:
            host.side = self._sides
        for host in hosts:
            for end in host.ends.values():
                if end.other.host.side != host.side:
                    self._sever(end)

    def heal(self) -> None:
        """End all partitions. Links that they broke stay broken until someone dials."""
        self.note("-", "the partitions heal")
        for host in self._hosts:
            host.side = 0

    def churn(self, nodes: Collection[int], seconds: float, join: Callable[[], object]) -> None:
        """Crash these nodes one by one, evenly over a time, and call `join` after each."""
        for index, node in enumerate(nodes):
            delay = seconds * (index + 0.5) / len(nodes)
            self.clock.after(delay, self.crash, node)
            self.clock.after(delay, join)

    # What the clock runs.

    def _carry(self, end: _End, size: int, late: float, arrive: Callable[[], object]) -> None:
        """Take bytes along a link, piece by piece, so that both lines work at the same time."""

        def travel(piece: int, is_last: bool) -> None:
            self.counters["bytes"] += piece  # Only now, since a queue may be dropped.
            end.host.bytes_moved += piece
            end.other.host.bytes_moved += piece
            end.last_arrival = max(end.last_arrival, self.clock.now + end.latency + late)
            on_passed = come_in if is_last else lambda piece, is_last: None
            self.clock.at(end.last_arrival, end.other.host.downlink.put, end, piece, on_passed)

        def come_in(piece: int, is_last: bool) -> None:
            if is_last:
                arrive()

        end.host.uplink.put(end, size, travel)

    def _arrive(self, end: _End, frame: object) -> None:
        if not end.open:
            return
        host = end.host
        if self.trace:
            self.note(host.node, f"<- {end.peer} {self.trace.describe(frame)}")
        if host.backlog is None:
            host.actor.receive(end.peer, frame, self.clock.now)
        else:
            host.backlog.append(partial(host.actor.receive, end.peer, frame))

    def _wake(self, host: _Host, time: float) -> None:
        if host.wake_time == time:
            host.wake_time = None
            self._tell(host, host.actor.wake)

    def _answer(self, host: _Host, peer: int) -> None:
        if host.alive and not self.connect(host.node, peer):
            self.clock.after(self.detection, self._give_up, host, peer)
        else:
            host.dialling.discard(peer)

    def _give_up(self, host: _Host, peer: int) -> None:
        host.dialling.discard(peer)
        if host.alive and peer not in host.ends:
            self.counters["failed_dials"] += 1
            self.note(host.node, f"cannot reach {peer}")
            self._report_unlinked(host, peer)

    def _report_unlinked(self, host: _Host, peer: int) -> None:
        if peer not in host.ends:
            self._tell(host, partial(host.actor.link_down, peer))

    def _sever(self, end: _End) -> None:
        for side in (end, end.other):
            self._shut(side)
            self.clock.after(self.detection + end.latency, self._close, side)

    def _shut(self, end: _End) -> None:
        end.open = False
        end.host.uplink.drop(end)
        end.host.downlink.drop(end.other)

    def _close(self, end: _End) -> None:
        self._shut(end)
        if end.host.ends.get(end.peer) is end:
            del end.host.ends[end.peer]
            self.note(end.host.node, f"has lost {end.peer}")
            self._report_unlinked(end.host, end.peer)

    def _resume(self, host: _Host) -> None:
        if host.backlog is not None and host.stalled_until <= self.clock.now:
            backlog, host.backlog = host.backlog, None
            for event in backlog:
                self._tell(host, event)

    def _tell(self, host: _Host, event: Callable[[float], None]) -> None:
        if not host.alive:
            return
        if host.backlog is None:
            event(self.clock.now)
        else:
            host.backlog.append(event)
