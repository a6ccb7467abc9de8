"""The settings that can change while a node runs: whom it lets in, and whom it dials."""

import contextlib
import sqlite3
from contextlib import AsyncExitStack
from functools import partial

from ebt_node.errors import NotFoundError
from ebt_node.node.api.network import Network
from ebt_node.node.config.loading import load_config
from ebt_node.node.config.settings import (
    any_address,
)
from ebt_node.node.parts import Parts
from ebt_node.storage.db import peers, reading, writing

# The key under which the store keeps the ids of the peers that it dials on config.toml's word.
_LISTED = "listed_peers"


class Reloading(Network):
    """A peer that is taken out of `connect` in config.toml is not dialled any more."""

    async def _go_online(self, parts: Parts, stack: AsyncExitStack) -> None:
        if self._redial:
            listed, unlisted = await _compare_with_file(self, parts.config.connect)
            if listed or unlisted:
                note = partial(_note, listed=listed, unlisted=unlisted)
                await parts.ledger.committer.submit(note)
        await super()._go_online(parts, stack)


async def reload(node: Reloading, allow: tuple[str, ...] | None, connect: tuple[str, ...]) -> None:
    """For `serve`. The allow list comes first, since it needs no room on the disk."""
    parts = node._writer
    parts.connections.allow = allow
    parts.ledger.react()
    listed, unlisted = await _compare_with_file(node, connect)
    for peer_id in unlisted:
        with contextlib.suppress(NotFoundError):
            await node.disconnect(peer_id)
    await parts.ledger.committer.submit(partial(_note, listed=listed, unlisted=unlisted))
    for address in connect:
        await node._keep_connected(address)


async def _compare_with_file(
    node: Reloading, connect: tuple[str, ...]
) -> tuple[set[str], set[str]]:
    """The peers that are dialled on the file's word, and those that it has ceased to name.

    `connect` may come from a flag, whose peers are remembered until they are disconnected.
    """
    parts, other_settings = node._parts, node._settings | {"connect": None}
    before = set((await parts.store.read(reading.meta, _LISTED) or "").split())
    in_file = _ids(load_config(parts.home.config, other_settings).connect if parts.home else ())
    in_use = _ids(connect)
    return in_file & (in_use | before), before - in_file - in_use


def _ids(addresses: tuple[str, ...]) -> set[str]:
    return {any_address(address).id for address in addresses}


def _note(db: sqlite3.Connection, listed: set[str], unlisted: set[str]) -> None:
    for peer_id in unlisted:
        peers.set_address(db, peer_id, None)
    writing.set_meta(db, _LISTED, " ".join(sorted(listed)))
