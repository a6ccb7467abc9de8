"""Composes the messages that follow, unfollow, block and unblock a feed.

SSB programs let each contact message replace the one before. So a message that changes a follow
repeats a block that stands, and one that lifts a block repeats a follow. Call these inside the
transaction that signs the result, so that no other change comes in between.
"""

import sqlite3
from collections.abc import Iterable
from typing import Any

from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import indexes, kept_blocks, private_contacts, reading
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW
from ebt_node.storage.keys.box import BOXED_END
from ebt_node.storage.keys.identity import Identity

Content = dict[str, Any]


def follow(db: sqlite3.Connection, me: Identity, contact: str, private: bool) -> list[Content]:
    if _edge(db, me, contact, private) != BLOCK:
        return [_content(me, contact, private, following=True)]
    # go-ssb takes a message that says both for a follow, so the block has the last word.
    both = _content(me, contact, private, following=True, blocking=True)
    return [both, _content(me, contact, private, blocking=True)]


def block(db: sqlite3.Connection, me: Identity, contact: str, private: bool) -> list[Content]:
    return [_content(me, contact, private, blocking=True)]


def unfollow(db: sqlite3.Connection, me: Identity, contact: str) -> list[Content]:
    """It is said in private, in public or both, as the follow was."""
    ways = [private for private in (False, True) if _follows(db, me, contact, private)]
    return [
        _content(me, contact, private, following=False)
        | ({"blocking": True} if _edge(db, me, contact, private) == BLOCK else {})
        for private in ways or [_is_secret(db, me, contact)]
    ]


def unblock(db: sqlite3.Connection, me: Identity, contact: str) -> list[Content]:
    """It is said in private, in public or both, as the block was."""
    ways = [private for private in (False, True) if _edge(db, me, contact, private) == BLOCK]
    # A block whose message is lost may have been a private one.
    was_kept = kept_blocks.lift(db, me.id, contact)
    return [
        _content(me, contact, private, blocking=False)
        | ({"following": True} if _follows(db, me, contact, private) else {})
        for private in ways or [was_kept or _is_secret(db, me, contact)]
    ]


def blocked_among(db: sqlite3.Connection, me: Identity, feeds: Iterable[str]) -> set[str]:
    """Those that we block: in public, in private, or by a message that has been lost."""
    hidden = {feed for feed, edge in private_contacts.edges(db, me).items() if edge == BLOCK}
    hidden.update(block.contact for block in kept_blocks.load(db, me.id))
    return {feed for feed in feeds if feed in hidden or indexes.edge(db, me.id, feed) == BLOCK}


def _content(me: Identity, contact: str, private: bool, **relations: bool) -> Content:
    content = {"type": "contact", "contact": contact, **relations}
    return content | {"recps": [me.id]} if private else content


def _edge(db: sqlite3.Connection, me: Identity, contact: str, private: bool) -> int | None:
    if private:
        return private_contacts.edge(db, me, contact)
    return indexes.edge(db, me.id, contact)


def _is_secret(db: sqlite3.Connection, me: Identity, contact: str) -> bool:
    """The contact has been named only in private, so a needless message must not give it away."""
    return _edge(db, me, contact, False) is None and _edge(db, me, contact, True) is not None


def _follows(db: sqlite3.Connection, me: Identity, contact: str, private: bool) -> bool:
    """Under a block, that is for the last message that spoke of following to say."""
    edge = _edge(db, me, contact, private)
    if edge != BLOCK:
        return edge == FOLLOW
    if private:
        contents = private_contacts.contents(me, reading.bodies_with(db, me.id, BOXED_END))
    else:
        bodies = reading.bodies_with(db, me.id, contact.encode())
        contents = (canonical.loads(body)["content"] for body in bodies)
    following = False
    for content in contents:
        said = indexes.contact_edge(content) if isinstance(content, dict) else None
        if said is not None and said[0] == contact and (said[1] != BLOCK or "following" in content):
            following = content.get("following") is True
    return following
