"""Live topics."""

import asyncio
import base64
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

from ebt_node.errors import InvalidInputError
from ebt_node.node.pubsub.subscriptions import TopicEvent, TopicInfo
from ebt_node.web.operation import EVENTS, SOCKET_ONLY, Call, Needs, operation
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

WAIT_SECONDS = 30

# The events that wait for a validator in another process, by the ticket that it was sent.
_awaiting_verdict: dict[str, asyncio.Future[Any]] = {}

Topic = Annotated[str, "The topic's name."]
TopicLine = TypedDict(
    "TopicLine",
    {
        "topic": str,
        "from": str | None,
        "text": NotRequired[str],
        "data": NotRequired[str],
        "missed": NotRequired[int],
    },
)


class Broadcast(NamedTuple):
    topic: str
    peers: int
    subscriptions: int


@operation("GET /api/topics", Needs.READER, role=Role.DASHBOARD)
async def topics(call: Call) -> list[TopicInfo]:
    """The topics that the node subscribes to or relays, with their eager and lazy links."""
    return await call.node.topics()


@operation("GET /api/subscribe", Needs.SERVER)
async def subscribe(
    call: Call,
    topic: Topic,
    count: Annotated[int | None, "End after this many messages.", Between(1, 2**53)] = None,
) -> AsyncIterator[TopicLine]:
    """A topic's messages as they arrive.

    `from` is the author, or null if unsigned. The payload is `text`, or `data` in base64 if it is
    not UTF-8. `missed` counts the messages before this one that were not read in time.
    """
    async with call.node.subscribe(topic) as subscription:
        call.notice(f"Subscribed to {topic}.")
        sent = 0
        async for event in subscription:
            yield _line(event)
            sent += 1
            if sent == count:
                return


@operation(EVENTS, Needs.SERVER)
async def topic_events(call: Call, topic: Topic) -> AsyncIterator[TopicLine]:
    """Also the messages of these topics, as `/api/subscribe` gives them."""
    async with call.node.subscribe(topic) as subscription:
        async for event in subscription:
            yield _line(event)


@operation(SOCKET_ONLY, Needs.SERVER)
async def read_topic(
    call: Call,
    topic: Topic,
    buffer: int,
    on_subscribed: Callable[[], object] | None = None,
    on_validate: Callable[[str, TopicEvent], object] | None = None,
) -> AsyncIterator[TopicEvent]:
    """`on_validate` gets a ticket with each new event, and must pass it to `give_verdict`."""
    tickets: set[str] = set()
    ask = on_validate

    async def validator(event: TopicEvent) -> Any:
        if ask is None:
            return "ignore"
        tickets.add(ticket := secrets.token_hex(8))
        verdict = _awaiting_verdict[ticket] = asyncio.get_running_loop().create_future()
        try:
            ask(ticket, event)
            return await verdict
        finally:
            tickets.remove(ticket)
            del _awaiting_verdict[ticket]

    try:
        subscription = call.node.subscribe(
            topic, validator=None if ask is None else validator, buffer=buffer
        )
        async with subscription:
            if on_subscribed is not None:
                on_subscribed()
            async for event in subscription:
                yield event
    finally:
        # The topic's other readers must not wait for a validator that has gone.
        ask = None
        for ticket in tickets:
            _settle(ticket, "ignore")


@operation(SOCKET_ONLY, Needs.SERVER)
async def give_verdict(call: Call, ticket: str, verdict: bool | str) -> None:
    _settle(ticket, verdict)


@operation(SOCKET_ONLY, Needs.SERVER)
async def rate_peer(call: Call, peer: str, score: float) -> None:
    call.node.rate_peer(peer, score)


@operation("POST /api/broadcast", Needs.SERVER)
async def broadcast(
    call: Call,
    topic: Topic,
    text: Annotated[str | None, "The message."] = None,
    data: Annotated[str | None, "The message in base64, in place of `text`."] = None,
    min_peers: Annotated[int, "First wait until this many subscribers are known."] = 0,
    timeout: Annotated[float, "Fail if they are not found in this many seconds."] = WAIT_SECONDS,
) -> Broadcast:
    """Sign a message and send it to a topic.

    It went to `peers` peers, and to `subscriptions` readers on this node. If both are 0, nobody
    got it.
    """
    if (text is None) == (data is None):
        raise InvalidInputError("give the message as text or as data, but not as both")
    payload = _decoded(data or "") if text is None else text
    sent = await call.node.broadcast(topic, payload, min_peers=min_peers, timeout=timeout)
    here = sum(one.subscriptions for one in await call.node.topics() if one.topic == topic)
    return Broadcast(topic, sent, here)


def _settle(ticket: str, verdict: bool | str) -> None:
    """A verdict that comes after the node has stopped waiting is dropped."""
    if (waiting := _awaiting_verdict.get(ticket)) is not None and not waiting.done():
        waiting.set_result(verdict)


def _line(event: TopicEvent) -> TopicLine:
    line: TopicLine = {"topic": event.topic, "from": event.sender}
    try:
        line["text"] = event.data.decode()
    except UnicodeDecodeError:
        line["data"] = base64.b64encode(event.data).decode()
    if event.missed:
        line["missed"] = event.missed
    return line


def _decoded(data: str) -> bytes:
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise InvalidInputError("data is not base64; encode it, or send it as text") from None
