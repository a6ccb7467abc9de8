"""The calls of ssb-friends that ask about the follow graph."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ebt_node.muxrpc_api.options import Options
from ebt_node.node.node import Node, services_of
from ebt_node.node.runtime import Pace, paced_map
from ebt_node.replication.graph import FollowGraph
from ebt_node.storage.feeds.edges import Edges
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW

FEEDS_A_STEP = 500


async def is_following(node: Node, arguments: list[Any]) -> bool:
    return _edge(node, "friends.isFollowing", arguments) == FOLLOW


async def is_blocking(node: Node, arguments: list[Any]) -> bool:
    return _edge(node, "friends.isBlocking", arguments) == BLOCK


async def hops(node: Node, arguments: list[Any]) -> dict[str, int]:
    """The node's own distances will not do, since `members_of` and a sync's `hops` change them."""
    options = Options("friends.hops", arguments, ("start", "max", "reverse"))
    services = services_of(node)
    start = options.feed("start") if "start" in options else node.id
    usual, edges = services.config.hops, services.graph.edges
    most = options.whole_number("max", 0) or usual
    reach = min(most, len(edges) + 1)
    if options.flag("reverse"):
        edges = await _reversed(edges)
    elif start == node.id:
        # ssb-friends cuts its usual answer short, and so leaves in the blocks from farther out.
        reach = max(reach, usual)
    graph, pace = FollowGraph(start, reach, edges), Pace()
    while not graph.is_settled:
        graph.settle(FEEDS_A_STEP)
        if pace.is_due():
            await pace.pause()
    return {feed: distance for feed, distance in graph.distances.items() if distance <= most}


def _edge(node: Node, method: str, arguments: list[Any]) -> int | None:
    options = Options(method, arguments, ("source", "dest"))
    return services_of(node).graph.edges_of(options.feed("source")).get(options.feed("dest"))


async def _reversed(edges: Mapping[str, Edges]) -> dict[str, Edges]:
    incoming: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def turn_round(author: str) -> None:
        for contact, edge in edges.get(author, {}).items():
            incoming[contact][author] = edge

    await paced_map(turn_round, list(edges))
    return dict(zip(incoming, await paced_map(Edges.of, incoming.values()), strict=True))
