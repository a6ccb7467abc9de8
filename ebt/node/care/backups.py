"""Copies a store while its node runs, and puts a copy back."""

import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.node.care import chores, verifying
from ebt_node.node.opening import OWNER, locked, restore_secret
from ebt_node.node.parts import Parts
from ebt_node.storage import auditing, copies, database, holds, reading, schema, writing
from ebt_node.storage.auditing import Damage, Findings, Tick
from ebt_node.storage.home import Home
from ebt_node.storage.identity import Identity, read_secret
from ebt_node.storage.locks import refuse_open_store

_SQLITE_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True, slots=True)
class Backup:
    path: str
    bytes: int
    # Feeds and logs, and their messages and entries.
    feeds: int
    messages: int


@dataclass(frozen=True, slots=True)
class Restored:
    # Whose backup it is.
    id: str
    feeds: int
    messages: int
    # Where the store that the home had is now.
    set_aside: str | None
    # A backup holds no secret. If the home has none either, `init --secret` must follow.
    has_secret: bool
    # What was left out of a damaged backup.
    damage: list[Damage]


async def backup(parts: Parts, path: Path, on_progress: Tick | None) -> Backup:
    if parts.home is not None and parts.home.owns(path):
        raise InvalidInputError(f"{path} is one of the home's own files; use another")
    write, store = partial(_write, path), parts.store.path
    if store is None:
        return await chores.on_copy(parts.store, write, on_progress)

    def from_file(tick: Tick) -> Backup:
        with closing(database.open_reader(store)) as db:
            return write(db, tick)

    return await chores.run(from_file, on_progress)


async def restore(
    home: Home,
    path: Path,
    secret: Identity | None,
    repair: bool,
    wait: float,
    on_progress: Tick | None,
) -> Restored:
    if path.resolve() == home.store.resolve():
        raise InvalidInputError(f"{path} is one of the home's own files; name a backup")
    refuse_open_store(path)
    try:
        with path.open("rb") as file:
            start = file.read(len(_SQLITE_MAGIC))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if start != _SQLITE_MAGIC:
        raise InvalidInputError(
            f"{path} is not a backup; name a file that `ebt-node backup` wrote,"
            " or use `ebt-node import` for an archive"
        )
    async with locked(home, wait):
        return await chores.run(partial(_restore, home, path, secret, repair), on_progress)


def _write(path: Path, source: sqlite3.Connection, tick: Tick) -> Backup:
    target = path.resolve()
    try:
        if target.exists() and not target.is_file():
            raise InvalidInputError(f"{path} is not a plain file; give the backup a file's name")
        with copies.draft_beside(target) as draft:
            copies.copy(source, draft, tick)
            with closing(database.connect_existing(draft)) as db:
                if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    raise sqlite3.DatabaseError
                heads = reading.heads(db).values()
            copies.put_in_place(draft, target)
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, sqlite3.Error) and database.is_damage(error):
            raise StorageError("the store is damaged; run `ebt-node verify --repair`") from None
        cause = getattr(error, "strerror", error)
        raise StorageError(f"cannot write {path}: {cause}; check the path and the disk") from None
    messages = sum(head.messages for head in heads)
    return Backup(str(path), target.stat().st_size, len(heads), messages)


def _restore(home: Home, path: Path, secret: Identity | None, repair: bool, tick: Tick) -> Restored:
    """The home changes only once the copy has passed every check."""
    ours, present = _present_store(home)
    with database.explained(home.store), copies.draft_beside(home.store) as draft:
        found = _copy_in(path, draft, tick)
        if found.damage and not repair:
            raise InvalidInputError(
                f"the backup {path} is damaged ({found.damage[0]}); use another, or add --repair"
                " to take what is sound"
            )
        if found.broken:
            draft = draft.with_name("salvaged")
            found, why = verifying.salvaged(path, draft, tick), found.damage
            found.damage[:0] = why
        with closing(database.open_writer(draft)) as db:
            owner = reading.meta(db, OWNER) or ours
            if owner is None:
                raise InvalidInputError(
                    f"{path} names no owner; run `ebt-node init --secret` first"
                )
            if secret is not None and secret.id != owner:
                raise InvalidInputError(f"{path} belongs to {owner}; give that identity's secret")
            if ours not in (None, owner):
                raise InvalidInputError(
                    f"{path} belongs to {owner}, and the home {home.path} to {ours};"
                    " restore it into a new home"
                )
            with database.transaction(db):
                _remember(db, owner, present)
        verifying.mend_file(draft, home, found, is_copy=True)
        former = copies.swap(draft, home.store, "replaced")
    if secret is not None:
        restore_secret(home, secret)
    set_aside = None if former is None else str(former)
    return Restored(
        owner, found.feeds, found.messages, set_aside, home.secret.exists(), found.damage
    )


def _copy_in(path: Path, draft: Path, tick: Tick) -> Findings:
    try:
        with closing(database.connect_existing(path)) as source:
            if not schema.version_of(source, str(path)):
                raise InvalidInputError(f"{path} is an empty database; name a backup")
            copies.copy(source, draft, tick)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if not database.is_damage(error):
            raise
        found = Findings()
        found.break_down(f"SQLite cannot read the file: {error}")
        return found
    try:
        return auditing.audit_file(draft, tick)
    except database.OutdatedStoreError:
        database.open_writer(draft).close()
        return auditing.audit_file(draft, tick)


def _present_store(home: Home) -> tuple[str | None, dict[str, holds.Held]]:
    """Whose home it is, and what its store knows of the own feeds, as far as it can be read."""
    ours = read_secret(home.secret).id if home.secret.exists() else None
    known: dict[str, holds.Held] = {}
    unreadable = suppress(sqlite3.Error, ValueError, TypeError, AttributeError)
    with unreadable, closing(database.connect_existing(home.store)) as db:
        ours = ours or reading.meta(db, OWNER)
        heads = holds.own_heads(db, ours) if ours else {}
        known = {feed: holds.Held(floor=sequence) for feed, sequence in heads.items()}
        for feed, held in holds.load(db).items():
            known[feed] = held._replace(floor=max(held.floor, heads.get(feed, 0)))
    return ours, known


def _remember(db: sqlite3.Connection, owner: str, present: dict[str, holds.Held]) -> None:
    """What the key has signed since the backup must not be signed over."""
    holds.save(db, holds.load(db) | present)
    writing.set_meta(db, OWNER, owner)
