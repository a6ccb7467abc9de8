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


class NetworkError(EbtError):
    """A connection could not be made, or ended before its work was done."""


class ProtocolError(NetworkError):
    """The peer broke the rules of a protocol."""


class RemoteError(NetworkError):
    """The peer answered a call with an error."""
