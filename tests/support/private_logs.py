"""Reading private logs, and looking at their keys."""

from ebt_node.node.node import services_of
from ebt_node.storage.formats import grants
from ebt_node.storage.keys import box


async def values(node, author, log="sensor", **options):
    return [entry.value async for entry in node.read(author.id, log=log, **options)]


def opened_by(messages, reader):
    """Every key that these messages grant to the reader."""
    identity = services_of(reader).opened.identity
    said = (
        grants.read(box.unseal(identity, one.content), one.author, one.sequence) for one in messages
    )
    return {epoch.key for one in said if isinstance(one, grants.Grant) for epoch, _ in one.epochs}
