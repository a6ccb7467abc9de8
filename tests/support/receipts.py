"""Authors, relays and readers, for the tests of receipts and retention."""

from ebt_node.node.node import services_of
from ebt_node.storage.feeds import receipts

LOG = "sensor"


async def start_device(nodes, name=None, **options):
    """It only dials."""
    return await nodes.start(name, listen=None, **options)


async def start_holder(nodes, *authors, name=None, **options):
    """It fetches every log of these authors, and no other feed."""
    node = await nodes.start(name, logs="*", hops=1, **options)
    for author in authors:
        await node.follow(author.id)
    return node


async def write(author, blocks, log=LOG, *, size=1, **options):
    """One entry a block. Returns the last."""
    for number in range(blocks):
        entry = await author.append(log, f"{number:{size}}", **options)
    return entry


async def info(node, author=None, log=LOG):
    return next(one for one in await node.logs((author or node).id) if one.log == log)


async def extent(node, author=None, log=LOG):
    found = await info(node, author, log)
    return found.first, found.last


async def stored(node):
    """The range of each receipt in its store, by log and reader."""
    found = await services_of(node).opened.store.read(receipts.highest)
    return {(one.log, one.reader): (one.first, one.last) for one in found}


async def warnings(node):
    return "\n".join((await node.status()).warnings)


async def via(relay, *callers):
    """Each syncs with the relay in turn, so no two are ever online together."""
    for caller in callers:
        await caller.sync(relay.address)
