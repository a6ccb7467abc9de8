"""Sends an append's arguments and its files to a home's socket as one body, in bounded memory.

The body is a series of parts: the arguments as JSON, and then each file. A part is a series of
chunks, each after its length in four bytes, and ends with an empty one.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import IO

from ebt_node.errors import InvalidInputError
from ebt_node.node.attached_files import Source, SourceReader

CHUNK_BYTES = 256 << 10
_LENGTH_BYTES = 4


class Body:
    """The sender's side. A file is opened only when its turn comes."""

    def __init__(self, arguments: bytes, sources: Sequence[Source]) -> None:
        self._chunks = _chunks([Source("the arguments", arguments), *sources])
        self._rest = b""

    def read(self, size: int) -> bytes:
        chunk = self._rest or next(self._chunks, b"")
        self._rest = chunk[size:]
        return chunk[:size]


class Part:
    """The next part of a body, as a file. Read it to its end before the one after it."""

    def __init__(self, body: IO[bytes]) -> None:
        self._body = body
        # What is left of the present chunk. None at the end of the part.
        self._left: int | None = 0

    def read(self, size: int) -> bytes:
        if self._left == 0:
            self._left = int.from_bytes(self._exactly(_LENGTH_BYTES)) or None
        if self._left is None:
            return b""
        data = self._exactly(min(size, self._left))
        self._left -= len(data)
        return data

    def whole(self, most: int) -> bytes:
        data = bytearray()
        while more := self.read(CHUNK_BYTES):
            data += more
            if len(data) > most:
                raise InvalidInputError(f"the values are over {most} bytes; append them in parts")
        return bytes(data)

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._body.read(size - len(data))):
                raise InvalidInputError("the files were cut short; append them again")
            data += more
        return data


def _chunks(sources: Sequence[Source]) -> Generator[bytes]:
    for source in sources:
        with closing(SourceReader(source)) as file:
            while data := file.read(CHUNK_BYTES):
                yield len(data).to_bytes(_LENGTH_BYTES) + data
        yield bytes(_LENGTH_BYTES)
