"""Parts of the sentences in which a node speaks to its owner."""

from collections.abc import Sequence

MAX_NAMED = 5


def listed(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
