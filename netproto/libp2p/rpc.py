"""Pubsub RPCs in protobuf, as libp2p links and SSB links both carry them.

Decoding skips unknown fields. It also leaves out an entry whose topic or id is over its limit,
since no such topic can be joined here and the rest of the RPC is still of use. Topic messages
all pass, so that the verifier can hold a bad one against the peer that sent it.

A message is relayed as the bytes that arrived, so fields of later versions keep their signature.
"""

from collections.abc import Iterable, Iterator, Sequence

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.keys import is_peer_id
from ebt_node.netproto.libp2p.protobuf import (
    Fields,
    bytes_field,
    decode_text,
    prefixed,
    read_field,
    varint_field,
)
from ebt_node.netproto.pubsub import (
    MAX_MESSAGE_ID_BYTES,
    MAX_TOPIC_BYTES,
    Control,
    Graft,
    IDontWant,
    IHave,
    IWant,
    PeerInfo,
    Prune,
    Rpc,
    Subscription,
    TopicMessage,
)

MAX_RPC_BYTES = 4 * 1024 * 1024
"""What js-libp2p reads, and so what it may send."""
MAX_RPC_FIELDS = 128 * 1024
"""In a whole RPC, where a topic message counts as one."""
MAX_MESSAGE_FIELDS = 16

AUTHOR, DATA, SEQNO, TOPIC, SIGNATURE, KEY = 0x0A, 0x12, 0x1A, 0x22, 0x2A, 0x32
"""The tags of a topic message's fields."""


def encode_message(message: TopicMessage) -> bytes:
    """The bytes received, if there are any."""
    return message.raw or encode_signed_fields(message) + encode_proof_fields(message)


def encode_signed_fields(message: TopicMessage) -> bytes:
    author, seqno = message.author, message.seqno
    return b"".join(
        (
            b"" if author is None else b"\x0a" + prefixed(author),
            b"\x12",
            prefixed(message.data),
            b"" if seqno is None else b"\x1a" + prefixed(seqno),
            b"\x22",
            prefixed(message.topic.encode()),
        )
    )


def encode_proof_fields(message: TopicMessage) -> bytes:
    signature = b"" if message.signature is None else b"\x2a" + prefixed(message.signature)
    return signature if message.key is None else signature + b"\x32" + prefixed(message.key)


def decode_message(raw: bytes) -> TopicMessage:
    found: dict[int, bytes] = {}
    at, size = 0, len(raw)
    for _ in range(MAX_MESSAGE_FIELDS):
        if at == size:
            break
        tag, value, at = read_field(raw, at)
        if type(value) is bytes:
            found[tag] = value
    if at < size:
        raise ProtocolError(f"a topic message has more than {MAX_MESSAGE_FIELDS} fields")
    get = found.get
    topic = decode_text(get(TOPIC, b""), "a topic")
    return TopicMessage(
        topic, get(DATA, b""), get(AUTHOR), get(SEQNO), get(SIGNATURE), get(KEY), raw
    )


def encode_rpc(rpc: Rpc) -> bytes:
    parts = [
        bytes_field(1, varint_field(1, entry.subscribe) + bytes_field(2, entry.topic.encode()))
        for entry in rpc.subscriptions
    ]
    for message in rpc.messages:
        parts += (b"\x12", prefixed(encode_message(message)))
    if rpc.control is not None:
        parts.append(bytes_field(3, b"".join(_control_fields(rpc.control))))
    return b"".join(parts)


def _control_fields(control: Control) -> Iterator[bytes]:
    for ihave in control.ihave:
        yield bytes_field(1, bytes_field(1, ihave.topic.encode()) + _repeated(2, ihave.ids))
    for iwant in control.iwant:
        yield bytes_field(2, _repeated(1, iwant.ids))
    for graft in control.graft:
        yield bytes_field(3, bytes_field(1, graft.topic.encode()))
    for prune in control.prune:
        peers = _repeated(2, map(_encode_peer, prune.peers))
        backoff = b"" if prune.backoff is None else varint_field(3, prune.backoff)
        yield bytes_field(4, bytes_field(1, prune.topic.encode()) + peers + backoff)
    for idontwant in control.idontwant:
        yield bytes_field(5, _repeated(1, idontwant.ids))


def _encode_peer(peer: PeerInfo) -> bytes:
    return bytes_field(1, peer.id) + (bytes_field(2, peer.record) if peer.record else b"")


def _repeated(number: int, values: Iterable[bytes]) -> bytes:
    return b"".join([bytes_field(number, value) for value in values])


def decode_rpc(frame: bytes) -> Rpc:
    size = len(frame)
    if size > MAX_RPC_BYTES:
        raise ProtocolError(f"an RPC of {size} bytes is over the limit of {MAX_RPC_BYTES}")
    if frame.startswith(b"\x12"):
        # Most RPCs are one message and nothing else.
        _, value, end = read_field(frame, 0)
        if end == size and type(value) is bytes:
            return Rpc((), (decode_message(value),))
    return _Decoder().rpc(frame)


class _Decoder:
    """Decodes one RPC, and counts its fields at every depth against one limit."""

    def __init__(self) -> None:
        self._fields_left = MAX_RPC_FIELDS

    def rpc(self, frame: bytes) -> Rpc:
        fields = self._fields(frame)
        subscriptions = tuple(
            Subscription(topic, bool(entry.integer(1)))
            for topic, entry in self._by_topic(fields.repeated(1), topic_field=2)
        )
        messages = tuple(map(decode_message, fields.repeated(2)))
        # Protobuf merges the repeats of an embedded message, which is what joining them does.
        controls = fields.repeated(3)
        return Rpc(subscriptions, messages, self._control(b"".join(controls)) if controls else None)

    def _control(self, data: bytes) -> Control:
        entries = self._fields(data).repeated
        return Control(
            ihave=tuple(IHave(topic, _ids(e, 2)) for topic, e in self._by_topic(entries(1))),
            iwant=tuple(IWant(_ids(self._fields(entry), 1)) for entry in entries(2)),
            graft=tuple(Graft(topic) for topic, _ in self._by_topic(entries(3))),
            prune=tuple(self._prune(topic, entry) for topic, entry in self._by_topic(entries(4))),
            idontwant=tuple(IDontWant(_ids(self._fields(entry), 1)) for entry in entries(5)),
        )

    def _prune(self, topic: str, fields: Fields) -> Prune:
        peers = tuple(
            PeerInfo(peer.last(1), peer.last(2) or None)
            for peer in map(self._fields, fields.repeated(2))
            if is_peer_id(peer.last(1))
        )
        return Prune(topic, peers, fields.integer(3))

    def _by_topic(self, entries: list[bytes], topic_field: int = 1) -> Iterator[tuple[str, Fields]]:
        for fields in map(self._fields, entries):
            topic = fields.last(topic_field)
            if len(topic) <= MAX_TOPIC_BYTES:
                yield decode_text(topic, "a topic"), fields

    def _fields(self, data: bytes) -> Fields:
        fields = Fields(data, self._fields_left)
        self._fields_left -= fields.count
        return fields


def _ids(fields: Fields, number: int) -> Sequence[bytes]:
    return tuple(each for each in fields.repeated(number) if len(each) <= MAX_MESSAGE_ID_BYTES)
