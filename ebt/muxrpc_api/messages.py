"""The calls that publish or get one message."""

from typing import Any

from orjson import Fragment

from ebt_node.errors import InvalidInputError, NotFoundError
from ebt_node.muxrpc_api.options import Options, feed_id, positional
from ebt_node.muxrpc_api.shapes import Shape
from ebt_node.muxrpc_api.sources import stamped
from ebt_node.node.node import Node, services_of
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.messages import Message


async def publish(node: Node, arguments: list[Any]) -> Fragment:
    (content,) = positional(arguments, 1, "publish(content)")
    return await _answer(node, await node.publish(content), Shape())


async def publish_private(node: Node, arguments: list[Any]) -> Fragment:
    usage = "private.publish(content, [feed, ...])"
    content, recipients = positional(arguments, 2, usage)
    if not isinstance(recipients, list) or not recipients:
        raise InvalidInputError(f"a private message needs a list of recipients; call {usage}")
    to = [feed_id("a recipient", one) for one in recipients]
    return await _answer(node, await node.publish_private(content, to), Shape())


async def get(node: Node, arguments: list[Any]) -> Fragment:
    options = Options("get", arguments, ("id", "private", "meta"), bare="id", only_off=["ooo"])
    reader = services_of(node).opened.identity if options.flag("private") else None
    shape, id = Shape(keys=options.flag("meta"), reader=reader), options.text("id")
    if "?unbox=" in id:
        raise InvalidInputError("ebt-node's get takes no ?unbox= key; give the id alone")
    return await _answer(node, await node.get(id), shape)


async def latest_sequence(node: Node, arguments: list[Any]) -> int:
    (given,) = positional(arguments, 1, "latestSequence(feed)")
    feed = feed_id("the argument of latestSequence", given)
    last = [message.sequence async for message in node.read(feed, reverse=True, limit=1)]
    if not last:
        raise NotFoundError(f"not found:{feed}")  # Scripts look for these words.
    return last[0]


async def _answer(node: Node, message: Message, shape: Shape) -> Fragment:
    """It is read back, so that its time is the one that the streams give it."""
    services = services_of(node)
    page = await services.opened.store.read(reading.page, message.author, message.sequence, 1)
    if not (found := await stamped(services, page)):
        raise NotFoundError(f"{message.id} has just been deleted; fetch its author's feed")
    return Fragment(shape.body(found[0]))
