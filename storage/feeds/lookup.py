"""Finds the feeds that a person may mean by what a command or the dashboard has shown.

That is `Ann`, `Annabel Le…`, `@10CzibMf`, `@10CzibMf…` or `Ann (@10CzibMf)`, each perhaps with
`/LOG` after it. Anyone can claim a name or grind a short id, so a match proves nothing.
"""

import re
import sqlite3
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from ebt_node import pasted
from ebt_node.errors import InvalidInputError
from ebt_node.storage.db import meta
from ebt_node.storage.feeds.indexes import FOLLOW
from ebt_node.storage.keys import ids

# Room for a name whose every character was escaped, an id and a log.
MAX_CHARACTERS = 1000
# Each slash is one more way to read the text, so only this many are tried.
MAX_READINGS = 16

_SHORT_ID = r"@[A-Za-z0-9+/]{4,43}(?:=[.de0-9]{0,8})?"
_LIKE_AN_ID = re.compile(r"@[A-Za-z0-9+/]{8}")
_ELLIPSIS = re.compile(r"(?:…|\.\.\.)\Z")
_LABEL = re.compile(rf"(?:.*\s)?\(({_SHORT_ID})…?\)", re.DOTALL)
# It sorts after every character of an id.
_AFTER_IDS = "~"
_KNOWN_IDS = """
    SELECT substr(key, 1, 53) FROM feeds WHERE key BETWEEN :low AND :high
    UNION SELECT key FROM peers WHERE key BETWEEN :low AND :high
    UNION SELECT value FROM meta WHERE key = 'owner' AND value BETWEEN :low AND :high
    UNION SELECT contact FROM private_contacts WHERE contact BETWEEN :low AND :high
    UNION SELECT reader FROM log_readers WHERE reader BETWEEN :low AND :high
    UNION SELECT contact FROM feeds JOIN contacts ON author = id
        WHERE key = (SELECT value FROM meta WHERE key = 'owner') AND contact BETWEEN :low AND :high
"""
# One seek for each author, since no index leads with the contact.
_CONTACTS_OF_ALL = """
    UNION SELECT contact FROM feeds CROSS JOIN contacts
        ON author = id AND contact BETWEEN :low AND :high
"""


class Match(NamedTuple):
    feed: str
    log: str | None
    # Whether it is the own feed, or one that it follows. No stranger can bring that about.
    is_close: bool = False


def matches(db: sqlite3.Connection, text: str, others: Collection[str] = ()) -> list[Match]:
    """The close ones come first. `others` are ids that the store may not know, as of peers."""
    readings, found = list(_readings(text)), dict[str, str | None]()
    named = list(_folded_names(db)) if any(_is_name(who) for who, _ in readings) else []
    for who, log in readings:
        for feed in _feeds_meant(db, who, named, others):
            found.setdefault(feed, log)  # A slash that fits the id is a part of it.
    close = _close_feeds(db) if found else set()
    unsorted = (Match(feed, log, feed in close) for feed, log in found.items())
    return sorted(unsorted, key=lambda match: (not match.is_close, match.feed))


def is_whole(text: str) -> bool:
    """Whether it says which feed is meant, whatever the store holds."""
    return text == "me" or _whole_id(text) is not None


def ids_starting(db: sqlite3.Connection, start: str) -> list[str]:
    """Of feeds that are held, requested, followed, blocked, met or given a log's key.

    Whom others follow counts only for a start as long as a short id, since they may be millions.
    """
    query = _KNOWN_IDS + (_CONTACTS_OF_ALL if re.fullmatch(_SHORT_ID, start) else "")
    rows = db.execute(query, {"low": start, "high": start + _AFTER_IDS})
    return [feed for (feed,) in rows if feed.startswith(start)]


def names(db: sqlite3.Connection) -> Iterator[tuple[str, str]]:
    return db.execute("SELECT key, trim(name) FROM names JOIN feeds ON id = author")


def log_names(db: sqlite3.Connection, author: str | None = None) -> list[str]:
    """Of the logs that are held, requested, announced or shared, by one author or by any."""
    low, high = ids.key_range(author) if author else ("", _AFTER_IDS)
    query = """
        SELECT substr(key, 55) FROM feeds
            WHERE key BETWEEN :low AND :high AND substr(key, 54, 1) = '/'
        UNION SELECT substr(log, 55) FROM own_logs WHERE log BETWEEN :low AND :high
        UNION SELECT name FROM feeds JOIN announced_logs ON author = id
            WHERE key BETWEEN :low AND :high
    """
    return [name for (name,) in db.execute(query, {"low": low, "high": high})]


def _readings(text: str) -> Iterator[tuple[str, str | None]]:
    """Each way to cut it into a feed and a log, since ids, names and logs may all hold a slash."""
    text = pasted.unwrap(text.encode(errors="replace").decode())
    if 0 < len(text) <= MAX_CHARACTERS:
        yield text, None
        slashes = [place for place in range(1, len(text) - 1) if text[place] == "/"]
        for place in reversed(slashes[:MAX_READINGS]):
            yield text[:place], text[place + 1 :]


def _is_name(who: str) -> bool:
    """What looks like an id is never a name, or a stranger could take a friend's id for one."""
    return not (is_whole(who) or _LIKE_AN_ID.search(who))


def _feeds_meant(
    db: sqlite3.Connection, who: str, named: list[tuple[str, str]], others: Collection[str]
) -> list[str]:
    if is_whole(who):
        return list(filter(None, [_whole_id(who) or meta.owner(db)]))
    start, is_cut = _ELLIPSIS.subn("", who)
    found = []
    if _is_name(who):
        exact, cut = _folded(who), _folded(start) if is_cut else ""
        found += [feed for feed, name in named if name == exact or (cut and name.startswith(cut))]
    if label := _LABEL.fullmatch(who):
        start = label[1]
    if re.fullmatch(_SHORT_ID, start):
        found += [*ids_starting(db, start), *(feed for feed in others if feed.startswith(start))]
    return found


def _whole_id(text: str) -> str | None:
    with suppress(InvalidInputError):
        return ids.parse_feed_id(text)
    return None


def _folded_names(db: sqlite3.Connection) -> Iterator[tuple[str, str]]:
    return ((feed, _folded(name)) for feed, name in names(db))


def _folded(name: str) -> str:
    """Names that a person could not tell apart by typing them are the same name."""
    return unicodedata.normalize("NFKC", pasted.unwrap(name)).casefold()


def _close_feeds(db: sqlite3.Connection) -> set[str]:
    query = """
        SELECT :own UNION ALL SELECT contact FROM private_contacts WHERE edge = :follow
        UNION ALL SELECT contact FROM feeds JOIN contacts ON author = id
            WHERE key = :own AND edge = :follow
    """
    return {feed for (feed,) in db.execute(query, {"own": meta.owner(db), "follow": FOLLOW})}
