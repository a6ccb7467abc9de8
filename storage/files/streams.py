"""Opens the files that users give, with the standard library's gzip and text readers."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from ebt_node.errors import InvalidInputError
from ebt_node.storage.files.locks import refuse_open_store

# A path, "-" for standard input, or a file open in binary mode.
Source = str | os.PathLike[str] | IO[bytes]
Reader = io.BufferedReader | gzip.GzipFile

SQLITE = b"SQLite format 3\0"

_GZIP = b"\x1f\x8b"
_UNSUPPORTED = {
    b"PK\x03\x04": "is a zip file; unpack it first",
    b"BZh91AY": "is a bzip2 file; unpack it first",
    b"\xfd7zXZ": "is an xz file; unpack it first",
    b"\x28\xb5\x2f\xfd": "is a zstd file; unpack it first",
    SQLITE: "is an SQLite database; use `restore` for a backup",
    bytes(8): "starts with zeros, not with data; check the path, or copy the file again",
}


class DamagedFileError(InvalidInputError):
    """Nothing past some point of a file can be read."""

    def __init__(self, source: Source, cause: str) -> None:
        super().__init__(f"{name_of(source)}: {cause}; copy the file again")
        self.cause = cause


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fspath(source)
    name = getattr(source, "name", None)
    return name if name and isinstance(name, str) else "the input"


@contextmanager
def opened(source: Source) -> Iterator[Reader]:
    """The bytes of `source`, unzipped. A failure to read them, or their text, becomes our error."""
    try:
        with ExitStack() as stack:
            file: Reader
            if source != "-" and isinstance(source, str | os.PathLike):
                refuse_open_store(source)
                file = stack.enter_context(open(source, "rb"))
            else:
                file = io.BufferedReader(_Borrowed(sys.stdin.buffer if source == "-" else source))
            if file.peek(len(_GZIP)).startswith(_GZIP):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            for magic, fault in _UNSUPPORTED.items():
                if file.peek(len(magic)).startswith(magic):
                    raise InvalidInputError(f"{name_of(source)} {fault}")
            yield file
    except EOFError:
        raise DamagedFileError(source, "the gzip data is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DamagedFileError(source, f"the gzip data is damaged ({error})") from None
    except UnicodeDecodeError as error:
        cause = f"the {error.encoding.upper()} text is damaged ({error.reason})"
        raise DamagedFileError(source, cause) from None
    except OSError as error:
        cause = error.strerror or str(error)
        raise InvalidInputError(f"cannot read {name_of(source)}: {cause}; check the path") from None


def as_text(file: Reader) -> IO[str]:
    """Lines end in a line feed. A byte that is not UTF-8 becomes a lone surrogate."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")


class _Borrowed(io.RawIOBase):
    """A caller's file, which stays open when the readers above it close."""

    def __init__(self, file: Any) -> None:
        self._read = getattr(file, "read1", file.read)  # From a pipe, what has arrived.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)
