"""For each peer, a digest of our wants and its blobs from when it last had none that we want.

While that digest stays the same, the peer need not be asked again.
"""

import sqlite3

from ebt_node.storage.network.peers import MAX_REMEMBERED_VISITORS


def last_survey(db: sqlite3.Connection, peer: str) -> bytes | None:
    row = db.execute("SELECT state FROM blob_surveys WHERE peer = ?", (peer,)).fetchone()
    return row[0] if row else None


def record_survey(db: sqlite3.Connection, peer: str, state: bytes) -> None:
    db.execute("INSERT OR REPLACE INTO blob_surveys VALUES (?, ?)", (peer, state))
    db.execute(
        "DELETE FROM blob_surveys WHERE rowid IN"
        " (SELECT rowid FROM blob_surveys ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (MAX_REMEMBERED_VISITORS,),
    )
