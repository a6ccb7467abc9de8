"""Named logs: chains of signed blocks of msgpack values. See docs/internals/formats.md.

A block's id covers its signature, and the next block holds that id. So one good signature vouches
for the blocks before it, as far back as SEAL_WINDOW.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import Any

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.encoding.canonical import MAX_SAFE_INTEGER
from ebt_node.storage.formats import attachments, encryption
from ebt_node.storage.formats.attachments import AttachedFile
from ebt_node.storage.formats.encryption import Envelope, Epoch
from ebt_node.storage.formats.feed_format import FeedFormat
from ebt_node.storage.formats.messages import Entry
from ebt_node.storage.formats.records import Checked, Record, check_follows, not_covered
from ebt_node.storage.formats.values import pack, split, unpack
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import SIGNATURE_BYTES, Identity
from ebt_node.storage.keys.signatures import verifies

MAX_BLOCK_BYTES = 4 * 1024 * 1024
MAX_BLOCK_ENTRIES = 100_000
# The most bytes from the start of a block to the start of the descendant that vouches for it.
SEAL_WINDOW = 1024 * 1024
BATCH_BYTES = 128 * 1024
BATCH_ENTRIES = 10_000

_VERSION = b"\x01"
_DOMAIN = b"ebt-node log block 1\n"
# A block starts with its label (version, author, name length, name), the same throughout a log.
_NAME_AT = 34
_HEADER = struct.Struct(">QIQ32s")  # First sequence, entry count, timestamp, previous id.
_NO_PREVIOUS = bytes(32)


class UnsealedError(InvalidMessageError):
    """The run ends in blocks that no signature covers yet. The blocks after them still could."""


class _Logs(FeedFormat):
    """Blocks of msgpack values, of which one signature covers many."""

    seal_window = SEAL_WINDOW

    def owns(self, key: ids.FeedKey) -> bool:
        return key.format is None and key.name is not None

    def check(self, feed: str, bodies: Sequence[bytes]) -> Checked:
        if not bodies:
            return Checked([])
        # The last block's signature is nearly always tried, so it is hashed once for both uses.
        signed, last_id = _hashes(bodies[-1])
        block_ids = [sha256(body).digest() for body in bodies[:-1]] + [last_id]
        chain, error = _read_chain(feed, bodies, block_ids)
        starts = [0, *accumulate(map(len, bodies[: len(chain)]))]

        def is_signed(at: int) -> bool:
            digest = signed if at == len(bodies) - 1 else _hashes(bodies[at])[0]
            return _verifies(bodies[at], digest)

        valid = _seal(chain, starts, is_signed)
        if valid == len(chain):
            return Checked(chain, error)
        cause = not_covered(chain[valid].first)
        may_be_sealed = error is None and starts[-1] - starts[valid] <= SEAL_WINDOW
        kind = UnsealedError if may_be_sealed else InvalidMessageError
        return Checked(chain[:valid], kind(f"{cause}, and {error}" if error else cause))

    def parse(self, body: bytes) -> Record:
        label = _label_in(body)
        return _read(body, _feed_of(label), len(label), sha256(body).digest())

    def verify(self, body: bytes) -> Record:
        label, (signed, id) = _label_in(body), _hashes(body)
        return _read(body, _feed_of(label), len(label), id)._replace(sealed=_verifies(body, signed))

    def decode(self, body: bytes, received: int, reverse: bool) -> Iterator[Entry]:
        return entries(body, None, reverse=reverse)

    def timestamp(self, body: bytes) -> int:
        return _header(body, len(_label_in(body)))[2]


LOGS: FeedFormat = _Logs()


def create_block(
    identity: Identity,
    name: str,
    previous: bytes | None,
    first: int,
    values: Sequence[object],
    timestamp: int,
    epoch: Epoch | None = None,
    *,
    blobs: Sequence[bytes] = (),
    trailer: bytes = b"",
) -> Record:
    """Sign `values` as the entries from `first` on, or refuse them all.

    With an `epoch` the block is private, and names `blobs` in the clear. `trailer` follows the
    last entry.
    """
    feed = ids.log_key(identity.id, name)
    if not 1 <= len(values) <= MAX_BLOCK_ENTRIES:
        raise InvalidInputError(
            f"a batch holds 1 to {MAX_BLOCK_ENTRIES} entries, and this has {len(values)}"
        )
    if not (0 <= timestamp <= MAX_SAFE_INTEGER and 1 <= first <= MAX_SAFE_INTEGER):
        raise InvalidInputError("a block's sequence or timestamp is out of range; check the clock")
    label = _label_of(feed)
    header = label + _HEADER.pack(first, len(values), timestamp, previous or _NO_PREVIOUS)
    room, packed = MAX_BLOCK_BYTES - len(header) - SIGNATURE_BYTES, bytearray()
    for value in values:
        packed += pack(value)
        _check_fits(len(packed) + len(trailer), room)
    field = bytes(packed + trailer)
    if epoch is not None:
        field = encryption.encrypt(header, field, len(values), epoch, blobs)
        _check_fits(len(field), room)
    unsigned = header + field
    hashed = sha256(unsigned)
    hashed.update(signature := identity.sign(_DOMAIN + hashed.digest()))
    return _read(unsigned + signature, feed, len(label), hashed.digest(), True)


def envelope_of(body: bytes) -> Envelope | None:
    """What a well-formed block says in the clear if it is private, and None if it is public."""
    return encryption.read_envelope(body, _entries_at(body), len(body) - SIGNATURE_BYTES)


def payload_of(body: bytes, key: bytes | None) -> bytes | None:
    """A well-formed block's entries field, decrypted if need be. None if that fails."""
    envelope, end = envelope_of(body), len(body) - SIGNATURE_BYTES
    if envelope is None:
        return body[_entries_at(body) : end]
    return None if key is None else encryption.decrypt(body, envelope, end, key)


def entries(
    body: bytes, key: bytes | None, *, reverse: bool = False, start: int = 1
) -> Iterator[Entry]:
    """A block's entries from `start` on. Those that `key` does not open are undecodable."""
    label = _label_in(body)
    author, name = ids.split_key(_feed_of(label))
    first, count, timestamp, _ = _header(body, len(label))
    payload = payload_of(body, key) or b""
    packed = split(payload, count)
    attached = tuple([one.describe() for one in files_in(body, payload)])
    # One at a time, since a value can take many times the room of its encoding.
    for index in range(max(0, start - first), count)[:: -1 if reverse else 1]:
        value, files = unpack(packed[index]), attached if index == count - 1 else ()
        yield Entry(author, name or "", first + index, timestamp, value, files)


def with_blobs(records: Sequence[Record]) -> list[Record]:
    """Those of one log's blocks that may name a blob. All that is stored is sifted by this."""
    at, plain = _entries_at(records[0].body), encryption.NAMES_NO_BLOB.match
    return [record for record in records if not plain(record.body, at)]


def blobs_of(body: bytes) -> list[bytes]:
    """The hashes of the blobs that travel with a block. It takes no key to find them."""
    if (envelope := envelope_of(body)) is not None:
        return envelope.blobs if len(envelope.blobs) <= attachments.MAX_PIECES else []
    if not body.endswith(attachments.MARK, 0, -SIGNATURE_BYTES):
        return []
    return attachments.pieces_of(files_in(body, body[_entries_at(body) : -SIGNATURE_BYTES]))


def files_in(body: bytes, payload: bytes) -> list[AttachedFile]:
    """The files attached to a block's last entry. `payload` is its plain entries field."""
    if not payload.endswith(attachments.MARK):
        return []
    files = attachments.decode(payload, _header(body, len(_label_in(body)))[1])
    envelope = envelope_of(body)
    if any((file.key is None) != (envelope is None) for file in files):
        return []
    # What a reader is shown must be what relays carry, and what its receipt vouches for.
    return files if envelope is None or envelope.blobs == attachments.pieces_of(files) else []


def batches(values: Iterable[object]) -> Iterator[list[Any]]:
    """Cut a long input into lists that each make a block of about BATCH_BYTES."""
    batch: list[Any] = []
    size = 0
    for value in values:
        batch.append(value)
        size += len(pack(value))
        if size >= BATCH_BYTES or len(batch) == BATCH_ENTRIES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _check_fits(size: int, room: int) -> None:
    if size > room:
        raise InvalidInputError(
            f"the batch is over the limit of {MAX_BLOCK_BYTES} bytes; append it in parts"
        )


def _entries_at(body: bytes) -> int:
    return _NAME_AT + body[_NAME_AT - 1] + _HEADER.size


def _read_chain(
    feed: str, bodies: Sequence[bytes], block_ids: Sequence[bytes]
) -> tuple[list[Record], InvalidMessageError | None]:
    """The well-formed blocks that follow one another, before any signature is checked."""
    chain: list[Record] = []
    try:
        label = _label_of(feed)
        offset, before = len(label), None
        for body, id in zip(bodies, block_ids, strict=True):
            if not body.startswith(label):
                raise InvalidMessageError("a block belongs to another log")
            record = _read(body, feed, offset, id)
            if before is not None:
                check_follows(record, before.last, before.id)
            chain.append(before := record)
    except InvalidMessageError as error:
        return chain, error
    return chain, None


def _seal(chain: list[Record], starts: list[int], is_signed: Callable[[int], bool]) -> int:
    """Mark the blocks whose signatures were checked, and count the valid ones at the start.

    The farthest signature that could cover the first open block is tried first, so an honest run
    costs one a window. None is tried twice, and the first window with no good one ends the work.
    """
    valid = tried = 0
    while valid < len(chain):
        reach = bisect_right(starts, starts[valid] + SEAL_WINDOW, hi=len(chain))
        candidates = reversed(range(tried, reach))
        seal = next(filter(is_signed, candidates), None)
        if seal is None:
            break
        chain[seal] = chain[seal]._replace(sealed=True)
        valid, tried = seal + 1, reach
    return valid


def _hashes(body: bytes) -> tuple[bytes, bytes]:
    """The hash that a block's signature covers, and its id."""
    hashed = sha256(memoryview(body)[:-SIGNATURE_BYTES])
    signed = hashed.digest()
    hashed.update(body[-SIGNATURE_BYTES:])
    return signed, hashed.digest()


def _verifies(body: bytes, signed: bytes) -> bool:
    return verifies(body[1:33], body[-SIGNATURE_BYTES:], _DOMAIN + signed)


def _read(body: bytes, feed: str, offset: int, id: bytes, sealed: bool = False) -> Record:
    first, count, _, previous = _header(body, offset)
    fields = feed, first, first + count - 1, id, previous, body, sealed, None
    return tuple.__new__(Record, fields)  # Half the cost of `Record(...)`, for each block received.


def _header(body: bytes, offset: int) -> tuple[int, int, int, bytes | None]:
    size = len(body)
    if size > MAX_BLOCK_BYTES:
        raise InvalidMessageError(f"a block is over the limit of {MAX_BLOCK_BYTES} bytes")
    payload_bytes = size - offset - _HEADER.size - SIGNATURE_BYTES
    if payload_bytes < 1:
        raise InvalidMessageError("a block is cut short")
    first, count, timestamp, previous = _HEADER.unpack_from(body, offset)
    if not 1 <= count <= MAX_BLOCK_ENTRIES or count > payload_bytes:
        raise InvalidMessageError(f"a block claims an impossible {count} entries")
    if first < 1 or first + count - 1 > MAX_SAFE_INTEGER or timestamp > MAX_SAFE_INTEGER:
        raise InvalidMessageError("a block's sequence or timestamp is out of range")
    if (first == 1) != (previous == _NO_PREVIOUS):
        raise InvalidMessageError("every block but a log's first must name a previous one")
    return first, count, timestamp, None if first == 1 else previous


def _label_in(body: bytes) -> bytes:
    if len(body) < _NAME_AT or not body.startswith(_VERSION):
        raise InvalidMessageError("not a block of a named log, or one of a newer version")
    return body[: _NAME_AT + body[_NAME_AT - 1]]


@lru_cache(maxsize=1024)
def _label_of(feed: str) -> bytes:
    key = ids.parse_key(feed)
    if key is None or key.format is not None or key.name is None:
        raise InvalidMessageError("the key is not that of a named log")
    encoded = key.name.encode()
    return _VERSION + ids.public_key(key.author) + bytes([len(encoded)]) + encoded


@lru_cache(maxsize=1024)
def _feed_of(label: bytes) -> str:
    name = label[_NAME_AT:].decode(errors="surrogateescape")
    try:
        return ids.log_key(ids.feed_id(label[1:33]), name)
    except InvalidInputError:
        raise InvalidMessageError("a block has an invalid log name") from None
