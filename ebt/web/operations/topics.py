"""Live topics."""

import base64
from collections.abc import AsyncIterator
from typing import Annotated, NamedTuple, NotRequired, TypedDict

from ebt_node.errors import InvalidInputError
from ebt_node.node.pubsub.subscriptions import TopicEvent, TopicInfo
from ebt_node.web.operation import Call, Needs, operation
from ebt_node.web.schema import Between

WAIT_SECONDS = 30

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


@operation("GET /api/topics", Needs.READER)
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


@operation("EVENTS", Needs.SERVER)
async def topic_events(call: Call, topic: Topic) -> AsyncIterator[TopicLine]:
    """Also the messages of these topics, as `/api/subscribe` gives them."""
    async with call.node.subscribe(topic) as subscription:
        async for event in subscription:
            yield _line(event)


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
