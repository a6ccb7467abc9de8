"""Connections, syncing, and how far along the node is."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from ebt_node.errors import InvalidInputError, NetworkError, NotFoundError
from ebt_node.node.api.base import Base, whole_number
from ebt_node.node.config.settings import plain_address
from ebt_node.node.overview import status
from ebt_node.node.overview.status import PeerInfo, Status
from ebt_node.node.parts import Parts
from ebt_node.node.replication import receipts
from ebt_node.node.replication.catch_up import Levelling, SyncResult
from ebt_node.replication.fetching import Progress
from ebt_node.storage.formats.messages import Entry, Message


class Network(Base):
    @property
    def address(self) -> str:
        """Where SSB peers and other ebt-nodes can dial this node."""
        address = self._parts.connections.address
        if address is None:
            raise NetworkError('this node listens nowhere; open it with listen="HOST:PORT"')
        return str(address)

    async def connect(self, address: str) -> PeerInfo:
        """Dial a peer, and from then on dial it again whenever the connection is lost."""
        parts, target = self._writer, plain_address(address)
        peer = await parts.connections.dial(target)
        await parts.redialler.remember(target)
        return status.describe(parts, peer)

    async def disconnect(self, peer: str) -> None:
        """Hang up on the peer with this id, and stop dialling it."""
        parts, peer_id = self._writer, self._feed_key(peer)
        if all(known.id != peer_id for known in await status.peers(parts)):
            raise NotFoundError(f"{peer_id} is neither connected nor being dialled; see `peers`")
        await parts.redialler.forget(peer_id)
        if (connected := parts.connections.peers.get(peer_id)) is not None:
            await parts.connections.hang_up(connected)

    async def peers(self) -> list[PeerInfo]:
        """The peers that are connected, then those that are being dialled."""
        return await status.peers(self._parts)

    async def sync(
        self,
        address: str,
        *,
        timeout: float = 30,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> SyncResult:
        """Replicate both ways until level with a peer. Hangs up, unless it was connected before.

        Fails after `timeout` seconds in which nothing moves, or if a log has a gap.
        """
        parts, target = self._writer, plain_address(address)
        check_timeout(timeout)
        levelling = Levelling(target.id, parts.ledger, parts.connections, parts.replication)
        async with parts.redialler.visit(target, timeout):
            report = None if on_progress is None else lambda: on_progress(self.progress())
            await self._errands.run(levelling.wait(timeout, report))
            parts.safeguard.level_with(target.id)
            return levelling.result()

    async def caught_up(self, peer: str, *, timeout: float = 30) -> None:
        """Wait until this node and a connected peer have nothing more for each other."""
        parts, peer_id = self._writer, self._feed_key(peer)
        check_timeout(timeout)
        levelling = Levelling(peer_id, parts.ledger, parts.connections, parts.replication)
        await self._errands.run(levelling.wait(timeout))
        parts.safeguard.level_with(peer_id)

    async def held_by(
        self, message: Message | Entry, peers: int = 1, *, timeout: float | None = None
    ) -> list[str]:
        """Wait until so many peers have said that they stored `message`. Returns their ids."""
        if not isinstance(message, Message | Entry):
            raise InvalidInputError("held_by takes a message or an entry, as `publish` returns it")
        if timeout is not None:
            check_timeout(timeout)
        feed = self._feed_key(message.author, message.log if isinstance(message, Entry) else None)
        count = whole_number("peers", peers, 0)
        waiting = receipts.wait(self._writer, feed, message.sequence, count, timeout)
        return await self._errands.run(waiting)

    def progress(self) -> Progress:
        """Messages held when the present catching up began, held now, and held once it is done."""
        status.refuse_if_elsewhere(self._parts)
        return self._parts.ledger.ebt.fetching.progress()

    async def status(self) -> Status:
        return await status.describe_node(
            self._parts, sum(peer.connected for peer in await self.peers())
        )

    async def _go_online(self, parts: Parts, stack: AsyncExitStack) -> None:
        await super()._go_online(parts, stack)
        if parts.config.listen is not None:
            await parts.connections.listen(parts.config.listen)
        if self._redial:
            for address in parts.config.connect:
                await self._keep_connected(address)
            await parts.redialler.resume()

    async def _keep_connected(self, address: str) -> None:
        """As `connect`, but a peer that is down is no error."""
        await self._writer.redialler.remember(plain_address(address))


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidInputError(f"the timeout must be a number of seconds above 0, not {timeout!r}")
