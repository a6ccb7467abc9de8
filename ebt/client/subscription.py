"""A subscription to a topic of a node that runs in another process."""

import asyncio
import inspect
from contextlib import aclosing, suppress
from typing import Self

from ebt_node.client.client import Client
from ebt_node.errors import EbtError
from ebt_node.node.pubsub.subscriptions import Subscription, TopicEvent, Validator
from ebt_node.node.runtime import Tasks, log
from ebt_node.web.operations import topics

_VERDICTS = ("accept", "reject", "ignore")


class _NoRegistry:
    """The running node lists the subscription for as long as its request lasts."""

    def enter(self, subscription: Subscription) -> None:
        pass

    def exit(self, subscription: Subscription) -> None:
        pass


class AttachedSubscription(Subscription):
    """Fills its buffer from the home's socket, and sends back what its validator says."""

    def __init__(self, client: Client, topic: str, validator: Validator | None, buffer: int):
        super().__init__(_NoRegistry(), topic, validator, buffer)
        self._client = client
        self._tasks = Tasks()
        self._started = asyncio.Event()
        self._failure: Exception | None = None
        self._last_complaint = ""

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._tasks.spawn(self._receive())
        try:
            await self._started.wait()
            if self._failure is not None:
                raise self._failure
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()
        await super().__aexit__()

    async def __anext__(self) -> TopicEvent:
        try:
            return await super().__anext__()
        except StopAsyncIteration:
            if self._failure is None:
                raise
            raise self._failure from None

    async def _receive(self) -> None:
        ask = None if self._validator is None else self._ask
        events = self._client.stream(
            topics.read_topic, self.topic, self._capacity, self._started.set, ask
        )
        try:
            async with aclosing(events):
                async for event in events:
                    if event.missed:
                        # `missed` is counted at the front of the buffer, so older events go too.
                        self._missed += event.missed + len(self._events)
                        self._events.clear()
                        self._bytes = 0
                    self._put([event], len(event.data))
        except Exception as error:
            if not (self._client.is_closed and self._started.is_set()):
                self._failure = error
        finally:
            self._started.set()
            self._end()

    def _ask(self, ticket: str, event: TopicEvent) -> None:
        self._tasks.spawn(self._answer(ticket, event))

    async def _answer(self, ticket: str, event: TopicEvent) -> None:
        assert self._validator is not None
        try:
            answer = self._validator(event)
            verdict: bool | str = await answer if inspect.isawaitable(answer) else answer
            if not (isinstance(verdict, bool) or verdict in _VERDICTS):
                verdict = self._complain(f'gave {verdict!r:.40}, not True, False or "ignore"')
        except Exception as error:
            verdict = self._complain(f"raised {error!r:.200}")
        with suppress(EbtError):  # If the node has stopped, the reader hears of it.
            await self._client.call(topics.give_verdict, ticket, verdict)

    def _complain(self, fault: str) -> str:
        if fault != self._last_complaint:
            self._last_complaint = fault
            log.warning("the validator of %r %s; the message is ignored", self.topic, fault)
        return "ignore"
