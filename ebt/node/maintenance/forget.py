"""Deletes feeds from a running node."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass

from ebt_node.errors import InvalidInputError, NotFoundError
from ebt_node.node.parts import Parts
from ebt_node.storage.db import reading
from ebt_node.storage.keys import ids
from ebt_node.storage.repair import truncate
from ebt_node.storage.repair.truncate import Cut


@dataclass(frozen=True, slots=True)
class Forgotten:
    # The feed and the logs that were deleted, their messages and entries, and the bytes of those.
    feeds: list[str]
    messages: int
    bytes: int
    # It is still within the hops, or its log still matches a pattern, so it will be fetched again.
    wanted: bool


async def forget(parts: Parts, key: str) -> Forgotten:
    """A main feed takes its logs with it, since it is what says whom their author blocks."""
    ledger = parts.ledger
    if ids.author_of(key) == parts.identity.id:
        raise InvalidInputError(
            "that is your own feed, and signing again from its start would fork it; name another"
        )

    def delete(db: sqlite3.Connection) -> tuple[list[Cut], int, int]:
        heads, sizes = reading.heads(db), reading.sizes(db)
        known = heads | reading.requests(db)
        feeds = [feed for feed in known if key in (feed, ids.author_of(feed))]
        if not feeds:
            raise NotFoundError(f"nothing of {key} is held; see `ebt-node clock` for what is")
        messages = sum(heads[feed].messages for feed in heads.keys() & feeds)
        return truncate.forget(db, feeds), messages, sum(sizes.get(feed, 0) for feed in feeds)

    def deleted(outcome: tuple[list[Cut], int, int]) -> None:
        feeds = [cut.feed for cut in outcome[0]]
        ledger.interests.request(feeds, None)
        for feed in feeds:
            ledger.splits.pop(feed, None)
        announce(parts, outcome[0])
        ledger.react()

    cuts, messages, size = await ledger.committer.submit(delete, deleted)
    await release_space(parts)
    return Forgotten([cut.feed for cut in cuts], messages, size, key in ledger.ebt.holdings.wanted)


async def release_space(parts: Parts) -> None:
    while not await parts.store.maintain(truncate.release_space):
        pass


def announce(parts: Parts, cuts: Iterable[Cut]) -> None:
    """Bring the graph and the peers in line with cuts that are committed. Then call `react`."""
    ledger = parts.ledger
    for cut in cuts:
        # Whatever stopped the feed on a link had to do with the copy that is gone.
        for session in parts.replication.sessions.values():
            session.refusals.pop(cut.feed, None)
            session.link.refused.discard(cut.feed)
        ledger.cut(cut.feed, cut.head)
        if not ids.is_log(cut.feed):
            ledger.interests.replace_edges(cut.feed, cut.edges, cut.kept_blocks)
        if not ledger.ebt.holdings.holds_any_of(author := ids.author_of(cut.feed)):
            ledger.withholding.review(author)
