"""Live topics, swarms and libp2p peers."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from ebt_node.broadcast.router import check_topic
from ebt_node.errors import InvalidInputError, NetworkError, NotFoundError
from ebt_node.netproto.libp2p import keys
from ebt_node.netproto.libp2p.multiaddr import is_multiaddr
from ebt_node.node.api.base import whole_number
from ebt_node.node.api.network import Network, check_timeout
from ebt_node.node.config.settings import parse_multiaddr
from ebt_node.node.overview.status import PeerInfo, Status
from ebt_node.node.parts import Parts
from ebt_node.node.pubsub.subscriptions import BUFFER_EVENTS, Subscription, TopicInfo, Validator
from ebt_node.storage.keys import ids

if TYPE_CHECKING:  # The routers load only for a node that goes online, so that reading starts fast.
    from ebt_node.node.pubsub.service import Hub


class Topics(Network):
    # None in a read-only node.
    _opened_hub: "Hub | None" = None

    def subscribe(
        self, topic: str, *, validator: Validator | None = None, buffer: int = BUFFER_EVENTS
    ) -> Subscription:
        """Receive a topic's messages, this node's own included, inside an `async with` block.

        With more than `buffer` events unread, the oldest are dropped, and the next one read says
        how many in `missed`. A `validator`, plain or async, sees each event before it is delivered
        or passed on. It answers True or "accept", False or "reject", or "ignore".
        """
        if validator is not None and not callable(validator):
            raise InvalidInputError("the validator must be a function that takes an event")
        return Subscription(self._hub, _topic(topic), validator, whole_number("buffer", buffer))

    async def broadcast(
        self, topic: str, data: bytes | str, *, min_peers: int = 0, timeout: float | None = None
    ) -> int:
        """Sign a message and send it to a topic. Returns how many peers it was sent to.

        It first waits until `min_peers` subscribers are known, for at most `timeout` seconds.
        """
        if timeout is not None:
            check_timeout(timeout)
        wanted = whole_number("min_peers", min_peers, 0)
        return await self._hub.broadcast(_topic(topic), _payload(data), wanted, timeout)

    async def topics(self) -> list[TopicInfo]:
        """The topics that this node subscribes to or relays, with their links."""
        return [] if self._opened_hub is None else self._opened_hub.describe()

    def rate_peer(self, peer: str, score: float) -> None:
        """Set the app's own part of a connected peer's gossipsub score."""
        if type(score) not in (int, float):
            raise InvalidInputError(f"the score must be a number, not {score!r}")
        self._hub.rpc.rate(self._names(peer), score)

    @property
    def libp2p_address(self) -> str:
        """The multiaddr at which libp2p peers can dial this node."""
        address = self._hub.libp2p.address
        if address is None:
            raise NetworkError('this node takes no libp2p peers; open it with libp2p="HOST:PORT"')
        return str(address)

    async def connect(self, address: str) -> PeerInfo:
        """Dial a peer, and from then on dial it again whenever the connection is lost."""
        if not is_multiaddr(address):
            return await super().connect(address)
        libp2p, target = self._hub.libp2p, parse_multiaddr(address)
        peer = await libp2p.dial(target)
        await libp2p.settled(peer)
        if peer.wire is None and peer.connection.error is not None:
            raise NetworkError(f"cannot connect to {target.id}: {peer.connection.error}")
        await libp2p.redialler.remember(target)
        return libp2p.peers.get(peer.id, peer).describe()  # Its own dial may have crossed ours.

    async def disconnect(self, peer: str) -> None:
        """Hang up on the peer with this feed id or libp2p peer id, and stop dialling it."""
        libp2p, names = self._hub.libp2p, self._names(peer)
        found = [known.id for known in await self.peers() if known.id in names]
        if not found:
            raise NotFoundError(f"{names[0]} is neither connected nor being dialled; see `peers`")
        for name in found:
            if ids.is_feed_id(name):
                await super().disconnect(name)
                continue
            await libp2p.redialler.forget(name)
            if (connected := libp2p.peers.get(name)) is not None:
                await libp2p.hang_up(connected)

    async def peers(self) -> list[PeerInfo]:
        """The peers that are connected, then those that are being dialled."""
        listed = {peer.id: peer for peer in await super().peers()}
        if self._opened_hub is not None:
            listed |= self._opened_hub.libp2p.describe(listed.values())
        return sorted(listed.values(), key=lambda peer: not peer.connected)

    async def status(self) -> Status:
        status, hub = await super().status(), self._opened_hub
        if hub is not None and hub.swarm.is_member and not hub.swarm.neighbours():
            status.warnings.extend(f"cannot join: {cause}" for cause in hub.dialler.errors.values())
        if hub is not None:
            status.warnings.extend(hub.libp2p.warnings())
        return status

    @property
    def _hub(self) -> "Hub":
        self._writer  # noqa: B018
        assert self._opened_hub is not None
        return self._opened_hub

    async def _install(self, parts: Parts, stack: AsyncExitStack) -> None:
        await super()._install(parts, stack)
        if not self._readonly:
            from ebt_node.node.pubsub.service import Hub

            self._opened_hub = Hub(parts, may_dial=self._redial)
            stack.push_async_callback(self._opened_hub.close)

    async def _go_online(self, parts: Parts, stack: AsyncExitStack) -> None:
        if parts.config.libp2p is not None:
            await self._hub.libp2p.listen(parts.config.libp2p)
        await super()._go_online(parts, stack)
        await self._hub.start()

    async def _keep_connected(self, address: str) -> None:
        if is_multiaddr(address):
            await self._hub.libp2p.redialler.remember(parse_multiaddr(address))
        else:
            await super()._keep_connected(address)

    def _names(self, peer: str) -> list[str]:
        """The ids that a peer may be connected under. A feed id stands for both transports."""
        if is_multiaddr(peer):
            return [parse_multiaddr(peer).id]
        if keys.resembles_peer_id(peer):
            return [keys.format_peer_id(keys.parse_peer_id(peer))]
        feed = self._feed_key(peer)
        return [feed, keys.format_peer_id(keys.peer_id_from_ed25519(ids.public_key(feed)))]


def hub_of(node: Topics) -> "Hub":
    """For the package's own upper layers."""
    return node._hub


def _topic(topic: object) -> str:
    if not isinstance(topic, str):
        raise InvalidInputError(f"the topic must be text, not {type(topic).__name__}")
    check_topic(topic)
    return topic


def _payload(data: object) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidInputError(f"a message is bytes or text, not {type(data).__name__}; encode it")
    try:
        return data.encode()
    except UnicodeEncodeError:
        raise InvalidInputError("the text is not valid Unicode; send it as bytes") from None
