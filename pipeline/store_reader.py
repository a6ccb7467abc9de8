"""Reads a node's store by ranges of arrival numbers, beside the node if it is running."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ebt_node.errors import NotFoundError, StorageError
from ebt_node.pipeline.paths import local_path
from ebt_node.storage.db import database, schema
from ebt_node.storage.feeds import indexes, kept_blocks, private_contacts, reading, stream_holds
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys.identity import read_secret

PART_RECORDS = 50_000


def store_at(location: str | os.PathLike[str]) -> Path:
    """The store of a home; a backup stands for itself."""
    home = Home.at(local_path(location))
    store = home.store if home.path.is_dir() else home.path
    if not store.is_file():
        raise NotFoundError(f"there is no node's store at {home.path}; check the path of the home")
    return store.resolve()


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
    """There is always one, though it may be empty."""
    starts = range(after, up_to, PART_RECORDS)
    return [(at, min(at + PART_RECORDS, up_to)) for at in starts] or [(after, after)]


def hold(store: Path, stream: str, arrival: int) -> bool:
    """Have a store's node keep what a stream has yet to read. A backup drops nothing anyway."""
    home = Home(store.parent)
    is_live = store == home.store and home.has_run()
    return not is_live or stream_holds.place(home, stream, arrival)
