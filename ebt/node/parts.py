"""The pieces of a running node, started in order and stopped in reverse."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from ebt_node.node.config.settings import Config
from ebt_node.node.feeds.fork_guard import Safeguard
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.feeds.witnesses import Witnesses
from ebt_node.node.opening import Opened
from ebt_node.node.peers.dial_scheduler import Redialler
from ebt_node.node.peers.manager import Connections
from ebt_node.node.replication.service import Replication
from ebt_node.storage.db import publish_locks, reading
from ebt_node.storage.db.store import Store
from ebt_node.storage.files import space
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys.identity import Identity
from ebt_node.storage.repair import eviction


@dataclass(frozen=True, slots=True)
class Parts:
    # None for a node in memory.
    home: Home | None
    config: Config
    identity: Identity
    # The identity was made as this node opened.
    created: bool
    store: Store
    ledger: Ledger
    safeguard: Safeguard
    replication: Replication
    connections: Connections
    redialler: Redialler

    @property
    def runs_elsewhere(self) -> bool:
        """These parts only read, beside a node whose connections they cannot see."""
        return not self.store.writable and self.home is not None and self.home.has_writer()


@asynccontextmanager
async def assemble(home: Home | None, config: Config, opened: Opened) -> AsyncIterator[Parts]:
    """Nothing listens or dials yet, so that more services can still be added."""
    identity, store = opened.identity, opened.store
    async with AsyncExitStack() as stack:
        ledger = await Ledger.open(identity, store, config)
        stack.push_async_callback(ledger.close)
        mark = home.watermark if home is not None and store.writable else None
        witnesses = await store.read(Witnesses, identity.id, config)
        safeguard = Safeguard(ledger, await store.read(publish_locks.load), witnesses, mark)
        spare_bytes = partial(space.spare_bytes, home.path if home else None, config.disk_reserve)
        replication = Replication(ledger, spare_bytes)
        stack.push_async_callback(replication.close)
        connections = Connections(identity, config, ledger)
        connections.services.append(replication.attach)
        stack.push_async_callback(connections.close)
        redialler = Redialler(connections, ledger, witnesses)
        stack.push_async_callback(redialler.close)
        yield Parts(
            home,
            config,
            identity,
            opened.created,
            store,
            ledger,
            safeguard,
            replication,
            connections,
            redialler,
        )


@asynccontextmanager
async def up_to_date(parts: Parts) -> AsyncIterator[Parts]:
    """A read-only node hears of no commit, so it loads again what it keeps in memory."""
    store = parts.store
    if store.writable or await store.read(reading.data_version) == parts.ledger.data_version:
        yield parts
        return
    async with assemble(parts.home, parts.config, Opened(parts.identity, store)) as fresh:
        fresh.ledger.interests.set_shed(await store.read(eviction.priorities))
        yield fresh
