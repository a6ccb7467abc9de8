"""Text files as people really save them: with a BOM, CRLF, UTF-16 or gzip. "-" is stdin."""

from collections.abc import Iterator
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.storage import canonical
from ebt_node.storage.jsonstream import Unreadable, scan
from ebt_node.storage.streams import Source, as_text, name_of, opened

# A list of a million feed ids fits.
MAX_TEXT_BYTES = 64 * 1024 * 1024


def read_text(path: Source) -> str:
    """The whole of a small file, with line feeds for line ends."""
    with opened(path) as stream:
        text = as_text(stream)
        if text.fill(MAX_TEXT_BYTES + 1):
            raise InvalidInputError(
                f"{name_of(path)} is over the limit of {MAX_TEXT_BYTES} bytes; check the path"
            )
    if text.damage:
        raise InvalidInputError(f"{name_of(path)}: {text.damage}")
    try:
        return text.ahead.decode()
    except UnicodeDecodeError as error:
        line = text.ahead.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"{name_of(path)}, line {line}: not UTF-8 text; save the file as UTF-8"
        ) from None


def json_values(path: Source, *, unwrap_arrays: bool = False) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line, as soon as it is read. Raises at the first bad one.

    Where an array cannot be a value itself, `unwrap_arrays` lets one stand for its items.
    """
    with opened(path) as stream:
        for item in scan(as_text(stream), canonical.loads_unrounded, unwrap_arrays=unwrap_arrays):
            if isinstance(item, Unreadable):
                raise InvalidInputError(f"{name_of(path)}, line {item.line}: {item.cause}")
            yield item
