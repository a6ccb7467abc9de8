"""Who is in the network of a node that has `members_of`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ebt_node.storage.feeds.indexes import FOLLOW
from ebt_node.storage.feeds.kept_members import KeptList
from ebt_node.storage.feeds.writing import Appended, id_prefix


@dataclass(slots=True)
class Members:
    """Those whom one feed follows, and those whom it has unfollowed or blocked."""

    # None if the node has no `members_of`. Both sets are then empty.
    feed: str | None = None
    admitted: set[str] = field(default_factory=set)
    revoked: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return key == self.feed or key in self.admitted

    def start_over(self, feed: str | None) -> None:
        self.feed = feed
        self.admitted.clear()
        self.revoked.clear()

    def set_edge(self, contact: str, edge: int | None) -> None:
        self.admitted.discard(contact)
        self.revoked.discard(contact)
        if edge is not None:
            (self.admitted if edge == FOLLOW else self.revoked).add(contact)


class Replay:
    """Holds back what a feed that was cut short says again, until it is as long as it was.

    Its old follows would otherwise let in, for a time, those whom it has revoked since.
    """

    def __init__(self, kept: KeptList, edges: Mapping[str, int]) -> None:
        self._kept = kept
        # What the messages that are held say.
        self.edges = dict(edges)

    def is_over_after(self, run: Appended, edges: Mapping[str, int]) -> bool:
        self.edges |= edges
        until, prefix = self._kept.until, self._kept.id_prefix
        return any(
            record.last == until and prefix in (None, id_prefix(record.id)) for record in run.added
        )
