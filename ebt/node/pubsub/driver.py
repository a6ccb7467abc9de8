"""Drives one router: packets in, verdicts back, and its effects out."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from ebt_node.broadcast.intake import Arrival, Verdict
from ebt_node.broadcast.router import ConnectionInfo, Deliver, Effect, Router, Send, Validate
from ebt_node.netproto.pubsub import TopicMessage
from ebt_node.node.pubsub.subscriptions import sender_of
from ebt_node.node.pubsub.validation import Report, Validated, ValidationQueue
from ebt_node.node.pubsub.wires import Backpressure, Wire
from ebt_node.node.runtime import Alarm, Signal, now

# A peer is not read while this much of what it sent awaits a verdict.
PAUSE_BYTES = 1 << 20
# How many packets are handled before the rest of the node gets a turn.
PACKETS_PER_TURN = 256

Frame = TypeVar("Frame")


@dataclass(slots=True)
class TopicCounters:
    """Topic messages since the node started."""

    broadcast: int = 0
    # Of the new ones that peers brought.
    accepted: int = 0
    refused: int = 0
    # Copies that were dropped because a peer read too slowly, or could not read their size.
    unsent: int = 0


class RouterHost(Protocol):
    """What a router's driver needs of the service that runs it."""

    # Fires whenever a router's links or backlog may have changed.
    changed: Signal
    counters: TopicCounters
    # For each blocked peer, the authors who block it.
    blockers: Mapping[str, Collection[str]]
    # Those whose membership has ended.
    revoked: Collection[str]

    def new_validation(self, report: Report) -> ValidationQueue: ...

    def on_accepted(self, messages: Sequence[TopicMessage], source: object) -> None:
        """A peer has brought these messages of one topic, by the driver `source`."""


class Published(NamedTuple):
    """The wires on which messages went out."""

    wires: Collection[Wire]
    # Those that were new, if we subscribe to their topic.
    delivered: Sequence[TopicMessage]


class RouterDriver(ABC, Generic[Frame]):
    """Feeds one router its input, and carries out its effects after each."""

    def __init__(self, router: Router[str, Frame], host: RouterHost) -> None:
        self.router = router
        self.wires: dict[str, Wire] = {}
        self._host = host
        self._validation = host.new_validation(self._on_validated)
        self._alarm = Alarm(self._on_alarm)
        self._alarm.set(router.next_deadline())

    async def serve(self, wire: Wire, link: ConnectionInfo) -> None:
        """Run until the wire ends, or a newer one to the same peer takes its place."""
        peer, changed = wire.peer, self._host.changed
        if (old := self.wires.get(peer)) is not None:
            old.channel.close()
        self.wires[peer] = wire
        self.router.peer_up(peer, link, now())
        self._act()

        def is_behind() -> bool:
            return self.router.backlog(peer) > PAUSE_BYTES

        # An app's stuck validator must not hold up the feeds on the same connection for long.
        inbox = Backpressure(is_behind, lambda: changed.until(lambda: not is_behind()))
        try:
            while packets := await wire.receive():
                for start in range(0, len(packets), PACKETS_PER_TURN):
                    if inbox.should_wait():
                        await inbox.wait()
                    elif start:
                        await asyncio.sleep(0)
                    if self.wires.get(peer) is not wire:
                        return
                    self._receive(wire, packets[start : start + PACKETS_PER_TURN])
                    self._act(speaker=wire)
        finally:
            wire.channel.close()
            if self.wires.get(peer) is wire:
                del self.wires[peer]
                self.router.peer_down(peer, now())
                self._act()

    def publish(self, messages: Sequence[TopicMessage]) -> Published:
        self.router.publish(messages, now())
        return self._act()

    def pass_on(self, messages: Sequence[TopicMessage]) -> None:
        """Send what another router has accepted."""
        self.publish(messages)

    def subscribe(self, topic: str) -> None:
        self.router.subscribe(topic, now())
        self._act()

    def unsubscribe(self, topic: str) -> None:
        self.router.unsubscribe(topic, now())
        self._act()

    def audience(self, topic: str) -> Collection[str]:
        """The subscribers that a message of ours would go to, or be announced to."""
        links = self.router.links(topic)
        return links.eager + links.lazy

    def seek(self, topic: str) -> None:
        """Look for subscribers, if the router can."""

    async def close(self) -> None:
        self._alarm.stop()
        await self._validation.close()

    def _act(self, speaker: Wire | None = None) -> Published:
        """Carry out the router's effects. `speaker` is the wire whose packets caused them."""
        reached: dict[Wire, None] = {}
        own: list[TopicMessage] = []
        arrivals: list[Arrival[str]] = []
        for effect in self.router.take_effects():
            if isinstance(effect, Send):
                self._send(effect, reached)
            elif isinstance(effect, Validate):
                arrivals += effect.arrivals
            elif not isinstance(effect, Deliver):
                self._connect(effect, speaker)
            elif effect.peer is None:
                own += effect.messages
            else:
                self._host.on_accepted(effect.messages, self)
        self._alarm.set(self.router.next_deadline())
        if arrivals:
            self._validation.submit(arrivals)
        self._host.changed.notify()
        return Published(reached, own)

    def _send(self, send: Send[str, Frame], reached: dict[Wire, None]) -> None:
        frame: Frame | None = send.frame
        if revoked := self._host.revoked:  # A router may still hold messages that they signed.
            frame = self._filtered(send.frame, lambda message: sender_of(message) not in revoked)
        if frame is None:
            return
        count, packets = self._count_messages(frame), self._encode(frame)
        for peer in send.peers:
            wire = self.wires.get(peer)
            if wire is None:
                continue
            if authors := self._host.blockers.get(wire.name):
                is_sent = self._send_shareable(wire, frame, authors)
            else:
                is_sent = self._put(wire, frame, packets, count)
            if is_sent:
                reached[wire] = None

    def _send_shareable(self, wire: Wire, frame: Frame, blockers: Collection[str]) -> bool:
        """A peer gets no message whose author blocks it."""
        rest = self._filtered(frame, lambda message: sender_of(message) not in blockers)
        return rest is not None and self._put(
            wire, rest, self._encode(rest), self._count_messages(rest)
        )

    def _put(self, wire: Wire, frame: Frame, packets: list[bytes], count: int) -> bool:
        """Whether the frame held messages, and they went out."""
        if not count:
            wire.send(self._adapt(frame, packets, wire))
        elif wire.is_jammed:
            wire.log("it reads too slowly, so topic messages for it are dropped")
            self._host.counters.unsent += count
            wire.send(self._without_messages(frame, wire))
        elif wire.send(self._adapt(frame, packets, wire)):
            wire.count(sent=count)
            return True
        else:
            self._host.counters.unsent += count
        return False

    def _on_validated(self, results: list[Validated]) -> None:
        for arrival, verdict, cause in results:
            if verdict is not Verdict.ACCEPT:
                self._host.counters.refused += 1
            if cause is not None and (wire := self.wires.get(arrival.peer)) is not None:
                wire.log(f"dropped: {cause}")
        self.router.validated([(arrival, verdict) for arrival, verdict, _ in results], now())
        self._act()

    def _on_alarm(self) -> None:
        self.router.handle_timer(now())
        self._act()

    # What differs between the routers' kinds of frame.

    @abstractmethod
    def _receive(self, wire: Wire, packets: list[bytes]) -> None: ...

    @abstractmethod
    def _encode(self, frame: Frame) -> list[bytes]: ...

    @abstractmethod
    def _count_messages(self, frame: Frame) -> int: ...

    @abstractmethod
    def _filtered(self, frame: Frame, keep: Callable[[TopicMessage], bool]) -> Frame | None:
        """The frame with only these messages, or None if nothing is left of it."""

    @abstractmethod
    def _connect(self, effect: Effect[str, Frame], speaker: Wire | None) -> None:
        """Carry out `Dial`, `Hangup` or `Connect`."""

    def _adapt(self, frame: Frame, packets: list[bytes], wire: Wire) -> list[bytes]:
        """The packets of a frame, as this wire is to carry them."""
        return packets

    def _without_messages(self, frame: Frame, wire: Wire) -> list[bytes]:
        return []
