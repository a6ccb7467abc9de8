"""Reads a file in bounded pieces, through gzip and UTF-16 where it finds them."""

import codecs
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from ebt_node.errors import InvalidInputError

# A path, "-" for standard input, or a file open in binary mode.
Source = str | os.PathLike[str] | IO[bytes]

_CHUNK_BYTES = 64 * 1024
_GZIP = b"\x1f\x8b"
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip file; unpack it first",
    b"BZh91AY": "a bzip2 file; unpack it first",
    b"\xfd7zXZ": "an xz file; unpack it first",
    b"\x28\xb5\x2f\xfd": "a zstd file; unpack it first",
    b"SQLite format 3\0": "an SQLite database; use `restore` for a backup",
}


class _DamagedError(Exception):
    """Nothing past this point of the file can be decoded."""


class Stream:
    """Bytes that can be looked at before they are consumed."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        # Read and not yet consumed. Deleting from the front of a bytearray takes constant time.
        self.ahead = bytearray()
        # Why the stream ended early, once it has. All that came before is still delivered.
        self.damage: str | None = None

    def more(self) -> bytes:
        """Add the next chunk to `ahead` and return it. It is empty only at the end."""
        try:
            chunk = next(filter(None, self._chunks), b"")
        except _DamagedError as error:
            self.damage, chunk = str(error), b""
        self.ahead += chunk
        return chunk

    def fill(self, size: int) -> bool:
        """Try to have `size` bytes ahead."""
        while len(self.ahead) < size:
            if not self.more():
                return False
        return True

    def read(self, size: int) -> bytes:
        self.fill(size)
        data = bytes(self.ahead[:size])
        del self.ahead[:size]
        return data

    def rest(self) -> Iterator[bytes]:
        while self.fill(1):
            yield self.read(len(self.ahead))
        if self.damage:
            raise _DamagedError(self.damage)


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fspath(source)
    return "the input"


@contextmanager
def opened(source: Source, on_progress: Callable[[int], object] | None = None) -> Iterator[Stream]:
    """The bytes of `source`, unzipped if need be. Progress counts those of the file itself."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            try:
                file = (
                    sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb"))
                )
            except OSError as error:
                raise _cannot_read(source, error) from None
        else:
            file = cast(io.BufferedReader, source)
        stream = Stream(_chunks(file, source, on_progress))
        stream.fill(len(_GZIP))
        if stream.ahead.startswith(_GZIP):
            stream = Stream(_unzipped(stream))
        for magic, kind in _UNSUPPORTED.items():
            if stream.ahead.startswith(magic):
                raise InvalidInputError(f"{name_of(source)} is {kind}")
        yield stream


def as_text(stream: Stream) -> Stream:
    """The same text in UTF-8, with no BOM and with every line ending in a line feed."""
    return Stream(_with_line_feeds(_as_utf8(stream)))


def _chunks(
    file: IO[bytes], source: Source, on_progress: Callable[[int], object] | None
) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)  # From a pipe, read1 returns what has arrived.
    total = 0
    while True:
        try:
            chunk = read(_CHUNK_BYTES)
        except OSError as error:
            raise _cannot_read(source, error) from None
        if not chunk:
            return
        total += len(chunk)
        if on_progress:
            on_progress(total)
        yield chunk


def _cannot_read(source: Source, error: OSError) -> InvalidInputError:
    cause = error.strerror or error
    return InvalidInputError(f"cannot read {name_of(source)}: {cause}; check the path")


def _unzipped(stream: Stream) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=cast(IO[bytes], stream), mode="rb") as file:
            while chunk := file.read1(_CHUNK_BYTES):
                yield chunk
    except EOFError:
        raise _DamagedError("the gzip data is cut short here; copy the file again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _DamagedError(f"the gzip data is damaged ({error}); copy the file again") from None


def _as_utf8(stream: Stream) -> Iterator[bytes]:
    stream.fill(2)
    if stream.ahead[1:2] != b"\n" or not stream.ahead[0]:
        stream.fill(4)  # Not after a whole line, which a live writer may follow with a pause.
    head = bytes(stream.ahead[:4])
    encoding = json.detect_encoding(head) if any(head) else "utf-8"
    if encoding == "utf-8-sig":
        stream.read(len(codecs.BOM_UTF8))
    if encoding.startswith("utf-8"):
        yield from stream.rest()
        return
    try:
        # A lone surrogate passes as invalid UTF-8, so that it costs only its own line.
        decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
        for chunk in stream.rest():
            for text in _up_to_damage(decoder, chunk):
                yield text.encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError:
        raise _DamagedError(f"the {encoding.upper()} text is damaged or cut short here") from None


def _up_to_damage(decoder: codecs.IncrementalDecoder, chunk: bytes) -> Iterator[str]:
    state = decoder.getstate()
    try:
        yield decoder.decode(chunk)
    except UnicodeError:
        decoder.setstate(state)
        yield from (decoder.decode(bytes([byte])) for byte in chunk)


def _with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for chunk in filter(None, chunks):  # Half of a UTF-16 character decodes to nothing.
        text = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
