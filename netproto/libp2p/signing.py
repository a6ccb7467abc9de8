"""Signs and verifies topic messages, under either of libp2p's two policies."""

from enum import StrEnum
from functools import lru_cache
from itertools import count

from nacl.bindings import crypto_sign
from nacl.signing import SigningKey

from ebt_node.errors import InvalidInputError, InvalidMessageError, ProtocolError
from ebt_node.netproto import pubsub
from ebt_node.netproto.libp2p import rpc
from ebt_node.netproto.libp2p.keys import (
    PublicKey,
    decode_public_key,
    format_peer_id,
    inline_key,
    is_peer_id,
    peer_id_from_ed25519,
)
from ebt_node.netproto.libp2p.protobuf import bytes_field, read_field
from ebt_node.netproto.pubsub import (
    MAX_DATA_BYTES,
    MAX_FRAME_BYTES,
    MAX_TOPIC_BYTES,
    MessageIdFunction,
    TopicMessage,
)

MAX_CACHED_KEYS = 4096
SEQNO_BYTES = 8

_SIGNED_PREFIX = b"libp2p-pubsub:"
_SIGNED_TAGS = (rpc.AUTHOR, rpc.DATA, rpc.SEQNO, rpc.TOPIC)
_KNOWN_TAGS = {*_SIGNED_TAGS, rpc.SIGNATURE, rpc.KEY}


class Policy(StrEnum):
    """Whether every topic message must be signed, or none may be."""

    STRICT_SIGN = "StrictSign"
    STRICT_NO_SIGN = "StrictNoSign"


class Signer:
    """Makes this node's messages. Give it `time.time_ns()`, so that no restart reuses a seqno."""

    def __init__(
        self, key: SigningKey, first_seqno: int, policy: Policy = Policy.STRICT_SIGN
    ) -> None:
        public_key = bytes(key.verify_key)
        self.peer_id = peer_id_from_ed25519(public_key)
        self._secret = bytes(key) + public_key
        self._seqnos = count(first_seqno)
        self._signs = policy == Policy.STRICT_SIGN

    def sign(self, topic: str, data: bytes) -> TopicMessage:
        message = TopicMessage(topic, data)
        try:
            _check_sizes(message)
        except UnicodeEncodeError:
            raise InvalidInputError("the topic is not valid Unicode; choose another") from None
        if not self._signs:
            message.raw = rpc.encode_signed_fields(message)
            return message
        message.author = self.peer_id
        message.seqno = next(self._seqnos).to_bytes(SEQNO_BYTES)
        signed = rpc.encode_signed_fields(message)
        message.signature = crypto_sign(_SIGNED_PREFIX + signed, self._secret)[:64]
        message.raw = signed + rpc.encode_proof_fields(message)
        return message


class Verifier:
    """Checks the messages of others. Threads may share one, and ed25519 releases the GIL."""

    def __init__(self, policy: Policy = Policy.STRICT_SIGN) -> None:
        self._signs = policy == Policy.STRICT_SIGN
        self._author_key = lru_cache(MAX_CACHED_KEYS)(_author_key)

    def verify(self, message: TopicMessage) -> None:
        """Raise InvalidMessageError, with the cause, unless the message may be delivered."""
        _check_sizes(message)
        author, seqno, signature = message.author, message.seqno, message.signature
        if not self._signs:
            if (author, seqno, signature, message.key) != (None, None, None, None):
                raise InvalidMessageError("a message is signed, but the policy is StrictNoSign")
            return
        if author is None or seqno is None or signature is None:
            raise InvalidMessageError("a message is unsigned, but the policy is StrictSign")
        # A shorter one is allowed because js-libp2p's floodsub strips leading zeros.
        if len(seqno) > SEQNO_BYTES:
            raise InvalidMessageError(f"a message's seqno is longer than {SEQNO_BYTES} bytes")
        key = self._author_key(author, message.key)
        if not key.verifies(signature, _SIGNED_PREFIX + _signed_bytes(message)):
            raise InvalidMessageError("a message has a bad signature")


def _check_sizes(message: TopicMessage) -> None:
    if not 0 < len(message.topic.encode()) <= MAX_TOPIC_BYTES:
        raise InvalidMessageError(f"a topic must have 1 to {MAX_TOPIC_BYTES} bytes")
    if len(message.data) > MAX_DATA_BYTES:
        raise InvalidMessageError(
            f"a message of {len(message.data)} bytes is over the limit of {MAX_DATA_BYTES}"
        )
    if message.raw is not None and message.size > MAX_FRAME_BYTES:
        raise InvalidMessageError(f"an encoded message is over the limit of {MAX_FRAME_BYTES}")


def _author_key(author: bytes, attached: bytes | None) -> PublicKey:
    encoded = inline_key(author) if attached is None else attached
    if encoded is None:
        raise InvalidMessageError("a message comes without its author's key")
    try:
        key = decode_public_key(encoded)
    except ProtocolError as error:
        raise InvalidMessageError(str(error)) from None
    # The key field is not signed, so a relay could pad it or change the id that it gives.
    if key.peer_id != author or key.encoded != encoded:
        raise InvalidMessageError("a message's key is not its author's")
    return key


def _signed_bytes(message: TopicMessage) -> bytes:
    """The fields in order and then the unknown ones, as Go checks whatever we relay to it."""
    signed, raw = rpc.encode_signed_fields(message), message.raw
    if raw is None or raw == signed + rpc.encode_proof_fields(message):
        return signed
    known: dict[int, bytes] = {}
    unknown, at = b"", 0
    while at < len(raw):
        tag, value, end = read_field(raw, at)
        if tag in known:
            raise InvalidMessageError("a message repeats a field")
        if tag in _KNOWN_TAGS and isinstance(value, bytes):
            known[tag] = bytes_field(tag >> 3, value)
        else:
            unknown += raw[at:end]
        at = end
    return b"".join(known.get(tag, b"") for tag in _SIGNED_TAGS) + unknown


def rust_id(message: TopicMessage) -> bytes:
    """Author and seqno as text, as in rust-libp2p."""
    # Ids are made before messages are verified, and base58 takes quadratic time.
    author, seqno = message.author, message.seqno
    if author is None or seqno is None or not is_peer_id(author) or len(seqno) > SEQNO_BYTES:
        return pubsub.content_id(message)
    return f"{_author_text(author)}{int.from_bytes(seqno)}".encode()


_author_text = lru_cache(MAX_CACHED_KEYS)(format_peer_id)
_ID_FUNCTIONS = {**pubsub.MESSAGE_IDS, "rust": rust_id}
MESSAGE_ID_NAMES = tuple(_ID_FUNCTIONS)


def message_id_function(name: str) -> MessageIdFunction:
    if name not in _ID_FUNCTIONS:
        choices = ", ".join(MESSAGE_ID_NAMES)
        raise InvalidInputError(f"there is no message id called {name!r}; choose from {choices}")
    return _ID_FUNCTIONS[name]
