"""The latest messages in brief. Unlike a live stream, this costs no more during a large sync."""

import sqlite3
from dataclasses import dataclass

from ebt_node.errors import EbtError
from ebt_node.storage.feeds import indexes, listing
from ebt_node.storage.formats import classic

MAX_TYPE_CHARACTERS = 52
MAX_TEXT_CHARACTERS = 280

_VERBS = {
    indexes.FOLLOW: "follows",
    indexes.BLOCK: "blocks",
    indexes.UNFOLLOW: "unfollows",
}


@dataclass(frozen=True, slots=True)
class Brief:
    """One message or block, in a line."""

    # A feed's id, or FEED/NAME for a block of a log, whose last entry has this sequence.
    feed: str
    sequence: int
    entries: int
    # Milliseconds since 1970.
    received: int
    # None if the content cannot be read here: it is private, or in a log.
    type: str | None = None
    # The start of its text or name. For a contact message: follows, unfollows or blocks.
    text: str | None = None
    contact: str | None = None


def latest(db: sqlite3.Connection, limit: int) -> list[Brief]:
    return [_brief(arrival) for arrival in listing.latest(db, limit)]


def _brief(arrival: listing.Arrival) -> Brief:
    feed, sequence, entries, received, body = arrival
    try:
        content = body and classic.decode_message(body, received).content
    except (EbtError, ValueError, LookupError):  # Damage is for `verify` to report.
        content = None
    if not isinstance(content, dict):
        return Brief(feed, sequence, entries, received)
    kind = str(content.get("type"))[:MAX_TYPE_CHARACTERS]
    if edge := indexes.contact_edge(content):
        return Brief(feed, sequence, entries, received, kind, _VERBS[edge[1]], edge[0])
    text = content.get("text", content.get("name"))
    start = text[:MAX_TEXT_CHARACTERS] if isinstance(text, str) else None
    return Brief(feed, sequence, entries, received, kind, start)
