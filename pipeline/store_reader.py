"""Reads a node's store by ranges of arrival numbers, beside the node if it is running."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError, NotFoundError, StorageError
from ebt_node.pipeline.paths import local_path
from ebt_node.storage.db import database, meta, schema
from ebt_node.storage.feeds import indexes, kept_blocks, private_contacts, reading
from ebt_node.storage.files.home import Home
from ebt_node.storage.files.locks import refuse_open_store
from ebt_node.storage.files.streams import SQLITE
from ebt_node.storage.keys.identity import read_secret

PART_RECORDS = 50_000

Cursor = dict[str, Any]


class StoreReplacedError(StorageError):
    """The store is not the one that a stream's checkpoint was made on, or it went backwards."""


def store_at(location: str | os.PathLike[str]) -> Path:
    """The store of a home; a backup stands for itself."""
    home = Home.at(local_path(location))
    store = home.store if home.path.is_dir() else home.path
    if not store.is_file():
        raise NotFoundError(f"there is no node's store at {home.path}; check the path of the home")
    return store.resolve()


def is_store(path: Path) -> bool:
    """A store that this process has open is known without opening it, which would unlock it."""
    try:
        refuse_open_store(path)
    except InvalidInputError:
        return True
    with path.open("rb") as file:
        return file.read(len(SQLITE)) == SQLITE


@contextmanager
def opened(store: Path) -> Iterator[sqlite3.Connection]:
    """Of any version, since all keep their records alike, and a source is never migrated."""
    with database.storage_errors(store), closing(database.connect_existing(store)) as db:
        if not schema.version_of(db, str(store)):
            raise StorageError(f"{store} is an empty database, not a store; check the path")
        yield db


class HomeState(NamedTuple):
    """What a load must know of the home that it fills."""

    owner: str
    # The last sequence held of each feed.
    heads: dict[str, int]
    blocked: list[str]


def state_of(home: Home) -> HomeState:
    me, store = read_secret(home.secret), home.store
    with database.storage_errors(store), closing(database.open_reader(store)) as db:
        heads = {feed: head.sequence for feed, head in reading.heads(db).items()}
        own_edges = indexes.edges_of(db, me.id), private_contacts.edges(db, me)
        blocked = [feed for edges in own_edges for feed in edges if edges[feed] == indexes.BLOCK]
        blocked += [block.contact for block in kept_blocks.load(db, me.id)]
    return HomeState(me.id, heads, blocked)


def ranges(after: int, up_to: int) -> list[tuple[int, int]]:
    return [(at, min(at + PART_RECORDS, up_to)) for at in range(after, up_to, PART_RECORDS)]


def past_damage(
    db: sqlite3.Connection, after: int, up_to: int
) -> Iterator[tuple[int, reading.Stored | reading.DamagedRecordError]]:
    """As `reading.arrivals`, but a damaged record costs only itself."""
    while True:
        try:
            for stored in reading.arrivals(db, after, up_to):
                after = stored.arrival
                yield after, stored
            return
        except reading.DamagedRecordError as error:
            query = "SELECT min(arrival) FROM records WHERE arrival > ?"
            (after,) = db.execute(query, (after,)).fetchone()
            yield after, error


def sealed_from(db: sqlite3.Connection, arrival: int, up_to: int) -> int:
    """Where a batch may end: never between a block and the signature that vouches for it."""
    query = "SELECT min(arrival) FROM records WHERE arrival BETWEEN ? AND ? AND sealed"
    return int(db.execute(query, (arrival, up_to)).fetchone()[0] or up_to)


def cursor_at(db: sqlite3.Connection, arrival: int) -> Cursor:
    return {"store": meta.get(db, "store_id"), "arrival": arrival, "mark": _mark(db, arrival)}


def check_cursor(db: sqlite3.Connection, cursor: Cursor) -> None:
    """An older copy of a store has the same id, and gives the same numbers to other records."""
    now = cursor_at(db, cursor["arrival"])
    if (
        now["store"] != cursor["store"]
        or now["mark"] not in (None, cursor["mark"])
        or reading.last_arrival(db) < cursor["arrival"]
    ):
        raise StoreReplacedError(
            "the store was replaced or restored since the stream's checkpoint; use a new checkpoint"
        )


def _mark(db: sqlite3.Connection, arrival: int) -> int | None:
    stored = next(reading.arrivals(db, arrival - 1, arrival), None)
    return None if stored is None else zlib.crc32(stored.body)
