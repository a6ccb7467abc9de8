"""The box stream: an encrypted byte stream in frames, with no I/O.

A frame is a boxed header (the body's length and tag), then the body's ciphertext. The header
uses the direction's nonce and the body the next one.
"""

from collections.abc import Iterator

from nacl.bindings import crypto_secretbox_easy, crypto_secretbox_open_easy
from nacl.exceptions import CryptoError

from ebt_node.errors import ProtocolError

MAX_FRAME_BYTES = 4096
# Two ebt-nodes may agree on all that the length field holds, which halves the cost of a byte.
LARGE_FRAME_BYTES = 0xFFFF
HEADER_BYTES = 34
_TAG_BYTES = 16
_NONCE_BYTES = 24
_NONCE_MASK = (1 << 8 * _NONCE_BYTES) - 1
_GOODBYE = bytes(2 + _TAG_BYTES)


class _Direction:
    """The key and the running nonce of one direction."""

    def __init__(self, key: bytes, nonce: bytes) -> None:
        self.max_frame_bytes = MAX_FRAME_BYTES
        self._key = key
        self._counter = int.from_bytes(nonce)

    def _next_nonce(self) -> bytes:
        counter = self._counter
        self._counter = (counter + 1) & _NONCE_MASK
        return counter.to_bytes(_NONCE_BYTES)


class Boxer(_Direction):
    """Encrypts what we send."""

    def seal(self, plain: bytes) -> bytes:
        """Frames cost the same however little they hold, so pass all that is waiting at once."""
        parts: list[bytes | memoryview] = []
        for start in range(0, len(plain), self.max_frame_bytes):
            body = plain[start : start + self.max_frame_bytes]
            header_nonce = self._next_nonce()
            boxed = crypto_secretbox_easy(body, self._next_nonce(), self._key)
            header = len(body).to_bytes(2) + boxed[:_TAG_BYTES]
            parts.append(crypto_secretbox_easy(header, header_nonce, self._key))
            parts.append(memoryview(boxed)[_TAG_BYTES:])
        return b"".join(parts)

    def goodbye(self) -> bytes:
        return crypto_secretbox_easy(_GOODBYE, self._next_nonce(), self._key)


class Unboxer(_Direction):
    """Decrypts what the peer sends, however it is cut up."""

    def __init__(self, key: bytes, nonce: bytes) -> None:
        super().__init__(key, nonce)
        self.ended = False  # The goodbye has arrived; whatever follows is ignored.
        self._rest = b""  # Less than one header or body.
        self._expected = HEADER_BYTES
        self._tag = b""  # Set between a header and its body.

    @property
    def unfinished_bytes(self) -> int:
        return len(self._rest)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the body of each frame that `data` completes, up to the first damaged one."""
        unread, start = memoryview(self._rest + data), 0
        while not self.ended and (end := start + self._expected) <= len(unread):
            try:
                plain = crypto_secretbox_open_easy(
                    self._tag + unread[start:end], self._next_nonce(), self._key
                )
            except CryptoError:
                raise ProtocolError("data from the peer was damaged or forged on the way") from None
            start = end
            if self._tag:
                self._tag, self._expected = b"", HEADER_BYTES
                yield plain
            else:
                self._read_header(plain)
        self._rest = b"" if self.ended else bytes(unread[start:])

    def _read_header(self, header: bytes) -> None:
        length = int.from_bytes(header[:2])
        if header == _GOODBYE:
            self.ended = True
        elif length > self.max_frame_bytes:
            raise ProtocolError(
                f"the peer sent a frame of {length} bytes; the limit is {self.max_frame_bytes}"
            )
        self._tag, self._expected = header[2:], length
