"""The names that feeds give themselves, fetched as a command comes to show them."""

from collections.abc import Iterable

from ebt_node.storage.keys import ids

# A command that shows more feeds than this fetches all names at once.
MAX_LOOKUPS = 32


class Names:
    """Remembers the answers, and says what is still to be asked."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}
        self._lookups = 0

    def get(self, feed: str) -> str | None:
        return self._known.get(feed)

    def to_ask(self, feeds: Iterable[str]) -> list[str] | None:
        """The feeds to ask about, if any. None stands for all."""
        if self._lookups > MAX_LOOKUPS:
            return []
        unknown = [feed for feed in feeds if feed not in self._known and ids.is_feed_id(feed)]
        return None if unknown and self._lookups == MAX_LOOKUPS else unknown

    def learn(self, asked: list[str] | None, names: dict[str, str]) -> None:
        self._lookups += 1
        self._known |= dict.fromkeys(asked or ()) | names
