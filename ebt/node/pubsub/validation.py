"""Validates each new message: first its signature, then the app's validators. Order is kept."""

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ebt_node.broadcast.intake import Arrival, Verdict
from ebt_node.errors import InvalidMessageError
from ebt_node.netproto.libp2p.signing import Policy, Verifier
from ebt_node.netproto.pubsub import MAX_FRAME_BYTES, TopicMessage
from ebt_node.node.pubsub.subscriptions import (
    Subscribers,
    TopicEvent,
    Validator,
    event_of,
    sender_of,
)
from ebt_node.node.runtime import Tasks, log
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.keys.verifiers import Verifiers

# A batch up to this size is verified on the event loop: a thread would only add to its latency.
INLINE_MESSAGES = 8
INLINE_BYTES = 64 << 10
# What one thread takes at a time, and what the validators of a topic are asked at once.
BATCH_MESSAGES = 256
# Leaves every router room for its own framing, so that whatever is accepted can be passed on.
MAX_ENCODED_BYTES = MAX_FRAME_BYTES - 1024

_VERDICTS: dict[object, Verdict] = {
    True: Verdict.ACCEPT,
    False: Verdict.REJECT,
    "accept": Verdict.ACCEPT,
    "reject": Verdict.REJECT,
    "ignore": Verdict.IGNORE,
}


class Validated(NamedTuple):
    """The verdict on one message."""

    arrival: Arrival[str]
    verdict: Verdict
    # For the log.
    cause: str | None = None


Report = Callable[[list[Validated]], object]


class ValidationQueue:
    """Validates for one router. It calls `report` with every result, perhaps within `submit`."""

    def __init__(
        self, threads: Verifiers, policy: Policy, validators: "Validators", report: Report
    ) -> None:
        self._threads = threads
        self._verifier = Verifier(policy)
        self._validators = validators
        self._report = report
        self._tasks = Tasks()
        self._unverified: deque[Sequence[Arrival[str]]] = deque()
        self._verifying = False
        # For each topic whose validators are at work, what else waits for them.
        self._queues: dict[str, deque[Arrival[str]]] = {}

    def submit(self, arrivals: Sequence[Arrival[str]]) -> None:
        if not self._verifying and _is_small(arrivals):
            self._verified(self._verify(arrivals))
            return
        for start in range(0, len(arrivals), BATCH_MESSAGES):
            self._unverified.append(arrivals[start : start + BATCH_MESSAGES])
        if not self._verifying:
            self._verifying = True
            self._tasks.spawn(self._verify_in_threads())

    async def close(self) -> None:
        await self._tasks.close()

    async def _verify_in_threads(self) -> None:
        loop, threads = asyncio.get_running_loop(), self._threads
        running: deque[asyncio.Future[list[Validated]]] = deque()
        try:
            while running or self._unverified:
                while self._unverified and len(running) < threads.threads:
                    batch = self._next_batch()
                    running.append(loop.run_in_executor(threads, self._verify, batch))
                self._verified(await running.popleft())
        finally:
            self._verifying = False

    def _next_batch(self) -> list[Arrival[str]]:
        batch = list(self._unverified.popleft())
        while self._unverified and len(batch) + len(self._unverified[0]) <= BATCH_MESSAGES:
            batch += self._unverified.popleft()
        return batch

    def _verify(self, arrivals: Sequence[Arrival[str]]) -> list[Validated]:
        results = []
        for arrival in arrivals:
            try:
                if arrival.message.size > MAX_ENCODED_BYTES:
                    raise InvalidMessageError(f"a message is over {MAX_ENCODED_BYTES:,} bytes")
                self._verifier.verify(arrival.message)
                results.append(Validated(arrival, Verdict.ACCEPT))
            except InvalidMessageError as error:
                results.append(Validated(arrival, Verdict.FORGED, str(error)))
        return results

    def _verified(self, results: list[Validated]) -> None:
        final, validators = [], self._validators
        for result in results:
            arrival, topic = result.arrival, result.arrival.message.topic
            if result.verdict is not Verdict.ACCEPT:
                final.append(result)
            elif validators.is_blocked(arrival.message):
                final.append(Validated(arrival, Verdict.IGNORE))
            elif topic in self._queues:
                self._queues[topic].append(arrival)
            elif validators.has_any(topic):
                self._queues[topic] = deque([arrival])
                self._tasks.spawn(self._validate(topic))
            else:
                final.append(result)
        if final:
            self._report(final)

    async def _validate(self, topic: str) -> None:
        queue = self._queues[topic]
        while queue:
            batch = [queue.popleft() for _ in range(min(len(queue), BATCH_MESSAGES))]
            verdicts = await self._validators.ask([arrival.message for arrival in batch])
            self._report([Validated(*pair) for pair in zip(batch, verdicts, strict=True)])
            await asyncio.sleep(0)  # A plain function never waits, and subscribers need a turn.
        del self._queues[topic]


class Validators:
    """The owner's blocks and the app's validators, which judge a properly signed message."""

    def __init__(self, holdings: Holdings, subscribers: Subscribers, seconds: float) -> None:
        self._holdings = holdings
        self._by_topic = subscribers.validators
        self._seconds = seconds
        self._last_complaint = ""

    def is_blocked(self, message: TopicMessage) -> bool:
        holdings = self._holdings
        shuns_any = holdings.blockers or holdings.members.revoked
        return bool(shuns_any) and holdings.is_shunned(sender_of(message) or "")

    def has_any(self, topic: str) -> bool:
        return topic in self._by_topic

    async def ask(self, messages: Sequence[TopicMessage]) -> list[Verdict]:
        """Each validator in turn sees what those before it accepted. All are of one topic."""
        events = [event_of(message) for message in messages]
        verdicts = [Verdict.ACCEPT] * len(events)
        for validator in self._by_topic.get(messages[0].topic, ()):
            slow = {}
            for index, event in enumerate(events):
                if verdicts[index] is Verdict.ACCEPT:
                    answer = self._call(validator, event)
                    if isinstance(answer, Verdict):
                        verdicts[index] = answer
                    else:
                        slow[index] = self._await(answer, event)
            for index, verdict in zip(slow, await asyncio.gather(*slow.values()), strict=True):
                verdicts[index] = verdict
        return verdicts

    def _call(self, validator: Validator, event: TopicEvent) -> Verdict | Awaitable[object]:
        try:
            answer = validator(event)
        except Exception as error:
            return self._complain(event, f"raised {error!r:.200}")
        return answer if inspect.isawaitable(answer) else self._read(answer, event)

    async def _await(self, answer: Awaitable[object], event: TopicEvent) -> Verdict:
        try:
            async with asyncio.timeout(self._seconds):
                return self._read(await answer, event)
        except TimeoutError:
            return self._complain(event, f"took over {self._seconds:g} s")
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            return self._complain(event, "was cancelled")
        except Exception as error:
            return self._complain(event, f"raised {error!r:.200}")

    def _read(self, answer: object, event: TopicEvent) -> Verdict:
        if isinstance(answer, bool | str) and answer in _VERDICTS:
            return _VERDICTS[answer]
        return self._complain(event, f'gave {answer!r:.40}, not True, False or "ignore"')

    def _complain(self, event: TopicEvent, fault: str) -> Verdict:
        """The app's own failure is not the sender's fault."""
        complaint = f"the validator of {event.topic!r} {fault}; the message is ignored"
        if complaint != self._last_complaint:
            self._last_complaint = complaint
            log.warning("%s", complaint)
        return Verdict.IGNORE


def _is_small(arrivals: Sequence[Arrival[str]]) -> bool:
    return (
        len(arrivals) <= INLINE_MESSAGES
        and sum([len(arrival.message.data) for arrival in arrivals]) <= INLINE_BYTES
    )
