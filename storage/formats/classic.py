"""Classic SSB messages: the format of every identity's main feed."""

import hmac
import re
from binascii import a2b_base64
from codecs import utf_16_le_encode
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, TypeGuard

import orjson

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats.feed_format import Archived, FeedFormat
from ebt_node.storage.formats.messages import Message
from ebt_node.storage.formats.records import Checked, Record, check_follows
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from ebt_node.storage.keys.signatures import Claim, verifies
from ebt_node.storage.keys.verifiers import verify_all

# Lengths are in UTF-16 code units, as JavaScript counts them.
MAX_MESSAGE_LENGTH = 8192
MIN_TYPE_LENGTH = 3
MAX_TYPE_LENGTH = 52
# Room for the longest message with every character written as a six-byte escape.
MAX_BODY_BYTES = 64 * 1024
# Kuska, the library under solar, panics on a message that is indented more than 20 times.
MAX_CONTENT_NESTING = 19

_FIELD_ORDERS = (
    ["previous", "sequence", "author", "timestamp", "hash", "content", "signature"],
    ["previous", "author", "sequence", "timestamp", "hash", "content", "signature"],
)
_SIGNATURE = re.compile(r"[A-Za-z0-9+/]{85}[AQgw]==\.sig\.ed25519")
_SIGNATURE_FIELD_BYTES = len(',\n  "signature": ""\n}') + 100
# The first match is the message's own: only ids and a number come before it.
_TIMESTAMP = re.compile(rb'"timestamp":([^,]+)')
# What ssb-db adds to a message that it has decrypted.
_UNSIGNED_FIELDS = ("meta", "cyphertext", "private", "unbox")
_BOXED = re.compile(
    r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?\.box"
)


class _Classic(FeedFormat):
    """Signed JSON messages, as every SSB peer speaks them."""

    def owns(self, key: ids.FeedKey) -> bool:
        return key.format is None and key.name is None

    def parse(self, body: bytes) -> Record:
        return _read(body)[0]

    def verify(self, body: bytes) -> Record:
        return check_one(body)

    def decode(self, body: bytes, received: int, reverse: bool) -> Iterator[Message]:
        yield decode_message(body, received)

    def timestamp(self, body: bytes) -> float:
        found = _TIMESTAMP.search(body)
        return float(found[1]) if found else -1

    def check(self, feed: str, bodies: Sequence[bytes]) -> Checked:
        return self.check_runs([(feed, bodies)])[0]

    def check_runs(self, runs: Iterable[tuple[str, Sequence[bytes]]]) -> list[Checked]:
        claims: list[Claim] = []
        read = [_read_run(feed, bodies, claims) for feed, bodies in runs]
        verdicts, start, checked = verify_all(claims), 0, []
        for run in read:
            forged = verdicts.find(0, start, start + len(run.records)) - start
            start += len(run.records)
            if forged >= 0:
                run = Checked(run.records[:forged], _forged(run.records[forged]))
            checked.append(run)
        return checked

    def to_archive(self, record: Record, received: int) -> bytes:
        key = ids.message_id(record.id).encode()
        return b'{"key":"%b","value":%b,"timestamp":%d}\n' % (key, record.body, received)

    def from_archive(self, line: dict[str, Any]) -> Archived | None:
        if "block" in line:
            return None
        value, key = (line["value"], line.get("key")) if "value" in line else (line, None)
        value = _as_signed(value, line)
        place = _claimed_place(value)
        if place is None:
            return None
        claimed_id = None if key is None else ids.message_hash(key) or ids.parse_message_id(key)
        return Archived(*place, canonical.compact(value), claimed_id)

    def to_proof(self, bodies: Sequence[bytes]) -> dict[str, Any]:
        record = self.parse(bodies[0])
        return {"key": ids.message_id(record.id), "value": canonical.loads(record.body)}

    def from_proof(self, side: Any) -> list[bytes]:
        body = canonical.compact(side["value"])
        if "key" in side and side["key"] != ids.message_id(self.parse(body).id):
            raise ValueError("the key is not the id of the message")
        return [body]


CLASSIC: FeedFormat = _Classic()


def decode_message(body: bytes, received: int) -> Message:
    value, _, pretty = canonical.reencode(body)
    key = ids.message_id(hash_of(pretty))
    return Message.from_json({"key": key, "value": value, "timestamp": received})


def check_one(body: bytes, signing_key: bytes | None = None) -> Record:
    """Authenticate one message. `signing_key` is the `caps.sign` of a network that has one."""
    record, signature, signed = _read(body)
    if signing_key is not None:
        if len(signing_key) != 32:
            raise InvalidMessageError("the network's signing key must have 32 bytes")
        signed = hmac.digest(signing_key, signed, "sha512")[:32]
    if not verifies(ids.public_key(record.feed), signature, signed):
        raise _forged(record)
    return record


def peek(body: bytes) -> tuple[str, int] | None:
    """The author and sequence that a packet claims, or None if it is not shaped as a message."""
    if len(body) > MAX_BODY_BYTES and b'"author"' not in body:
        return None  # Notes can be megabytes, and are not worth a parse here.
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError:
        try:
            value = canonical.loads(body)
        except InvalidInputError:
            return None
    return _claimed_place(value)


def create(
    identity: Identity, previous: bytes | None, sequence: int, content: object, timestamp: int
) -> Record:
    """Sign the next message. Refuses any content that some SSB peer would refuse or damage."""
    value = {
        "previous": None if previous is None else ids.message_id(previous),
        "sequence": sequence,
        "author": identity.id,
        "timestamp": timestamp,
        "hash": "sha256",
        "content": content,
    }
    signed = canonical.pretty(value)
    _check_length(len(_low_bytes(signed)) + _SIGNATURE_FIELD_BYTES - len("\n}"))
    if isinstance(content, str) and not content.endswith((".box", ".box2")):
        raise _bad_content()
    _check_portable(content)
    signature = ids.to_base64(identity.sign(signed)).encode()
    # Built from the signed bytes, since the caller may be changing `content` on another thread.
    body = b'%b,"signature":"%b.sig.ed25519"}' % (signed.removesuffix(b"\n}"), signature)
    return _read(body, identity.id)[0]


def hash_of(pretty: bytes) -> bytes:
    """The id of the message whose `canonical.pretty` form this is."""
    return sha256(_low_bytes(pretty)).digest()


def _claimed_place(value: object) -> tuple[str, int] | None:
    if type(value) is not dict:
        return None
    author, sequence = value.get("author"), value.get("sequence")
    if type(sequence) is float and sequence.is_integer():
        sequence = int(sequence)
    return (author, sequence) if _is_sequence(sequence) and ids.is_feed_id(author) else None


def _as_signed(value: object, line: dict[str, Any]) -> object:
    """A dump made with `private: true` holds the decrypted content, and the signed one aside."""
    if not isinstance(value, dict) or (
        "meta" not in line and value.keys().isdisjoint(_UNSIGNED_FIELDS)
    ):
        return value
    signed = {name: item for name, item in value.items() if name not in _UNSIGNED_FIELDS}
    match line | value:
        case (
            {"meta": {"original": {"content": content}}}
            | {"meta": {"originalContent": content}}
            | {"cyphertext": content}
        ):
            return signed | {"content": content}
        case {"private": True} | {"meta": {"private": True}}:
            if not isinstance(value.get("content"), str):
                raise InvalidInputError(
                    "it was decrypted, and its signed text is gone; dump with `private: false`"
                )
    return signed


def _read_run(feed: str, bodies: Sequence[bytes], claims: list[Claim]) -> Checked:
    """The well-formed start of a run. Adds to `claims` what must verify for each record."""
    records: list[Record] = []
    try:
        key = ids.public_key(feed)
        for body in bodies:
            record, signature, signed = _read(body, feed)
            if records:
                check_follows(record, records[-1].last, records[-1].id)
            records.append(record)
            claims.append((key, signature, signed))
    except InvalidInputError as error:
        return Checked(records, InvalidMessageError(str(error)))
    return Checked(records)


def _read(body: bytes, feed: str | None = None) -> tuple[Record, bytes, bytes]:
    """A well-formed message, its signature, and the bytes that it should have signed."""
    if len(body) > MAX_BODY_BYTES:
        raise InvalidMessageError(f"the message has over {MAX_BODY_BYTES} bytes")
    try:
        value, compact, pretty = canonical.reencode(body)
    except InvalidInputError as error:
        raise InvalidMessageError(str(error)) from None
    if type(value) is not dict or list(value) not in _FIELD_ORDERS:
        raise InvalidMessageError(f"a message must have the fields {', '.join(_FIELD_ORDERS[0])}")
    author, sequence, signature = value["author"], value["sequence"], value["signature"]
    if feed is None:
        if not ids.is_feed_id(author):
            raise InvalidMessageError("the author is not a feed id")
    elif author != feed:
        raise InvalidMessageError(f"the author is not {feed}")
    if type(value["timestamp"]) not in (int, float):
        raise InvalidMessageError("the timestamp must be a number")
    if value["hash"] != "sha256":
        raise InvalidMessageError('the hash field must be "sha256"')
    if type(signature) is not str or not _SIGNATURE.fullmatch(signature):
        raise InvalidMessageError("the signature is not 64 bytes of base64, then .sig.ed25519")
    hashed = _low_bytes(pretty)
    _check_length(len(hashed))
    digest, previous, content = sha256(hashed).digest(), _previous(value), _content(value)
    record = Record(feed or author, sequence, sequence, digest, previous, compact, True, content)
    return record, a2b_base64(signature[:88]), pretty[:-_SIGNATURE_FIELD_BYTES] + b"\n}"


def _previous(value: dict[str, Any]) -> bytes | None:
    sequence = value["sequence"]
    if not _is_sequence(sequence):
        raise InvalidMessageError("the sequence must be a whole number from 1")
    if sequence > 1:
        previous = ids.message_hash(value["previous"])
        if previous is None:
            raise InvalidMessageError(f"message {sequence} does not name a previous message")
        return previous
    if value["previous"] is not None:
        raise InvalidMessageError("the first message of a feed must have a null previous")
    return None


def _content(value: dict[str, Any]) -> dict[str, Any] | None:
    content = value["content"]
    if type(content) is dict:
        kind = content.get("type")
        if type(kind) is str:
            length = len(kind if kind.isascii() else _code_units(kind))
            if MIN_TYPE_LENGTH <= length <= MAX_TYPE_LENGTH:
                return content
        raise InvalidMessageError(
            f'the content needs a "type" of {MIN_TYPE_LENGTH} to {MAX_TYPE_LENGTH} characters, '
            'such as "post"'
        )
    if type(content) is str and _BOXED.match(content):
        return None
    raise _bad_content()


def _check_portable(content: object) -> None:
    """Refuse what is valid, and would still stop the feed for good at some other SSB program."""
    _check_storable(content, MAX_CONTENT_NESTING)
    # go-ssb and scuttlego count bytes, and take the key in any case.
    for key, kind in content.items() if isinstance(content, dict) else ():
        if key.lower() == "type" and not _is_short_text(kind):
            raise InvalidMessageError(
                f'the content needs a "{key}" of {MIN_TYPE_LENGTH} to {MAX_TYPE_LENGTH} characters,'
                f' such as "post", in at most {MAX_TYPE_LENGTH} bytes of UTF-8'
            )


def _is_short_text(kind: object) -> bool:
    return isinstance(kind, str) and MIN_TYPE_LENGTH <= len(kind.encode()) <= MAX_TYPE_LENGTH


def _check_storable(value: object, levels: int) -> None:
    """ssb-db2 rewrites most of these as it stores them, which breaks the feed downstream."""
    if isinstance(value, dict):
        if "__proto__" in value:
            raise InvalidInputError('other SSB peers drop the key "__proto__"; rename it')
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        if value and not levels:
            raise InvalidInputError(
                f"other SSB peers cannot read content nested more than {MAX_CONTENT_NESTING}"
                " levels deep; flatten it"
            )
        for item in value:
            _check_storable(item, levels - 1)
    elif type(value) is int and abs(value) > canonical.MAX_SAFE_INTEGER:
        if float(value) != value and canonical.compact(value) != b"%d" % value:
            raise InvalidInputError(f"SSB would round the number {value}; write it as text")
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidInputError("the content holds a lone surrogate; remove it") from None


def _is_sequence(value: object) -> TypeGuard[int]:
    return type(value) is int and 1 <= value <= canonical.MAX_SAFE_INTEGER


def _low_bytes(utf8: bytes) -> bytes:
    return utf8 if utf8.isascii() else _code_units(utf8.decode())


def _code_units(text: str) -> bytes:
    """The low byte of each UTF-16 code unit, which is all that a classic id hashes."""
    return utf_16_le_encode(text, "surrogatepass")[0][::2]


def _check_length(length: int) -> None:
    if length > MAX_MESSAGE_LENGTH:
        raise InvalidMessageError(
            f"the message has {length} characters as signed, over the limit of "
            f"{MAX_MESSAGE_LENGTH}; shorten it, or use a blob or a named log"
        )


def _bad_content() -> InvalidMessageError:
    return InvalidMessageError('the content must be an object with a "type", or a .box string')


def _forged(record: Record) -> InvalidMessageError:
    return InvalidMessageError(f"the signature of message {record.first} does not verify")
