"""The invites that this node has given out, and the feeds that came in by them."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ebt_node.errors import InvalidInputError

MAX_INVITES = 10_000


@dataclass(frozen=True, slots=True)
class Invite:
    """An invite that this node has given out."""

    # The public key that the code's seed gives. It names the invite, and cannot redeem it.
    id: str
    uses: int
    used: int
    # Seconds since 1970, or None for never.
    expires: float | None
    # The operator's own reminder. It is never published.
    note: str | None
    # The names of the logs that whoever uses it may read.
    share: list[str] = field(default_factory=list)

    def is_open(self, now: float) -> bool:
        return self.used < self.uses and (self.expires is None or now < self.expires)


def everything(db: sqlite3.Connection) -> list[Invite]:
    """Oldest first."""
    return [_invite(*row) for row in db.execute("SELECT * FROM invites ORDER BY rowid")]


def keys(db: sqlite3.Connection) -> set[str]:
    return {key for (key,) in db.execute("SELECT key FROM invites")}


def find(db: sqlite3.Connection, key: str) -> Invite | None:
    row = db.execute("SELECT * FROM invites WHERE key = ?", (key,)).fetchone()
    return _invite(*row) if row else None


def add(db: sqlite3.Connection, invite: Invite, now: float) -> str | None:
    """A closed invite is kept, so that its holder can be told why, until its place is needed.

    Returns the id of the one that gave way, if any did.
    """
    dropped = None
    if db.execute("SELECT count(*) FROM invites").fetchone()[0] >= MAX_INVITES:
        dropped = next((old.id for old in everything(db) if not old.is_open(now)), None)
        if dropped is None:
            raise InvalidInputError(f"{MAX_INVITES} invites are open; revoke some first")
        db.execute("DELETE FROM invites WHERE key = ?", (dropped,))
    db.execute("INSERT INTO invites VALUES (?, ?, ?, ?, ?, ?)", _row(invite))
    return dropped


def spend(db: sqlite3.Connection, key: str, feed: str) -> None:
    db.execute("UPDATE invites SET used = used + 1 WHERE key = ?", (key,))
    add_invited(db, [feed])


def revoke(db: sqlite3.Connection, key: str) -> bool:
    """False if there is no such invite."""
    return db.execute("UPDATE invites SET uses = used WHERE key = ?", (key,)).rowcount > 0


def invited(db: sqlite3.Connection) -> set[str]:
    return {feed for (feed,) in db.execute("SELECT feed FROM invited")}


def merge(db: sqlite3.Connection, invite: Invite) -> None:
    """Add an invite from another copy of the store. One that is closed in either stays closed."""
    db.execute(
        "INSERT INTO invites (key, uses, used, expires, note, share) VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (key) DO UPDATE"
        " SET uses = min(uses, excluded.uses), used = max(used, excluded.used)",
        _row(invite),
    )


def add_invited(db: sqlite3.Connection, feeds: Iterable[str]) -> None:
    db.executemany("INSERT OR IGNORE INTO invited VALUES (?)", zip(feeds))


def remove_invited(db: sqlite3.Connection, feeds: Iterable[str]) -> None:
    db.executemany("DELETE FROM invited WHERE feed = ?", zip(feeds))


def _invite(
    key: str, uses: int, used: int, expires: float | None, note: str | None, share: str = ""
) -> Invite:
    """A store that a restore replaces may be too old to have `share`."""
    return Invite(key, uses, used, expires, note, list(filter(None, share.split("\n"))))


def _row(invite: Invite) -> tuple[Any, ...]:
    return invite.id, invite.uses, invite.used, invite.expires, invite.note, "\n".join(invite.share)
