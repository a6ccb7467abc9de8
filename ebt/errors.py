"""Every error that ebt-node raises. The text is one line that names the cause, then the cure."""


class EbtError(Exception):
    """The base of all the others."""


class InvalidInputError(EbtError, ValueError):
    """The caller gave a malformed or oversized id, address, value, file or setting."""


class InvalidMessageError(InvalidInputError):
    """A signed message breaks the rules of its format."""


class StorageError(EbtError):
    """The home or the store in it cannot be read or written."""


class HomeBusyError(StorageError):
    """Another process is writing to the home."""


class PublishRefusedError(EbtError):
    """Signing now could fork the feed, or the feed is not at the expected sequence."""


class NotFoundError(EbtError, LookupError):
    """The node does not hold what was asked for."""


class GapError(NotFoundError):
    """Entries were dropped, as by `keep` or a trim, before a reader came to them."""

    def __init__(
        self, feed: str, last: int, cursor: str | None = None, unreachable: bool = False
    ) -> None:
        super().__init__(feed, last, cursor, unreachable)
        # The feed or log, the last sequence that is gone, and for `changes` where to go on from.
        self.feed, self.last, self.cursor = feed, last, cursor
        # They never came, and may yet: some peer that has not been reached may have them.
        self.unreachable = unreachable

    def __str__(self) -> str:
        if self.unreachable:
            return (
                f"entries of {self.feed}, up to sequence {self.last}, are at no peer that has been"
                " reached; sync with one that has them, or see `ebt-node explain`"
            )
        place = f"sequence {self.last + 1}" if self.cursor is None else f"the cursor {self.cursor}"
        return (
            f"part of {self.feed}, up to sequence {self.last}, was dropped before it was read;"
            f" go on from {place}, and raise `keep` or `disk_budget` to hold more"
        )


class PrivateLogError(NotFoundError):
    """Entries of a private log are held, and their author has not given this node the key."""


class NetworkError(EbtError):
    """A connection could not be made, or ended before its work was done."""


class NotServingError(NetworkError):
    """No `serve` runs in the home, so the call was not made."""


class NodeStoppedError(NetworkError):
    """`serve` stopped in the middle of a call, which may or may not have taken effect."""


class ProtocolError(NetworkError):
    """The peer broke the rules of a protocol."""


class RemoteError(NetworkError):
    """The peer answered a call with an error."""
