"""What an app may pass as `attach`, and how it is read."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, cast

from ebt_node.errors import InvalidInputError
from ebt_node.node.arguments import FilePath, path_of
from ebt_node.storage.files.locks import refuse_open_store
from ebt_node.storage.formats.attachments import MAX_BYTES, MAX_FILES, safe_name

UNNAMED = "attachment"

Content = FilePath | bytes | IO[bytes]
# A pair gives the file a name of the app's choice.
Attachable = Content | tuple[str, Content]


class Source(NamedTuple):
    """A file to attach. Nothing of it has been read."""

    name: str
    content: Path | bytes | IO[bytes]


def sources_of(attach: Sequence[Attachable]) -> list[Source]:
    """Refuses what it can before any file is read."""
    if not isinstance(attach, list | tuple):
        raise InvalidInputError("attach takes a list of files; put even one in a list")
    if not attach:
        return []
    if len(attach) > MAX_FILES:
        raise InvalidInputError(
            f"an entry has at most {MAX_FILES:,} attachments; attach them to several entries"
        )
    sources = list(map(_source, attach))
    if sum(_known_size(source.content) for source in sources) > MAX_BYTES:
        raise too_large()
    return sources


def too_large() -> InvalidInputError:
    return InvalidInputError(
        f"the files are over the limit of {MAX_BYTES:,} bytes for an entry; attach them in parts"
    )


class SourceReader:
    """Reads one source, and raises only our own errors. Opening a pipe blocks, so `read` opens."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._file: IO[bytes] | None = None

    def read(self, size: int) -> bytes:
        content = self._source.content
        try:
            if self._file is None:
                self._file = _open(content)
            data = self._file.read(size)
        except (OSError, ValueError) as error:
            if isinstance(error, InvalidInputError):
                raise
            raise _unreadable(
                content if isinstance(content, Path) else self._source.name, error
            ) from None
        if not isinstance(data, bytes):
            raise InvalidInputError(f"{self._source.name} gives no bytes; open it in the mode 'rb'")
        return data

    def close(self) -> None:
        """A file that the app opened stays open."""
        if self._file is not None and self._file is not self._source.content:
            with suppress(OSError):
                self._file.close()


def _source(given: object) -> Source:
    match given:
        case (str(name), content) if isinstance(given, tuple) and not isinstance(content, tuple):
            return Source(safe_name(name), _source(content).content)
        case bytes() | bytearray() | memoryview():
            return Source(UNNAMED, bytes(given))
        case str() | os.PathLike():
            path = path_of(given)
            return Source(safe_name(path.name), path)
        case _ if hasattr(given, "read"):
            opened = getattr(given, "name", None)
            known = safe_name(os.path.basename(opened)) if isinstance(opened, str) else UNNAMED
            return Source(known, cast(IO[bytes], given))
    raise InvalidInputError(
        f"cannot attach {type(given).__name__}; give a path, bytes, an open file, or (name, bytes)"
    )


def _known_size(content: Path | bytes | IO[bytes]) -> int:
    if not isinstance(content, Path):
        return len(content) if isinstance(content, bytes) else 0
    refuse_open_store(content)
    if os.path.isdir(content):
        raise InvalidInputError(f"{content} is a folder; attach its files, or an archive of it")
    try:
        return content.stat().st_size
    except OSError as error:
        raise _unreadable(content, error) from None


def _open(content: Path | bytes | IO[bytes]) -> IO[bytes]:
    if isinstance(content, Path):
        return content.open("rb", 0)
    return io.BytesIO(content) if isinstance(content, bytes) else content


def _unreadable(name: object, error: Exception) -> InvalidInputError:
    cause = getattr(error, "strerror", None) or error
    return InvalidInputError(f"cannot read {name}: {cause}; check the path")
