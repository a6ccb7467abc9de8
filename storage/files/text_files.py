"""Text files as people really save them: with a BOM, CRLF, UTF-16 or gzip. "-" is stdin."""

import re
from collections.abc import Iterator
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.encoding.json_stream import Unreadable, scan
from ebt_node.storage.files.streams import Source, as_text, name_of, opened

# A list of a million feed ids fits.
MAX_CHARACTERS = 64 * 1024 * 1024

_STRAY_BYTE = re.compile(r"[\udc80-\udcff]")


def read_text(path: Source, limit: int = MAX_CHARACTERS) -> str:
    """The whole of a small file, with line feeds for line ends."""
    with opened(path) as file, as_text(file) as reader:
        text = reader.read(limit + 1)
    if len(text) > limit:
        raise InvalidInputError(
            f"{name_of(path)} is over the limit of {limit} characters; check the path"
        )
    if stray := _STRAY_BYTE.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise InvalidInputError(
            f"{name_of(path)}, line {line}: not UTF-8 text; save the file as UTF-8"
        )
    return text


def json_values(path: Source, *, unwrap_arrays: bool = False) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line, as soon as it is read. Raises at the first bad one.

    Where an array cannot be a value itself, `unwrap_arrays` lets one stand for its items.
    """
    with opened(path) as file, as_text(file) as text:
        for item in scan(text, canonical.loads_unrounded, unwrap_arrays=unwrap_arrays):
            if isinstance(item, Unreadable):
                raise InvalidInputError(f"{name_of(path)}, line {item.line}: {item.cause}")
            yield item
