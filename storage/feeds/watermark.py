"""A line beside the store that says how much the key has signed.

A store can go backwards and still look sound: its write-ahead log is damaged, or someone puts an
old copy in its place. The line is written after each commit and never synced, so it costs
microseconds and is never ahead of a sound store.
"""

import os
import re
import sqlite3
from collections.abc import Mapping
from pathlib import Path

from ebt_node.storage.feeds import publish_locks

# The key's id, the length of its main feed, and that of all its feeds and logs together.
_LINE = re.compile(r"(\S+) ([0-9]{20}) ([0-9]{20})\n")


class Watermark:
    """Keeps the line up to date as own feeds change. With no path it writes none.

    Give it lower numbers only after a publish lock is committed, or a loss would be hidden.
    """

    def __init__(self, path: Path | None, own_id: str, heads: Mapping[str, int]) -> None:
        self._path, self._own_id = path, own_id
        self._heads = dict(heads)
        self._in_all = sum(heads.values())
        # It stays open, since opening it for each commit would cost a twentieth of an append.
        self._file: int | None = None
        self._write()

    def move(self, feed: str, sequence: int) -> None:
        self._in_all += sequence - self._heads.get(feed, 0)
        self._heads[feed] = sequence
        self._write()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _write(self) -> None:
        if self._path is None:
            return
        line = f"{self._own_id} {self._heads.get(self._own_id, 0):020} {self._in_all:020}\n"
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.lseek(self._file, 0, os.SEEK_SET)
            os.write(self._file, line.encode())
        except OSError:  # It is a second line of defence, and may lag.
            pass


def hold_if_below(db: sqlite3.Connection, path: Path, own_id: str) -> None:
    """Lock publishing if the store holds less of the own feeds than the line says."""
    try:
        found = _LINE.match(path.read_text("ascii", "replace"))
    except OSError:
        return
    if (
        found
        and found[1] == own_id
        and int(found[3]) > sum(publish_locks.own_heads(db, own_id).values())
    ):
        publish_locks.after_restore(db, own_id)
        publish_locks.place(db, own_id, int(found[2]))
