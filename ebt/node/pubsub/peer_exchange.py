"""Gossipsub's peer exchange: dials the strangers that a well-scored peer suggests."""

from dataclasses import replace

from ebt_node.errors import EbtError, NetworkError
from ebt_node.netproto.libp2p.identify import open_record
from ebt_node.netproto.libp2p.keys import format_peer_id, key_name
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.pubsub import PeerInfo
from ebt_node.netproto.ssb.address import parse_address
from ebt_node.node.peers.address_filter import Hearsay
from ebt_node.node.peers.dial_scheduler import Connected
from ebt_node.node.peers.manager import Connections
from ebt_node.node.pubsub.dialling import Dialler
from ebt_node.node.pubsub.libp2p import Libp2pConnections
from ebt_node.node.pubsub.wires import Wire
from ebt_node.node.waiting import Tasks, log

# The most connections, made or being made, that suggestions account for.
MAX_EXCHANGED_PEERS = 32
MAX_ADDRESSES_TRIED = 3


class Exchange:
    def __init__(
        self, ssb: Connections, libp2p: Libp2pConnections, dialler: Dialler, hearsay: Hearsay
    ) -> None:
        self._ssb = ssb
        self._libp2p = libp2p
        self._dialler = dialler
        self._hearsay = hearsay
        self._tasks = Tasks()
        self._peers: set[bytes] = set()

    def consider(self, info: PeerInfo, speaker: Wire) -> None:
        if info.record and info.id not in self._peers and len(self._peers) < MAX_EXCHANGED_PEERS:
            self._peers.add(info.id)
            self._tasks.spawn(self._meet(info.id, info.record, speaker))

    async def close(self) -> None:
        await self._tasks.close()

    async def _meet(self, peer_id: bytes, record: bytes, speaker: Wire) -> None:
        dial = self._dial_ssb if speaker.is_ssb else self._dial_libp2p
        try:
            peer = await dial(peer_id, record, speaker.host)
            await peer.connection.wait_closed()
        except EbtError as error:
            log.debug("not following a suggestion of %s: %s", speaker.peer, error)
        finally:
            self._peers.remove(peer_id)

    async def _dial_ssb(self, peer_id: bytes, record: bytes, speaker: str) -> Connected:
        text = self._hearsay.address(key_name(peer_id), record.decode(errors="replace"), speaker)
        if text is None:
            raise NetworkError("its address is not one that we dial")
        address = parse_address(text)
        await self._dialler.take_turn()
        return await self._ssb.dial(
            replace(address, host=await self._hearsay.resolve(address.host))
        )

    async def _dial_libp2p(self, peer_id: bytes, envelope: bytes, speaker: str) -> Connected:
        if reason := self._libp2p.objection(format_peer_id(peer_id), is_chosen=False):
            raise NetworkError(reason)  # Before its host is so much as looked up.
        record = open_record(envelope)
        if record.peer_id != peer_id:
            raise NetworkError("its record is another peer's")
        places = [
            (host, address.port)
            for address in record.addresses
            if (host := self._hearsay.host(address.host, speaker)) is not None
        ]
        failure = NetworkError("it has no address that we dial")
        # Records tend to list loopback first, which is the least likely to lead to the peer.
        places.sort(key=lambda place: place[0] == speaker)
        for host, port in places[:MAX_ADDRESSES_TRIED]:
            await self._dialler.take_turn()
            try:
                ip = await self._hearsay.resolve(host)
                return await self._libp2p.dial(Multiaddr.of(ip, port, peer_id), is_chosen=False)
            except NetworkError as error:
                failure = error
        raise failure
