"""The summaries that the dashboard draws."""

from typing import Annotated

from ebt_node.node.maintenance.members import MemberState
from ebt_node.node.peers.peer import Traffic
from ebt_node.storage.keys import ids
from ebt_node.web.operation import Call, Feed, Log, Needs, operation
from ebt_node.web.overview import arrivals, feeds, follows, links, members
from ebt_node.web.overview import log as logs
from ebt_node.web.overview.paging import Query
from ebt_node.web.overview.search import Search
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

MAX_FEED_ROWS = 1000
MAX_GRAPH_FEEDS = 300
MAX_RECENT = 200

Words = Annotated[str, "Part of a name, of `Name/log` or of an id, in any case."]
Offset = Annotated[int, "How many rows to skip.", Between(0, 2**31)]
Limit = Annotated[int, "The most rows.", Between(1, MAX_FEED_ROWS)]


@operation("GET /api/feeds", Needs.SERVER, role=Role.DASHBOARD)
async def list_feeds(
    call: Call,
    search: Words = "",
    sort: Annotated[feeds.Order, "The nearest, A, or the largest comes first."] = "hops",
    reverse: bool = False,
    offset: Offset = 0,
    limit: Limit = 100,
) -> feeds.FeedList:
    """The feeds and logs that are held or wanted, with their lag and size."""
    services, query = call.services, Query(Search.parse(search), sort, reverse, offset, limit)
    return await feeds.page(services.opened.store, services.ebt, services.graph, query)


@operation("GET /api/members", Needs.SERVER, role=Role.DASHBOARD)
async def list_members(
    call: Call,
    search: Words = "",
    state: Annotated[MemberState | None, "Only the members in this state."] = None,
    sort: Annotated[members.Order, "The silent, A, the oldest or the most comes first."] = "state",
    reverse: bool = False,
    offset: Offset = 0,
    limit: Limit = 100,
) -> members.MemberList:
    """The members of `members_of`, each with its last contact and its lag."""
    query = Query(Search.parse(search), sort, reverse, offset, limit)
    return await members.page(call.services.members, state, query)


@operation("GET /api/log", Needs.SERVER, role=Role.DASHBOARD)
async def log_view(
    call: Call, log: Annotated[str, "The log's name."], feed: Feed = "me"
) -> logs.LogView:
    """A log's latest values, its readers, and the receipts that it waits for."""
    services, opened = call.services, call.services.opened
    key, receipts = ids.log_key(call.feed_id(feed), log), services.receipt_exchange
    return await logs.view(opened.store, opened.identity, services.keyring, receipts, key)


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
