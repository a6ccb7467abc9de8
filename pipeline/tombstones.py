"""The table `forgotten`: what has been deleted from the lake on purpose, and is kept out of it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ebt_node.pipeline import parquet
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.schemas import rows_of


class Tombstone(NamedTuple):
    """All of an author, one of its logs, or the front of that log."""

    author: str
    log: str | None = None
    # For a trim: the sequences below this, in blocks that claim a time before `until`, if given.
    before: int | None = None
    until: int | None = None

    def covers(self, last: int | None, time: int | None) -> bool:
        if self.before is None:
            return True
        is_older = self.until is None or (time is not None and time < self.until)
        return last is not None and last < self.before and is_older

    def includes(self, other: "Tombstone") -> bool:
        """Whether it covers all that `other`, of the same author, does."""
        limits = (self.before, other.before), (self.until, other.until)
        is_as_far = all(own is None or (its is not None and own >= its) for own, its in limits)
        return self.log in (None, other.log) and is_as_far


class Tombstones:
    """All of a lake's. Executors get them too."""

    def __init__(self, stones: Iterable[Tombstone]) -> None:
        self.stones = set(stones)
        self._by_author: dict[str, list[Tombstone]] = {}
        for stone in self.stones:
            self._by_author.setdefault(stone.author, []).append(stone)
        self.authors = sorted(self._by_author)

    @classmethod
    def read(cls, files: Sequence[File]) -> "Tombstones":
        return cls(map(Tombstone._make, rows_of(parquet.read(files, Tombstone._fields))))

    def plus(self, stones: Iterable[Tombstone]) -> set[Tombstone]:
        """These and those, less each that another includes."""
        by_author = Tombstones([*self.stones, *stones])._by_author.values()
        return {
            stone
            for its in by_author
            for stone in its
            if not any(other != stone and other.includes(stone) for other in its)
        }

    def cover(self, author: str, log: str | None, last: int | None, time: int | None) -> bool:
        stones = self._by_author.get(author, ())
        return any(stone.log in (None, log) and stone.covers(last, time) for stone in stones)
