"""Shorthand for the tests of trimmed logs. Each entry's value is its own sequence."""

from ebt_node.node.node import services_of
from ebt_node.storage.feeds import receipts
from ebt_node.storage.formats.messages import Entry
from tests.support.nodes import collect

LOG = "log"


def key(author):
    return f"{author.id}/{LOG}"


async def grow(author, last, **options):
    """Append, a block each, up to that sequence."""
    for value in range((await author.clock()).get(key(author), 0) + 1, last + 1):
        assert (await author.append(LOG, value, **options)).sequence == value


async def fetching(nodes, author, name=None, *, keep=None, reads=False):
    """A node that wants the author's log. It has the key only if it `reads`."""
    node = await nodes.start(name)
    await node.request(author.id, log=LOG, keep=keep)
    if reads:
        await author.share(LOG, node.id)
    return node


async def span(node, author):
    """The first and the last sequence that a node holds, whether or not it can read them."""
    found = [(one.first, one.last) for one in await node.logs(author.id) if one.log == LOG]
    return found[0] if found else None


async def values(node, author, **options):
    return [entry.value for entry in await collect(node.read(author.id, log=LOG, **options))]


async def changed(node, after=None):
    """The values that `changes` gives, and the cursor after them."""
    changes = await collect(node.changes(after))
    entries = [change.message.value for change in changes if isinstance(change.message, Entry)]
    return entries, changes[-1].cursor if changes else after


async def promise(node, author, first, last):
    """As if the node had signed a receipt for those entries."""
    made = receipts.Promise(first, last, 1, 0)
    await services_of(node).committer.submit(lambda db: receipts.promise(db, key(author), made))


def numbers(first, last):
    return list(range(first, last + 1))
