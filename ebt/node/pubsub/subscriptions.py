"""What an app gets from a topic: its events, in a buffer that never holds the node up."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, Protocol, Self

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.libp2p.keys import key_name
from ebt_node.netproto.pubsub import TopicMessage

BUFFER_EVENTS = 32_768
MAX_BUFFER_BYTES = 64 << 20

_key_name = lru_cache(4096)(key_name)


@dataclass(frozen=True, slots=True)
class TopicEvent:
    """One message of a topic, as an app gets it."""

    topic: str
    # The author: a feed id if its key is ed25519, or else a libp2p peer id. None if unsigned.
    sender: str | None
    data: bytes
    # How many events were dropped just before this one, because they were not read in time.
    missed: int = 0


@dataclass(frozen=True, slots=True)
class TopicInfo:
    """A topic that this node takes part in."""

    topic: str
    # How many subscriptions are open here. 0 for a topic that is only relayed.
    subscriptions: int
    # The peers that get each message, and those that only hear of it.
    eager: list[str]
    lazy: list[str]


ValidatorResult = bool | Literal["accept", "reject", "ignore"]
Validator = Callable[[TopicEvent], ValidatorResult | Awaitable[ValidatorResult]]


def sender_of(message: TopicMessage) -> str | None:
    return None if message.author is None else _key_name(message.author)


def event_of(message: TopicMessage) -> TopicEvent:
    return TopicEvent(message.topic, sender_of(message), message.data)


class Registry(Protocol):
    """What a subscription tells as it starts and ends."""

    def enter(self, subscription: "Subscription") -> None: ...

    def exit(self, subscription: "Subscription") -> None: ...


class Subscription:
    """Made by `Node.subscribe`. Enter it with `async with`, and read it with `async for`."""

    def __init__(
        self, registry: Registry, topic: str, validator: Validator | None, buffer: int
    ) -> None:
        self.topic = topic
        self._validator = validator
        self._registry = registry
        self._capacity = buffer
        self._events: deque[TopicEvent] = deque()
        self._bytes = 0
        self._missed = 0
        self._arrived = asyncio.Event()
        self._entered = self._ended = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise InvalidInputError("a subscription can be entered once; call `subscribe` again")
        self._registry.enter(self)
        self._entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._registry.exit(self)
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TopicEvent:
        if not self._entered:
            raise InvalidInputError("read a subscription inside `async with node.subscribe(...)`")
        while not self._events:
            if self._ended:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        event = self._events.popleft()
        self._bytes -= len(event.data)
        if self._missed:
            event, self._missed = replace(event, missed=self._missed), 0
        return event

    def _put(self, events: Sequence[TopicEvent], size: int) -> None:
        """The oldest events make way, since a topic is for what must arrive now."""
        self._events += events
        self._bytes += size
        while len(self._events) > self._capacity or self._bytes > MAX_BUFFER_BYTES:
            self._bytes -= len(self._events.popleft().data)
            self._missed += 1
        self._arrived.set()

    def _end(self) -> None:
        self._ended = True
        self._arrived.set()


class Subscribers:
    """The open subscriptions, by topic."""

    def __init__(self) -> None:
        self.topics: dict[str, list[Subscription]] = {}
        self.validators: dict[str, list[Validator]] = {}

    def add(self, subscription: Subscription) -> None:
        self.topics.setdefault(subscription.topic, []).append(subscription)
        self._gather_validators(subscription.topic)

    def remove(self, subscription: Subscription) -> None:
        others = [one for one in self.topics.pop(subscription.topic, ()) if one is not subscription]
        if others:
            self.topics[subscription.topic] = others
        self._gather_validators(subscription.topic)

    def deliver(self, messages: Sequence[TopicMessage]) -> None:
        """All are of one topic."""
        if subscriptions := self.topics.get(messages[0].topic):
            events = [event_of(message) for message in messages]
            size = sum([len(message.data) for message in messages])
            for subscription in subscriptions:
                subscription._put(events, size)

    def close(self) -> None:
        for subscriptions in self.topics.values():
            for subscription in subscriptions:
                subscription._end()

    def _gather_validators(self, topic: str) -> None:
        self.validators.pop(topic, None)
        if found := [one._validator for one in self.topics.get(topic, ()) if one._validator]:
            self.validators[topic] = found
