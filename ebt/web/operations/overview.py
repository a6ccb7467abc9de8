"""The summaries that the dashboard draws."""

from typing import Annotated

from ebt_node.node.peers.peer import Traffic
from ebt_node.storage.keys import ids
from ebt_node.web.operation import Call, Feed, Log, Needs, operation
from ebt_node.web.overview import arrivals, feeds, follows, links
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

MAX_FEED_ROWS = 1000
MAX_GRAPH_FEEDS = 300
MAX_RECENT = 200


@operation("GET /api/feeds", Needs.SERVER, role=Role.DASHBOARD)
async def list_feeds(
    call: Call,
    search: Annotated[str, "Part of a name or an id, in any case."] = "",
    sort: Annotated[feeds.Order, "The nearest, A, or the largest comes first."] = "hops",
    reverse: bool = False,
    offset: Annotated[int, "How many rows to skip.", Between(0, 2**31)] = 0,
    limit: Annotated[int, "The most rows.", Between(1, MAX_FEED_ROWS)] = 100,
) -> feeds.FeedList:
    """The feeds and logs that are held or wanted, with their lag and size."""
    services, query = call.services, feeds.Query(search, sort, reverse, offset, limit)
    forks = services.known_forks.sequences
    return await feeds.page(services.opened.store, services.ebt, services.graph, forks, query)


@operation("GET /api/links", Needs.SERVER, role=Role.DASHBOARD)
async def feed_links(
    call: Call, feed: Annotated[Feed | None, "By default, all feeds."] = None, log: Log = None
) -> list[links.FeedLinks]:
    """For each peer, how many feeds are eager each way, and how many are lazy."""
    if feed is None and log is None:
        return await links.of_all_feeds(call.services.ebt)
    author = call.feed_id("me" if feed is None else feed)
    return links.of_feed(call.services.ebt, author if log is None else ids.log_key(author, log))


@operation("GET /api/graph", Needs.SERVER, role=Role.DASHBOARD)
async def follow_graph(
    call: Call,
    feed: Feed = "me",
    limit: Annotated[int, "The most feeds.", Between(1, MAX_GRAPH_FEEDS)] = 120,
) -> follows.Graph:
    """The follows and blocks within three steps of a feed."""
    return follows.around(call.services.graph.edges, call.feed_id(feed), limit)


@operation("GET /api/recent", Needs.SERVER, role=Role.DASHBOARD)
async def recent(
    call: Call, limit: Annotated[int, "The most messages.", Between(1, MAX_RECENT)] = 30
) -> list[arrivals.Brief]:
    """The messages and log blocks that were stored last, in brief, newest first."""
    return await call.services.opened.store.read(arrivals.latest, limit)


@operation("GET /api/traffic", Needs.SERVER, role=Role.DASHBOARD)
async def traffic(call: Call) -> Traffic:
    """Messages and TCP bytes exchanged with SSB peers since the node started."""
    return call.services.manager.traffic()
