"""Which records a later signature vouches for, when they come in any order and on any branch."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ebt_node.storage.formats.registry import format_of


def covered_ids(newest_first: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
    """The ids of the unsigned records that lie within the `seal_window` of a signed descendant.

    Each record is its feed, first, last, id, previous, size, and whether its signature verifies.
    """
    # For a record not yet met: the bytes from its end to the start of its nearest signed one.
    to_seal: dict[tuple[str, int, object], float] = {}
    for feed, first, last, id, previous, size, is_signed in newest_first:
        onward = to_seal.pop((feed, last, id), math.inf)
        distance = 0 if is_signed else size + onward
        if distance <= format_of(feed).seal_window:
            parent = (feed, first - 1, previous)
            to_seal[parent] = min(distance, to_seal.get(parent, math.inf))
            if not is_signed:
                yield id
