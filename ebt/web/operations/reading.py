"""Reading what the node holds."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Annotated, NamedTuple

from ebt_node.errors import GapError, PrivateLogError
from ebt_node.node.feeds.change_reader import Change
from ebt_node.storage.feeds import listing
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys import ids
from ebt_node.web.operation import SOCKET_ONLY, Call, Feed, Log, Needs, operation
from ebt_node.web.roles import Role

OnGap = Callable[[GapError], object] | None
OnClosed = Callable[[PrivateLogError], object] | None


class Id(NamedTuple):
    id: str


class Cursor(NamedTuple):
    cursor: str


@operation("GET /api/whoami", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def whoami(call: Call) -> Id:
    """This node's feed id."""
    return Id(call.node.id)


@operation(SOCKET_ONLY, Needs.WRITER)
async def init(call: Call) -> Id:
    """Opening the home for writing has made or restored its identity."""
    return Id(call.node.id)


@operation("GET /api/clock", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def clock(call: Call) -> dict[str, int]:
    """The head of every feed held, and of every log, as `FEED/NAME`."""
    return await call.node.clock()


@operation("GET /api/names", Needs.READER, role=Role.DASHBOARD, only_own=True)
async def names(
    call: Call, feed: Annotated[list[Feed] | None, "By default, all that have one."] = None
) -> dict[str, str]:
    """The name that each feed gives itself. It is the author's text: escape it to show it."""
    if feed is None:
        return await call.node.names()
    return await call.services.opened.store.read(listing.names, list(map(call.feed_id, feed)))


@operation("GET /api/message", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def get(call: Call, id: Annotated[str, "The message's id."]) -> Message:
    """One message, by its id."""
    return await call.node.get(id)


def _is_not_a_live_log(given: Mapping[str, object]) -> bool:
    """A live read of a log must know whether its first entries are still to be fetched."""
    return not (given.get("live") and given.get("log"))


@operation(SOCKET_ONLY, Needs.READER, only_own=_is_not_a_live_log)
async def read(
    call: Call,
    feed: Feed,
    log: Log = None,
    start: int | None = None,
    end: int | None = None,
    limit: int | None = None,
    reverse: bool = False,
    live: bool = False,
    on_gap: OnGap = None,
    on_closed: OnClosed = None,
) -> AsyncIterator[Message | Entry]:
    items = call.node.read(
        feed,
        log=log,
        start=start,
        end=end,
        limit=limit,
        reverse=reverse,
        live=live,
        on_gap=on_gap,
        on_closed=on_closed,
    )
    if log is not None and (start or 1) == 1 and not live:
        for sentence in await call.services.missing_past_of(ids.log_key(call.feed_id(feed), log)):
            call.notice(f"Note: {sentence}.")
    async for item in items:
        yield item


@operation(SOCKET_ONLY, Needs.READER, only_own=True)
async def read_changes(
    call: Call,
    after: str | None = None,
    feed: str | None = None,
    log: str | None = None,
    live: bool = False,
    on_gap: OnGap = None,
    on_closed: OnClosed = None,
) -> AsyncIterator[Change]:
    found = call.node.changes(
        after, feed=feed, log=log, live=live, on_gap=on_gap, on_closed=on_closed
    )
    async for change in found:
        yield change


@operation("GET /api/cursor", Needs.READER, role=Role.READ_ONLY)
async def cursor(call: Call) -> Cursor:
    """The cursor after which only what is still to arrive follows."""
    return Cursor(await call.services.change_reader.latest_cursor())
