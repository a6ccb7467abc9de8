"""The message with which an author trims a log everywhere. See docs/internals/formats.md."""

from typing import Any, NamedTuple

from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids

TYPE = "ebt-node/trim"


class Trim(NamedTuple):
    """Replicas should drop the blocks of `log` that end before the sequence `before`."""

    log: str
    before: int
    # The id of the block that ends just before that, if the author still knew it.
    previous: bytes | None

    def content(self) -> dict[str, Any]:
        previous = self.previous and ids.message_id(self.previous)
        return {"type": TYPE, "log": self.log, "before": self.before, "previous": previous}


def read(author: str, content: object) -> Trim | None:
    """The trim in a message's content, if it is a sound one for a log of that message's author."""
    if not isinstance(content, dict) or content.get("type") != TYPE:
        return None
    log: Any = content.get("log")
    before, previous = content.get("before"), content.get("previous")
    is_own_log = ids.is_feed_key(log) and ids.is_log(log) and ids.author_of(log) == author
    if not (is_own_log and type(before) is int and 1 < before <= MAX_SEQUENCE):
        return None
    id = ids.message_hash(previous)
    return None if id is None and previous is not None else Trim(log, before, id)
