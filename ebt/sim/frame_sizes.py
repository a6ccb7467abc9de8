"""How many bytes a real connection sends for a simulated frame of a topic.

Simulated frames have numbers for peers and short names for ids. So each is measured by a twin with
real ids, addresses and signatures, which the real codec encodes. Frames of one shape share a twin.
Every frame counts as a write of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache
from math import ceil
from operator import attrgetter
from typing import Any, get_args

from nacl.signing import SigningKey

from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.codec import encode_frame
from ebt_node.netproto.episub.frames import Contact, Frame
from ebt_node.netproto.libp2p import noise, yamux
from ebt_node.netproto.libp2p.identify import seal_record
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.protobuf import prefixed
from ebt_node.netproto.libp2p.rpc import encode_rpc
from ebt_node.netproto.libp2p.signing import Signer
from ebt_node.netproto.pubsub import (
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
    spec_id,
)
from ebt_node.netproto.ssb.address import Address
from ebt_node.sim.ssb_sizes import wire_bytes

_MAX_SHAPES = 10_000
_NOISE_RECORD_BYTES = 2 + 16  # Its length and its tag.

_KEY = SigningKey(bytes(32))
_HOST, _PORT = "203.0.113.10", 8008
_NANOSECONDS = 1_800_000_000 * 10**9  # Seqnos and peer records count from the clock.
_SIGNER = Signer(_KEY, _NANOSECONDS)
_ID = spec_id(_SIGNER.sign("any", b""))
_RECORD = seal_record(_KEY, [Multiaddr.of(_HOST, _PORT)], _NANOSECONDS)
_PEER_INFO = PeerInfo(_SIGNER.peer_id, _RECORD)
_ADDRESS = Address(_HOST, _PORT, bytes(_KEY.verify_key))
_CONTACT = Contact(_ADDRESS.id, str(_ADDRESS))

# A topic, and how many bytes of data.
_MessageShape = tuple[str, int]


@lru_cache(16)
def signed_message(topic: str, size: int) -> TopicMessage:
    """A real message with `size` bytes of data."""
    return _SIGNER.sign(topic, bytes(size))


def frame_bytes(frame: Rpc | Frame) -> int:
    return _rpc_bytes(frame) if type(frame) is Rpc else _episub_bytes(frame)


def _message_shapes(messages: Sequence[TopicMessage]) -> tuple[_MessageShape, ...]:
    if len(messages) == 1:  # Most frames, and twice as quick.
        return ((messages[0].topic, len(messages[0].data)),)
    return tuple([(message.topic, len(message.data)) for message in messages]) if messages else ()


# Floodsub and gossipsub, over yamux and Noise.


_subscription_shape = attrgetter("topic", "subscribe")


def _rpc_bytes(rpc: Rpc) -> int:
    control = rpc.control
    return _rpc_twin_bytes(
        tuple(map(_subscription_shape, rpc.subscriptions)) if rpc.subscriptions else (),
        _message_shapes(rpc.messages),
        control and _control_shape(control),
    )


def _control_shape(control: Control) -> tuple[tuple[Any, ...], ...]:
    shape: list[tuple[Any, ...]] = []
    for ihave in control.ihave:
        shape.append((IHave, ihave.topic, len(ihave.ids)))
    for iwant in control.iwant:
        shape.append((IWant, len(iwant.ids)))
    for graft in control.graft:
        shape.append((Graft, graft.topic))
    for prune in control.prune:
        shape.append((Prune, prune.topic, len(prune.peers), prune.backoff))
    for idontwant in control.idontwant:
        shape.append((IDontWant, len(idontwant.ids)))
    return tuple(shape)


@lru_cache(_MAX_SHAPES)
def _rpc_twin_bytes(
    subscriptions: tuple[tuple[str, bool], ...],
    messages: tuple[_MessageShape, ...],
    control: tuple[tuple[Any, ...], ...] | None,
) -> int:
    twin = Rpc(
        [Subscription(*shape) for shape in subscriptions],
        [signed_message(*shape) for shape in messages],
        None if control is None else _control_twin(control),
    )
    size = len(prefixed(encode_rpc(twin)))
    size += ceil(size / yamux.MAX_BODY_BYTES) * yamux.HEADER.size
    return size + ceil(size / noise.MAX_PLAINTEXT_BYTES) * _NOISE_RECORD_BYTES


def _control_twin(shape: tuple[tuple[Any, ...], ...]) -> Control:
    def notes(kind: type) -> list[tuple[Any, ...]]:
        return [note[1:] for note in shape if note[0] is kind]

    return Control(
        [IHave(topic, [_ID] * ids) for topic, ids in notes(IHave)],
        [IWant([_ID] * ids) for (ids,) in notes(IWant)],
        [Graft(topic) for (topic,) in notes(Graft)],
        [Prune(topic, [_PEER_INFO] * peers, backoff) for topic, peers, backoff in notes(Prune)],
        [IDontWant([_ID] * ids) for (ids,) in notes(IDontWant)],
    )


# Episub and membership, over muxrpc and the box stream.

# Turns a field's value into its shape, and that into the twin's value.
_Field = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def _several(item: object) -> _Field:
    return len, lambda count: (item,) * count


_TEXT: _Field = (str, str)
_TEXTS: _Field = (tuple, tuple)
_NUMBER: _Field = (int.bit_length, lambda bits: (1 << bits) - 1)
_A_CONTACT: _Field = (
    lambda contact: contact.address is not None,
    lambda has_address: _CONTACT if has_address else Contact(_CONTACT.peer, None),
)
_FIELDS: dict[str, _Field] = {
    **dict.fromkeys(("nonce", "ttl", "intent", "hops", "milliseconds"), _NUMBER),
    **dict.fromkeys(("joined", "left"), _TEXTS),
    **dict.fromkeys(("joiner", "origin"), _A_CONTACT),
    **dict.fromkeys(("path", "peers"), _several(_CONTACT.peer)),
    "topic": _TEXT,
    "source": (type, lambda _: _CONTACT.peer),
    "address": (bool, lambda has_address: _CONTACT.address if has_address else None),
    "contacts": _several(_CONTACT),
    "ids": _several(_ID),
    "summaries": _several((_ID, 1)),
    "messages": (_message_shapes, lambda shapes: [signed_message(*shape) for shape in shapes]),
}
_SHAPERS = {
    kind: [(field.name, _FIELDS[field.name][0]) for field in fields(kind)]
    for kind in get_args(Frame)
}


def _episub_bytes(frame: Any) -> int:
    kind: type = type(frame)
    # The commonest frames are spelt out, which is twice as quick.
    if kind is frames.IHave:
        return _episub_twin_bytes(kind, frame.topic, len(frame.summaries))
    if kind is frames.Gossip:
        messages = _message_shapes(frame.messages)
        return _episub_twin_bytes(kind, frame.topic, messages, frame.hops.bit_length())
    if kind is frames.Ping or kind is frames.Pong:
        return _episub_twin_bytes(kind, frame.nonce.bit_length())
    shapes = [shape(getattr(frame, name)) for name, shape in _SHAPERS[kind]]
    return _episub_twin_bytes(kind, *shapes)


@lru_cache(_MAX_SHAPES)
def _episub_twin_bytes(kind: Any, *shapes: object) -> int:
    pairs = zip(fields(kind), shapes, strict=True)
    packets = encode_frame(kind(*(_FIELDS[field.name][1](shape) for field, shape in pairs)))
    return wire_bytes(sum(map(len, packets)), len(packets))
