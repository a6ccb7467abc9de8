"""What a person types or pastes into a search box."""

from contextlib import suppress
from typing import NamedTuple, Self

from ebt_node import pasted
from ebt_node.errors import InvalidInputError
from ebt_node.storage.keys import ids


class Search(NamedTuple):
    """It matches any part of a feed's key, or of the `Name/log` under which that is shown."""

    words: str
    # The feed or log that the text names in full, if it does.
    key: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        text = pasted.unwrap(text)
        key = text if ids.is_feed_key(text) else None
        with suppress(InvalidInputError):
            key = ids.parse_feed_id(text)
        return cls((key or text).casefold(), key)

    def matches(self, feed: str, name: str | None) -> bool:
        if self.key is not None:
            return feed.startswith(self.key)
        author = ids.author_of(feed)
        log = feed[len(author) :]
        # An id may be shown cut short, as in `@AbCdEfGh…/sensor`.
        start, dots, rest = self.words.partition("…")
        if dots and author.casefold().startswith(start) and log.casefold().startswith(rest):
            return True
        return self.words in feed.casefold() or self.words in f"{name or ''}{log}".casefold()
