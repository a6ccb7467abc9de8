"""The pieces of a running node, started in order and stopped in reverse."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from ebt_node.node.config import Config
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.feeds.safeguard import Safeguard
from ebt_node.node.network.connections import Connections
from ebt_node.node.network.redialling import Redialler
from ebt_node.node.opening import Opened
from ebt_node.node.syncing.replicating import Replication
from ebt_node.storage import holds
from ebt_node.storage.home import Home
from ebt_node.storage.identity import Identity
from ebt_node.storage.store import Store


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


@asynccontextmanager
async def assemble(home: Home | None, config: Config, opened: Opened) -> AsyncIterator[Parts]:
    """Nothing listens or dials yet, so that more services can still be added."""
    identity, store = opened.identity, opened.store
    async with AsyncExitStack() as stack:
        ledger = await Ledger.open(identity.id, store, config)
        stack.push_async_callback(ledger.close)
        mark = home.watermark if home is not None and store.writable else None
        safeguard = Safeguard(ledger, await store.read(holds.load), mark)
        replication = Replication(ledger)
        stack.push_async_callback(replication.close)
        connections = Connections(identity, config, ledger)
        connections.services.append(replication.attach)
        stack.push_async_callback(connections.close)
        redialler = Redialler(connections, ledger)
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
