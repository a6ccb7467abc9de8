"""The latest messages in brief. Unlike a live stream, this costs no more during a large sync."""

import sqlite3
from contextlib import suppress
from dataclasses import dataclass

from ebt_node.errors import EbtError
from ebt_node.storage.feeds import indexes, listing
from ebt_node.storage.formats import classic, logs, values
from ebt_node.storage.keys import ids
from ebt_node.web import json_codec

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
    # None for a private message, and for a block.
    type: str | None = None
    # The start of its text or name. For a contact message: follows, unfollows or blocks. For a
    # small block of a public log: its last value, as JSON.
    text: str | None = None
    contact: str | None = None
    # It is a small block of a private log. This list may be on a wall, so it opens none.
    private: bool = False


def latest(db: sqlite3.Connection, limit: int) -> list[Brief]:
    return [_brief(arrival) for arrival in listing.latest(db, limit)]


def start_of_value(value: object) -> str:
    text = json_codec.dumps(values.to_json(value)).decode()
    return text if len(text) <= MAX_TEXT_CHARACTERS else f"{text[: MAX_TEXT_CHARACTERS - 1]}…"


def _brief(arrival: listing.Arrival) -> Brief:
    feed, sequence, entries, received, body = arrival
    content = None
    with suppress(EbtError, ValueError, LookupError):  # Damage is for `verify` to report.
        if body and ids.is_main_feed(feed):
            content = classic.decode_message(body, received).content
        elif body and ids.is_log(feed):
            if logs.envelope_of(body) is not None:
                return Brief(feed, sequence, entries, received, private=True)
            value = next(logs.entries(body, None, reverse=True)).value
            return Brief(feed, sequence, entries, received, text=start_of_value(value))
    if not isinstance(content, dict):
        return Brief(feed, sequence, entries, received)
    kind = str(content.get("type"))[:MAX_TYPE_CHARACTERS]
    if edge := indexes.contact_edge(content):
        return Brief(feed, sequence, entries, received, kind, _VERBS[edge[1]], edge[0])
    text = content.get("text", content.get("name"))
    start = text[:MAX_TEXT_CHARACTERS] if isinstance(text, str) else None
    return Brief(feed, sequence, entries, received, kind, start)
