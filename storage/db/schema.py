"""The store's tables, and the steps that bring an older store up to date."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing

from ebt_node.errors import StorageError

# "EBTn": tells our files from any other SQLite database.
APPLICATION_ID = 0x4542546E
_TYPES = ("integer", "real", "text", "blob")

# Step n turns version n into version n + 1. A released step is never edited: add another.
MIGRATIONS: Sequence[str] = (
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
    INSERT INTO meta VALUES ('store_id', lower(hex(randomblob(8))));

    -- We hold first..sequence, and `head` is the id of the last record. Empty: sequence = 0.
    CREATE TABLE feeds (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        first INTEGER NOT NULL DEFAULT 1,
        sequence INTEGER NOT NULL DEFAULT 0,
        head BLOB,
        bytes INTEGER NOT NULL DEFAULT 0,
        requested INTEGER NOT NULL DEFAULT 0,
        keep INTEGER NOT NULL DEFAULT 0
    );

    -- A record holds `entries` sequences, up to `sequence`. An arrival number is never reused.
    CREATE TABLE records (
        arrival INTEGER PRIMARY KEY AUTOINCREMENT,
        feed INTEGER NOT NULL,
        sequence INTEGER NOT NULL,
        entries INTEGER NOT NULL,
        received INTEGER NOT NULL,
        sealed INTEGER NOT NULL,
        id_prefix INTEGER,
        checksum INTEGER NOT NULL,
        body BLOB NOT NULL
    );
    CREATE UNIQUE INDEX records_in_order ON records (feed, sequence);

    -- Filled on demand: an index on random hashes would slow every commit as the store grows.
    CREATE TABLE message_ids (
        id_prefix INTEGER, arrival INTEGER, PRIMARY KEY (id_prefix, arrival)
    ) WITHOUT ROWID;

    -- What main feeds say. These can be rebuilt from `records`.
    CREATE TABLE contacts (
        author INTEGER, contact TEXT, edge INTEGER NOT NULL, PRIMARY KEY (author, contact)
    ) WITHOUT ROWID;
    CREATE TABLE announced_logs (
        author INTEGER, name TEXT, PRIMARY KEY (author, name)
    ) WITHOUT ROWID;
    CREATE TABLE names (author INTEGER PRIMARY KEY, name TEXT NOT NULL);
    CREATE TABLE named_blobs (author INTEGER, hash BLOB, PRIMARY KEY (author, hash)) WITHOUT ROWID;
    CREATE TABLE named_pubs (
        author INTEGER, pub TEXT, host TEXT NOT NULL, port INTEGER NOT NULL,
        PRIMARY KEY (author, pub)
    ) WITHOUT ROWID;

    -- `key` is the id that the invite's seed gives. The seed itself is never stored.
    CREATE TABLE invites (
        key TEXT PRIMARY KEY,
        uses INTEGER NOT NULL,
        used INTEGER NOT NULL,
        expires REAL,
        note TEXT
    );
    CREATE TABLE invited (feed TEXT PRIMARY KEY) WITHOUT ROWID;

    -- Stands for our wants and a peer's blobs, as they were when it last had nothing for us.
    CREATE TABLE blob_surveys (peer TEXT NOT NULL UNIQUE, state BLOB NOT NULL);

    -- `address` is set for the peers that we dial again.
    CREATE TABLE peers (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        address TEXT,
        last_seen REAL,
        last_level REAL,
        last_full_clock REAL
    );
    CREATE TABLE peer_clocks (
        peer INTEGER, feed INTEGER, sequence INTEGER NOT NULL, PRIMARY KEY (peer, feed)
    ) WITHOUT ROWID;

    CREATE TABLE forks (
        feed TEXT PRIMARY KEY,
        sequence INTEGER NOT NULL,
        exact INTEGER NOT NULL,
        proof BLOB NOT NULL
    );
    CREATE TABLE forked_peers (
        peer TEXT, feed TEXT, since INTEGER NOT NULL, PRIMARY KEY (peer, feed)
    ) WITHOUT ROWID;

    -- The last thing that went wrong with a peer. An empty `feed` stands for the connection.
    CREATE TABLE peer_errors (
        peer TEXT NOT NULL, feed TEXT NOT NULL, error TEXT NOT NULL, at REAL NOT NULL,
        UNIQUE (feed, peer)
    );

    -- Dropped for the disk budget, with the priority and the size that each had then.
    CREATE TABLE shed (feed TEXT PRIMARY KEY, priority INTEGER NOT NULL, bytes INTEGER NOT NULL);
    """,
    """
    -- Where a peer's copy of a log starts, if not at 1. Version 1 did not know, which is 0 here.
    CREATE TABLE peer_tails (
        feed INTEGER, peer INTEGER, first INTEGER NOT NULL, PRIMARY KEY (feed, peer)
    ) WITHOUT ROWID;
    INSERT INTO peer_tails SELECT feed, peer, 0 FROM peer_clocks JOIN feeds ON id = feed
        WHERE length(key) > 53 AND peer_clocks.sequence > 0;

    -- A feed's sequences up to `last` were dropped, and would have come at this arrival number.
    CREATE TABLE gaps (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        feed INTEGER NOT NULL UNIQUE,
        arrival INTEGER NOT NULL,
        last INTEGER NOT NULL
    );
    CREATE INDEX gaps_in_order ON gaps (arrival);

    -- Blocks that outlive the messages that made them, until the feed is that long again.
    CREATE TABLE kept_blocks (
        author INTEGER, contact TEXT, until INTEGER NOT NULL, id_prefix INTEGER,
        PRIMARY KEY (author, contact)
    ) WITHOUT ROWID;

    -- What the encrypted contact messages of the own feed say.
    CREATE TABLE private_contacts (contact TEXT PRIMARY KEY, edge INTEGER NOT NULL) WITHOUT ROWID;

    -- Authors whose feeds are served though they are not fetched. Version 1 did not say how a
    -- feed came, so all count as imported but those that the owner has unfollowed.
    CREATE TABLE imported (author TEXT PRIMARY KEY) WITHOUT ROWID;
    INSERT INTO imported SELECT substr(key, 1, 53) FROM feeds WHERE sequence > 0 EXCEPT
        SELECT contact FROM contacts JOIN feeds ON id = author
        WHERE key = (SELECT value FROM meta WHERE key = 'owner') AND edge < 0;
    """,
    """
    -- An index of what the own feed says about its logs' readers. `epoch` is the one to write in.
    CREATE TABLE own_logs (log TEXT PRIMARY KEY, private INTEGER, epoch BLOB) WITHOUT ROWID;
    CREATE TABLE log_readers (
        log TEXT, reader TEXT, from_start INTEGER NOT NULL, PRIMARY KEY (log, reader)
    ) WITHOUT ROWID;
    CREATE INDEX logs_of_a_reader ON log_readers (reader);
    CREATE TABLE log_epochs (
        log TEXT NOT NULL, id BLOB NOT NULL, start INTEGER NOT NULL, UNIQUE (log, id)
    );
    -- The own message that last removed a reader. The row stays if that message is lost.
    CREATE TABLE removed_readers (
        log TEXT, reader TEXT, sequence INTEGER NOT NULL, PRIMARY KEY (log, reader)
    ) WITHOUT ROWID;

    -- Stands for each own log's last append that had `expect`, to know a retry of it after a trim.
    CREATE TABLE last_appends (
        log TEXT PRIMARY KEY, fingerprint BLOB NOT NULL, timestamp INTEGER NOT NULL
    ) WITHOUT ROWID;

    -- Which of an author's messages, up to some sequence, are grants to us. No key is stored.
    CREATE TABLE grants (
        author INTEGER, sequence INTEGER, PRIMARY KEY (author, sequence)
    ) WITHOUT ROWID;
    CREATE TABLE grants_indexed (author INTEGER PRIMARY KEY, sequence INTEGER NOT NULL);

    -- Receipts and retention.

    -- Whom main feeds ask for receipts. The release stored such messages, and did not index them.
    CREATE TABLE receipt_asks (
        author INTEGER, name TEXT, reader TEXT, asked INTEGER NOT NULL,
        PRIMARY KEY (author, name, reader)
    ) WITHOUT ROWID;
    WITH asks AS MATERIALIZED (
        SELECT feed, sequence, json_extract(CAST(body AS TEXT), '$.content') AS content FROM records
        WHERE id_prefix IS NOT NULL AND instr(body, CAST('"ebt-node/ask"' AS BLOB))
        AND json_valid(CAST(body AS TEXT))
    )
    INSERT OR REPLACE INTO receipt_asks
        SELECT feed, json_extract(content, '$.name'), key, value
        FROM (SELECT * FROM asks WHERE json_valid(content)), json_each(content, '$.readers')
        WHERE json_extract(content, '$.type') = 'ebt-node/ask' AND type IN ('true', 'false')
        AND json_type(content, '$.name') = 'text' AND key GLOB '@*=.ed25519' ORDER BY sequence;

    -- The highest receipt of each reader, and the highest that is on the chain of an own log.
    CREATE TABLE receipts (
        log TEXT, reader TEXT, checksum INTEGER NOT NULL, body BLOB NOT NULL,
        PRIMARY KEY (log, reader)
    ) WITHOUT ROWID;
    CREATE TABLE counted_receipts (
        log TEXT, reader TEXT, checksum INTEGER NOT NULL, body BLOB NOT NULL,
        PRIMARY KEY (log, reader)
    ) WITHOUT ROWID;

    -- What this node has signed for, with the author's main feed as long as it was then.
    -- `overridden_keep` is a window that was requested afterwards, and is not applied.
    CREATE TABLE promises (
        log TEXT PRIMARY KEY,
        first INTEGER NOT NULL,
        last INTEGER NOT NULL,
        main_sequence INTEGER NOT NULL,
        bytes INTEGER NOT NULL,
        overridden_keep INTEGER NOT NULL DEFAULT 0
    ) WITHOUT ROWID;

    -- The rule by which an own log is trimmed. `readers` has feed ids, with spaces between.
    CREATE TABLE retention (
        log TEXT PRIMARY KEY, readers TEXT NOT NULL, entries INTEGER, days REAL
    ) WITHOUT ROWID;

    -- Trims.
    -- A log was last cut after the block with this `id`, which ends at `sequence`. The entries
    -- before `floor` went on purpose, and are not taken back.
    CREATE TABLE cuts (
        feed INTEGER PRIMARY KEY,
        sequence INTEGER NOT NULL,
        id BLOB NOT NULL,
        floor INTEGER NOT NULL
    );
    -- The farthest `trim --everywhere` of each log, from its author's main feed.
    CREATE TABLE signed_trims (
        author INTEGER, name TEXT, before INTEGER NOT NULL, previous BLOB, timestamp REAL NOT NULL,
        PRIMARY KEY (author, name)
    ) WITHOUT ROWID;
    -- While our copy ends at `sequence`, a peer that we believe has nothing before `first`.
    -- If it has no block at all, `head` is what it gives as the id of the last.
    CREATE TABLE unreachable (
        feed INTEGER PRIMARY KEY, sequence INTEGER NOT NULL, first INTEGER NOT NULL, head BLOB
    );
    -- The last sequence of the record at `arrival`, which is below `last` if it was backfilled.
    ALTER TABLE gaps ADD COLUMN place INTEGER;

    -- Attachments. `sequence` is the last of the block. This can be rebuilt from `records`.
    CREATE TABLE attached_blobs (
        feed INTEGER, sequence INTEGER, hash BLOB, PRIMARY KEY (feed, sequence, hash)
    ) WITHOUT ROWID;
    CREATE INDEX attached_blobs_by_hash ON attached_blobs (hash);
    CREATE INDEX named_blobs_by_hash ON named_blobs (hash);
    INSERT INTO meta SELECT 'attachments_unindexed', 1 FROM feeds WHERE length(key) > 53 LIMIT 1;

    -- Blobs whose files are to be deleted, unless something else names them.
    CREATE TABLE released_blobs (id INTEGER PRIMARY KEY AUTOINCREMENT, hash BLOB NOT NULL UNIQUE);

    -- Membership.
    -- The names of the logs that an invite shares, one a line.
    ALTER TABLE invites ADD COLUMN share TEXT NOT NULL DEFAULT '';
    -- Each feed that `members_of` has named. While it is shorter than `until`, the kept list holds.
    CREATE TABLE member_lists (
        feed TEXT PRIMARY KEY, until INTEGER NOT NULL, id_prefix INTEGER
    ) WITHOUT ROWID;
    CREATE TABLE kept_members (
        feed TEXT, contact TEXT, edge INTEGER NOT NULL, PRIMARY KEY (feed, contact)
    ) WITHOUT ROWID;

    -- Filled on demand, for scripts that page by the time of arrival.
    CREATE TABLE stamps (arrival INTEGER PRIMARY KEY, stamp REAL NOT NULL UNIQUE);
    """,
    """
    -- When each member was last connected, once its row in `peers` has made way for others.
    CREATE TABLE members_seen (key TEXT PRIMARY KEY, last_seen REAL NOT NULL) WITHOUT ROWID;
    -- When the head was stored, as of the last trim, which may have deleted that record.
    ALTER TABLE feeds ADD COLUMN head_received INTEGER;
    """,
)


def version_of(db: sqlite3.Connection, name: str) -> int:
    """The store's version, 0 if it is empty. Refuses, untouched, a file that we cannot read."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and tables:
        raise StorageError(f"{name} is not an ebt-node store; move it away or use another home")
    if version > len(MIGRATIONS):
        raise StorageError(
            f"{name} has store version {version}, and this ebt-node reads up to"
            f" {len(MIGRATIONS)}; upgrade ebt-node"
        )
    return int(version)


def migrate(db: sqlite3.Connection, version: int) -> None:
    """Run each missing step in a transaction of its own, so that a crash loses only that step."""
    for reached, step in enumerate(MIGRATIONS[version:], start=version + 1):
        try:
            db.executescript(
                f"BEGIN IMMEDIATE; {step}; PRAGMA application_id = {APPLICATION_ID};"
                f" PRAGMA user_version = {reached}; COMMIT"
            )
        finally:
            db.rollback()


def has_expected_tables(db: sqlite3.Connection) -> bool:
    """Whether it has each table and index of a new store, defined to the letter."""
    query = "SELECT name, sql FROM sqlite_master"
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as new:
        migrate(new, 0)
        return set(new.execute(query)) <= set(db.execute(query))


def mistyped_rows(db: sqlite3.Connection) -> Iterator[str]:
    """For each table but `records`, the FROM clause of the rows that hold a wrong type."""
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'records'"
    for (table,) in db.execute(tables).fetchall():
        columns = db.execute("SELECT name, lower(type) FROM pragma_table_info(?)", (table,))
        wrong = [
            f"typeof({name}) NOT IN ('{kind}', 'null')" for name, kind in columns if kind in _TYPES
        ]
        if wrong:
            yield f"FROM {table} WHERE {' OR '.join(wrong)}"
