"""Writing to the own feed and logs, and choosing what to fetch."""

from binascii import a2b_base64
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.feeds import kept_members, readers, receipts
from ebt_node.storage.formats import values as log_values
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids
from ebt_node.web.operation import BODY, SOCKET_ONLY, Call, Feed, Force, Needs, OwnLog, operation
from ebt_node.web.schema import Between

MAX_LOGS_NAMED = 8

Content = dict[str, Any] | str
Private = Annotated[bool, "Encrypt it to this node. Others do not learn of it, or act on it."]
Public = Annotated[bool, "Let anyone read a new log, for good."]
Expect = Annotated[
    int | None,
    "The sequence that the (first) message or value should get, which makes a retry safe.",
    Between(1, MAX_SEQUENCE),
]


class Appended(NamedTuple):
    log: str
    sequence: int


@operation("POST /api/publish", Needs.WRITER, only_own=True)
async def publish(
    call: Call,
    content: Annotated[
        Content, "An object with a `type`, or boxed text. `recps` makes it private.", BODY
    ],
    expect: Expect = None,
    force: Force = False,
) -> Message:
    """Sign a message into the main feed. It is on disk when the answer comes."""
    return await call.node.publish(content, expect=expect, force=force)


@operation("POST /api/publish/many", Needs.WRITER, only_own=True)
async def publish_many(
    call: Call,
    contents: Annotated[list[Content], BODY],
    expect: Expect = None,
    force: Force = False,
) -> list[Message]:
    """Sign several messages in one commit, or none of them."""
    return await call.node.publish_many(contents, expect=expect, force=force)


@operation("POST /api/append", Needs.WRITER, only_own=True)
async def append(
    call: Call,
    log: OwnLog,
    values: Annotated[list[Any], 'JSON values. `{"$bytes": BASE64}` stands for raw bytes.'],
    public: Public = False,
    expect: Expect = None,
    force: Force = False,
    attach: Annotated[
        list[dict[str, str]] | None, 'Files for the last value, each `{"name": …, "data": BASE64}`.'
    ] = None,
) -> Appended:
    """Add values to a named log, as one atomic, signed block. A new log is private."""
    if not values:
        raise InvalidInputError("there is nothing to append; give at least one value")
    decoded, files = map(log_values.from_json, values), list(map(_file_in, attach or ()))
    last = await call.node.append(
        log, *decoded, attach=files, public=public, expect=expect, force=force
    )
    if last.sequence == len(values):
        await say_if_unshared(call, log)
    return Appended(last.log, last.sequence)


@operation(SOCKET_ONLY, Needs.WRITER)
async def append_entries(
    call: Call, log: str, values: list[Any], public: bool, expect: int | None, force: bool
) -> Entry:
    """As `append`, but it gives the last entry, without the value that its caller knows."""
    decoded = map(log_values.from_json, values)
    last = await call.node.append(log, *decoded, public=public, expect=expect, force=force)
    return replace(last, value=None)


@operation("POST /api/follow", Needs.WRITER, only_own=True)
async def follow(call: Call, feed: Feed, private: Private = False, force: Force = False) -> Message:
    """Follow a feed, and fetch it."""
    message = await call.node.follow(feed, private=private, force=force)
    _say_if_blocked(call, feed)
    await _say_if_unseen(call, private, "follow, so they will not let that feed in")
    return message


@operation("POST /api/unfollow", Needs.WRITER)
async def unfollow(call: Call, feed: Feed, force: Force = False) -> Message:
    """Stop following a feed. A block of it stays."""
    message = await call.node.unfollow(feed, force=force)
    reader, store = call.feed_id(feed), call.services.opened.store
    shared = await store.read(readers.logs_read_by, call.services.opened.identity, reader)
    if shared:
        names = ", ".join(repr(ids.split_key(log)[1]) for log in shared[:MAX_LOGS_NAMED])
        more = f" and {len(shared) - MAX_LOGS_NAMED:,} more" * (len(shared) > MAX_LOGS_NAMED)
        call.notice(f"{reader} can still read your logs {names}{more}; `unshare` or `block` it.")
    return message


@operation("POST /api/block", Needs.WRITER)
async def block(call: Call, feed: Feed, private: Private = False, force: Force = False) -> Message:
    """Stop fetching a feed, refuse it as a peer, hide yours, and unshare your logs."""
    message = await call.node.block(feed, private=private, force=force)
    await _say_if_unseen(call, private, "block, so it revokes nothing there")
    return message


@operation("POST /api/unblock", Needs.WRITER)
async def unblock(call: Call, feed: Feed, force: Force = False) -> Message:
    """Lift a block."""
    return await call.node.unblock(feed, force=force)


@operation("POST /api/request", Needs.WRITER)
async def request(
    call: Call,
    feeds: list[Feed],
    log: Annotated[str | None, "Fetch this log of each feed."] = None,
    keep: Annotated[int | None, "Hold only about this many of the log's last entries."] = None,
    stop: Annotated[bool, "End an earlier request."] = False,
) -> None:
    """Fetch feeds, or one log of each, with no public follow."""
    await call.node.request(*feeds, log=log, keep=keep, stop=stop)
    for feed in () if stop else feeds:
        _say_if_blocked(call, feed)
        if keep and log:
            await _say_if_promised(call, ids.log_key(call.feed_id(feed), log))


async def _say_if_promised(call: Call, log: str) -> None:
    if await call.services.opened.store.read(receipts.promised, log):
        call.notice(
            f"Note: {log} is held whole, since this node has signed a receipt for it;"
            " `forget` the log to end that promise."
        )


async def _say_if_unseen(call: Call, private: bool, what: str) -> None:
    """The store knows of a `members_of` that only `serve` is given."""
    if private and call.node.id in await call.services.opened.store.read(kept_members.watched):
        call.notice(f"Note: relays cannot see a private {what}; repeat it without --private.")


async def say_if_unshared(call: Call, name: str) -> None:
    store, log = call.services.opened.store, ids.log_key(call.node.id, name)
    known = await store.read(readers.own_log, log)
    if known is not None and known.private and not await store.read(readers.count, log):
        call.notice(
            f"The new log {name!r} is private, and only you can read it."
            " `ebt-node share` adds readers; a new log with --public is open to all."
        )


def _file_in(form: dict[str, str]) -> tuple[str, bytes]:
    with suppress(KeyError, ValueError):
        return form["name"], a2b_base64(form["data"], strict_mode=True)
    raise InvalidInputError('an attachment is {"name": TEXT, "data": BASE64}, and never a path')


def _say_if_blocked(call: Call, feed: str) -> None:
    if call.services.ebt.holdings.blocks(call.node.id, author := call.feed_id(feed)):
        call.notice(f"You block {author}, so it is not fetched until you unblock it.")
