"""What readers get: the messages of main feeds, and the entries of named logs."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from ebt_node.errors import InvalidInputError
from ebt_node.storage.formats import values


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a main feed."""

    id: str
    author: str
    sequence: int
    # Milliseconds since 1970, as the author claims.
    timestamp: float
    # A dict with a "type", or a string if the message is encrypted.
    content: Any = field(hash=False)
    # The whole message as it was signed.
    value: dict[str, Any] = field(repr=False, compare=False)
    # When this node stored it, in milliseconds since 1970.
    received: int = field(repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        return {"key": self.id, "value": self.value, "timestamp": self.received}

    @classmethod
    def from_json(cls, form: dict[str, Any]) -> Self:
        """The inverse of `to_json`. It verifies nothing."""
        try:
            value = form["value"]
            fields = value["author"], value["sequence"], value["timestamp"], value["content"]
            return cls(form["key"], *fields, value, form["timestamp"])
        except (KeyError, TypeError):
            raise InvalidInputError("a message's JSON form is {key, value, timestamp}") from None


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file that is attached to an entry. `get_blob(id)` gives its bytes."""

    id: str
    # The author's text: escape it to show it. It names no folder.
    name: str
    size: int


@dataclass(frozen=True, slots=True)
class Entry:
    """One value of a named log."""

    author: str
    log: str
    sequence: int
    # Milliseconds since 1970, as the author claims.
    timestamp: int
    value: Any = field(hash=False)
    attachments: tuple[Attachment, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """A value that JSON lacks becomes an object with one key, such as `{"$bytes": "aGk="}`."""
        form = {
            "author": self.author,
            "log": self.log,
            "sequence": self.sequence,
            "timestamp": self.timestamp,
            "value": values.to_json(self.value),
        }
        if self.attachments:
            form["attachments"] = list(map(asdict, self.attachments))
        return form

    @classmethod
    def from_json(cls, form: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        try:
            value = values.from_json(form["value"])
            files = form.get("attachments", ())
            attached = tuple([Attachment(one["id"], one["name"], one["size"]) for one in files])
            fields = form["author"], form["log"], form["sequence"], form["timestamp"]
            return cls(*fields, value, attached)
        except (KeyError, TypeError):
            raise InvalidInputError(
                "an entry's JSON form is {author, log, sequence, timestamp, value}"
            ) from None
