"""How a read tells its caller of entries that it cannot give."""

from collections.abc import Callable
from typing import NamedTuple

from ebt_node.errors import GapError, PrivateLogError
from ebt_node.node.runtime import log
from ebt_node.storage.keys import ids

# One call of `changes` names at most this many logs that are not shared with us.
MAX_LOGS_REPORTED = 16

OnGap = Callable[[GapError], object]
OnClosed = Callable[[PrivateLogError], object]


class Notices(NamedTuple):
    """The caller's callbacks. Without them a gap is raised, and closed entries are logged."""

    on_gap: OnGap | None = None
    on_closed: OnClosed | None = None

    def gap(
        self, feed: str, last: int, cursor: str | None = None, unreachable: bool = False
    ) -> None:
        error = GapError(feed, last, cursor, unreachable)
        if self.on_gap is None:
            raise error
        self.on_gap(error)

    def late_start(self, feed: str, first: int) -> None:
        """A read starts at whatever is held, so this never ends one."""
        (self.on_gap or warn)(GapError(feed, first - 1, None, unreachable=True))

    def closed(self, error: PrivateLogError) -> None:
        (self.on_closed or warn)(error)


def warn(error: GapError | PrivateLogError) -> None:
    log.warning("%s", error)


def not_shared(key: str, own_id: str) -> PrivateLogError:
    author, name = ids.split_key(key)
    return PrivateLogError(
        f"the log {name!r} is private, and this node has no key to it; its author, {author}, can"
        f" run `ebt-node share LOG {own_id}`, or make a new log with `append --public`"
    )


def partly_closed(key: str, own_id: str, first: int, last: int) -> PrivateLogError:
    author, name = ids.split_key(key)
    which = f"entry {first:,}" if first == last else f"entries {first:,} to {last:,}"
    return PrivateLogError(
        f"this node has no key to {which} of the private log {name!r}; its author, {author}, can"
        f" run `ebt-node share LOG {own_id}`"
    )
