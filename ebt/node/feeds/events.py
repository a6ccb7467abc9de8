"""What can happen to the feeds that a node holds. Each is emitted once its change is on disk."""

from collections.abc import Sequence
from dataclasses import dataclass

from ebt_node.node.events import Event
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.feeds.writing import Appended


@dataclass(frozen=True, slots=True)
class Stored(Event):
    """Runs of records were committed. Nothing is announced, sent or shown before this.

    A run may have added nothing, if it was a duplicate, had a gap or showed a fork.
    """

    runs: Sequence[Appended]
    signed_here: bool = False


@dataclass(frozen=True, slots=True)
class Committed(Event):
    """The store has changed in some way, and the events that say how have been heard."""


@dataclass(frozen=True, slots=True)
class Dropped(Event):
    """Feeds were cut short or deleted, or logs were trimmed."""

    feeds: Sequence[Truncated]
    # The owner asked for that, so all else that was known of those feeds has gone too.
    forgotten: bool = False


@dataclass(frozen=True, slots=True)
class Stranded(Event):
    """A log has gone on elsewhere, and no peer that can be reached has its next entry."""

    log: str


@dataclass(frozen=True, slots=True)
class Evicted(Event):
    """The feeds that the disk budget keeps out have changed. Here are all, with their priority."""

    feeds: dict[str, int]


@dataclass(frozen=True, slots=True)
class AttachmentArrived(Event):
    """A blob that one of this log's blocks has attached is on disk."""

    log: str


@dataclass(frozen=True, slots=True)
class Forked(Event):
    """A feed's author has been found, for the first time, to have signed two histories."""

    feed: str


@dataclass(frozen=True, slots=True)
class ContactsChanged(Event):
    """This node's own follows or blocks have changed."""


@dataclass(frozen=True, slots=True)
class AuthorsReviewed(Event):
    """These may be nearer or farther than they were, or have been shut out or let back in."""

    authors: Sequence[str]


@dataclass(frozen=True, slots=True)
class MembersChanged(Event):
    """The feed of `members_of` has followed, unfollowed or blocked these."""

    feeds: Sequence[str]
