"""The follow graph as a node keeps it in memory, at 8 bytes an edge."""

import sqlite3
import sys
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Self

from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW, UNFOLLOW

KINDS = FOLLOW, BLOCK, UNFOLLOW
# Most authors neither block nor unfollow, and share this. It is never changed.
_NONE: list[str] = []


class Edges(Mapping[str, int]):
    """One author's edge to each contact. It keeps a sorted list of contacts for each kind."""

    __slots__ = ("_contacts",)

    def __init__(self, *contacts: Iterable[str]) -> None:
        """Takes nothing, or the contacts for each of `KINDS`."""
        self._contacts = [sorted(some) or _NONE for some in contacts] or [_NONE] * len(KINDS)

    @classmethod
    def of(cls, edges: Mapping[str, int]) -> Self:
        return cls(*([one for one, edge in edges.items() if edge == kind] for kind in KINDS))

    def __getitem__(self, contact: str) -> int:
        if (kind := self._find(contact)) is None:
            raise KeyError(contact)
        return kind

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._contacts)

    def __len__(self) -> int:
        return sum(map(len, self._contacts))

    def of_kind(self, kind: int) -> Sequence[str]:
        return self._contacts[KINDS.index(kind)]

    def replace(self, contact: str, kind: int | None) -> int | None:
        """None removes the edge. Returns the kind that it had."""
        if (old := self._find(contact)) == kind:
            return old
        if old is not None:
            contacts = self._contacts[KINDS.index(old)]
            del contacts[bisect_left(contacts, contact)]
        if kind is not None:
            if (contacts := self._contacts[KINDS.index(kind)]) is _NONE:
                contacts = self._contacts[KINDS.index(kind)] = []
            insort(contacts, contact)
        return old

    def _find(self, contact: str) -> int | None:
        for kind, contacts in zip(KINDS, self._contacts, strict=True):
            at = bisect_left(contacts, contact)
            if at < len(contacts) and contacts[at] == contact:
                return kind
        return None


def load(db: sqlite3.Connection) -> dict[str, Edges]:
    """Every author's edges. SQLite joins each list, which is far quicker than a row an edge."""
    lists = ", ".join(f"group_concat(contact, ' ') FILTER (WHERE edge = {kind})" for kind in KINDS)
    key = "(SELECT key FROM feeds WHERE id = author)"
    rows = db.execute(f"SELECT {key}, {lists} FROM contacts GROUP BY author")
    return {
        sys.intern(author): Edges(*(map(sys.intern, (text or "").split()) for text in texts))
        for author, *texts in rows
        if author is not None
    }
