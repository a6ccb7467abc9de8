"""Runs the EBT machine on asyncio: its one timer, and the waking of whoever has work to do."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from ebt_node.node.events import Emit, Event
from ebt_node.node.runtime import Alarm, Signal, count_down, now
from ebt_node.replication.core import Ebt
from ebt_node.replication.state import EbtState, OwnClaims

Machine = TypeVar("Machine")


@dataclass(frozen=True, slots=True)
class OwnFeedsClaimed(Event):
    """What peers claim to hold of our own feeds has changed."""

    claims: OwnClaims


@dataclass(frozen=True, slots=True)
class TailsDue(Event):
    """The machine may have requests about the tails of logs, for `take_requests`."""


class Step(Generic[Machine]):
    """Runs `after` when the outermost block ends. A generator would slow each live message."""

    def __init__(self, machine: Machine, after: Callable[[], None]) -> None:
        self._machine = machine
        self._after = after
        self._depth = 0

    def __enter__(self) -> Machine:
        self._depth += 1
        return self._machine

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._after()


class EbtDriver:
    """Owns the EBT machine. It hands it out for a `step`, and then carries out what it asks for.

    All other code sees only `state`, which takes no input, so no caller can forget a wake-up.
    """

    def __init__(self, ebt: Ebt, emit: Emit) -> None:
        self._ebt = ebt
        self._emit = emit
        self._alarm = Alarm(self._on_alarm)
        self._step = Step(ebt, self._after_step)
        self._wakers: dict[str, asyncio.Event] = {}
        self._refreshed: Counter[str] = Counter()
        self.state: EbtState = ebt
        # Fires after each step. Whatever else a sync waits for is changed in a step too.
        self.changed = Signal()

    def step(self) -> Step[Ebt]:
        """Nothing in the block may wait. Steps may nest, and then count as one."""
        return self._step

    def waker(self, peer_id: str) -> asyncio.Event:
        """For a new link's sender: an event that is set when there is something to send."""
        self._wakers[peer_id] = asyncio.Event()
        return self._wakers[peer_id]

    def disconnect(self, peer_id: str) -> None:
        with self.step() as ebt:
            ebt.disconnect(peer_id, now())
            self._wakers.pop(peer_id).set()

    def ask_again(self, feed: str) -> set[str]:
        """Have peers restate their head of a feed, and return those that are yet to answer.

        It is the one input that is no step. So it emits no event, and any handler may call it.
        """
        unsure = self._ebt.ask_again(feed)
        self._wake()
        return unsure

    @contextmanager
    def refreshing_claims(self, feed: str) -> Iterator[None]:
        """Meanwhile every peer, also one that connects, restates what it holds of the feed."""
        self._refreshed[feed] += 1
        try:
            self.ask_again(feed)
            yield
        finally:
            count_down(self._refreshed, feed)

    def close(self) -> None:
        self._alarm.stop()

    def _after_step(self) -> None:
        for feed in self._refreshed:
            self._ebt.ask_again(feed)
        self._wake()
        if claims := self._ebt.take_own_claims():
            self._emit(OwnFeedsClaimed(claims))
        if self._ebt.tails.due and not self._ebt.fetching.paused:
            self._emit(TailsDue())
        self.changed.notify()

    def _wake(self) -> None:
        for peer_id in self._ebt.take_woken():
            if peer_id in self._wakers:
                self._wakers[peer_id].set()
        self._alarm.set(self._ebt.next_deadline())

    def _on_alarm(self) -> None:
        with self.step() as ebt:
            ebt.on_timer(now())
