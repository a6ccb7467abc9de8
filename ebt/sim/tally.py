"""Counts what a broadcast costs, and who got each message when."""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil, inf
from statistics import fmean
from typing import Any

from ebt_node.netproto.pubsub import Rpc, TopicMessage
from ebt_node.sim.network import Network

# The kinds of thing in a frame, with how many there are of each. Payloads are "publish".
Contents = Callable[[Any], Iterable[tuple[str, int]]]

_ALWAYS_SHOWN = ("publish", "graft", "prune", "ihave", "iwant")
_CONTROL_KINDS = ("graft", "prune", "ihave", "iwant", "idontwant")


@dataclass(slots=True)
class _Spread:
    """One message's way through the network."""

    published: float
    # For each node: 0 until it has the message, then 1 more than the hops that it took.
    reached: "array[int]" = field(default_factory=lambda: array("I"))
    delivered: int = 0  # At counted nodes.
    last_hop: int = 0


class Tally:
    """Counts the frames sent and the messages delivered in a broadcast run."""

    def __init__(self, network: Network, contents: Contents) -> None:
        self.sent: Counter[str] = Counter()
        self.bytes = 0
        self.counted: Collection[int] = ()  # The nodes that should get every message.
        self.latencies = array("d")  # At counted nodes, the publishers aside.
        # The same, for the messages published from `late_from` on.
        self.late_latencies = array("d")
        self.late_from = inf
        self._network = network
        self._contents = contents
        self._spreads: dict[object, _Spread] = {}
        self._first_copies = 0  # Those that came over a link, at any node.
        self._repeats = 0

    def follow(self, message: TopicMessage) -> None:
        """Count this message, which is about to be published."""
        self._spreads[message.seqno] = _Spread(self._network.clock.now)

    def forget_traffic(self) -> None:
        """Leave all that was sent so far out of the counts."""
        self.sent.clear()
        self.bytes = 0

    def on_send(self, frame: object, copies: int, size: int) -> None:
        self.bytes += copies * size
        for kind, number in self._contents(frame):
            self.sent[kind] += number * copies

    def on_deliver(self, node: int, messages: Sequence[TopicMessage], peer: int | None) -> None:
        network = self._network
        for message in messages:
            if network.trace:
                network.note(node, f"delivers {describe_message(message)}")
            if spread := self._spreads.get(message.seqno):
                self._record(spread, node, peer)

    def reliabilities(self) -> list[float]:
        """For each message, the share of the counted nodes that got it."""
        return [spread.delivered / len(self.counted) for spread in self._spreads.values()]

    def results(self) -> dict[str, Any]:
        spreads = self._spreads.values()
        delivered = sum(spread.delivered for spread in spreads)
        expected = len(spreads) * len(self.counted)
        copies = self.sent["publish"] / self._first_copies if self._first_copies else 1
        return {
            "delivered": delivered,
            "expected": expected,
            "reliability": delivered / expected,
            "delivered_twice": self._repeats,
            "sent": dict.fromkeys(_ALWAYS_SHOWN, 0) | dict(sorted(self.sent.items())),
            "bytes": self.bytes,
            "redundancy": round(copies - 1, 4),
            "last_hop": round(fmean(spread.last_hop for spread in spreads), 2),
            "latency_ms": latency_summary(self.latencies),
        }

    def _record(self, spread: _Spread, node: int, peer: int | None) -> None:
        reached = spread.reached
        if len(reached) < len(self._network):
            reached.extend(array("I", [0]) * (len(self._network) - len(reached)))
        if reached[node]:
            self._repeats += 1
            return
        hops = 0 if peer is None else reached[peer]
        reached[node] = hops + 1
        self._first_copies += peer is not None
        if node in self.counted:
            spread.delivered += 1
            spread.last_hop = max(spread.last_hop, hops)
            if peer is not None:
                self.latencies.append(self._network.clock.now - spread.published)
                if spread.published >= self.late_from:
                    self.late_latencies.append(self.latencies[-1])


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[max(0, ceil(share * len(ordered)) - 1)]


def latency_summary(seconds: Sequence[float]) -> dict[str, float | None]:
    """In milliseconds."""
    ordered = sorted(seconds)
    return {
        name: round(1000 * percentile(ordered, share), 1) if ordered else None
        for name, share in (("p50", 0.5), ("p99", 0.99), ("max", 1))
    }


def rpc_contents(rpc: Rpc) -> list[tuple[str, int]]:
    contents = [("publish", len(rpc.messages))]
    if rpc.subscriptions:
        contents.append(("subscribe", len(rpc.subscriptions)))
    if rpc.control:
        for kind in _CONTROL_KINDS:
            if notes := getattr(rpc.control, kind):
                contents.append((kind, len(notes)))
    return contents


def describe_message(message: TopicMessage) -> str:
    return (message.seqno or b"").decode()


def describe_rpc(rpc: Rpc) -> str:
    """A frame of the simulator's one topic, whose message ids are short texts."""
    parts = ["SUBSCRIBE" if change.subscribe else "UNSUBSCRIBE" for change in rpc.subscriptions]
    parts += [f"PUBLISH {describe_message(message)}" for message in rpc.messages]
    for kind in _CONTROL_KINDS if rpc.control else ():
        for note in getattr(rpc.control, kind):
            words = [kind.upper(), *(id.decode() for id in getattr(note, "ids", ()))]
            if backoff := getattr(note, "backoff", None):
                words.append(f"for {backoff} s")
            parts.append(" ".join(words))
    return ", ".join(parts)
