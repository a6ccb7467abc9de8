"""`manifest` and `whoami`: what a peer may call, and whom it has reached."""

from typing import Any

from ebt_node.netproto.ssb import blobs, history
from ebt_node.node.peers.peer import Peer

# Every other stream that we serve is a duplex.
_SOURCES = {history.METHOD, blobs.GET, blobs.GET_SLICE, blobs.WANTS}


def attach(own_id: str, peer: Peer) -> None:
    async def whoami(_: list[Any]) -> dict[str, str]:
        return {"id": own_id}

    async def manifest(_: list[Any]) -> dict[str, Any]:
        kinds = dict.fromkeys(peer.calls, "async")
        kinds |= {name: "source" if name in _SOURCES else "duplex" for name in peer.streams}
        nested: dict[str, Any] = {}
        for name, kind in sorted(kinds.items()):
            *groups, method = name.split(".")
            place = nested
            for group in groups:
                place = place.setdefault(group, {})
            place[method] = kind
        return nested

    peer.calls |= {"whoami": whoami, "manifest": manifest}
