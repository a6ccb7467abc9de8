"""Changes a `config.toml`, and keeps what its owner wrote in it."""

import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.files.text_files import read_text


def read(path: Path) -> str:
    """Empty if there is no such file."""
    return read_text(path) if os.path.exists(path) else ""


def update(path: Path, values: Mapping[str, Any]) -> None:
    """Set these keys, whole or not at all, in a file that only its owner can read."""
    write(path, edited(read(path), values, str(path)))


def edited(text: str, values: Mapping[str, Any], name: str) -> str:
    """A mapping sets keys within that table, and None removes a key."""
    import tomlkit

    try:
        document = tomlkit.parse(text)
    except tomlkit.exceptions.TOMLKitError as error:
        raise InvalidInputError(f"{name} is not valid TOML: {error}") from None
    _set(document, values)
    return tomlkit.dumps(document)


def write(path: Path, text: str) -> None:
    try:
        with replacing(path, 0o600) as file:
            file.write(text.encode())
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}; check the disk") from None


def _set(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if value is None:
            table.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(table.get(key), MutableMapping):
            _set(table[key], value)
        else:
            table[key] = list(value) if isinstance(value, tuple) else value
