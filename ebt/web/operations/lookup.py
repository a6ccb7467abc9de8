"""The feeds and peers that a name or a short id may stand for. Only commands ask this."""

import re
from typing import NamedTuple

from ebt_node import pasted
from ebt_node.storage.feeds import lookup
from ebt_node.storage.feeds.lookup import Match
from ebt_node.web.operation import SOCKET_ONLY, Call, Needs, operation

MAX_MATCHES = 5

# libp2p's peer ids all start alike, so the dashboard shows their ends.
_END_OF_A_PEER_ID = re.compile(r"(?:…|\.\.\.)([A-Za-z0-9]{4,})")


class Matches(NamedTuple):
    first: list[Match]
    total: int


@operation(SOCKET_ONLY, Needs.READER, only_own=True)
async def matching_feeds(call: Call, text: str) -> Matches:
    connected = list(call.services.manager.peers)
    found = await call.services.opened.store.read(lookup.matches, text, connected)
    return Matches(found[:MAX_MATCHES], len(found))


@operation(SOCKET_ONLY, Needs.SERVER)
async def matching_peers(call: Call, text: str) -> Matches:
    """Among those that are connected or being dialled."""
    peers = {peer.id for peer in await call.node.peers()}
    if end := _END_OF_A_PEER_ID.fullmatch(pasted.unwrap(text)):
        found = [Match(peer, None) for peer in sorted(peers) if peer.endswith(end[1])]
    else:
        feeds = await call.services.opened.store.read(lookup.matches, text, peers)
        found = [match for match in feeds if match.feed in peers and match.log is None]
    return Matches(found[:MAX_MATCHES], len(found))
