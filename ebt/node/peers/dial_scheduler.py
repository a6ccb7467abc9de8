"""Stays connected to the peers that the owner chose, across failures and restarts."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar

from ebt_node.errors import EbtError, NetworkError
from ebt_node.netproto.libp2p.multiaddr import Multiaddr, is_multiaddr
from ebt_node.netproto.sockets import Closable
from ebt_node.netproto.ssb.address import Address, parse_address
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.feeds.witnesses import Witnesses
from ebt_node.node.peers.manager import Connections
from ebt_node.node.peers.peer import Peer
from ebt_node.node.waiting import Tasks, log
from ebt_node.storage.db import peers

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 60.0
# A connection that lasted this long starts the backoff afresh.
STABLE_SECONDS = 10.0

Place = TypeVar("Place", Address, Multiaddr)


class Connected(Protocol):
    @property
    def connection(self) -> Closable: ...


class Redialling(Generic[Place]):
    """For one transport. `recall` reads a stored address, and gives None for another's."""

    def __init__(
        self,
        ledger: Ledger,
        dial: Callable[[Place], Awaitable[Connected]],
        objection: Callable[[str], str | None],
        recall: Callable[[str], Place | None],
    ) -> None:
        self._dial: Callable[[Place], Awaitable[Connected]] = dial
        self._objection = objection
        self._recall: Callable[[str], Place | None] = recall
        self._ledger = ledger
        self._tasks = Tasks()
        self._loops: dict[str, asyncio.Task[None]] = {}
        # Why the last dial of a peer failed, while it is not connected.
        self.errors: dict[str, str] = {}
        # Those that the owner has disconnected since the node started.
        self._dismissed: set[str] = set()

    async def resume(self) -> None:
        for known in await self._ledger.store.read(peers.known):
            address = None if known.address is None else self._recall(known.address)
            if address is not None and known.id not in self._loops:
                self.keep(address)

    async def remember(self, address: Place) -> None:
        await self._store(address.id, str(address))
        self.keep(address)

    def keep(self, address: Place) -> None:
        """Stay connected until the node stops."""
        self._stop(address.id)
        self._dismissed.discard(address.id)
        self._loops[address.id] = self._tasks.spawn(self._stay_connected(address))

    async def forget(self, peer_id: str) -> None:
        self._stop(peer_id)
        self._dismissed.add(peer_id)
        await self._store(peer_id, None)

    def is_dialling(self, peer_id: str) -> bool:
        return peer_id in self._loops

    async def close(self) -> None:
        await self._tasks.close()

    async def _store(self, peer_id: str, address: str | None) -> None:
        change = partial(peers.set_address, peer=peer_id, address=address)
        await self._ledger.committer.submit(change)

    def _stop(self, peer_id: str) -> None:
        self.errors.pop(peer_id, None)
        if (loop := self._loops.pop(peer_id, None)) is not None:
            loop.cancel()

    async def _stay_connected(self, address: Place) -> None:
        peer_id, delay, changed = address.id, FIRST_DELAY_SECONDS, self._ledger.changed
        while True:
            if self._objection(peer_id) is not None:
                await changed.until(lambda: self._objection(peer_id) is None)
                delay = FIRST_DELAY_SECONDS
            started = self._ledger.now()
            try:
                peer = await self._dial(address)
            except EbtError as error:
                if self.errors.get(peer_id) != str(error):
                    log.warning("%s (will try again)", error)
                self.errors[peer_id] = str(error)
            else:
                self.errors.pop(peer_id, None)
                await peer.connection.wait_closed()
                if self._ledger.now() - started > STABLE_SECONDS:
                    delay = FIRST_DELAY_SECONDS
            # The jitter keeps a hub's peers from all coming back in the same instant.
            await asyncio.sleep(delay * random.uniform(0.75, 1.25))
            delay = min(2 * delay, MAX_DELAY_SECONDS)


class Redialler(Redialling[Address]):
    """For SSB peers."""

    def __init__(self, connections: Connections, ledger: Ledger, witnesses: Witnesses) -> None:
        super().__init__(ledger, connections.dial, connections.objection, _ssb_address)
        self._connections = connections
        self._witnesses = witnesses
        # How many errands there are with each peer.
        self._errands = witnesses.visited
        # The peers whose connection was made for errands.
        self._temporary: set[str] = set()

    async def _store(self, peer_id: str, address: str | None) -> None:
        await super()._store(peer_id, address)
        self._witnesses.set_dialled(peer_id, address is not None)
        self._ledger.react()

    def is_wanted(self, peer_id: str) -> bool:
        """Whether the owner has asked for a connection to this peer, for good or for an errand."""
        return peer_id in self._errands or self.is_dialling(peer_id)

    def may_seek(self, peer_id: str) -> bool:
        """Whether to dial a peer that the node has only heard of, as on the local network."""
        return (
            peer_id not in self._connections.peers
            and peer_id not in self._dismissed
            and self._objection(peer_id) is None
        )

    @asynccontextmanager
    async def visit(self, address: Address, timeout: float) -> AsyncIterator[Peer]:
        """A connection for one errand. If made for errands alone, it ends with the last of them."""
        is_new = address.id not in self._connections.peers
        try:
            async with asyncio.timeout(timeout):
                peer = await self._connections.dial(address)
        except TimeoutError:
            raise NetworkError(
                f"{address.host} port {address.port} did not answer in {timeout:g} s;"
                " check the address, or raise --timeout"
            ) from None
        if is_new:
            self._temporary.add(address.id)
        self._errands[address.id] += 1
        try:
            yield peer
        finally:
            self._errands -= Counter([address.id])
            if address.id in self._temporary and address.id not in self._errands:
                self._temporary.remove(address.id)
                if not self.is_dialling(address.id):
                    await self._connections.hang_up(peer)


def _ssb_address(text: str) -> Address | None:
    return None if is_multiaddr(text) else parse_address(text)
