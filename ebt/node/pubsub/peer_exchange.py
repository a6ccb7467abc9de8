"""Gossipsub's peer exchange: a well-scored peer suggests strangers for us to dial."""

from contextlib import suppress

from ebt_node.errors import EbtError
from ebt_node.netproto.libp2p.identify import open_record
from ebt_node.netproto.libp2p.keys import key_name
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.pubsub import PeerInfo
from ebt_node.netproto.ssb.address import parse_address
from ebt_node.node.peers.address_filter import MAX_ADDRESSES_TRIED, AddressFilter, HostAddress
from ebt_node.node.peers.dial_scheduler import DialScheduler, DiscoverySource
from ebt_node.node.pubsub.wires import Wire

PEER_EXCHANGE = DiscoverySource("peer exchange", max_peers=32, first_delay=1.0, max_delay=600.0)


def follow_suggestion(
    scheduler: DialScheduler, address_filter: AddressFilter, info: PeerInfo, speaker: Wire
) -> None:
    """The record of an SSB peer is its address as text. A libp2p peer's is signed by that peer."""
    if not info.record or not scheduler.has_slot_for(PEER_EXCHANGE):
        return
    found: list[HostAddress] = []
    with suppress(EbtError):
        if speaker.is_ssb:
            named = info.record.decode(errors="replace")
            if text := address_filter.address(key_name(info.id), named, speaker.host):
                found = [parse_address(text)]
        elif (record := open_record(info.record)).peer_id == info.id:
            hosts = ((address_filter.host(at.host, speaker.host), at) for at in record.addresses)
            found = [Multiaddr.of(host, at.port, info.id) for host, at in hosts if host]
    # Records tend to list loopback first, which is the least likely to lead to the peer.
    found.sort(key=lambda address: address.host == speaker.host)
    if found:
        scheduler.suggest(tuple(found[:MAX_ADDRESSES_TRIED]), PEER_EXCHANGE)
