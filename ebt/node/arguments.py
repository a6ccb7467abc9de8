"""Checks of what an app passes to a node's methods."""

import os
from contextlib import suppress
from pathlib import Path

from ebt_node.errors import InvalidInputError
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.progress import ReportProgress

FilePath = str | os.PathLike[str]
OnProgress = ReportProgress | None

MAX_NOTE_CHARACTERS = 200


def path_of(file: object) -> Path:
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else None
    with suppress(UnicodeEncodeError):
        if isinstance(name, str) and name and b"\0" not in os.fsencode(name):
            return Path(name)
    raise InvalidInputError(f"{file!r} is not a file's path; name a file")


def whole_number(name: str, value: object, lowest: int = 1) -> int:
    if type(value) is not int or value < lowest:
        raise InvalidInputError(f"{name} must be a whole number from {lowest}, not {value!r}")
    return value


def true_or_false(name: str, value: object) -> bool:
    """For a choice that cannot be undone, where the text "false" must not count as true."""
    if value not in (True, False, None):
        raise InvalidInputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def feed_list(name: str, feeds: object) -> list[str]:
    """One feed or several. Their ids are checked as they are parsed."""
    if not isinstance(feeds, str | list | tuple | set | frozenset):
        raise InvalidInputError(f"`{name}` must be a feed id, or a list of them")
    return [feeds] if isinstance(feeds, str) else list(feeds)


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidInputError(f"the timeout must be a number of seconds above 0, not {timeout!r}")


def check_note(note: object) -> None:
    if note is not None and not (
        isinstance(note, str) and len(note) <= MAX_NOTE_CHARACTERS and note.isprintable()
    ):
        raise InvalidInputError(f"a note is one line of up to {MAX_NOTE_CHARACTERS} characters")


def check_decryptable(message: object) -> None:
    if not isinstance(message, Message):
        raise InvalidInputError("decrypt takes a message, as `read` gives it")


def check_published(message: object) -> None:
    if not isinstance(message, Message | Entry):
        raise InvalidInputError("held_by takes a message or an entry, as `publish` returns it")


def check_validator(validator: object) -> None:
    if validator is not None and not callable(validator):
        raise InvalidInputError("the validator must be a function that takes an event")


def bytes_or_text(data: object) -> bytes | str:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidInputError(f"a message is bytes or text, not {type(data).__name__}; encode it")
    return data


def blob_bytes(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInputError(f"a blob is bytes, not {type(data).__name__}")
    return bytes(data)
