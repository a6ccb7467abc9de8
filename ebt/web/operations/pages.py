"""Reading over HTTP: a page at a time, with a wait if there is nothing yet."""

from typing import Annotated

from ebt_node.errors import GapError, InvalidInputError, PrivateLogError
from ebt_node.node.feeds.change_reader import Change, ChangeReader, Passed, feed_filter
from ebt_node.storage.feeds.changes import Wanted
from ebt_node.storage.feeds.cursors import START
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.web.long_polls import MAX_WAIT_SECONDS
from ebt_node.web.operation import Call, Feed, Log, Needs, Page, operation
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

DEFAULT_PAGE_ITEMS = 100
MAX_PAGE_ITEMS = 10_000
# A page ends early once its log entries hold about this much.
MAX_PAGE_BYTES = 16 << 20

First = Annotated[int, "The lowest sequence.", Between(0, MAX_SEQUENCE)]
Last = Annotated[int | None, "The highest sequence.", Between(0, MAX_SEQUENCE)]
Limit = Annotated[int, "The most items in a page.", Between(1, MAX_PAGE_ITEMS)]
Authors = Annotated[list[Feed] | None, "Only what these authors write."]
LogPattern = Annotated[str | None, "Only the logs whose names match this, such as `sensor-*`."]
Wait = Annotated[
    float, "If there is nothing yet, wait this many seconds for it.", Between(0, MAX_WAIT_SECONDS)
]


@operation("GET /api/messages", Needs.READER, role=Role.READ_ONLY)
async def messages(
    call: Call,
    feed: Feed,
    log: Log = None,
    from_: First = 1,
    to: Last = None,
    limit: Limit = DEFAULT_PAGE_ITEMS,
    reverse: Annotated[bool, "Newest first."] = False,
    wait: Wait = 0,
) -> Page[Message | Entry]:
    """A page of a feed's messages, or of the entries of one of its logs."""
    if wait and reverse:
        raise InvalidInputError("a read in reverse cannot wait; choose one")
    page = await _messages(call, feed, log, from_, to, limit, reverse)
    if wait and not page:
        live = call.node.read(
            feed, log=log, start=from_, end=to, limit=1, live=True, on_closed=lambda _: None
        )
        async with call.polls.waiting(wait):
            async for _ in live:
                pass
        page = await _messages(call, feed, log, from_, to, limit, reverse)
    if not page and page.warning is not None:  # An empty page would say that nothing is new.
        raise PrivateLogError(page.warning)
    return page


@operation("GET /api/changes", Needs.READER, role=Role.READ_ONLY)
async def changes(
    call: Call,
    after: Annotated[str | None, "The cursor to go on from. By default, `start`."] = None,
    feed: Authors = None,
    log: LogPattern = None,
    limit: Limit = DEFAULT_PAGE_ITEMS,
    wait: Wait = 0,
) -> Page[Change]:
    """A page of messages and entries, in the order that they became held and readable."""
    reader = call.services.change_reader
    wanted = feed_filter(map(call.feed_id, feed or ()), log)
    page: Page[Change] = Page([], None)
    page.cursor = after
    await _add_changes(page, reader, wanted, limit, live=False)
    if wait and not page:
        async with call.polls.waiting(wait):
            await _add_changes(page, reader, wanted, limit, live=True)
    return page


async def _messages(
    call: Call, feed: str, log: str | None, first: int, last: int | None, limit: int, reverse: bool
) -> Page[Message | Entry]:
    page: Page[Message | Entry] = Page([], None)
    size = 0

    def on_closed(error: PrivateLogError) -> None:
        page.warning = page.warning or str(error)

    items = call.node.read(
        feed, log=log, start=first, end=last, limit=limit + 1, reverse=reverse, on_closed=on_closed
    )
    try:
        async for item in items:
            if len(page) == limit or size > MAX_PAGE_BYTES:
                page.next = {"to" if reverse else "from": item.sequence}
                break
            page.append(item)
            size += _size(item)
    except GapError:
        if not page:
            raise
        page.next = {"from": page[-1].sequence + 1}  # The next page reports it.
    return page


async def _add_changes(
    page: Page[Change], reader: ChangeReader, wanted: Wanted | None, limit: int, *, live: bool
) -> None:
    """Go on from the page's cursor, and keep that in step, since a wait may end at any time."""
    size = 0
    async for step in reader.steps(page.cursor, wanted, live=live):
        if isinstance(step, PrivateLogError):
            page.warning = page.warning or str(step)
        elif isinstance(step, Passed):
            page.cursor = step.cursor
            if page and step.is_all:
                return
        elif isinstance(step, GapError) and not page:
            raise step
        elif isinstance(step, GapError) or len(page) == limit or size > MAX_PAGE_BYTES:
            page.next = {"after": page.cursor or START}  # The next page reports the gap.
            return
        else:
            page.append(step)
            page.cursor = step.cursor
            size += _size(step.message)


def _size(item: Message | Entry) -> int:
    """Only entries can be large."""
    return len(repr(item.value)) if isinstance(item, Entry) else 0
