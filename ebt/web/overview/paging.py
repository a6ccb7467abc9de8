"""Searching, sorting and paging, for the lists that may have a row for every feed."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ebt_node.web.overview.search import Search

Row = TypeVar("Row", bound=str | tuple[Any, ...])


@dataclass(frozen=True, slots=True)
class Query:
    """Which rows to list."""

    search: Search
    order: str
    reverse: bool
    offset: int
    limit: int

    async def select(
        self, rows: Iterable[Row], matches: Callable[[Row], bool], order: Callable[[Row], Any]
    ) -> tuple[int, list[Row]]:
        """How many rows match, and those of the page. A thread of its own keeps peers served."""

        def find() -> list[Row]:
            # By id first, so that equal rows keep their places from one page to the next.
            by_id = sorted(filter(matches, rows) if self.search.words else rows)
            return sorted(by_id, key=order, reverse=self.reverse)

        found = await asyncio.to_thread(find)
        return len(found), found[self.offset : self.offset + self.limit]


def by_name(name: str | None) -> tuple[bool, str]:
    return not name, (name or "").casefold()
