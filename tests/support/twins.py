"""Nodes that share a key, and peers that keep copies of their feeds."""

import io

from ebt_node.node.node import services_of
from ebt_node.storage.keys.identity import write_secret


def secret_of(nodes, node):
    path = nodes.folder / f"secret-{services_of(node).opened.identity.public_key.hex()}"
    if not path.exists():
        write_secret(path, services_of(node).opened.identity)
    return path


async def archive_of(node, *feeds):
    output = io.BytesIO()
    await node.export_archive(output, *feeds)
    return io.BytesIO(output.getvalue())


async def twin_of(nodes, node, name=None):
    """A second device with the same key and a copy of all that it has signed so far."""
    twin = await nodes.start(name, secret=secret_of(nodes, node))
    await twin.import_archive(await archive_of(node, "me"))
    return twin


async def keeper_of(nodes, *authors, name=None):
    """A peer that holds, and goes on fetching, the authors' feeds and logs."""
    keeper = await nodes.start(name, logs="*")
    for author in authors:
        await keeper.request(author.id)
        await keeper.sync(author.address)
    return keeper


async def wipe(nodes, node, name):
    """Stop a node, and leave nothing in its home but the secret."""
    await nodes.stop(node)
    for path in (nodes.folder / name).iterdir():
        if path.name != "secret":
            path.unlink()
