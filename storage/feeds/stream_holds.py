"""How far each stream has copied the store, so that `keep` and retention wait for it.

A hold is a file in the home, since a stream may run beside the node or without it, and only the
node writes the store. It has the last arrival number that the stream is done with.
"""

import re
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from ebt_node.errors import InvalidInputError
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.files.home import Home

MAX_HOLDS = 16
# A hold that is not renewed for this long is void, and so is any on a log that grows past this.
LAPSE_SECONDS = 24 * 3600
MAX_LOG_BYTES = 64 << 20

_RENEW_SECONDS = 60
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)


def place(home: Home, name: str, arrival: int) -> bool:
    """Keep the records after `arrival` for the stream with this name.

    False if there are too many holds, or the home cannot be written. A stream can do without.
    """
    if not _NAME.fullmatch(name):
        raise InvalidInputError("a stream's name is 1 to 64 letters, digits, dashes or underscores")
    if _holds(home, _RENEW_SECONDS).get(name) == arrival:
        return True
    holds = _holds(home, LAPSE_SECONDS)
    if name not in holds and len(holds) >= MAX_HOLDS:
        return False
    try:
        home.stream_holds.mkdir(exist_ok=True)
        for file in home.stream_holds.iterdir():
            if _NAME.fullmatch(file.name) and _age(file) > LAPSE_SECONDS:
                file.unlink(missing_ok=True)
        with replacing(home.stream_holds / name) as hold:
            hold.write(b"%d" % arrival)
    except OSError:
        return False
    return True


def spare_unread(db: sqlite3.Connection, log: str, before: int) -> int:
    """Where to trim a log in place of `before`, so that it keeps what a stream has yet to read.

    That is at its first block that arrived after the lowest hold, unless the log is too large.
    """
    _, _, store = db.execute("PRAGMA database_list").fetchone()
    holds = _holds(Home(Path(store).parent), LAPSE_SECONDS) if store else {}
    if not holds:
        return before
    unread = db.execute(
        "SELECT records.sequence FROM feeds JOIN records ON feed = feeds.id WHERE key = ?"
        " AND bytes <= ? AND records.sequence < ? AND arrival > ? ORDER BY records.sequence",
        (log, MAX_LOG_BYTES, before, min(holds.values())),
    ).fetchone()
    return int(unread[0]) if unread else before


def _holds(home: Home, max_seconds: float) -> dict[str, int]:
    found = {}
    for file in home.stream_holds.glob("[!.]*"):
        with suppress(OSError, ValueError):  # A stray file must not keep the node from storing.
            if _age(file) <= max_seconds:
                found[file.name] = min(int(file.read_bytes()), 2**63 - 1)
    return found


def _age(file: Path) -> float:
    return time.time() - file.stat().st_mtime
