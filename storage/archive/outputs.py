"""Keeps an output file from overwriting a secret, a store, a backup or an archive."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import IO

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.storage.archive import ndjson
from ebt_node.storage.db import schema
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.files.home import home_that_owns
from ebt_node.storage.files.locks import refuse_open_store
from ebt_node.storage.files.streams import SQLITE
from ebt_node.storage.keys.identity import read_secret

# Where SQLite's header says which program a file belongs to.
_APPLICATION_ID = slice(68, 72)
_LARGEST_SECRET_BYTES = 64 << 10


class Kind(StrEnum):
    """The files that are worth keeping, as a message names them."""

    BACKUP = "a backup or a store"
    DATABASE = "a database"
    SECRET = "an identity's secret"
    ARCHIVE = "an archive of messages"


def check_output(path: str | os.PathLike[str], *, may_replace: Kind | None = None) -> bool:
    """Returns whether a file of the kind `may_replace` is there, which the caller must judge."""
    path = Path(path)
    if (home := home_that_owns(path)) is not None:
        raise InvalidInputError(f"{path} is one of the home's own files, in {home}; use another")
    try:
        kind = kind_of(path) if path.is_file() else None
    except OSError as error:
        raise InvalidInputError(
            f"cannot tell what {path} holds: {error.strerror}; use another name"
        ) from None
    if kind not in (None, may_replace):
        raise InvalidInputError(f"{path} is {kind}; use another name, or delete it first")
    return kind is not None


@contextmanager
def writing_to(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """A checked output, whole or not at all, and no more widely readable than what it replaces."""
    try:
        if path.is_file():
            mode &= path.stat().st_mode | 0o600
        with replacing(path, mode) as file:
            yield file
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror}; check the path and the disk"
        ) from None


def kind_of(path: Path) -> Kind | None:
    """Told from the content. Raises OSError."""
    refuse_open_store(path)
    with path.open("rb") as file:
        return kind_in(file)


def kind_in(file: IO[bytes]) -> Kind | None:
    """As `kind_of`, for a file that is open at its start and can seek."""
    start = file.read(_LARGEST_SECRET_BYTES)
    if start.startswith(SQLITE):
        is_ours = int.from_bytes(start[_APPLICATION_ID]) == schema.APPLICATION_ID
        return Kind.BACKUP if is_ours else Kind.DATABASE
    if len(start) < _LARGEST_SECRET_BYTES:
        with suppress(InvalidInputError):
            read_secret(io.BytesIO(start))
            return Kind.SECRET
    file.seek(0)
    with suppress(InvalidInputError), closing(ndjson.read_archive(file)) as records:
        if any(isinstance(record, ndjson.Found) for record in records):
            return Kind.ARCHIVE
    return None
